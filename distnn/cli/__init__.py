"""The `distnn` command."""

from distnn.cli.commands import main

__all__ = ["main"]
