"""Code that runs on the driver as a fit goes on."""

from distnn.callbacks.callback import Callback
from distnn.callbacks.early_stopping import EarlyStopping
from distnn.callbacks.mlflow import MLflow
from distnn.callbacks.tensorboard import TensorBoard

__all__ = ["Callback", "EarlyStopping", "MLflow", "TensorBoard"]
