"""The threads that run a task's replicas.

A replica as the step loop knows it, the blueprint that it is made from, and the record that holds a task's.
"""

from __future__ import annotations

import copy
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from distnn.autodiff.field import no_gradient, write_gradients
from distnn.autodiff.ops.indexing import SparseParameter
from distnn.data.batch import MiniBatch
from distnn.data.shards import Shard
from distnn.kernels.memory import Array, Pool
from distnn.kernels.rows import Rows
from distnn.nn.flat import (
    compact,
    copy_structure,
    get_and_clear_consts,
    get_and_clear_weight_bias,
    init_grad_weight_bias,
    put_consts,
    put_weight_bias,
    split_flat,
)
from distnn.nn.layers.spatial import share_convolution
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.pytorch.module import TorchModule


class Replica(Protocol):
    """A copy of the network that reads its task's flat weights. One thread at a time may run it."""

    gradient: Array

    def extra_parameters(self) -> list[Array]:
        """Its own untrained state, uncopied."""

    def differentiate(self, batch: MiniBatch) -> tuple[float, float, Sequence[bool]]:
        """Overwrites `gradient` with that of the summed loss. Gives that sum, its weight and the parameters used."""

    def touched(self) -> list[Rows]:
        """The latest gradient of each sparse table."""

    def evaluate(self, batch: MiniBatch) -> tuple[Array, float, float]:
        """The first output in evaluation mode, the summed loss and its weight."""

    def release(self) -> None:
        """Lets go of all but its structure and its extra parameters."""


class ModuleReplica:
    def __init__(self, skeleton: Module, consts: dict[str, Array], flat_weights: Array, loss: Loss) -> None:
        self.model = share_convolution(copy.deepcopy(skeleton))
        self.model.train()
        weights = split_flat(flat_weights, self.model)
        put_weight_bias(weights, self.model)
        put_consts(self.model, consts)
        self.gradient = init_grad_weight_bias(weights, self.model)
        self._parameters = self.model.parameters()
        self._tables = [parameter for parameter in self._parameters if isinstance(parameter, SparseParameter)]
        self._loss = loss

    def extra_parameters(self) -> list[Array]:
        return self.model.extra_parameters()

    def differentiate(self, batch: MiniBatch) -> tuple[float, float, Sequence[bool]]:
        if not self.model.training:
            self.model.train()
        total, weight = self._loss.total(self.model(*batch.features), *batch.labels, weights=batch.weights)
        return total.forward.item(), weight, write_gradients(total, self._parameters, weight)

    def touched(self) -> list[Rows]:
        return [table.touched for table in self._tables]

    def evaluate(self, batch: MiniBatch) -> tuple[Array, float, float]:
        with no_gradient():
            output = self.infer(batch)
            total, weight = self._loss.total(output, *batch.labels, weights=batch.weights)
        return first_output(output), total.forward.item(), weight

    def infer(self, batch: MiniBatch) -> Any:
        if self.model.training:
            self.model.eval()
        return self.model(*batch.features)

    def release(self) -> None:
        get_and_clear_weight_bias(self.model)
        get_and_clear_consts(self.model)
        self.gradient = self.gradient[:0].copy()


def first_output(output: Any) -> Array:
    """What labels are checked against, and metrics computed from."""
    return np.atleast_1d(np.asarray(first_field(output)))


def first_field(output: Any) -> Any:
    if isinstance(output, dict):
        output = list(output.values())
    return output[0] if isinstance(output, tuple | list) else output


@dataclass(frozen=True)
class Blueprint:
    """A model without its weights, which travel apart."""

    skeleton: Module
    consts: dict[str, Array]

    @classmethod
    def of(cls, model: Module) -> tuple[Blueprint, Array]:
        """The model's blueprint and flat weights. A copy is stripped, so the model is whole at every moment."""
        try:
            skeleton = copy_structure(model)  # `compact` copies the weights.
        except TypeError as error:
            raise TypeError(f"Each replica is a copy of the model, but the model cannot be copied: {error}.") from error
        for module in skeleton.modules():
            module._predict_transform = ()  # The recipe has them.
        weights = compact(skeleton)
        get_and_clear_weight_bias(skeleton)
        return cls(skeleton, get_and_clear_consts(skeleton)), weights

    @property
    def segments(self) -> list[tuple[str, int]]:
        """Each parameter's name and size, in the flat weights' order."""
        return [(name, math.prod(parameter.shape)) for name, parameter in self.skeleton.named_parameters()]

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the sparse tables, which are the last segments."""
        return tuple(parameter.shape[1] for parameter in self.skeleton.parameters() if parameter.sparse)

    def upload(self, weights: Array) -> Any:
        """A copy of the flat weights on the device where this process is to run the model, or None for the CPU."""
        return self.skeleton.upload(weights) if isinstance(self.skeleton, TorchModule) else None

    def make_replica(self, weights: Array, loss: Loss, uploaded: Any = None) -> ModuleReplica:
        replica = ModuleReplica(self.skeleton, self.consts, weights, loss)
        if uploaded is not None and isinstance(replica.model, TorchModule):
            replica.model.run_on(uploaded)
        return replica

    def scoring_replicas(self, indices: Iterable[int], weights: Array, loss: Loss) -> dict[int, ModuleReplica]:
        uploaded = self.upload(weights)
        return {index: self.make_replica(weights, loss, uploaded) for index in indices}


@dataclass
class Cache:
    """One task's replicas, by index, beside the weights that they share and their rows."""

    replicas: dict[int, Replica]
    weights: Array | None = None
    training: dict[int, Shard] = field(default_factory=dict)
    validation: dict[int, Shard] = field(default_factory=dict)

    def released(self) -> Cache:
        """What is worth keeping after training: the replicas' extra parameters, without weights or rows."""
        for replica in self.replicas.values():
            replica.release()
        return Cache(self.replicas)


def load_extras(replica: Replica, extras: Sequence[Array]) -> None:
    for own, given in zip(replica.extra_parameters(), extras, strict=True):
        own[...] = given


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


class ReplicaThreads:
    """Runs whole replicas on up to `threads` threads, the caller's among them, with BLAS on one thread.

    A replica's bits are then the same on any number of threads. Each thread recycles its own memory.
    """

    def __init__(self, replicas: Sequence[int], threads: int) -> None:
        self.threads = max(1, min(threads, len(replicas)))
        self._lanes = [(replicas[lane :: self.threads], Pool()) for lane in range(self.threads)]
        self._helpers = ThreadPoolExecutor(max(1, self.threads - 1), "distnn-replica")
        self._dismissed = False

    def __enter__(self) -> ReplicaThreads:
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
