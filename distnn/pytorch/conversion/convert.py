"""The steps of `from_torch`: capture and translate each mode, copy the weights, and compare the result with PyTorch."""

import contextlib
import json
from typing import Any

import numpy as np
import torch

from distnn.autodiff.field import Parameter
from distnn.autodiff.ops.indexing import SparseParameter
from distnn.kernels.memory import FLOAT, arranged
from distnn.nn.flat import weight_order
from distnn.nn.predicting import names_of_outputs
from distnn.pytorch.conversion.builder import type_name
from distnn.pytorch.conversion.capture import capture, place_of_error
from distnn.pytorch.conversion.check import compare, of_pytorch
from distnn.pytorch.conversion.example import Example, Refusal
from distnn.pytorch.conversion.sizes import Sizes
from distnn.pytorch.conversion.translation import Translation
from distnn.pytorch.converted import ConvertedLayer, ConvertedModule
from distnn.pytorch.graph import OPS

_MODES = {"training": True, "evaluation": False}
_BATCHES = (*range(2, 258), *(2**power + odd for power in range(9, 21) for odd in (0, 1)))


def convert(module: Any, given: Any) -> ConvertedModule:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, but got {module!r:.80}.")
    example = Example(module, given)
    try:
        _check_weights(module)
        jitters = _tries_itself(example)
        try:
            return _converted(example, jitters, every_axis=True)
        except Refusal:  # With fixed sizes, export has less to reason about.
            return _converted(example, jitters, every_axis=False)
    except Refusal as refusal:
        raise ValueError(
            f"Cannot convert {type(module).__name__}, as {refusal}. "
            "distnn.interop.TorchModule(module) trains it as it is, on PyTorch's own ops."
        ) from refusal.__cause__


def _check_weights(module: torch.nn.Module) -> None:
    for name, tensor in module.named_parameters():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"The parameter '{name}' has no shape yet. Run a batch through the module first.")
        if tensor.dtype != torch.float32 or not tensor.is_cpu:
            raise TypeError(f"The parameter '{name}' is {tensor.dtype} on {tensor.device}. Call module.float().cpu().")


def _tries_itself(example: Example) -> bool:
    """Runs the module on three rows. Returns whether they may have noise added, which floats that are ids may not."""
    with contextlib.suppress(Exception):
        if all(
            np.isfinite(each).all() for each in of_pytorch(example, example.with_rows(3, True), False, False).values()
        ):
            return True
    try:
        of_pytorch(example, example.with_rows(3), False, False)
    except Exception as error:
        raise ValueError(
            f"The module itself fails on three rows like the example's{place_of_error(error)}: "
            f"{str(error).rstrip('.')}. The example's first axis must be the batch, of any size."
        ) from error
    return False


