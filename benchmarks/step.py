"""Whole training steps on one core, beside PyTorch's fastest mode."""

import argparse
from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.torch_models import TORCH_MODELS
from benchmarks.workloads import MODELS, TORCH_MODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["mlp", "lenet5", "resnet20", "vgg"])
    parser.add_argument(
        "--modes", nargs="+", choices=TORCH_MODES, default=TORCH_MODES[:2], help="compile takes minutes for each model"
    )
    parser.add_argument("--batch-size", type=int, help="default: 64, and 16 for 224x224 images")
    parser.add_argument("--seconds", type=float, default=3, help="to time each side for, at least")


def run(args: argparse.Namespace) -> Iterator[dict]:
    workloads.keep_freed_memory()
    for name in args.models:
        build, input_shape, batch_size = MODELS[name]
        batches = workloads.random_batches(args.batch_size or batch_size, input_shape)
        steps = {mode: workloads.torch_step(TORCH_MODELS[name](), batches, mode) for mode in args.modes}
        times = workloads.median_seconds({"distnn": workloads.our_step(build(), batches), **steps}, args.seconds)
        yield {"model": name, "batch_size": len(batches[0][0]), **workloads.comparison(times)}
