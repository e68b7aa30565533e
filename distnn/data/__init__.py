"""Samples, data sets and image transforms."""

from distnn.data.idx import load_mnist

__all__ = ["load_mnist"]
