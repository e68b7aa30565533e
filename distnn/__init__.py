"""Neural-network training on Apache Spark. `distnn.spark` has the parts that need a cluster."""

from distnn import autodiff, callbacks, data, interop, metrics, models, nn, optim
from distnn.interop.model_file import load, save
from distnn.nn.random import manual_seed
from distnn.train.history import History
from distnn.train.trainer import Trainer
from distnn.version import __version__

__all__ = [
    "History",
    "Trainer",
    "__version__",
    "autodiff",
    "callbacks",
    "data",
    "interop",
    "load",
    "manual_seed",
    "metrics",
    "models",
    "nn",
    "optim",
    "save",
]
