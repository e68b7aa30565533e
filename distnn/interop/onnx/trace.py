"""Records the ops that a network calls, at several batch sizes and lengths, to show what depends on those."""

import contextlib
import inspect
import math
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import xxhash

import distnn.autodiff
from distnn.autodiff.field import DifferentiableField, ShapeError, no_gradient
from distnn.autodiff.tracing import tracing
from distnn.kernels.memory import Array, Scratch
from distnn.nn.module import Module

_OUR_OPS = os.path.dirname(distnn.autodiff.__file__) + os.sep
_OUR_CODE = os.path.dirname(os.path.dirname(_OUR_OPS)) + os.sep
_LARGE_BATCHES = (4099, 1031, 257, 67, 17)
_PROBE_BYTES = 64 << 20


class Refusal(ValueError):
    """Raised when a network cannot be exported. Its text completes "Cannot export it, as ..."."""


class _ShapeRefusal(Refusal):
    """Raised when the network fails on the shape of a probe."""


@dataclass(frozen=True)
class Value:
    """An input of the network, or a result of an op. `array` is set if it does not depend on the inputs' values."""

    index: int
    shape: tuple[Any, ...]
    dtype: np.dtype
    array: Array | None = field(default=None, compare=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Call(NamedTuple):
    op: str
    place: str
    arguments: tuple[Any, ...]  # All of them, in the order of the op's signature.
    results: tuple[Value, ...]


class Trace(NamedTuple):
    inputs: tuple[Value, ...]
    calls: list[Call]
    outputs: dict[str, Any]


class _GuardedField(DifferentiableField):
    """A field that depends on the inputs. Only an op may read it, or the example's values would enter the graph."""

    def __init__(self, real: DifferentiableField, value: Value, refuse: Callable[[], NoReturn]) -> None:
        self.inputs, self._real, self._value, self._refuse = {}, real, value, refuse

    forward = property(lambda self: self._refuse())
    shape = property(lambda self: self._value.shape)
    dtype = property(lambda self: self._value.dtype)

    def __len__(self) -> int:
        return len(self._real)

    def __repr__(self) -> str:
        return repr(self._real)


class _Recorder:
    """Runs a network and records its ops. Equal arrays are the same object in all of its traces."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._state = {id(array): array for _, array in model._state()}
        self._arrays: dict[tuple[Any, ...], Array] = {}

    def trace(self, inputs: Sequence[Array]) -> Trace:
        self._calls: list[Call] = []
        self._count = 0
        self._constants: dict[int, tuple[Value, DifferentiableField]] = {}  # Holds each, so that its id is not reused.
        self._refusal: Refusal | None = None
        fields = [self._result(DifferentiableField(array), is_guarded=True) for array in inputs]
        with self._model.evaluating(), no_gradient(), tracing(self._call):
            output = self._model(*fields)
        if self._refusal:  # `forward` has caught it.
            raise self._refusal
        outputs = {name: self._recorded(each) for name, each in _named_outputs(output)}
        return Trace(tuple(map(self._recorded, fields)), self._calls, outputs)

    def _call(self, op: Callable[..., Any], args: tuple, options: dict[str, Any]) -> Any:
        bound, guarded = inspect.signature(op).bind(*args, **options), []
        bound.apply_defaults()
        arguments = each_leaf(self._recorded, (*bound.args, *bound.kwargs.values()))

        def unwrapped(leaf: Any) -> Any:
            if isinstance(leaf, _GuardedField):
                guarded.append(leaf)
                return leaf._real
            return leaf

        result = op(*each_leaf(unwrapped, args), **{name: each_leaf(unwrapped, each) for name, each in options.items()})
        fields = [self._result(each, bool(guarded)) for each in (result if isinstance(result, tuple) else [result])]
        self._calls.append(Call(op.__name__, _place(_caller(_OUR_CODE)), arguments, tuple(map(self._recorded, fields))))
        return tuple(fields) if isinstance(result, tuple) else fields[0]

    def _result(self, real: DifferentiableField, is_guarded: bool) -> DifferentiableField:
        self._count += 1
        value = Value(self._count, real.shape, real.dtype, None if is_guarded else self._interned(real.forward))
        if is_guarded:
            return _GuardedField(real, value, self._refuse)
        constant = DifferentiableField(real.forward)
        self._constants[id(constant)] = value, constant
        return constant

    def _recorded(self, leaf: Any) -> Any:
        if isinstance(leaf, _GuardedField):
            return leaf._value
        if id(leaf) in self._constants:
            return self._constants[id(leaf)][0]
        if isinstance(leaf, DifferentiableField | np.ndarray | range):
            return self._interned(np.asarray(leaf))
        return None if isinstance(leaf, Scratch) else leaf

    def _interned(self, array: Array) -> Array:
        if id(array) in self._state:
            return array
        copy = np.array(array, order="C")  # `forward` may go on to write to its own.
        return self._arrays.setdefault((copy.shape, copy.dtype, xxhash.xxh3_128_digest(copy.tobytes())), copy)

    def _refuse(self) -> NoReturn:
        reader = _caller(_OUR_OPS)
        self._refusal = Refusal(
            f"'{reader.name}'{_place(reader)} reads a field's values outside distnn's ops, and so would keep the "
            "example's. Write it with the ops of distnn.autodiff and nn.functional, with `where` in place of `if`"
        )
        raise self._refusal


def each_leaf(change: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `change` to each item of nested tuples, lists and slices."""
    if isinstance(tree, slice):
        return slice(change(tree.start), change(tree.stop), change(tree.step))
    if isinstance(tree, tuple | list):
        leaves = [each_leaf(change, branch) for branch in tree]
        return leaves if isinstance(tree, list) else tuple(leaves)
    return change(tree)


def _named_outputs(output: Any) -> list[tuple[str, Any]]:
    def flat(tree: Any, name: str) -> list[tuple[str, Any]]:
        if isinstance(tree, dict):
            return [pair for key, branch in tree.items() for pair in flat(branch, str(key))]
        if isinstance(tree, tuple | list):
            return [pair for branch in tree for pair in flat(branch, name)]
        if not (tree is None or isinstance(tree, DifferentiableField | np.ndarray)):
            raise Refusal(f"it returns a {type(tree).__name__}, which is not a field")
        return [] if tree is None else [(name, tree)]

    pairs = flat(output, "output")
    if not pairs:
        raise Refusal("it returns no field")
    is_unique = len(dict(pairs)) == len(pairs)
    return pairs if is_unique else [(f"{name}_{place}", each) for place, (name, each) in enumerate(pairs)]


def _caller(outside: str) -> traceback.FrameSummary:
    """Returns the network's innermost frame that is not in the folder `outside`, or else its outermost `forward`."""
    frames = []
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is _Recorder.trace.__code__:
            break
        if frame.f_code.co_filename != __file__ and frame.f_code is not Module.__call__.__code__:
            frames.append((frame.f_code.co_filename, line, frame.f_code.co_name))
    file, line, name = next((each for each in frames if not each[0].startswith(outside)), frames[-1])
    return traceback.FrameSummary(file, line, name, lookup_line=False)


def _place(frame: traceback.FrameSummary) -> str:
    return f" ({os.path.basename(frame.filename)}, line {frame.lineno})"


class Probe(NamedTuple):
    """The sizes of the inputs in one trace."""

    batch: int
    length: int  # 0 if it is fixed.

    def __str__(self) -> str:
        return f"{self.batch} row(s)" + (f" of length {self.length}" if self.length else "")


def trace_probes(model: Module, example: Sequence[Array], rows: int, dynamic_length: bool) -> dict[Probe, Trace]:
    """Traces the model at several sizes, starting with two rows. `example` has the first of the user's `rows`."""
    recorder, length = _Recorder(model), _length(example) if dynamic_length else 0
    traces: dict[Probe, Trace] = {}

    def run(probe: Probe) -> None:
        if probe not in traces:
            try:
                traces[probe] = recorder.trace([_resized(array, probe, length) for array in example])
            except (ShapeError, IndexError) as error:
                raise _ShapeRefusal(f"it fails on {probe}: {str(error).removesuffix('.')}") from error

    for batch in 2, 3, 1, 5:
        run(Probe(batch, length))
    sizes = [_bytes(trace) for trace in traces.values()]
    growth = np.polyfit([probe.batch for probe in traces], sizes, 2)
    large = next((batch for batch in _LARGE_BATCHES if np.polyval(growth, batch) <= _PROBE_BYTES), 5)
    for batch in large, min(rows, large):
        run(Probe(batch, length))
    if dynamic_length:
        run(Probe(2, length - 1))
        run(Probe(3, length - 1))
        for shorter in length - 2, length // 2, length // 3, 3, 2, 1:
            with contextlib.suppress(_ShapeRefusal):  # Too short for a kernel, say.
                run(Probe(2, min(max(shorter, 1), length)))
    return traces


def _length(example: Sequence[Array]) -> int:
    length = next((array.shape[1] for array in example if array.ndim > 1), 0)
    if length < 3:
        raise Refusal("dynamic_length needs an example of shape (rows, length, ...), with a length of 3 or more")
    return length


def _resized(array: Array, probe: Probe, length: int) -> Array:
    rows = array[np.arange(probe.batch) % len(array)]
    if probe.length == length:
        return rows
    if rows.shape[1:2] == (length,):
        rows = rows[:, : probe.length]
    return np.minimum(rows, 1)  # It may hold lengths or positions, which must fit the shorter rows.


def _bytes(trace: Trace) -> int:
    values = [*trace.inputs, *(result for call in trace.calls for result in call.results)]
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in values if value.array is None)
