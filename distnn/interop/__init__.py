"""Models on their way in and out: files, and the requests of a server."""

from distnn.interop.model_file import load, save
from distnn.interop.pretrained import load_weights
from distnn.interop.torch_module import TorchModule

__all__ = ["TorchModule", "load", "load_weights", "save"]
