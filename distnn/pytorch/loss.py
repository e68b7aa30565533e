"""Adapts a PyTorch loss to distnn's losses, which give a sum and a weight."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from distnn import nn
from distnn.autodiff.field import DifferentiableField, as_field, recording
from distnn.kernels.memory import Array
from distnn.nn.loss import FunctionLoss, row_weights
from distnn.pytorch.op import TorchField, replaced, running_on, to_tensor

_FOR_CLASSES = (torch.nn.CrossEntropyLoss, torch.nn.NLLLoss)
# These losses average over all elements.
_ELEMENTWISE = (
    *(torch.nn.MSELoss, torch.nn.L1Loss, torch.nn.SmoothL1Loss, torch.nn.HuberLoss),
    *(torch.nn.BCELoss, torch.nn.BCEWithLogitsLoss, torch.nn.PoissonNLLLoss, torch.nn.SoftMarginLoss),
)


class TorchLoss(FunctionLoss):
    """Wraps `function(output, *labels)`, which takes tensors and returns each row's loss or the batch's mean."""

    def __init__(self, function: Any) -> None:
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"loss must be an object such as torch.nn.MSELoss(), or a function, but got {function!r}.")
        if isinstance(function, torch.nn.Module) and any(p.requires_grad for p in function.parameters()):
            raise ValueError(
                f"The loss {function!r} has parameters, which no fit would train. Move them to the module."
            )
        self.reduction = getattr(function, "reduction", "mean")
        self.is_stock = type(function) in _FOR_CLASSES + _ELEMENTWISE
        if hasattr(function, "ignore_index"):
            self.ignore_index = function.ignore_index
        self._described = f"torch:{FunctionLoss(function)!r}"
        self.function: Any = copy.deepcopy(function)
        if self.is_stock:
            self._described += repr({k: v for k, v in vars(function).items() if k[0] != "_" and k != "training"})
            self._described += repr([buffer.tolist() for buffer in self.function.buffers()])
            self.function.reduction = "none"

    def forward(self, output: Any, *labels: DifferentiableField) -> DifferentiableField:
        fields: list[Any] = []

        def tensor_of(field: Any) -> torch.Tensor:
            fields.append(field)
            if not isinstance(field, TorchField) or field.graph is not fields[0].graph:
                raise TypeError("A PyTorch loss takes the outputs of a TorchModule. After other layers, use distnn's.")
            return field.tensor.float() if field.tensor.is_floating_point() else field.tensor

        with torch.set_grad_enabled(recording.enabled):
            tensors = replaced(output, DifferentiableField, tensor_of)
            device = fields[0].tensor.device
            targets = [self._as_target(to_tensor(label.forward, device), tensors) for label in labels]
            function = self.function.to(device) if isinstance(self.function, torch.nn.Module) else self.function
            with running_on(device, draws=not self.is_stock):
                return TorchField(function(tensors, *targets), fields[0].graph)

    def total(self, output: Any, *labels: Any, weights: ArrayLike | None = None) -> tuple[DifferentiableField, float]:
        total, weight = super().total(output, *labels, weights=weights)
        if type(self.function) in _FOR_CLASSES and (classes := as_field(labels[0]).forward).shape != output.shape:
            shares = (classes != self.ignore_index).astype(np.float64)
            if self.function.weight is not None:
                shares *= self.function.weight.cpu().numpy()[np.where(shares, classes, 0).astype(np.int64)]
            weight = float((shares if weights is None else shares * row_weights(weights, shares.shape)).sum())
        return total, weight

    def check_labels(self, labels: Array, output_shape: Sequence[int], column: str) -> None:
        super().check_labels(labels, output_shape, column)
        if type(self.function) in _FOR_CLASSES:
            nn.CrossEntropyLoss(ignore_index=self.ignore_index).check_labels(labels, output_shape, column)

    def _as_target(self, label: torch.Tensor, output: Any) -> torch.Tensor:
        """Casts and reshapes labels for a stock loss, which would refuse float classes and broadcast a flat column."""
        if type(self.function) in _FOR_CLASSES and label.shape != output.shape:
            return label.long().reshape(output.shape[:1] + output.shape[2:])
        if self.is_stock:
            if label.numel() != output.numel():
                raise ValueError(f"The output has shape {tuple(output.shape)}, but the labels {tuple(label.shape)}.")
            return label.float().reshape(output.shape)
        return label

    def __repr__(self) -> str:
        return self._described
