"""Whole training steps on one core, beside PyTorch's fastest mode.

`--models converted` takes the PyTorch models of `torch_families` through `from_torch`, and ends with the geometric
mean.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks import torch_models, workloads
from benchmarks.torch_families import FAMILIES, Family
from benchmarks.torch_models import TORCH_MODELS, TORCH_TEXT_MODELS
from benchmarks.workloads import MODELS, TORCH_MODES
from distnn.interop import from_torch
from examples import char_model

_CHARACTERS = 65
_TABLE = {"numbers": 24, "categories": 6, "values": 600, "members": 8, "classes": 2}


class Case(NamedTuple):
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    batches: Callable[[int], list]
    batch_size: int


CASES = {
    name: Case(build, TORCH_MODELS[name], partial(workloads.random_batches, input_shape=shape), batch_size)
    for name, (build, shape, batch_size) in MODELS.items()
} | {
    name: Case(
        partial(build, _CHARACTERS),
        partial(TORCH_TEXT_MODELS[name], _CHARACTERS),
        partial(workloads.random_text, positions=char_model.CONTEXT, characters=_CHARACTERS),
        char_model.BATCH_SIZE,
    )
    for name, build in char_model.MODELS.items()
}
CASES["tabm"] = Case(
    partial(workloads.TabM, **_TABLE),
    partial(torch_models.TabM, **_TABLE),
    partial(workloads.random_table, **_TABLE),
    256,
)


def _converted(family: Family) -> Any:
    return from_torch(family.build(), family.batches()[0][0])


CASES |= {
    name: Case(partial(_converted, each), each.build, each.batches, each.inputs[0]) for name, each in FAMILIES.items()
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        nargs="+",
        choices=[*CASES, "converted"],
        default=["mlp", "lenet5", "resnet20", "vgg", "lstm", "transformer", "tabm"],
    )
    parser.add_argument(
        "--modes", nargs="+", choices=TORCH_MODES, default=TORCH_MODES[:2], help="compile takes minutes for each model"
    )
    parser.add_argument("--batch-size", type=int, help="default: one that suits each model")
    parser.add_argument("--seconds", type=float, default=3, help="to time each side for, at least")


def run(args: argparse.Namespace) -> Iterator[dict]:
    workloads.keep_freed_memory()
    ratios = []
    for name in FAMILIES if args.models == ["converted"] else args.models:
        case = CASES[name]
        batches = case.batches(args.batch_size or case.batch_size)
        modes = [mode for mode in args.modes if mode != "channels_last" or batches[0][0].ndim == 4]
        steps = {mode: workloads.torch_step(case.theirs(), batches, mode) for mode in modes}
        times = workloads.median_seconds({"distnn": workloads.our_step(case.ours(), batches), **steps}, args.seconds)
        compiled = (
            {"compile_ms": 1e3 * times["compile"], "ratio_to_compile": times.pop("compile") / times["distnn"]}
            if len(modes) > 1 and "compile" in times
            else {}
        )
        result = workloads.comparison(times)
        ratios.append(result["ratio"])
        yield {"model": name, "batch_size": len(batches[0][0]), **result, **compiled}
    yield {"geometric_mean_ratio": statistics.geometric_mean(ratios)}
