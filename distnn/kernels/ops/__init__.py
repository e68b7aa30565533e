"""The kernels behind dense, recurrent, activation, normalisation and dropout ops."""