def _converted(example: Example, jitters: bool, every_axis: bool) -> ConvertedModule:
    program: dict[str, Any] = {}
    constants, sparse, shapes = [], set(), []  # type: ignore[var-annotated]
    for mode, training in _MODES.items():
        captured = capture(example, training, every_axis)
        translation = Translation(example.module, captured, training, constants)
        if lacking := [op for op, *_ in translation.graph[0] if op not in OPS]:
            raise Refusal(f"distnn lacks the op {lacking[0]}")
        sizes = Sizes(translation.metas, example.names)
        program[mode] = {"graph": translation.graph, "conditions": sizes.conditions}
        sparse |= translation.sparse_tables
        shapes.append(sizes.shapes)
    program["inputs"] = [
        {
            "name": name,
            "dtype": type_name(tensor.dtype),
            "shape": (shape := [a or b for a, b in zip(*pair)]),
            "least": [0 if size or (is_batched and not axis) else 2 for axis, size in enumerate(shape)],
        }
        for name, tensor, is_batched, *pair in zip(example.names, example.tensors, example.is_batched, *shapes)
    ]
    members = _mirrored(example.module, sparse, {})._members

    def build() -> ConvertedModule:
        return ConvertedModule(type(example.module).__name__, members, constants, program)

    _check_state_and_batches(model := build(), example)
    compare(model, example, example.with_rows(2, jitters), training=False, gradients=True)
    compare(model, example, example.with_rows(5, jitters), training=True, gradients=True)
    _compare_if_pytorch_runs(model, example, example.with_rows(1, jitters))
    for axes in _varying_together(example, program["inputs"]):
        batch, before = example.with_rows(2, jitters), json.dumps(program["inputs"])
        length = batch[axes[0][0]].shape[axes[0][1]]
        shorter = (_cropped(batch, axes, size) for size in (length - 1, length // 2))
        if (other := next((each for each in shorter if _takes(model, each)), None)) is not None:
            _compare_if_pytorch_runs(model, example, other)
        for place, axis in axes:
            program["inputs"][place]["least"][axis] = 1
        if not (_takes(build(), single := _cropped(batch, axes, 1)) and _agrees(build(), example, single)):
            program["inputs"] = json.loads(before)
    model = build()
    model.training, model.output_names = example.module.training, names_of_outputs(captured.outputs)
    return model


def _mirrored(module: torch.nn.Module, sparse: set[Any], made: dict[int, Any]) -> ConvertedLayer:
    """Copies the module's tree. What it holds twice is copied once, which keeps weights tied."""
    buffers = {name: each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set}
    members = {}
    for name, member in (module._parameters | buffers | module._modules).items():
        if member is not None:
            if id(member) not in made:
                made[id(member)] = _copied(member, name in buffers, sparse, made)
            members[name] = made[id(member)]
    layer = ConvertedLayer(type(module).__name__, members)
    layer.training = module.training
    if getattr(module, "batch_first", True) is False:
        layer.batch_first = False  # A fit then checks that the model does not take the batch for time.
    return layer


def _copied(member: Any, is_buffer: bool, sparse: set[Any], made: dict[int, Any]) -> Any:
    if isinstance(member, torch.nn.Module):
        return _mirrored(member, sparse, made)
    if is_buffer:
        dtype = type_name(member.dtype)
        return np.array(member.detach().numpy(), dtype)
    memory = arranged(np.empty(member.numel(), FLOAT), member.shape, weight_order(member.ndim))
    parameter = (SparseParameter if member in sparse else Parameter)(memory)
    parameter.data, parameter.requires_grad = member.detach().numpy(), member.requires_grad
    return parameter


def _check_state_and_batches(model: ConvertedModule, example: Example) -> None:
    if other := sorted({name for name, _ in model._state()} ^ example.module.state_dict().keys()):
        raise Refusal(f"its state_dict has other entries than its parameters and buffers, such as '{other[0]}'")
    for rows in _BATCHES:
        shapes = [
            (rows, *x.shape[1:]) if is_batched else tuple(x.shape)
            for x, is_batched in zip(example.tensors, example.is_batched)
        ]
        for training in _MODES.values():
            if (condition := model.unmet_condition(training, tuple(shapes))) is not None:
                raise Refusal(f"what it computes depends on the batch size: its graph holds only for {condition}")


def _varying_together(example: Example, inputs: list[dict[str, Any]]) -> list[list[tuple[int, int]]]:
    """Returns, for each length that may vary, the (input, axis) pairs that have it. Equal lengths count as one."""
    groups: dict[Any, list[tuple[int, int]]] = {}
    for place, (tensor, described) in enumerate(zip(example.tensors, inputs)):
        for axis, size in enumerate(tensor.shape):
            if described["least"][axis] == 2:
                groups.setdefault(size, []).append((place, axis))
    return list(groups.values())


def _cropped(batch: list[torch.Tensor], axes: list[tuple[int, int]], size: int) -> list[torch.Tensor]:
    batch = list(batch)
    for place, axis in axes:
        batch[place] = batch[place].narrow(axis, 0, size).contiguous()
    return batch


def _takes(model: ConvertedModule, batch: list[torch.Tensor]) -> bool:
    return model.unmet_condition(False, tuple(tuple(each.shape) for each in batch)) is None


def _compare_if_pytorch_runs(model: ConvertedModule, example: Example, batch: list[torch.Tensor]) -> bool:
    """PyTorch may fail on a batch of another size: `squeeze()` drops one row, or an index is too large."""
    try:
        compare(model, example, batch, training=False, gradients=False)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    return True


def _agrees(model: ConvertedModule, example: Example, batch: list[torch.Tensor]) -> bool:
    with contextlib.suppress(Refusal):
        return _compare_if_pytorch_runs(model, example, batch)
    return False
