"""Kernels check no bounds. Here every array ends at a page that cannot be touched, so an overrun kills the process."""

import ctypes
import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np


def before_a_guard_page(size):
    length = -(-4 * size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + length), mmap.PAGESIZE, 0) == 0
    return pages[length - 4 * size : length].view(np.float32)


def train_random_networks():
    import random

    from benchmarks import shapes
    from distnn import nn
    from distnn.kernels import memory
    from distnn.nn.flat import weight_order

    memory._aligned = before_a_guard_page
    rng = random.Random(0)
    for _ in range(25):
        layers, input_shape = (shapes.random_dense if rng.random() < 0.2 else shapes.random_convolutional)(rng)
        model = shapes.build(nn, layers)
        for parameter in model.parameters():
            guarded = memory.empty((parameter.forward.size,))
            guarded[:] = parameter.forward.ravel()
            parameter.forward = memory.arranged(guarded, parameter.shape, weight_order(parameter.ndim))
        x = memory.empty((rng.choice((1, 3, 9)), *input_shape))
        x[...] = np.random.default_rng(0).random(x.shape)
        model(x).sum().activate_sgd()


def broadcast_and_multiply():
    from distnn.autodiff import parameter
    from distnn.kernels import memory

    memory._aligned = before_a_guard_page
    rng = np.random.default_rng(0)

    def random(*shape):
        array = memory.allocate(shape, tuple(rng.permutation(len(shape)).tolist()))[0]
        array[...] = 1
        return parameter(array)

    for _ in range(200):
        n, k, d, c = rng.choice([1, 3, 8, 17, 70], 4).tolist()
        x = random(n, 1, d) * random(k, d) + random(n, k, d)
        (x.transpose(0, 1) @ random(k, d, c)).sum(int(rng.integers(3))).sum().activate_sgd()


def sum_histories_and_search():
    from distnn.autodiff import parameter
    from distnn.autodiff.ops.histories import fading_sums, pair_products
    from distnn.kernels import memory
    from distnn.kernels.top_k import top_k

    memory._aligned = before_a_guard_page
    for rows, width in (1, 1), (5, 17), (129, 63), (640, 3):
        table, places = memory.empty((rows, width)), np.arange(rows)
        table[...] = 1
        field = parameter(table)
        sums = fading_sums(field, places, np.ones(rows), places * 0, places + 1, np.array([0.5, 1]))
        pair_products(sums[:, 1], places, field, places).sum().activate_sgd()
        top_k(table, table, 3, (places, places))


def run(statement):
    program = f"from tests.kernels.test_bounds import *; {statement}"
    return subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )


def test_no_kernel_reads_or_writes_past_an_array():
    result = run("train_random_networks(); broadcast_and_multiply(); sum_histories_and_search()")
    assert result.returncode == 0, result.stderr


def test_the_guard_catches_an_overrun():
    assert run("array = before_a_guard_page(5); ctypes.string_at(array.ctypes.data, 21)").returncode < 0
