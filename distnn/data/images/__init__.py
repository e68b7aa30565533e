"""Reads and decodes images, from folders and from the files of MNIST and CIFAR-10."""
