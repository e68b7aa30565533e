"""Neural-network training on Apache Spark. `distnn.spark` has the parts that need a cluster."""

from distnn import autodiff, callbacks, data, models, nn, optim
from distnn.interop import load, save
from distnn.nn.random import manual_seed
from distnn.train import Trainer
from distnn.version import __version__

__all__ = [
    "Trainer",
    "__version__",
    "autodiff",
    "callbacks",
    "data",
    "load",
    "manual_seed",
    "models",
    "nn",
    "optim",
    "save",
]
