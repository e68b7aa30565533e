"""Whole training steps of seeded random networks on one core, beside PyTorch's faster eager mode."""

import argparse
import multiprocessing
import random
import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import workloads
from benchmarks.workloads import TORCH_MODES
from distnn import nn

Layers = list[tuple[str, tuple[int, ...]]]  # Class names and arguments, which the two libraries share.
_MOST_FORWARD_FLOPS = 2e9
_CHANNELS = (4, 6, 10, 12, 16, 20, 24, 32, 40, 48, 50, 64, 72, 96, 100, 128, 160, 192, 256)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each side for, at least")


def random_dense(rng: random.Random) -> tuple[Layers, tuple[int, ...]]:
    sizes = [round(2 ** rng.uniform(4, 11)) for _ in range(rng.randint(2, 4))]
    layers: Layers = [layer for pair in pairwise([*sizes, 10]) for layer in (("Linear", pair), ("ReLU", ()))]
    return layers[:-1], (sizes[0],)


def random_convolutional(rng: random.Random) -> tuple[Layers, tuple[int, ...]]:
    channels, side, normalizes = rng.choice((1, 3, 3, 8)), rng.randint(12, 72), rng.random() < 0.6
    layers: Layers = []
    input_shape = channels, side, side
    for depth in range(rng.randint(2, 5)):
        kind = rng.choice(("plain", "plain", "plain", "depthwise", "grouped", "dilated")) if depth else "plain"
        kernel, stride = rng.choice((1, 3, 3, 3, 5, 7)), rng.choice((1, 1, 2))
        outputs, groups, dilation = rng.choice(_CHANNELS), 1, 1 + (kind == "dilated")
        if kind == "depthwise":
            outputs, groups, kernel = channels, channels, max(kernel, 3)
        elif kind == "grouped":
            groups = 4 if channels % 4 == outputs % 4 == 0 else 2
        layers.append(("Conv2d", (channels, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups)))
        layers += [("BatchNorm2d", (outputs,))] * normalizes + [("ReLU", ())]
        channels, side = outputs, (side - 1) // stride + 1
        if side >= 8 and rng.random() < 0.4:
            layers.append((rng.choice(("MaxPool2d", "AvgPool2d")), (2,)))
            side //= 2
    return [*layers, ("AdaptiveAvgPool2d", (1,)), ("Flatten", ()), ("Linear", (channels, 10))], input_shape


def build(library: Any, layers: Layers) -> Any:
    in_place = {"inplace": True} if library is torch.nn else {}
    return library.Sequential(
        *(getattr(library, name)(*args, **in_place if name == "ReLU" else {}) for name, args in layers)
    )


def random_workload(rng: random.Random) -> tuple[Layers, tuple[int, ...], int]:
    """Layers, an input shape and a batch size, drawn again until a step is short enough to repeat."""
    while True:
        layers, input_shape = (random_dense if rng.random() < 0.2 else random_convolutional)(rng)
        batch_size = rng.choice((1, 3, 8, 16, 20, 32, 50, 64) + ((128, 500) if len(input_shape) == 1 else ()))
        with FlopCounterMode(display=False) as counter:
            build(torch.nn, layers).eval()(torch.zeros(1, *input_shape))
        if counter.get_total_flops() * batch_size <= _MOST_FORWARD_FLOPS:
            return layers, input_shape, batch_size


def survives(step: workloads.Step) -> bool:
    """Tries a step in a child process: channels last, PyTorch corrupts its heap on some strided 1x1 convolutions."""
    child = multiprocessing.get_context("fork").Process(target=lambda: [step() for _ in range(4)])
    child.start()
    child.join()
    return child.exitcode == 0


def run(args: argparse.Namespace) -> Iterator[dict]:
    workloads.keep_freed_memory()
    rng, ratios = random.Random(args.seed), []
    for _ in range(args.count):
        layers, input_shape, batch_size = random_workload(rng)
        batches = workloads.random_batches(batch_size, input_shape)
        steps = {mode: workloads.torch_step(build(torch.nn, layers), batches, mode) for mode in TORCH_MODES[:2]}
        steps = {mode: step for mode, step in steps.items() if survives(step)}
        steps["distnn"] = workloads.our_step(build(nn, layers), batches)
        result = workloads.comparison(workloads.median_seconds(steps, args.seconds, rounds=3))
        ratios.append(result["ratio"])
        network = " ".join(f"{name}{list(args)}".replace(" ", "") for name, args in layers if name != "ReLU")
        yield {**result, "input": (batch_size, *input_shape), "network": network}
    yield {"networks": len(ratios), "lowest": min(ratios), "median": statistics.median(ratios), "highest": max(ratios)}
