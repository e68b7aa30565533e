"""Neural-network training on Apache Spark. `distnn.spark` has the parts that need a cluster."""

from typing import TYPE_CHECKING

from distnn.lazy import lazy_names
from distnn.version import __version__

if TYPE_CHECKING:
    from distnn import autodiff, callbacks, data, interop, metrics, models, nn, optim
    from distnn.interop.model_file import load, save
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

__getattr__ = lazy_names(
    __name__,
    History="distnn.train.history",
    Trainer="distnn.train.trainer",
    load="distnn.interop.model_file",
    manual_seed="distnn.nn.random",
    save="distnn.interop.model_file",
    **{
        part: f"distnn.{part}"
        for part in ("autodiff", "callbacks", "data", "interop", "metrics", "models", "nn", "optim")
    },
)


def __dir__() -> list[str]:
    return __all__
