"""Merges the traces of a network into one that holds at any size. What differs between them becomes a formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any

import numpy as np

from distnn.interop.onnx.trace import Call, Probe, Refusal, Trace, Value
from distnn.kernels.memory import Array


@dataclass(frozen=True)
class Size:
    """A number that varies. `terms` are the factors of 1, batch, length and batch * length, if those explain it."""

    terms: tuple[float, ...] | None


BATCH, LENGTH = Size((0, 1, 0, 0)), Size((0, 0, 1, 0))


@dataclass(frozen=True, eq=False)
class DynamicArray:
    """An array of varying shape: `first`, plus along each axis in `steps` its index times that step.

    Along the axes in `cut`, it is instead the leading part of `first`.
    """

    shape: tuple[int | Size, ...]
    first: Array
    steps: dict[int, Array]
    cut: tuple[int, ...]

    dtype = property(lambda self: self.first.dtype)
    ndim = property(lambda self: self.first.ndim)


class _Differs(Exception):
    """Raised when the traces differ in a way that no formula explains."""


def generalize(traces: dict[Probe, Trace]) -> Trace:
    """Returns one trace for all sizes. Calls that depend on neither the inputs nor their sizes become arrays."""
    merger, first = _Merger(list(traces)), next(iter(traces.values()))
    _check_same_ops(traces)
    inputs = tuple(map(merger.value, zip(*(trace.inputs for trace in traces.values()))))
    calls = []
    for versions in zip(*(trace.calls for trace in traces.values())):
        call = versions[0]
        if all(result.array is not None for result in call.results):
            by_result = list(zip(*(version.results for version in versions)))
            if all(each.array is results[0].array for results in by_result for each in results):
                merger.values |= {result.index: result.array for result in call.results}
                continue
        try:
            arguments = merger.merge([version.arguments for version in versions])
            results = tuple(map(merger.value, zip(*(version.results for version in versions))))
        except _Differs as error:
            raise Refusal(f"'{call.op}'{call.place} is given {error}") from None
        calls.append(Call(call.op, call.place, arguments, results))
    try:
        outputs = merger.merge([tuple(trace.outputs.values()) for trace in traces.values()])
    except _Differs as error:
        raise Refusal(f"it returns {error}") from None
    return Trace(inputs, calls, dict(zip(first.outputs, outputs)))


def _check_same_ops(traces: dict[Probe, Trace]) -> None:
    (probe, first), *others = traces.items()
    for other_probe, other in others:
        for one, another in zip_longest(first.calls, other.calls):
            if one is None or another is None or one.op != another.op:
                call = one or another
                raise Refusal(
                    f"it calls other ops for {probe} than for {other_probe}, from '{call.op}'{call.place} on. "
                    "A graph has no loop or branch on a size"
                )


class _Merger:
    """Merges values across traces. Each method takes the versions of one value, one for each probe."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self.values: dict[int, Any] = {}
        self._terms = np.array([(1, batch, length, batch * length) for batch, length in probes], np.float64)

    def value(self, versions: Sequence[Value]) -> Value:
        first = versions[0]
        if any((each.ndim, each.dtype) != (first.ndim, first.dtype) for each in versions):
            # `squeeze()` drops a batch of one row too. The graph keeps it, as `predict` does.
            if any(each.ndim > first.ndim or each.dtype != first.dtype for each in versions):
                raise _Differs("an input for which its result's rank or type depends on a size")
            shape: tuple[Any, ...] = (Size(None),) * first.ndim
        else:
            shape = self._shape(versions)
        self.values[first.index] = Value(first.index, shape, first.dtype)
        return self.values[first.index]

    def merge(self, versions: Sequence[Any]) -> Any:
        first = versions[0]
        if any(type(each) is not type(first) for each in versions):
            raise _Differs("an argument whose type depends on a size")
        if isinstance(first, Value):
            if any(each.index != first.index for each in versions):
                raise _Differs("a field that is chosen by a size. A graph has no branch on a size")
            return self.values[first.index]
        if isinstance(first, slice):
            return slice(*self.merge([(each.start, each.stop, each.step) for each in versions]))
        if isinstance(first, tuple | list):
            if all(len(each) == len(first) for each in versions):
                return type(first)(map(self.merge, zip(*versions)))
            if isinstance(first, tuple):
                raise _Differs("a number of arguments that depends on a size")
            return self._array([np.asarray(each) for each in versions])
        if all(each is first for each in versions):
            return first
        if isinstance(first, np.ndarray):
            return self._array(versions)
        if isinstance(first, Real) and not isinstance(first, bool):
            return self._number(versions)
        if any(each != first for each in versions):
            raise _Differs(f"a setting, {first!r}, that depends on a size")
        return first

    def _number(self, versions: Sequence[Any]) -> Any:
        if np.array_equal(versions, [versions[0]] * len(versions), equal_nan=True):
            return versions[0]
        terms = np.linalg.lstsq(self._terms, np.array(versions, np.float64), rcond=None)[0]
        terms = terms.round(0 if isinstance(versions[0], Integral) else 9)
        return Size(tuple(terms.tolist()) if np.allclose(self._terms @ terms, versions, 1e-9, 0) else None)

    def _shape(self, versions: Sequence[Any]) -> tuple[int | Size, ...]:
        return tuple(map(self._number, zip(*(each.shape for each in versions))))

    def _array(self, versions: Sequence[Array]) -> Size | DynamicArray:
        if all(each.ndim == versions[0].ndim and each.dtype.kind in "fiub" for each in versions):
            if versions[0].ndim == 0:
                return self._number([each.item() for each in versions])
            shape, largest = self._shape(versions), max(versions, key=np.size)
            varying = {axis: size for axis, size in enumerate(shape) if isinstance(size, Size)}
            # Only a length has a limit, the example's, up to which an array can be stored.
            by_length = tuple(axis for axis, size in varying.items() if size.terms and not any(size.terms[1::2]))
            for cut in (), by_length:
                dynamic = _dynamic_array(largest, shape, [axis for axis in varying if axis not in cut], cut)
                if all(np.array_equal(_evaluate(dynamic, each.shape), each, equal_nan=True) for each in versions):
                    return dynamic
        raise _Differs(
            "an array that is random, or that depends on a size and is neither a repetition, like np.zeros, nor a "
            "count, like np.arange"
        )


def _dynamic_array(array: Array, shape: tuple[int | Size, ...], axes: list[int], cut: tuple[int, ...]) -> DynamicArray:
    def corner(second_along: int | None) -> Array:
        parts = {axis: slice(1, 2) if axis == second_along else slice(1) for axis in axes}
        return array[tuple(parts.get(axis, slice(None)) for axis in range(array.ndim))]

    first = corner(None)
    rising = [axis for axis in axes if array.shape[axis] > 1 and array.dtype.kind != "b"]
    return DynamicArray(
        shape, first, {axis: corner(axis) - first for axis in rising if (corner(axis) != first).any()}, cut
    )


def _evaluate(dynamic: DynamicArray, shape: tuple[int, ...]) -> Array:
    array = dynamic.first
    for axis, step in dynamic.steps.items():
        array = array + step * np.indices(shape, array.dtype, sparse=True)[axis]
    array = array[tuple(slice(size if axis in dynamic.cut else None) for axis, size in enumerate(shape))]
    return np.broadcast_to(array, shape) if all(own in (1, size) for own, size in zip(array.shape, shape)) else array
