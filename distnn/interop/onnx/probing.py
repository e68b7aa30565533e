"""Traces a network at several batch sizes and lengths, to tell what follows from them from what is fixed."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distnn.autodiff.field import ShapeError
from distnn.interop.onnx.recording import Recorder, Refusal, Trace
from distnn.kernels.memory import Array
from distnn.nn.module import Module

_LARGE_BATCHES = (4099, 1031, 257, 67, 17)
_PROBE_BYTES = 64 << 20


class Probe(NamedTuple):
    batch: int
    length: int  # 0 if it is fixed.

    def __str__(self) -> str:
        return f"{self.batch} row(s)" + (f" of length {self.length}" if self.length else "")


def trace_probes(model: Module, example: Sequence[Array], rows: int, dynamic_length: bool) -> dict[Probe, Trace]:
    """The first has two rows of the example's length. `example` is the start of the user's, which had `rows`."""
    recorder, length = Recorder(model), _length(example) if dynamic_length else 0
    traces: dict[Probe, Trace] = {}

    def run(probe: Probe) -> None:
        if probe not in traces:
            try:
                traces[probe] = recorder.trace([_resized(array, probe, length) for array in example])
            except (ShapeError, IndexError) as error:
                raise _Misfit(f"it fails on {probe}: {str(error).removesuffix('.')}") from error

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
            with contextlib.suppress(_Misfit):  # Too short for a kernel, say.
                run(Probe(2, min(max(shorter, 1), length)))
    return traces


class _Misfit(Refusal):
    pass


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
    return np.minimum(rows, 1)  # It may hold lengths or positions, and its values play no part.


def _bytes(trace: Trace) -> int:
    values = [*trace.inputs, *(result for call in trace.calls for result in call.results)]
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in values if value.array is None)
