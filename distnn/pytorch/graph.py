"""A network as a list of calls of distnn's ops, stored as JSON, and the loop that runs it. It needs no PyTorch.

A graph's values are numbered: its inputs, and then each call's results. A call is `[op, arguments, options, count]`,
where `count` is the number of results of an op that returns a tuple, and otherwise null. An argument is a JSON value,
`{"value": number}`, or a slice or tuple as `{"slice": [...]}` or `{"tuple": [...]}`. Model files hold graphs, so an
op's name and arguments must keep their meaning.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distnn import autodiff
from distnn.autodiff.field import DifferentiableField, as_field, recording
from distnn.autodiff.fusion import Deferred, is_fusing, settle
from distnn.autodiff.ops.arithmetic import logical
from distnn.autodiff.ops.recurrent import cell_step
from distnn.kernels.memory import FLOAT
from distnn.nn import functional
from distnn.nn.layers.attention import attention
from distnn.nn.layers.embedding import embedding_bag
from distnn.nn.layers.recurrent import run_layers
from distnn.nn.random import generator

Ops = Mapping[str, Callable[..., Any]]


def _batch_norm(x: Any, mean: Any, variance: Any, *settings: Any) -> DifferentiableField:
    mean, variance = (None if each is None else each.forward for each in (mean, variance))
    return functional.batch_norm(x, mean, variance, *settings)


def _full(shape: Sequence[int], value: Any, dtype: str) -> DifferentiableField:
    return autodiff.expand(DifferentiableField(np.asarray(value, dtype)), shape)


def _assign(owner: Any, name: str, value: DifferentiableField) -> None:
    if not owner.frozen:
        owner.member(name)[...] = value.forward


def _require(holds: bool, text: str) -> None:
    if not holds:
        raise ValueError(f"The model was converted from PyTorch for inputs whose values give {text}.")


_COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
_CONNECTIVES = "bitwise_and", "bitwise_or", "bitwise_xor", "invert"
_ON_NUMBERS = (
    "add",
    "mul",
    "floordiv",
    "truediv",
    "mod",
    "pow",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "and_",
    "or_",
    "not_",
)

OPS: Ops = {
    **{
        name: getattr(package, name) for package in (autodiff, functional) for name in package.__all__ if name.islower()
    },
    **{name: functools.partial(logical, getattr(np, name)) for name in _COMPARISONS + _CONNECTIVES},
    **{f"number.{name}": getattr(operator, name) for name in _ON_NUMBERS},
    **{
        f"number.{each.__name__}": each
        for each in (min, max, abs, float, round, math.floor, math.ceil, math.trunc, math.sqrt)
    },
    "size": lambda x, axis: x.shape[axis],
    "item": lambda x: x.item(),
    "require": _require,
    "arange": lambda start, stop, step, dtype: DifferentiableField(np.arange(start, stop, step).astype(dtype)),
    "full": _full,
    "uniform": lambda shape: as_field(generator().random(shape, FLOAT)),
    "normal": lambda shape: as_field(generator().standard_normal(shape, FLOAT)),
    "bernoulli": lambda p: as_field((generator().random(p.shape, FLOAT) < p.forward).astype(FLOAT)),
    "attention": attention,
    "batch_norm": _batch_norm,
    "embedding_bag": embedding_bag,
    "run_layers": run_layers,
    "cell_step": cell_step,
    # These reach the module, which is a graph's first input. A buffer that a graph assigns to is read as a copy.
    "member": lambda module, name: module.member(name),
    "buffer": lambda module, name, copies: DifferentiableField(np.array(module.member(name), copy=copies or None)),
    "constant": lambda module, place: DifferentiableField(module._constants[place]),
    "scratch": lambda module: module._scratch,
    "assign": _assign,
    "is_training": lambda module: module.training,
    "is_learning": lambda module: module.training and not module.frozen,
    "always": lambda: True,
}


class _Reference(NamedTuple):
    number: int


class _Call(NamedTuple):
    op: str
    arguments: list[Any]
    options: dict[str, Any]
    count: int | None  # type: ignore[assignment]
    references: list[tuple[int, Any]]  # The arguments that hold values, by position.
    last_uses: list[int]


class Graph:
    """Runs `calls` on a number of `inputs`. `outputs` is an argument, which may also be a `{"dict": {...}}`."""

    def __init__(self, inputs: int, calls: Sequence[Any], outputs: Any) -> None:
        self._outputs, self._calls = _decoded(outputs), []
        self._uses = Counter(_numbers_in(self._outputs))
        for op, arguments, options, count in reversed(calls):
            if op not in OPS:
                raise ValueError(f"its graph calls the op {op!r}, which this version lacks. Upgrade distnn")
            arguments, options = _decoded(arguments), {name: _decoded(each) for name, each in options.items()}
            read = list(_numbers_in([arguments, options]))
            references = [(place, each) for place, each in enumerate(arguments) if any(True for _ in _numbers_in(each))]
            last_uses = [number for number in dict.fromkeys(read) if number >= inputs and not self._uses[number]]
            self._calls.append(_Call(op, arguments, options, count, references, last_uses))
            self._uses.update(read)
        self._calls.reverse()

    def run(self, inputs: Sequence[Any], ops: Ops = OPS) -> Any:
        """Returns the outputs. In a training step it releases each field after its last use, as PyTorch frees it."""
        values, uses, releases = list(inputs), self._uses, recording.enabled and is_fusing()
        holders = Counter(map(id, values))  # An op may return the field that it was given.
        for op, template, options, count, references, last_uses in self._calls:
            arguments = template.copy()
            for place, each in references:
                arguments[place] = values[each[0]] if type(each) is _Reference else _resolved(each, values)
            result = ops[op](*arguments, **_resolved(options, values)) if options else ops[op](*arguments)
            del arguments
            for each in (result,) if count is None else result:
                if uses[len(values)] > 1:
                    settle(each)
                holders[id(each)] += 1
                values.append(each)
            for number in last_uses:
                each, values[number] = values[number], None
                holders[id(each)] -= 1
                if releases and not holders[id(each)] and _can_release(each):
                    each.release()
            each = result = None
        return _resolved(self._outputs, values)


def _can_release(value: Any) -> bool:
    return type(value) is DifferentiableField or (isinstance(value, Deferred) and value.compute is None)


def _decoded(argument: Any) -> Any:
    match argument:
        case list():
            return list(map(_decoded, argument))
        case {"value": int(number)}:
            return _Reference(number)
        case {"tuple": list(items)}:
            return tuple(_decoded(items))
        case {"slice": list(items)}:
            return slice(*_decoded(items))
        case {"dict": dict(items)}:
            return {name: _decoded(item) for name, item in items.items()}
    return argument


def _resolved(argument: Any, values: list[Any]) -> Any:
    kind = type(argument)
    if kind is _Reference:
        return values[argument[0]]
    if kind is list or kind is tuple:
        return kind([_resolved(each, values) for each in argument])
    if kind is slice:
        return slice(*_resolved([argument.start, argument.stop, argument.step], values))
    return {name: _resolved(each, values) for name, each in argument.items()} if kind is dict else argument


def _numbers_in(argument: Any) -> Iterator[int]:
    if isinstance(argument, _Reference):
        yield argument.number
    elif isinstance(argument, slice):
        yield from _numbers_in([argument.start, argument.stop, argument.step])
    elif isinstance(argument, list | tuple | dict):
        for each in argument.values() if isinstance(argument, dict) else argument:
            yield from _numbers_in(each)
