"""Holds a module with the example of its inputs, calls it with a flat list of tensors, and resizes those."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from distnn.pytorch.op import replaced


class Refusal(Exception):
    """Raised when a module cannot be converted. Its text completes "Cannot convert it, as ..."."""


class Example:
    """`tensors` are the example's arrays, and `names` their names in `forward`. Its other values are fixed options."""

    def __init__(self, module: torch.nn.Module, given: Any) -> None:
        self.module, self._is_named = module, isinstance(given, Mapping)
        if not self._is_named:
            values = given if isinstance(given, tuple | list) else [given]
            known = [
                each.name
                for each in inspect.signature(module.forward).parameters.values()
                if each.kind < each.VAR_POSITIONAL
            ]
            given = {
                known[place] if place < len(known) else f"input_{place}": each for place, each in enumerate(values)
            }
        self._given = dict(given)
        self.names = [name for name, each in self._given.items() if isinstance(each, torch.Tensor | np.ndarray)]
        self.tensors = [_as_tensor(self._given[name]) for name in self.names]
        is_plain = [each is None or isinstance(each, int | float | str) for each in self._given.values()]
        if not self.tensors or not self.tensors[0].ndim or len(self.names) + sum(is_plain) < len(is_plain):
            raise TypeError(
                "example must be a batch: a tensor or an array, a tuple of them, or a dict of them by name. "
                f"It holds {', '.join(type(each).__name__ for each in self._given.values()) or 'nothing'}."
            )
        if not all(each.numel() for each in self.tensors):
            raise ValueError(f"The example is empty: its shapes are {[tuple(each.shape) for each in self.tensors]}.")
        self.is_batched = [each.shape[:1] == self.tensors[0].shape[:1] for each in self.tensors]

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Returns the module's output in plain containers. A dict keeps only tensors, and one entry stands for it."""
        given = self._given | dict(zip(self.names, tensors))
        output = self.module(**given) if self._is_named else self.module(*given.values())
        if isinstance(output, Mapping):
            output = {key: each for key, each in output.items() if tensors_in(each)}
            output = next(iter(output.values())) if len(output) == 1 else output
        return replaced(output, torch.Tensor, lambda tensor: tensor)

    def with_rows(self, count: int, jitters: bool = False) -> list[torch.Tensor]:
        """Returns a batch of `count` rows. With `jitters` they differ, even if the example is one row of zeros."""
        rng, batch = np.random.default_rng(count), []
        for tensor, is_batched in zip(self.tensors, self.is_batched):
            rows = tensor[torch.arange(count) % len(tensor)] if is_batched else tensor.clone()
            if jitters and is_batched and rows.is_floating_point():
                rows += torch.from_numpy(rng.random(rows.shape, np.float32)) * 0.1 * (rows.abs().max() or 10)
            elif jitters and is_batched and rows.ndim > 1:
                rows = torch.stack([row.roll(place // len(tensor), -1) for place, row in enumerate(rows)])
            batch.append(rows)
        return batch

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Sets the module's mode for the block. Its modes, its buffers and PyTorch's generator are restored after."""
        layers = [(layer, layer.training, dict(layer._buffers)) for layer in self.module.modules()]
        saved = [(buffer, buffer.detach().clone()) for buffer in self.module.buffers()]
        try:
            with torch.random.fork_rng([]), torch.enable_grad():
                self.module.train(training)
                yield
        finally:
            for layer, mode, buffers in layers:
                layer.training = mode
                layer._buffers.update(buffers)
            for buffer, values in saved:
                buffer.data = values if buffer.shape != values.shape else buffer.data.copy_(values)


def tensors_in(tree: Any, kind: type = torch.Tensor) -> list[Any]:
    found: list[Any] = []
    replaced(tree, kind, found.append)
    return found


def _as_tensor(value: Any) -> torch.Tensor:
    tensor = (
        value.detach().cpu()
        if isinstance(value, torch.Tensor)
        else torch.tensor(np.ascontiguousarray(value)).reshape(value.shape)
    )
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()
