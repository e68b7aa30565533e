"""Models on their way in and out: files, and the requests of a server."""

from distnn.interop.mlflow_model import log_mlflow_model
from distnn.interop.onnx.export import export_onnx
from distnn.interop.pretrained import load_weights
from distnn.interop.stage import FittedStage
from distnn.interop.stage_format import load_stage
from distnn.interop.torch_module import TorchModule

__all__ = [
    "FittedStage",
    "TorchModule",
    "export_onnx",
    "load_stage",
    "load_weights",
    "log_mlflow_model",
]
