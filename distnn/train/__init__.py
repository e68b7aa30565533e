"""The step loop, and training without Spark."""

from distnn.train.history import History
from distnn.train.trainer import Trainer

__all__ = ["History", "Trainer"]
