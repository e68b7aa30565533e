"""A task's clocks. Nothing that they measure changes a bit of the result."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter

from distnn.exchange import Total

PHASES = ("data_s", "compute_s", "exchange_s", "waiting_s")

REFRESH_S = 0.25  # How often a fit says how far it has come.
MIN_SNAPSHOT_GAP_S = 1.0
SNAPSHOT_SHARE = 0.02


class Stopwatch:
    """Splits a task's wall time into `PHASES`."""

    def __init__(self, replicas: Iterable[int]) -> None:
        self._replicas = list(replicas)
        self.restart()

    def restart(self) -> None:
        self._began = perf_counter()
        self._data_s = dict.fromkeys(self._replicas, 0.0)  # By replica, so that threads share no counter.
        self._compute_s = dict.fromkeys(self._replicas, 0.0)
        self._exchange_s = self._waiting_s = 0.0

    def add_replica(self, replica: int, data_s: float, compute_s: float) -> None:
        self._data_s[replica] += data_s
        self._compute_s[replica] += compute_s

    def add_sum(self, total: Total) -> None:
        self._exchange_s += total.exchange_s
        self._waiting_s += total.wait_s

    def add_pause(self, seconds: float) -> None:
        self._waiting_s += seconds

    def read(self) -> dict[str, float]:
        """The seconds since the last reading, by phase."""
        working_s = max(perf_counter() - self._began - self._exchange_s - self._waiting_s, 0.0)
        data_s, compute_s = sum(self._data_s.values()), sum(self._compute_s.values())
        data_s *= min(1.0, working_s / ((data_s + compute_s) or 1.0))  # Threads overlap.
        seconds = dict(zip(PHASES, (data_s, working_s - data_s, self._exchange_s, self._waiting_s)))
        self.restart()
        return seconds


class SnapshotTimer:
    """Spaces snapshots by what they cost, so that they take `SNAPSHOT_SHARE` of the time at most."""

    def __init__(self) -> None:
        self.latest_s = 0.0
        self._cost_s = math.inf
        self._due_at = perf_counter() + MIN_SNAPSHOT_GAP_S

    def is_due(self) -> bool:
        return perf_counter() >= self._due_at

    @contextmanager
    def taking(self) -> Iterator[None]:
        began = perf_counter()
        yield
        self.latest_s = perf_counter() - began
        self._cost_s = min(self.latest_s, 2 * self._cost_s)  # One hiccup must not put the next one off for minutes.
        self._due_at = perf_counter() + max(MIN_SNAPSHOT_GAP_S, self._cost_s / SNAPSHOT_SHARE)
