"""The threads that run a task's replicas."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack

from threadpoolctl import threadpool_limits

from distnn.kernels.memory import Pool


class ReplicaError(Exception):
    """Says which replica raised its `__cause__`."""

    def __init__(self, replica: int) -> None:
        super().__init__(replica)
        self.replica = replica


def machine_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _OneBlasThread:
    """The limit is the whole process's, so it must last until the last of several fits has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._restore = ExitStack()

    def acquire(self) -> None:
        with self._lock:
            torch = sys.modules.get("torch")  # It has a count of its own, with which it starts each new thread.
            if not self._holders:
                if torch:
                    self._restore.callback(torch.set_num_threads, torch.get_num_threads())
                self._restore.enter_context(threadpool_limits(1))
            if torch:
                torch.set_num_threads(1)
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._restore.close()


_one_blas_thread = _OneBlasThread()


class Crew:
    """Runs whole replicas on up to `threads` threads, the caller's among them, with BLAS on one thread.

    A replica's bits are then the same on any number of threads. Each thread recycles its own memory.
    """

    def __init__(self, replicas: Sequence[int], threads: int) -> None:
        self.threads = max(1, min(threads, len(replicas)))
        self._lanes = [(replicas[lane :: self.threads], Pool()) for lane in range(self.threads)]
        self._helpers = ThreadPoolExecutor(max(1, self.threads - 1), "distnn-replica")
        self._dismissed = False

    def __enter__(self) -> Crew:
        _one_blas_thread.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._dismissed = True
        try:
            self._helpers.shutdown()
        finally:
            _one_blas_thread.release()

    def run(self, work: Callable[[int], None]) -> None:
        """Calls `work(replica)` for every replica. Raises ReplicaError if one does."""
        others = [self._helpers.submit(self._run_lane, work, *lane) for lane in self._lanes[1:]]
        self._run_lane(work, *self._lanes[0])
        for other in others:
            other.result()

    def check_wanted(self) -> None:
        """Long work calls this, so that a failure or Ctrl-C on the caller's thread need not wait for it."""
        if self._dismissed:
            raise CancelledError

    @staticmethod
    def _run_lane(work: Callable[[int], None], replicas: Sequence[int], pool: Pool) -> None:
        with pool:
            for replica in replicas:
                try:
                    work(replica)
                except Exception as error:
                    raise ReplicaError(replica) from error
