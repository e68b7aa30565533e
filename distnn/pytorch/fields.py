"""Tensors as fields. PyTorch's whole graph is one op of ours, so it needs no step loop of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from distnn.autodiff.field import DifferentiableField, GradientPort, Parameter
from distnn.kernels.memory import Array
from distnn.pytorch.module import REENTRANT_FIX
from distnn.pytorch.random import backward_pass

_NOTHING = np.zeros((), np.float32)


class TorchParameter(Parameter):
    """Its value and its flag are the tensor's own. A gradient is a tensor, or None if the tensor was not used."""

    def __init__(self, tensor: torch.nn.Parameter) -> None:
        self.tensor, self.inputs = tensor, {}

    def checked(self, name: str) -> TorchParameter:
        """Follows the tensor's shape and memory format, unless it has been cleared."""
        tensor = self.tensor
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"The parameter '{name}' has no shape yet. Run a batch through the module first.")
        if tensor.dtype != torch.float32:
            raise TypeError(f"The parameter '{name}' is {tensor.dtype}. Call module.float(), and consider autocast.")
        if tensor.numel() or not hasattr(self, "_shape"):
            self._shape = tuple(tensor.shape)
            self.order = tuple(sorted(range(tensor.ndim), key=lambda i: (-tensor.stride()[i], -tensor.shape[i])))
        return self

    @property
    def forward(self) -> Array:
        return self.tensor.detach().cpu().numpy()

    @forward.setter
    def forward(self, array: Array) -> None:
        self.tensor.data, self.tensor.grad = torch.from_numpy(array), None

    @property
    def gradient_consumer(self) -> bool:
        return self.tensor.requires_grad

    @gradient_consumer.setter
    def gradient_consumer(self, learns: bool) -> None:
        self.tensor.requires_grad = learns

    def add_gradients(self, earlier: Any, later: Any) -> Any:
        return earlier if later is None else earlier + later

    def receive(self, gradient: Any) -> None:
        if gradient is None:
            return
        gradient = gradient.to_dense()
        if self._overwrite:
            gradient = torch.from_numpy(self.grad).copy_(gradient)
            super().receive(self.grad)  # type: ignore[arg-type]
        else:
            super().receive(gradient.cpu().numpy())


class TorchField(DifferentiableField):
    """A result of a `Graph`. It leaves its device only if one of our ops reads it."""

    def __init__(self, tensor: torch.Tensor, graph: Graph) -> None:
        self.tensor, self.graph, self.inputs = tensor, graph, {}
        if tensor.requires_grad:
            self.inputs = {"graph": GradientPort(graph, _no_tangent, partial(graph.backward_pass.seed, tensor))}
            self._leads_to_consumer = True

    def __getattr__(self, name: str) -> Array:
        if name != "forward":
            raise AttributeError(name)
        tensor = self.tensor.detach()
        self.forward = (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
        return self.forward

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)


class Graph(DifferentiableField):
    """Stands between the results of a call and its `leaves`, so that one backward pass serves all results."""

    def __init__(self, leaves: Sequence[tuple[DifferentiableField, torch.Tensor]]) -> None:
        self.backward_pass = _BackwardPass([tensor for _, tensor in leaves])
        ports = (
            GradientPort(field, _no_tangent, partial(self.backward_pass.gradient, i, isinstance(field, TorchParameter)))
            for i, (field, _) in enumerate(leaves)
        )
        super().__init__(_NOTHING, **{str(index): port for index, port in enumerate(ports)})


class _BackwardPass:
    def __init__(self, leaves: list[torch.Tensor]) -> None:
        self._leaves = leaves
        self._results: list[torch.Tensor] = []
        self._seeds: list[torch.Tensor] = []
        self._gradients: Sequence[Any] = ()

    def seed(self, result: torch.Tensor, gradient: Array) -> Array:
        self._results.append(result)
        self._seeds.append(to_tensor(gradient, result.device).to(result.dtype))
        return _NOTHING

    def gradient(self, index: int, as_tensor: bool, _: Array) -> Any:
        if not self._gradients:
            try:
                with backward_pass():
                    self._gradients = torch.autograd.grad(self._results, self._leaves, self._seeds, allow_unused=True)
            except RuntimeError as error:
                if "checkpoint" in str(error).lower() and ".grad()" in str(error):
                    raise ValueError(REENTRANT_FIX) from error
                raise
        gradient = self._gradients[index]
        if as_tensor:
            return gradient
        return (torch.zeros_like(self._leaves[index]) if gradient is None else gradient).cpu().numpy()


def to_tensor(array: Array, device: str | torch.device) -> torch.Tensor:
    """A copy in PyTorch's own memory, since the bits of its matrix products depend on how their inputs are aligned."""
    return torch.tensor(np.asarray(array, order="C"), device=device)


def _no_tangent(_: Array) -> NoReturn:
    raise NotImplementedError("total_derivative does not reach through a TorchModule. Use torch.func.jvp.")
