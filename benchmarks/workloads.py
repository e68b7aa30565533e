"""Whole training steps (forward, cross-entropy, backward, SGD with momentum), ours and PyTorch's, and their timing."""

import ctypes
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from distnn import models, nn, optim
from distnn.data.batch import MiniBatch
from distnn.kernels.memory import Pool
from distnn.train.replica import Blueprint

Step = Callable[[], None]
TORCH_MODES = ("eager", "channels_last", "compile")
_LEARNING_RATE, _MOMENTUM = 0.001, 0.9


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    batch_size: int


MODELS = {
    "mlp": Workload(lambda: models.mlp([784, 256, 128, 10]), (1, 28, 28), 64),
    "lenet5": Workload(models.lenet5, (1, 28, 28), 64),
    "resnet20": Workload(models.cifar_resnet, (3, 32, 32), 64),
    "vgg": Workload(models.cifar_vgg, (3, 32, 32), 64),
    "resnet18": Workload(models.resnet18, (3, 224, 224), 16),
    "resnet50": Workload(models.resnet50, (3, 224, 224), 16),
}


def random_batches(batch_size: int, input_shape: tuple[int, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    return [(rng.random((batch_size, *input_shape), np.float32), rng.integers(0, 10, batch_size)) for _ in range(2)]


def random_text(batch_size: int, positions: int, characters: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(map(tuple, np.random.default_rng(0).integers(0, characters, (2, 2, batch_size, positions))))


def our_step(model: nn.Module, batches: list[tuple[np.ndarray, np.ndarray]]) -> Step:
    """The replica and the update that a fit runs."""
    blueprint, weights = Blueprint.of(model)
    replica = blueprint.make_replica(weights, nn.CrossEntropyLoss())
    updater, pool = optim.SGD(_LEARNING_RATE, _MOMENTUM).bind(blueprint.segments), Pool()
    steps = enumerate(itertools.cycle(batches))

    def step() -> None:
        number, (x, y) = next(steps)
        with pool:
            _, weight, used = replica.differentiate(MiniBatch((x,), (y,), None))
        updater.step(weights, replica.gradient, weight, np.array(used), number, sys.maxsize, sys.maxsize)

    return step


def torch_step(model: Any, batches: list[tuple[np.ndarray, np.ndarray]], mode: str) -> Step:
    """One thread, with the fused optimizer. All modes but "eager" get their inputs channels last, for free."""
    import torch

    torch.set_num_threads(1)
    layout = torch.contiguous_format if mode == "eager" or batches[0][0].ndim != 4 else torch.channels_last
    model = model.to(memory_format=layout)
    tensors = itertools.cycle([(torch.tensor(x).to(memory_format=layout), torch.tensor(y)) for x, y in batches])
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE, _MOMENTUM, fused=True)

    def loss(x: Any, y: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(x), y.flatten())

    if mode == "compile":
        torch.compiler.reset()
        loss = torch.compile(loss)

    def step() -> None:
        optimizer.zero_grad()
        loss(*next(tensors)).backward()
        optimizer.step()

    return step


def keep_freed_memory() -> None:
    """Stop glibc from returning memory to the system, which spares PyTorch a page fault for each page it uses."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def median_seconds(steps: Mapping[str, Step], seconds: float, rounds: int = 5) -> dict[str, float]:
    """Each step's median time. They take turns, so that the machine's drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in [*steps.values()] * 2:
        step()
    for _, (name, step) in itertools.product(range(rounds), steps.items()):
        now = perf_counter()
        deadline = now + seconds / rounds
        while now < deadline:
            step()
            began, now = now, perf_counter()
            times[name].append(now - began)
    return {name: statistics.median(samples) for name, samples in times.items()}


def comparison(times: Mapping[str, float]) -> dict[str, float]:
    """Milliseconds for each, and how many times faster "distnn" is than the fastest of the rest."""
    fastest_peer = min(seconds for name, seconds in times.items() if name != "distnn")
    return {**{f"{name}_ms": 1e3 * seconds for name, seconds in times.items()}, "ratio": fastest_peer / times["distnn"]}
