"""Models on their way in and out: files, and the requests of a server."""

from distnn.interop.model_file import load, save

__all__ = ["load", "save"]
