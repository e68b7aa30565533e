"""Peak memory of training steps above the imports, beside PyTorch's, and what sharing scratch memory saves (Linux)."""

import argparse
import ctypes
import gc
import multiprocessing
import pickle
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.workloads import MODELS
from distnn import nn
from distnn.nn.layers.convolution import Convolution


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", default=["resnet20", "vgg"], help="as in `step`")


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_megabytes(saved: Path, mode: str) -> float:
    """Runs in a process of its own. A tiny step comes first, as both libraries import a lot on first use.

    The model is unpickled, so that converting it is not counted.
    """
    step_of = workloads.our_step if mode == "distnn" else partial(workloads.torch_step, mode=mode)
    step_of(pickle.loads(saved.with_suffix(".tiny").read_bytes()), workloads.random_batches(1, (784,)))()
    pickle.loads(saved.read_bytes())  # This imports what the model needs.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = _megabytes("VmRSS")
    step = step_of(*pickle.loads(saved.read_bytes()))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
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
    from benchmarks.step import CASES, FAMILIES  # It imports PyTorch, which the measuring processes may not need.

    for name in FAMILIES if args.models == ["converted"] else args.models:
        case, peaks = CASES[name], {}
        batches = case.batches(case.batch_size)
        workloads.our_step(ours := case.ours(), batches)()  # Compiling kernels must not count in the peak.
        for mode in "distnn", *workloads.TORCH_MODES[: 1 + (batches[0][0].ndim == 4)]:
            models = (ours, CASES["mlp"].ours()) if mode == "distnn" else (case.theirs(), CASES["mlp"].theirs())
            with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
                (saved := Path(folder, "model")).write_bytes(pickle.dumps((models[0], batches)))
                saved.with_suffix(".tiny").write_bytes(pickle.dumps(models[1]))
                peaks[f"{mode}_mb"] = pool.apply(peak_megabytes, (saved, mode))
        if name in MODELS:
            peaks |= {
                "own_scratch_mb": scratch_megabytes(name, False),
                "shared_scratch_mb": scratch_megabytes(name, True),
            }
        yield {"model": name, **peaks}
