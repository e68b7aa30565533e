"""Callbacks, which run on the driver at the start and end of a fit, and after each epoch."""

from distnn.callbacks.callback import Callback
from distnn.callbacks.early_stopping import EarlyStopping
from distnn.callbacks.mlflow import MLflow
from distnn.callbacks.tensorboard import TensorBoard

__all__ = ["Callback", "EarlyStopping", "MLflow", "TensorBoard"]
