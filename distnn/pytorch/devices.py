"""Keeps a task's weights, optimizer state and update on its GPU. Only gradients are copied to the host."""

import functools
import logging
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distnn.kernels.memory import Array
from distnn.optim.optimizer import Updater
from distnn.pytorch.op import TorchParameter

logger = logging.getLogger("distnn")

_ALIGNMENT_BYTES = 16  # Some CUDA kernels refuse a tensor that starts elsewhere.
_TORCH_NAMES = {"absolute": "abs"}


def choose_device(wanted: str) -> str:
    if wanted not in ("auto", "cuda"):
        return wanted
    task = sys.modules["pyspark"].TaskContext.get() if "pyspark" in sys.modules else None
    assigned = task.resources().get("gpu") if task else None
    if wanted == "auto" and not assigned and (task or not torch.cuda.is_available()):
        if task and torch.cuda.device_count():
            _announce_unassigned()
        return "cpu"
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"The TorchModule is to run on a GPU, but PyTorch {torch.__version__} finds none. "
            "Install its CUDA build on the executors, or pass device='cpu'."
        )
    return f"cuda:{gpu_index(assigned.addresses[0]) if assigned else torch.cuda.current_device()}"


def gpu_index(address: str) -> int:
    """Returns CUDA's index for the GPU that Spark assigned. CUDA counts only the GPUs that the process may see.

    An address is an index among those, as in TorchDistributor, unless none of their own names could be one.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    are_names = not any(name.isdigit() and int(name) < len(visible) for name in visible)
    return visible.index(address) if address in visible and (are_names or not address.isdigit()) else int(address)


@functools.cache
def _announce_unassigned() -> None:
    logger.warning(
        "This host has a GPU, but Spark assigned none to the task, and it may be another job's. So the TorchModule "
        "runs on the CPU. To take the GPU all the same, as in local mode, pass device='cuda'."
    )


class DeviceArray(torch.Tensor):
    """A tensor that accepts NumPy's ufuncs, so that the optimizers' update rules run on it unchanged."""

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, dtype: Any = None) -> torch.Tensor:
        # A number stays on the host, as a tensor without axes, which PyTorch passes to any device's kernel.
        tensors = [torch.as_tensor(x) if dtype is None else x.to(getattr(torch, dtype.__name__)) for x in operands]
        return getattr(torch, _TORCH_NAMES.get(function.__name__, function.__name__))(*tensors)


def upload(array: Array, device: str | torch.device) -> DeviceArray:
    return torch.tensor(array, device=device).as_subclass(DeviceArray)


def bind(parameters: Sequence[TorchParameter], flat: DeviceArray) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Makes each parameter's tensor a view of its part of `flat`, or a copy of a part that is not aligned.

    It returns the copies with their parts, to be refreshed after each update.
    """
    pieces = flat.as_subclass(torch.Tensor).split([math.prod(parameter.shape) for parameter in parameters])
    copies = []
    for parameter, piece in zip(parameters, pieces):
        if piece.data_ptr() % _ALIGNMENT_BYTES:
            copies.append((piece.clone(), piece))
            piece = copies[-1][0]
        order = parameter.order or ()
        in_memory = piece.view([parameter.shape[axis] for axis in order])
        parameter.tensor.data = in_memory.permute([order.index(axis) for axis in range(len(order))])
    return copies


def forbid_flattening(module: torch.nn.Module) -> None:
    """Disables `flatten_parameters`, which on a GPU would move a recurrent layer's weights out of the flat buffer."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.RNNBase):
            vars(layer)["flatten_parameters"] = _do_nothing


def _do_nothing() -> None:
    """Replaces a method. It cannot be a lambda, as Spark pickles trained replicas."""


class DeviceUpdater(Updater):
    """Continues from the state of `updater`, but updates the `uploaded` weights instead of the host's."""

    def __init__(self, updater: Updater, uploaded: DeviceArray) -> None:
        vars(self).update(vars(updater))
        self._on_host, self._weights = updater, uploaded
        self._slots: Any = upload(updater._slots, uploaded.device)

    @property
    def state(self) -> dict[str, Array]:
        return self._on_host.state

    def step(self, weights: Array, gradient_sum: Array, *rest: Any) -> float:
        return super().step(self._weights, upload(gradient_sum, self._weights.device), *rest)  # type: ignore[arg-type]

    def download(self, weights: Array) -> None:
        torch.from_numpy(weights).copy_(self._weights)
        torch.from_numpy(self._on_host._slots).copy_(self._slots)
