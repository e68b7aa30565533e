"""Moves models in and out of distnn: PyTorch modules, pretrained weights, saved stages, ONNX and MLflow."""

from distnn.formats.pretrained import load_weights
from distnn.interop.mlflow_model import log_mlflow_model
from distnn.interop.onnx.export import export_onnx
from distnn.pytorch.conversion import from_torch
from distnn.pytorch.module import TorchModule
from distnn.recommend.model import FittedRecommender
from distnn.recommend.stage_format import load_recommender
from distnn.tabular.model import FittedStage
from distnn.tabular.stage_format import load_stage

__all__ = [
    "FittedRecommender",
    "FittedStage",
    "TorchModule",
    "export_onnx",
    "from_torch",
    "load_recommender",
    "load_stage",
    "load_weights",
    "log_mlflow_model",
]
