"""Loads the kernels that nearly every model needs, or compiles them. The processes of a host share out that work."""

import contextlib
import fcntl
from collections.abc import Callable

import numpy as np

from distnn.kernels.elementwise import sum_over
from distnn.kernels.jit import version_folder
from distnn.kernels.layout import in_order
from distnn.kernels.memory import FLOAT
from distnn.kernels.ops.bias import relu_and_bias_gradient
from distnn.kernels.ops.dense import multiply
from distnn.kernels.product import LANES_ALONG_COLUMNS
from distnn.kernels.vectors import LANES


def warm_up() -> None:
    """Calls each kernel, except those that another process of this host is compiling just then."""
    square = np.zeros((LANES, LANES), FLOAT)
    calls: list[Callable[[], object]] = [
        *(
            lambda rows=rows, vectors=vectors: multiply(np.zeros((rows, LANES), FLOAT), np.tile(square, vectors))
            for rows, vectors in LANES_ALONG_COLUMNS.shapes[:2]
        ),
        lambda: sum_over((0,), square),
        lambda: in_order(square, (1, 0)),
        lambda: relu_and_bias_gradient(None, square, None),
    ]
    for number, call in enumerate(calls):
        with contextlib.suppress(OSError):  # The kernel is then compiled when it is first needed.
            version_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(version_folder() / f"lock-{number}", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                call()
