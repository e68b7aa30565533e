"""The interface through which a task sums gradients, and the sum that stays within one process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distnn.exchange.tree import Adder, Touched, merge, subtrees
from distnn.kernels.bfloat16 import expand

Arrays = Sequence[np.ndarray]
_S = TypeVar("_S", bound="Sum")


@dataclass(frozen=True)
class SumSpec:
    """The shapes and settings that all tasks of a sum agree on.

    Each replica contributes a float32 gradient of `size` and a tally: `tally_size` float64 numbers, such as its loss
    and its row count, that are summed alongside. `widths` holds the row width of each sparse table. With
    `compression="bf16"`, the gradient that a task sends and the total are each rounded once, so results depend on which
    task hosts which replicas. Tallies and sparse rows are never rounded. `frozen` lists the (start, stop) spans of the
    gradient that are always zero, in order. They are neither added nor sent.
    """

    replicas: int
    size: int
    tally_size: int
    compression: str | None = None
    timeout_s: float = 120.0
    widths: tuple[int, ...] = ()
    frozen: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        if self.compression not in (None, "bf16"):
            raise ValueError(f"compression is {self.compression!r}, but it must be None or 'bf16'.")

    @property
    def wire_dtype(self) -> type:
        return np.uint16 if self.compression else np.float32

    @cached_property
    def sent_size(self) -> int:
        return self.size - sum(stop - start for start, stop in self.frozen)

    def sent_spans(self) -> list[tuple[slice, slice]]:
        """Returns each span that is sent, with its place among the others."""
        ends = [0, *(end for span in self.frozen for end in span), self.size]
        spans = [slice(start, stop) for start, stop in zip(ends[::2], ends[1::2]) if stop > start]
        places = list(accumulate((span.stop - span.start for span in spans), initial=0))
        return list(zip(spans, map(slice, places, places[1:])))

    def header(self, fields: int, nodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a float64 header, with views of the subtrees' tallies and row counts that follow its `fields`."""
        end = fields + nodes * self.tally_size
        header = np.zeros(end + nodes * len(self.widths))
        return header, header[fields:end].reshape(nodes, self.tally_size), header[end:]

    def check_cover(self, hosted: Iterable[Sequence[int]]) -> None:
        ids = sorted(replica for replicas in hosted for replica in replicas)
        if ids != list(range(self.replicas)):
            raise ValueError(f"The tasks host replicas {ids}, but each of 0 to {self.replicas - 1} must be there once.")


class Total(NamedTuple):
    """One step's sums over all replicas. The arrays are read-only, and valid until the next gradients are computed."""

    gradient: np.ndarray
    tally: np.ndarray
    wait_s: float  # This task's time in the sum before the slowest task arrived.
    exchange_s: float  # The rest of its time in the sum.
    last: int  # The task that worked longest since the previous sum.
    last_s: float  # How long that task worked.
    dropped: int = 0  # How many replicas were left out for being late.
    touched: Touched = ()


