"""BigDL's rule for how long a step waits for a slow replica."""

import numpy as np

from distnn.kernels.selection import kth_largest

WINDOW_STEPS = 100
WARM_UP_STEPS = 200


class TimeLimit:
    """Sets `seconds` so that about `drop_percentage` of the replicas' batches run past it.

    Every task feeds it the same times, and so holds the same limit. There is none until a window after the warm-up.
    """

    def __init__(self, drop_percentage: float, replicas: int) -> None:
        self.seconds: float | None = None
        self._budget = int(drop_percentage * WINDOW_STEPS * replicas)
        self._times = np.zeros((WINDOW_STEPS, replicas))
        self._dropped = 0
        self._steps = 0

    def observe(self, replica_seconds: np.ndarray, dropped: int) -> None:
        """Takes a step's time on each replica, which is zero on the `dropped` ones."""
        self._times[self._steps % WINDOW_STEPS] = replica_seconds
        self._dropped += dropped
        self._steps += 1
        if self._steps % WINDOW_STEPS == 0:
            if self._steps > WARM_UP_STEPS:
                self._adjust()
            self._dropped = 0

    def _adjust(self) -> None:
        if self._budget > self._dropped:
            times = self._times.reshape(-1)
            self.seconds = float(kth_largest(times, 0, times.size - 1, self._budget - self._dropped)) or None
        elif self.seconds is not None:
            self.seconds *= 1.01
