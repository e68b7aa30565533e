"""Whole training steps (forward, loss, backward, SGD with momentum), ours and PyTorch's, and their timing."""

import ctypes
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from distnn import autodiff, models, nn, optim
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


class TabM(nn.Module):
    """TabM's "mini" ensemble on ramp embeddings, written from general ops as a user would port it from PyTorch.

    A row has its numbers, from 0 to 1, and then the ids of its categories. The output is (rows, classes, members).
    """

    def __init__(self, numbers: int, categories: int, values: int, members: int, classes: int) -> None:
        super().__init__()
        width, normal = 8 * (numbers + categories), np.random.default_rng(0).standard_normal
        self.ramps = autodiff.parameter(normal((numbers, 32, 8)) / 32)
        self.slopes = autodiff.parameter(normal((numbers, 8)))
        self.embedding = nn.Embedding(values, 8)
        self.scales = autodiff.parameter(normal((members, width)))
        self.layers = nn.Sequential()
        for inputs in width, 128, 128:
            self.layers.extend([nn.Linear(inputs, 128), nn.ReLU()])
        self.heads = autodiff.parameter(normal((members, 128, classes)) / 128)
        self.biases = autodiff.parameter(np.zeros((members, 1, classes)))

    def forward(self, rows: autodiff.DifferentiableField) -> autodiff.DifferentiableField:
        numbers, ids = rows[:, : len(self.ramps)].unsqueeze(2), rows[:, len(self.ramps) :]
        heights = (numbers * 32 - np.arange(32.0)).clamp(0, 1)
        embedded = (heights.transpose(0, 1) @ self.ramps).transpose(0, 1) + numbers * self.slopes
        x = autodiff.cat([embedded.flatten(1), self.embedding(ids).flatten(1)], 1)
        hidden = self.layers(x.unsqueeze(1) * self.scales)
        return (hidden.transpose(0, 1) @ self.heads + self.biases).permute(1, 2, 0)


def random_table(
    batch_size: int, numbers: int, categories: int, values: int, members: int, classes: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Rows for `TabM`, with each row's label repeated for every member."""
    rng = np.random.default_rng(0)
    rows = np.dstack([rng.random((2, batch_size, numbers)), rng.integers(0, values, (2, batch_size, categories))])
    return list(zip(rows.astype(np.float32), rng.integers(0, classes, (2, batch_size, 1)).repeat(members, 2)))


def random_batches(batch_size: int, input_shape: tuple[int, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    return [(rng.random((batch_size, *input_shape), np.float32), rng.integers(0, 10, batch_size)) for _ in range(2)]


def random_text(batch_size: int, positions: int, characters: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(map(tuple, np.random.default_rng(0).integers(0, characters, (2, 2, batch_size, positions))))


def our_step(model: nn.Module, batches: list[tuple[np.ndarray, np.ndarray]]) -> Step:
    """The replica and the update that a fit runs."""
    blueprint, weights = Blueprint.of(model)
    replica = blueprint.make_replica(weights, nn.CrossEntropyLoss() if _has_classes(batches) else nn.MSELoss())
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
    model = model.train().to(memory_format=layout)
    tensors = itertools.cycle([(torch.tensor(x).to(memory_format=layout), torch.tensor(y)) for x, y in batches])
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE, _MOMENTUM, fused=True)
    has_classes = _has_classes(batches)

    def loss(x: Any, y: Any) -> Any:
        output = getattr(output := model(x), "logits", output)
        if not has_classes:
            return torch.nn.functional.mse_loss(output, y)
        if output.ndim > 2 and output.stride(1) == 1:  # PyTorch's loss is quickest on rows of classes.
            output = output.movedim(1, -1).flatten(0, -2)
        return torch.nn.functional.cross_entropy(output, y.flatten() if output.ndim == 2 else y)

    if mode == "compile":
        torch.compiler.reset()
        loss = torch.compile(loss)

    def step() -> None:
        optimizer.zero_grad()
        loss(*next(tensors)).backward()
        optimizer.step()

    return step


def _has_classes(batches: list[tuple[np.ndarray, np.ndarray]]) -> bool:
    return batches[0][1].dtype.kind == "i"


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
