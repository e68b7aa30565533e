"""PyTorch has one random generator for all threads, so replicas take turns at it, and leave it as the user had it."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from distnn.nn.random import generator

_in_use = threading.RLock()
_backward = threading.local()
_fork_rng = torch.random.fork_rng


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """In the block, PyTorch draws the numbers of the fit's step and replica."""
    sources = [torch.default_generator]
    if device.type == "cuda":
        sources.append(torch.cuda.default_generators[device.index])
    seed = int(generator().integers(2**63))
    with _in_use, ExitStack() as restore:
        for source in sources:
            restore.callback(source.set_state, source.get_state())
            source.manual_seed(seed)
        yield


@contextmanager
def backward_pass() -> Iterator[None]:
    """Backward passes overlap, except while `torch.utils.checkpoint` rewinds the generator to repeat a `forward`."""
    _backward.is_running = True
    try:
        with torch.autograd.set_multithreading_enabled(False):  # A GPU's pass would run on a thread of PyTorch's.
            yield
    finally:
        _backward.is_running = False


@functools.wraps(_fork_rng)
@contextmanager
def _fork_rng_in_turn(*args: Any, **options: Any) -> Iterator[None]:
    with _in_use if getattr(_backward, "is_running", False) else nullcontext(), _fork_rng(*args, **options):
        yield


# Every rewind goes through this function, and PyTorch has no hook for one. Outside our passes, it does what it did.
torch.random.fork_rng = _fork_rng_in_turn