class Sum(ABC):
    """One task's end of a sum. Every task calls `add` once a step, and all get the same bits.

    If a task dies, is silent for `timeout_s` or closes its end, `add` raises ChannelError and the sum cannot be used
    again.
    """

    behind = False  # Whether the next total was made without this task, which must then call `skip`.

    def __init__(self, spec: SumSpec, hosted: Sequence[int]) -> None:
        self.spec = spec
        self.hosted = [int(replica) for replica in hosted]
        if not self.hosted or self.hosted != sorted(set(self.hosted) & set(range(spec.replicas))):
            raise ValueError(f"A task must host ascending replica ids below {spec.replicas}, not {self.hosted}.")
        self._subtrees = subtrees(self.hosted, spec.replicas)
        self._adders = []
        start = 0
        for subtree in self._subtrees:
            self._adders.append((slice(start, start + len(subtree)), Adder(subtree), Adder(subtree, np.float64)))
            start += len(subtree)
        self._expanded = np.empty(spec.sent_size, np.float32)
        self._spans = spec.sent_spans()
        self._packed = np.empty((len(self.hosted) if len(self._spans) > 1 else 0, spec.sent_size), np.float32)
        self._unpacked = np.zeros(spec.size if spec.frozen else 0, np.float32)
        self._left_at = perf_counter()  # When the previous sum returned.
        self._busy_s = 0.0  # How long the task worked between that sum and this one.

    def add(self, gradients: Arrays, tallies: Arrays, touched: Sequence[Touched] = ()) -> Total:
        """Returns the total, given each hosted replica's gradient, tally and sparse rows, which stay unchanged."""
        self._busy_s = perf_counter() - self._left_at
        self._check("gradient", gradients, self.spec.size, np.float32)
        self._check("tally", tallies, self.spec.tally_size, np.float64)
        merged = [merge(self.hosted[own], touched[own]) for own, _, _ in self._adders] if self.spec.widths else []
        return self._exchange(self._without_frozen(gradients) if self.spec.frozen else gradients, tallies, merged)

    def skip(self) -> Total:
        """Returns the next total without contributing to it. Only a task that is `behind` may call this."""
        raise ValueError("Only a task that is behind may skip a step.")

    def close(self) -> None:  # noqa: B027
        """Leaves the sum, which wakes this task and all that wait for it. Any thread may call this."""

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _exchange(self, gradients: Arrays, tallies: Arrays, touched: list[Touched]) -> Total:
        """Adds this task's part to those of the others. `touched` has an entry for each subtree, or is empty."""

    def _finish(
        self, gradient: np.ndarray, tally: np.ndarray, last: int, last_s: float, dropped: int, touched: Touched
    ) -> Total:
        """Returns the `Total`, with the gradient in float32 and this task's times."""
        if self.spec.compression:
            gradient = expand(gradient, self._expanded)
        if self.spec.frozen:
            for span, place in self._spans:
                self._unpacked[span] = gradient[place]
            gradient = self._unpacked
        # All tasks leave a sum together, so the gap between their working times is the wait, even if clocks disagree.
        entered_at, self._left_at = self._left_at + self._busy_s, perf_counter()
        spent_s = self._left_at - entered_at
        wait_s = min(max(last_s - self._busy_s, 0.0), spent_s)
        return Total(gradient, tally, wait_s, spent_s - wait_s, last, last_s, dropped, touched)

    def _without_frozen(self, gradients: Arrays) -> Arrays:
        if len(self._spans) <= 1:
            return [gradient[self._spans[0][0] if self._spans else slice(0)] for gradient in gradients]
        for packed, gradient in zip(self._packed, gradients):
            for span, place in self._spans:
                packed[place] = gradient[span]
        return list(self._packed)

    def _add_subtrees(self, gradients: Arrays, rows: Arrays) -> list[np.ndarray]:
        """Sums each hosted subtree into its row. A single uncompressed gradient is returned as it is, uncopied."""
        return [
            gradients[own.start]
            if own.stop - own.start == 1 and not self.spec.compression
            else adder.add(gradients[own], row)
            for (own, adder, _), row in zip(self._adders, rows)
        ]

    def _add_tallies(self, tallies: Arrays, rows: Arrays) -> None:
        for (own, _, adder), row in zip(self._adders, rows):
            if own.stop - own.start == 1:
                row[:] = tallies[own.start]
            else:
                adder.add(tallies[own], row)

    def _check(self, what: str, arrays: Arrays, size: int, dtype: Any) -> None:
        if len(arrays) != len(self.hosted):
            raise ValueError(f"Expected a {what} for each of {len(self.hosted)} replicas, but got {len(arrays)}.")
        for array in arrays:
            if array.shape != (size,) or array.dtype != dtype or not array.flags.c_contiguous:
                raise ValueError(
                    f"A {what} must be contiguous {dtype.__name__} of shape ({size},), not {array.dtype} {array.shape}."
                )


class LocalSum(Sum):
    """The sum within a process that hosts every replica. It gives the same bits as any other sum with one task."""

    def __init__(self, spec: SumSpec) -> None:
        super().__init__(spec, range(spec.replicas))
        self._rows: list[np.ndarray] = [np.empty(spec.sent_size, spec.wire_dtype)]

    def _exchange(self, gradients: Arrays, tallies: Arrays, touched: list[Touched]) -> Total:
        tally = np.empty(self.spec.tally_size)
        self._add_tallies(tallies, [tally])
        (total,) = self._add_subtrees(gradients, self._rows)
        return self._finish(total, tally, 0, self._busy_s, 0, touched[0] if touched else ())
