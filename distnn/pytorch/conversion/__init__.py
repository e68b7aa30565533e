"""Converts a PyTorch module to distnn's ops. `convert` lists the steps."""

from typing import Any

from distnn.extras import require
from distnn.nn.module import Module


def from_torch(module: Any, example: Any) -> Module:
    """Returns a distnn `Module` that computes what the `torch.nn.Module` does, from a copy of its weights.

    `example` is one batch for `forward`: a tensor or an array, a tuple of them, or a dict of them by name. The result
    takes any batch size, has the same `state_dict` names, and needs no PyTorch. Its outputs and gradients have been
    compared with PyTorch's. A module that cannot be converted raises ValueError, which names the op and the line.
    """
    require("torch", "torch", "from_torch")
    from distnn.pytorch.conversion.convert import convert

    return convert(module, example)
