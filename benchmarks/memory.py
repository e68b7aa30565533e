"""Peak memory of training steps above the imports, beside PyTorch's, and what sharing scratch memory saves (Linux)."""

import argparse
import multiprocessing
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workloads
from benchmarks.workloads import MODELS
from distnn import nn
from distnn.nn.layers.convolution import Convolution


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["resnet20", "vgg"])


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_megabytes(name: str, mode: str) -> float:
    """Runs in a process of its own. A tiny step comes first, as both libraries import a lot on first use."""
    _, input_shape, batch_size = MODELS[name]

    def step_of(name: str, batches: list) -> workloads.Step:
        if mode == "distnn":
            return workloads.our_step(MODELS[name].build(), batches)
        from benchmarks.torch_models import TORCH_MODELS

        return workloads.torch_step(TORCH_MODELS[name](), batches, mode)

    step_of("mlp", workloads.random_batches(1, (784,)))()
    before = _megabytes("VmRSS")
    step = step_of(name, workloads.random_batches(batch_size, input_shape))
    for _ in range(3):
        step()
    return _megabytes("VmHWM") - before


def scratch_megabytes(name: str, shared: bool) -> float:
    build, input_shape, batch_size = MODELS[name]
    model, (x, y) = (
        nn.share_convolution(build()) if shared else build(),
        workloads.random_batches(batch_size, input_shape)[0],
    )
    nn.CrossEntropyLoss()(model(x), y).activate_sgd()
    scratches = {layer._scratch for layer in model.modules() if isinstance(layer, Convolution)}
    return sum(scratch.nbytes for scratch in scratches) / 2**20


def run(args: argparse.Namespace) -> Iterator[dict]:
    for name in args.models:
        # This comes first, so that compiling kernels is not counted in the peak.
        scratch = {"own_scratch_mb": scratch_megabytes(name, False), "shared_scratch_mb": scratch_megabytes(name, True)}
        modes = ("distnn", *workloads.TORCH_MODES[:2])
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = {f"{mode}_mb": pool.apply(peak_megabytes, (name, mode)) for mode in modes}
        yield {"model": name, **peaks, **scratch}
