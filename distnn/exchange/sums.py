"""What every sum has in common, and the one that stays within a process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distnn.exchange.tree import Adder, Touched, merge, subtrees
from distnn.kernels.bfloat16 import expand

_S = TypeVar("_S", bound="Sum")


@dataclass(frozen=True)
class SumSpec:
    """What all members of a sum agree on.

    Each of `replicas` hands in a float32 gradient of `size` and a float64 tally of `tally_size`. With
    `compression="bf16"`, what a task sends and the total are each rounded once, so the bits then depend on which
    task hosts which replicas. Tallies are never rounded, nor are sparse tables' rows, of these `widths`.
    """

    replicas: int
    size: int
    tally_size: int
    compression: str | None = None
    timeout_s: float = 120.0
    widths: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.compression not in (None, "bf16"):
            raise ValueError(f"compression is {self.compression!r}, but it must be None or 'bf16'.")

    @property
    def header_size(self) -> int:
        return self.tally_size + len(self.widths)

    @property
    def wire_dtype(self) -> type:
        return np.uint16 if self.compression else np.float32

    def split(self, header: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """Views of a float64 header of `nodes * header_size`: each subtree's tally, and their tables' row counts."""
        return header[: nodes * self.tally_size].reshape(nodes, self.tally_size), header[nodes * self.tally_size :]

    def check_cover(self, hosted: Iterable[Sequence[int]]) -> None:
        ids = sorted(replica for replicas in hosted for replica in replicas)
        if ids != list(range(self.replicas)):
            raise ValueError(f"The tasks host replicas {ids}, but each of 0 to {self.replicas - 1} must be there once.")


class Total(NamedTuple):
    """A step's sums over all replicas. The arrays are for reading, until the next step's gradients are computed."""

    gradient: np.ndarray
    tally: np.ndarray
    wait_s: float  # This task's time in the sum before the last task came.
    exchange_s: float  # The rest of its time there.
    last: int  # The task that worked longest since the sum before,
    last_s: float  # and for how long.
    dropped: int = 0  # Replicas that were left out for being late.
    touched: Touched = ()


class Sum(ABC):
    """One task's end of a sum. Every task calls `add` once a step, and all get the same bits.

    If a member dies, is silent for `timeout_s` or closes its end, `add` raises ChannelError and the sum is spent.
    """

    behind = False  # Whether the next total was made without this task, which should then `skip`.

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
        self._left_at = perf_counter()

    def add(
        self, gradients: Sequence[np.ndarray], tallies: Sequence[np.ndarray], touched: Sequence[Touched] = ()
    ) -> Total:
        """Hand in a gradient, a tally and any sparse tables' rows for each hosted replica. They are not changed."""
        entered_at = perf_counter()
        self._check("gradient", gradients, self.spec.size, np.float32)
        self._check("tally", tallies, self.spec.tally_size, np.float64)
        merged = [merge(self.hosted[own], touched[own]) for own, _, _ in self._adders] if self.spec.widths else []
        return self._timed(entered_at, self._exchange(gradients, tallies, merged, entered_at - self._left_at))

    def skip(self) -> Total:
        """Take the next total without handing anything in. Only for a task that is `behind`."""
        raise ValueError("Only a task that is behind may skip a step.")

    def close(self) -> None:  # noqa: B027
        """Leave the sum. Any thread may call it, and it wakes this task and all who wait for this task."""

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _exchange(
        self, gradients: Sequence[np.ndarray], tallies: Sequence[np.ndarray], touched: list[Touched], busy_s: float
    ) -> tuple:
        """The fields of a Total, without `wait_s` and `exchange_s`. `touched` is by subtree, or empty."""

    def _timed(self, entered_at: float, fields: tuple) -> Total:
        # All tasks leave a sum together, so the gap between their working times is the wait, on any clocks.
        gradient, tally, last, last_s, dropped, touched = fields
        busy_s, self._left_at = entered_at - self._left_at, perf_counter()
        spent_s = self._left_at - entered_at
        wait_s = min(max(last_s - busy_s, 0.0), spent_s)
        return Total(gradient, tally, wait_s, spent_s - wait_s, last, last_s, dropped, touched)

    def _add_subtrees(self, gradients: Sequence[np.ndarray], rows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The sum of each subtree, as it travels: in its row, or the gradient itself where that is all there is."""
        return [
            gradients[own.start]
            if own.stop - own.start == 1 and not self.spec.compression
            else adder.add(gradients[own], row)
            for (own, adder, _), row in zip(self._adders, rows)
        ]

    def _add_tallies(self, tallies: Sequence[np.ndarray], rows: Sequence[np.ndarray]) -> None:
        for (own, _, adder), row in zip(self._adders, rows):
            if own.stop - own.start == 1:
                row[:] = tallies[own.start]
            else:
                adder.add(tallies[own], row)

    def _check(self, what: str, arrays: Sequence[np.ndarray], size: int, dtype: Any) -> None:
        if len(arrays) != len(self.hosted):
            raise ValueError(f"Expected a {what} for each of {len(self.hosted)} replicas, but got {len(arrays)}.")
        for array in arrays:
            if array.shape != (size,) or array.dtype != dtype or not array.flags.c_contiguous:
                raise ValueError(
                    f"A {what} must be contiguous {dtype.__name__} of shape ({size},), not {array.dtype} {array.shape}."
                )


class LocalSum(Sum):
    """The sum of a process that hosts every replica. It has the bits of any other sum with one task."""

    def __init__(self, spec: SumSpec) -> None:
        super().__init__(spec, range(spec.replicas))
        self._rows: list[np.ndarray] = [np.empty(spec.size, spec.wire_dtype)]
        self._expanded = np.empty(spec.size, np.float32)

    def _exchange(
        self, gradients: Sequence[np.ndarray], tallies: Sequence[np.ndarray], touched: list[Touched], busy_s: float
    ) -> tuple:
        tally = np.empty(self.spec.tally_size)
        self._add_tallies(tallies, [tally])
        (total,) = self._add_subtrees(gradients, self._rows)
        gradient = expand(total, self._expanded) if self.spec.compression else total
        return gradient, tally, 0, busy_s, 0, touched[0] if touched else ()
