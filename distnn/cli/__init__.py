"""The `distnn` command."""

from distnn.cli.main import main

__all__ = ["main"]
