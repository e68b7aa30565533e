"""Each convolution algorithm's relative L2 error against float64, beside PyTorch's: the worst of the three passes."""

import argparse
from collections.abc import Iterator

import numpy as np
import torch

from distnn import autodiff, nn

# The algorithm that distnn picks, and (inputs, outputs, side, kernel, stride, groups).
LAYERS = [
    ("direct, batch last", (6, 16, 14, 5, 1, 1)),
    ("direct, channels last", (64, 128, 16, 3, 2, 1)),
    ("depthwise", (64, 64, 16, 3, 1, 64)),
    ("winograd", (16, 16, 32, 3, 1, 1)),
    ("winograd", (64, 64, 8, 3, 1, 1)),
    ("winograd", (512, 512, 4, 3, 1, 1)),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch-size", type=int, default=64)


def run(args: argparse.Namespace) -> Iterator[dict]:
    rng = np.random.default_rng(0)
    for algorithm, (inputs, outputs, side, kernel, stride, groups) in LAYERS:
        x = rng.standard_normal((args.batch_size, inputs, side, side), np.float32)
        weight = rng.standard_normal((outputs, inputs // groups, kernel, kernel), np.float32)
        settings, leaves = (None, stride, kernel // 2, 1, groups), (autodiff.parameter(x), autodiff.parameter(weight))
        y = nn.functional.conv2d(*leaves, *settings)
        gradient = rng.standard_normal(y.shape, np.float32)
        y.activate_sgd(gradient)
        ours = y.forward, leaves[0].backward, leaves[1].backward
        exact, theirs = (torch_passes(x, weight, gradient, settings, dtype) for dtype in (torch.float64, torch.float32))
        layer = f"{inputs}->{outputs} {kernel}x{kernel}/{stride} on {side}x{side}"
        yield {"algorithm": algorithm, "layer": layer, "distnn": worst(ours, exact), "pytorch": worst(theirs, exact)}


def torch_passes(x: np.ndarray, weight: np.ndarray, gradient: np.ndarray, settings: tuple, dtype: torch.dtype) -> tuple:
    leaves = [
        torch.tensor(array).to(dtype, memory_format=torch.channels_last).requires_grad_() for array in (x, weight)
    ]
    y = torch.nn.functional.conv2d(*leaves, *settings)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(gradient, dtype=dtype))
    return tuple(tensor.detach().numpy() for tensor in (y, *gradients))


def worst(results: tuple, exact: tuple) -> float:
    return max(float(np.linalg.norm(result - truth) / np.linalg.norm(truth)) for result, truth in zip(results, exact))
