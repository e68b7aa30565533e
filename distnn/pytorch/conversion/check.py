"""Compares a converted model with its PyTorch module: outputs, gradients and changed buffers.

Both sides get the same numbers in place of random ones, and dropout's mask is replaced by its mean.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distnn.autodiff.field import DifferentiableField, as_field, no_gradient, write_gradients
from distnn.autodiff.fusion import fusing
from distnn.kernels.memory import FLOAT, Array
from distnn.nn.flat import copy_structure
from distnn.pytorch.conversion.example import Example, Refusal, tensors_in
from distnn.pytorch.converted import ConvertedModule
from distnn.pytorch.graph import OPS, Ops

_TOLERANCE = 1e-3  # Of an array's norm.
_NUDGE, _NUDGES, _MARGIN = 1e-6, 2, 10

Results = dict[str, Array]


def _uniform(shape: Sequence[int]) -> Array:
    return np.asarray(np.random.default_rng(0).random(shape, FLOAT))


def _normal(shape: Sequence[int], seed: int = 0) -> Array:
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, FLOAT))


_STEADY_OPS: Ops = {
    **OPS,
    "uniform": lambda shape: as_field(_uniform(shape)),
    "normal": lambda shape: as_field(_normal(shape)),
    "bernoulli": lambda p: p.detach(),
    "is_training": lambda module: False,
    "always": lambda: False,
}


class _Steady(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        name, result = op.__name__.partition(".")[0].rstrip("_"), op(*args, **options or {})
        if name not in ("bernoulli", "rand", "rand_like", "randn", "randn_like", "uniform", "normal"):
            return result
        given = {each.name: each.default_value for each in op._schema.arguments}
        given |= dict(zip(given, args)) | (options or {})
        if name == "bernoulli":
            return result.copy_(torch.as_tensor(given.get("p", args[0])))
        low, draw = given.get("from", 0), _uniform if name in ("rand", "rand_like", "uniform") else _normal
        spread, center = given.get("std", given.get("to", 1) - low), given.get("mean", low)
        return result.copy_(torch.from_numpy(draw(result.shape)) * spread + center)


def compare(
    model: ConvertedModule, example: Example, batch: list[torch.Tensor], training: bool, gradients: bool
) -> None:
    """Raises Refusal if the two differ on `batch` by more than rounding explains."""
    theirs = of_pytorch(example, batch, training, gradients)
    case = f"in {'training' if training else 'evaluation'} mode, on {' and '.join(str(tuple(x.shape)) for x in batch)}"
    try:
        ours = _of_model(model, batch, training, gradients)
    except (ValueError, TypeError, IndexError) as failure:
        raise Refusal(f"its graph fails {case}: {str(failure).rstrip('.')}") from failure
    errors = _errors(ours, theirs)
    if all(error <= _TOLERANCE for error in errors.values()):
        return
    if any(_errors(of_pytorch(example, batch, training, gradients), theirs).values()):
        raise Refusal(f"two calls {case} differ. It has state outside its buffers, or random numbers that distnn lacks")
    # A deep network magnifies rounding. PyTorch shows by how much, on weights that differ in their last bits.
    moved = [_errors(_nudged(example, batch, training, gradients, seed), theirs) for seed in range(_NUDGES)]
    for name, error in errors.items():
        kind = name.split()[0]
        noise = max(size for each in moved for other, size in each.items() if other.startswith(kind))
        if not error <= max(_TOLERANCE, _MARGIN * noise):
            cause = ". A custom `backward` or a gradient hook does not convert" if kind == "gradient" else ""
            raise Refusal(f"its {name} differs from PyTorch's by {error:.2g} of its size, {case}{cause}")


def of_pytorch(example: Example, batch: list[torch.Tensor], training: bool, gradients: bool) -> Results:
    module = example.module
    with example.in_mode(training), _Steady():
        outputs = tensors_in(example.call([tensor.clone() for tensor in batch]))
        results = {f"output {place}": each for place, each in enumerate(outputs)}
        learning = {name: each for name, each in module.named_parameters() if each.requires_grad and gradients}
        terms = [(y * torch.from_numpy(_normal(y.shape, 1))).sum() for y in outputs if y.requires_grad]
        if learning and terms:
            found = torch.autograd.grad(terms, list(learning.values()), allow_unused=True)
            results |= {
                f"gradient of '{name}'": each.to_dense() for name, each in zip(learning, found) if each is not None
            }
        saved = module.state_dict(keep_vars=True)
        results |= {f"buffer '{name}'": each.clone() for name, each in module.named_buffers() if name in saved}
    return {name: each.detach().numpy() for name, each in results.items()}


def _of_model(model: ConvertedModule, batch: list[torch.Tensor], training: bool, gradients: bool) -> Results:
    model = copy_structure(model).train(training)
    inputs = [tensor.numpy() for tensor in batch]
    with fusing() if gradients else no_gradient(), fusing():
        outputs = tensors_in(model.run(inputs, {}, _STEADY_OPS), DifferentiableField)
        total = sum((y * _normal(y.shape, 1)).sum() for y in outputs if y.needs_gradient)
    results = {f"output {place}": each.forward for place, each in enumerate(outputs)}
    if isinstance(total, DifferentiableField):
        write_gradients(total, [])
    results |= {f"gradient of '{name}'": each.grad for name, each in model.named_parameters() if each.grad is not None}
    return results | {f"buffer '{name}'": array for name, array in model._state()}


def _nudged(example: Example, batch: list[torch.Tensor], training: bool, gradients: bool, seed: int) -> Results:
    before = [(each, each.data) for each in example.module.parameters()]
    try:
        for each, values in before:
            each.data = values * torch.from_numpy(np.asarray(1 + _NUDGE * _normal(values.shape, seed)))
        return of_pytorch(example, batch, training, gradients)
    finally:
        for each, values in before:
            each.data = values


def _errors(ours: Results, theirs: Results) -> dict[str, float]:
    """Returns each array's relative error. A gradient that should be zero is judged by the size of the others."""
    gradients = [each for name, each in theirs.items() if name.startswith("gradient")]
    typical = math.sqrt(sum(_norm(each) ** 2 for each in gradients) / max(sum(each.size for each in gradients), 1))
    errors = {}
    for name, expected in theirs.items():
        found = ours.get(name, np.zeros_like(expected))
        if [size for size in found.shape if size != 1] != [size for size in expected.shape if size != 1]:
            errors[name] = math.inf
            continue
        found, expected = (np.asarray(each, np.result_type(each, FLOAT)).ravel() for each in (found, expected))
        agrees = (found == expected) | (np.isnan(found) & np.isnan(expected))
        floor = typical * math.sqrt(expected.size) if name.startswith("gradient") else 1e-4
        with np.errstate(invalid="ignore"):
            gap = np.linalg.norm(np.where(agrees, 0, found - expected))
        errors[name] = float(gap) / (max(_norm(expected), floor) or 1)
    return errors


def _norm(array: Array) -> float:
    return float(np.linalg.norm(np.nan_to_num(array, posinf=0, neginf=0).astype(np.float64)))
