"""Replicas of a model, the blueprint that they are made from, and the threads that run them."""

from __future__ import annotations

import copy
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from distnn.autodiff.field import no_gradient, write_gradients
from distnn.autodiff.fusion import fusing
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
    weight_order,
)
from distnn.nn.layers.spatial import share_convolution
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.pytorch.module import TorchModule


class Replica:
    """A copy of the model that reads its task's flat weights. Only one thread at a time may run it."""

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
        """Returns this replica's untrained arrays, without copying them."""
        return self.model.extra_parameters()

    def load_extras(self, extras: Sequence[Array]) -> None:
        for own, given in zip(self.extra_parameters(), extras, strict=True):
            own[...] = given

    def differentiate(self, batch: MiniBatch) -> tuple[float, float, Sequence[bool]]:
        """Writes the summed loss's gradient to `gradient`. Returns that sum, its weight and the parameters used."""
        if not self.model.training:
            self.model.train()
        with fusing():
            total, weight = self._loss.total(self.model(*batch.features), *batch.labels, weights=batch.weights)
        return total.forward.item(), weight, write_gradients(total, self._parameters, weight)

    def touched(self) -> list[Rows]:
        """Returns the latest gradient of each sparse table."""
        return [table.touched for table in self._tables]

    def evaluate(self, batch: MiniBatch) -> tuple[list[Array], float, float]:
        """Returns the outputs in evaluation mode, the summed loss and its weight."""
        with no_gradient():
            output = self.infer(batch)
            total, weight = self._loss.total(output, *batch.labels, weights=batch.weights)
        return output_arrays(output), total.forward.item(), weight

    def infer(self, batch: MiniBatch) -> Any:
        if self.model.training:
            self.model.eval()
        with fusing():
            return self.model(*batch.features)

    def release(self) -> None:
        """Frees everything but the model's structure and its extra parameters."""
        get_and_clear_weight_bias(self.model)
        get_and_clear_consts(self.model)
        self.gradient = self.gradient[:0].copy()


def first_output(output: Any) -> Array:
    """Returns the output that labels are checked against."""
    return np.atleast_1d(np.asarray(output_fields(output)[0]))


def output_arrays(output: Any) -> list[Any]:
    """Returns the outputs as metrics take them. One that is itself a tuple, such as a state, stays as it is."""
    return [np.atleast_1d(np.asarray(each)) if hasattr(each, "shape") else each for each in output_fields(output)]


def output_fields(output: Any) -> list[Any]:
    return list(
        output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
    )


@dataclass(frozen=True)
class Blueprint:
    """A model without its weights, from which replicas are made. The weights are sent separately."""

    skeleton: Module
    consts: dict[str, Array]

    @classmethod
    def of(cls, model: Module) -> tuple[Blueprint, Array]:
        """Returns the model's blueprint and flat weights. It strips a copy, so the model itself never changes."""
        try:
            skeleton = copy_structure(model)  # `compact` copies the weights.
        except TypeError as error:
            raise TypeError(f"Each replica is a copy of the model, but the model cannot be copied: {error}.") from error
        for module in skeleton.modules():
            module._predict_transform = ()  # The recipe carries the transforms.
        weights = compact(skeleton)
        get_and_clear_weight_bias(skeleton)
        return cls(skeleton, get_and_clear_consts(skeleton)), weights

    @property
    def segments(self) -> list[tuple[str, tuple[int, ...]]]:
        """Each parameter's name and its shape in memory, in the flat weights' order."""
        return [
            (name, tuple(parameter.shape[axis] for axis in parameter.order or weight_order(parameter.ndim)))
            for name, parameter in self.skeleton.named_parameters()
        ]

    @property
    def widths(self) -> tuple[int, ...]:
        """The row widths of the sparse tables, which are the last segments."""
        return tuple(parameter.shape[1] for parameter in self.skeleton.parameters() if parameter.sparse)

    def upload(self, weights: Array) -> Any:
        """Copies the flat weights to the device that is to run the model. Returns None for the CPU."""
        return self.skeleton.upload(weights) if isinstance(self.skeleton, TorchModule) else None

    def make_replica(self, weights: Array, loss: Loss, uploaded: Any = None) -> Replica:
        replica = Replica(self.skeleton, self.consts, weights, loss)
        if uploaded is not None and isinstance(replica.model, TorchModule):
            replica.model.run_on(uploaded)
        return replica

    def scoring_replicas(self, indices: Iterable[int], weights: Array, loss: Loss) -> dict[int, Replica]:
        uploaded = self.upload(weights)
        return {index: self.make_replica(weights, loss, uploaded) for index in indices}


@dataclass
class Cache:
    """One task's replicas by index, with their shared weights and their rows."""

    replicas: dict[int, Replica]
    weights: Array | None = None
    training: dict[int, Shard] = field(default_factory=dict)
    validation: dict[int, Shard] = field(default_factory=dict)

    def released(self) -> Cache:
        """Returns what is kept after training: the replicas' extra parameters, without weights or rows."""
        for replica in self.replicas.values():
            replica.release()
        return Cache(self.replicas)


class ReplicaError(Exception):
    """Names the replica that raised this error's `__cause__`."""

    def __init__(self, replica: int) -> None:
        super().__init__(replica)
        self.replica = replica


def machine_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _OneBlasThread:
    """Limits BLAS to one thread. The limit is process-wide, so it lasts until all concurrent fits have ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._restore = ExitStack()

    def acquire(self) -> None:
        with self._lock:
            torch = sys.modules.get("torch")  # PyTorch has its own limit, which each new thread inherits.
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
    """Runs whole replicas on up to `threads` threads, including the caller's, with BLAS on one thread.

    Results are therefore the same on any number of threads. Each thread has its own memory pool.
    """

    def __init__(self, replicas: Sequence[int], threads: int) -> None:
        self.threads = max(1, min(threads, len(replicas)))
        self._lanes = [(replicas[lane :: self.threads], Pool()) for lane in range(self.threads)]
        self._executor = ThreadPoolExecutor(max(1, self.threads - 1), "distnn-replica")
        self._closed = False

    def __enter__(self) -> ReplicaThreads:
        _one_blas_thread.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        try:
            self._executor.shutdown()
        finally:
            _one_blas_thread.release()

    def run(self, work: Callable[[int], None]) -> None:
        """Calls `work(replica)` for every replica. Raises ReplicaError if one does."""
        others = [self._executor.submit(self._run_lane, work, *lane) for lane in self._lanes[1:]]
        self._run_lane(work, *self._lanes[0])
        for other in others:
            other.result()

    def raise_if_closed(self) -> None:
        """Cancels long work on another thread, so that a failure or Ctrl-C on the caller's need not wait for it."""
        if self._closed:
            raise CancelledError

    @staticmethod
    def _run_lane(work: Callable[[int], None], replicas: Sequence[int], pool: Pool) -> None:
        with pool:
            for replica in replicas:
                try:
                    work(replica)
                except Exception as error:
                    raise ReplicaError(replica) from error
