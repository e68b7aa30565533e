"""Neural-network training on Apache Spark. `distnn.spark` has the parts that need a cluster."""

from typing import TYPE_CHECKING

import lazy_loader

from distnn.version import __version__

if TYPE_CHECKING:
    from distnn import autodiff, callbacks, data, interop, metrics, models, nn, optim
    from distnn.formats.model_file import load, save
    from distnn.nn.random import manual_seed
    from distnn.train.history import History
    from distnn.train.trainer import Trainer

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

# Every Python worker imports this package and needs only a part of it, so names load on first use.
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    ["autodiff", "callbacks", "data", "interop", "metrics", "models", "nn", "optim"],
    {
        "formats.model_file": ["load", "save"],
        "nn.random": ["manual_seed"],
        "train.history": ["History"],
        "train.trainer": ["Trainer"],
    },
)
