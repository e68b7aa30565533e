"""Provides samples, data sets and image transforms."""

from distnn.data.batch import MiniBatch, RowError
from distnn.data.byte_source import ByteDataSource, ByteLabelSource
from distnn.data.images.cifar import Cifar10DataLoader, load_cifar10
from distnn.data.images.decode import DecodeImage
from distnn.data.images.mnist import load_mnist
from distnn.data.images.processing import (
    ByteRecord,
    LabeledImage,
    bgr_image_random_crop,
    bgr_img_normalize,
    bytes_to_grey_image,
    bytes_to_labeled_bgr_image,
    grey_img_normalize,
    h_flip,
    labeled_bgr_image_to_mini_batch,
    labeled_grey_image_to_mini_batch,
)
from distnn.data.sample import TensorSample
from distnn.data.transforms import CenterCrop, Normalize, RandomCrop, RandomHorizontalFlip, Resize

__all__ = [
    "ByteDataSource",
    "ByteLabelSource",
    "ByteRecord",
    "CenterCrop",
    "Cifar10DataLoader",
    "DecodeImage",
    "LabeledImage",
    "MiniBatch",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "Resize",
    "RowError",
    "TensorSample",
    "bgr_image_random_crop",
    "bgr_img_normalize",
    "bytes_to_grey_image",
    "bytes_to_labeled_bgr_image",
    "grey_img_normalize",
    "h_flip",
    "labeled_bgr_image_to_mini_batch",
    "labeled_grey_image_to_mini_batch",
    "load_cifar10",
    "load_mnist",
]
