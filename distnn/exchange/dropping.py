"""How long the driver waits for late tasks when it may go on without them."""

from __future__ import annotations

import math

import numpy as np

from distnn.kernels.selection import kth_largest


class DropRule:
    """Sets a time limit at which about `drop_percentage` of the replicas' gradients are left out.

    Both percentages are fractions of 1. A step never leaves out more than `max_drop_percentage` of the replicas, and
    the limit counts from the moment that the others are in. There is none for the first `warmup + window` steps; from
    then on it is set anew after each `window`, from the delays in that window.
    """

    def __init__(
        self, drop_percentage: float, max_drop_percentage: float = 0.5, window: int = 100, warmup: int = 200
    ) -> None:
        if not 0 <= drop_percentage <= max_drop_percentage < 1:
            raise ValueError(
                f"drop_percentage is {drop_percentage}, but it is a fraction from 0 to max_drop_percentage "
                f"({max_drop_percentage}), which is below 1. For 4%, pass 0.04."
            )
        self.drop_percentage = drop_percentage
        self.max_drop_percentage = max_drop_percentage
        self.limit_s = math.inf
        self._window = window
        self._step = -warmup
        self._delays_ns: list[int] = []
        self._dropped = 0

    def quorum(self, replicas: int) -> int:
        """How many replicas a step must have."""
        return replicas - _floor(self.max_drop_percentage * replicas)

    def observe(self, delays_s: list[float], dropped: int) -> None:
        """Record a step: how long after the quorum each of its replicas came, and how many were left out."""
        self._step += 1
        if self._step <= 0:
            return
        self._delays_ns += [round(1e9 * delay_s) for delay_s in delays_s]
        self._dropped += dropped
        if self._step % self._window == 0:
            times = np.array(self._delays_ns, np.int64)
            unspent = _floor(self.drop_percentage * (len(times) + self._dropped)) - self._dropped
            if unspent > 0:
                self.limit_s = kth_largest(times, 0, len(times) - 1, unspent) / 1e9
            else:
                self.limit_s = 1.01 * max(self.limit_s, 1e-4)  # From 0 it would never grow.
            self._delays_ns, self._dropped = [], 0


def _floor(count: float) -> int:
    return math.floor(count + 1e-9)  # 0.29 * 100 is just under 29.
