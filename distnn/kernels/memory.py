"""Aligned float32 buffers, recycled from step to step: fresh memory costs a page fault every 4 KiB."""

import math
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

FLOAT = np.dtype(np.float32)
_ALIGNMENT_BYTES = 64
_LINE = _ALIGNMENT_BYTES // FLOAT.itemsize


class _Block:
    __slots__ = ("memory", "offset")

    def __init__(self, size: int) -> None:
        self.memory = np.empty(size + _LINE, FLOAT)
        self.offset = -self.memory.ctypes.data % _ALIGNMENT_BYTES

    def references(self) -> int:
        return sys.getrefcount(self.memory)

    def view(self, shape: Sequence[int]) -> Array:
        return np.ndarray(shape, FLOAT, self.memory, self.offset)


_UNVIEWED = _Block(0).references()


class _Active(threading.local):
    def __init__(self) -> None:
        self.pools: list[Pool] = []


_active = _Active()


class Pool:
    """While open, serves this thread's `empty` calls from blocks that no array views any longer.

    Every view holds a reference to its block, so a block is never handed out while anyone can still see it.
    """

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)

    def __enter__(self) -> "Pool":
        _active.pools.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _active.pools.pop()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Pool, ()

    def take(self, size: int) -> _Block:
        # Eight sizes per power of two bound the pool when shapes vary, and waste at most an eighth.
        step = 1 << max(size.bit_length() - 4, 6)
        size = -(-size // step) * step
        blocks = self._blocks[size]
        for block in reversed(blocks):
            if block.references() == _UNVIEWED:
                return block
        blocks.append(_Block(size))
        return blocks[-1]


def empty(shape: Sequence[int]) -> Array:
    """An uninitialised, C-contiguous float32 array that starts on a cache line."""
    size, pools = int(math.prod(shape)), _active.pools
    return (pools[-1].take(size) if pools else _Block(size)).view(shape)


def axis_order(array: Array) -> tuple[int, ...]:
    """The axes from outermost to innermost in memory."""
    return tuple(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))


def arranged(memory: Array, shape: Sequence[int], order: Sequence[int]) -> Array:
    """View flat `memory` as `shape`, with the axes lying in it in `order`."""
    return memory.reshape([shape[axis] for axis in order]).transpose(sorted(range(len(order)), key=order.__getitem__))


def empty_like(array: Array) -> Array:
    """An uninitialised array with the shape, type and memory order of `array`."""
    if array.dtype != FLOAT:
        return np.empty_like(array)
    if array.flags.c_contiguous:
        return empty(array.shape)
    return arranged(empty((array.size,)), array.shape, axis_order(array))


class Scratch:
    """A convolution's working memory: one buffer for what it makes of its input, and one for its gradients.

    Both grow to the largest need and keep nothing between calls, so the layers that one thread runs can share a pair.
    """

    def __init__(self) -> None:
        self._buffers = [np.empty(0, FLOAT), np.empty(0, FLOAT)]
        self.in_use = threading.Lock()  # Threads that score with one model take turns.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Scratch, ()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def for_input(self, *sizes: int) -> list[Array]:
        return self._carve(0, sizes)

    def for_gradient(self, *sizes: int) -> list[Array]:
        return self._carve(1, sizes)

    def _carve(self, which: int, sizes: Sequence[int]) -> list[Array]:
        needed = sum(sizes) + _LINE * len(sizes)
        if self._buffers[which].size < needed:
            self._buffers[which] = _Block(needed).view((needed,))
        pieces, start = [], 0
        for size in sizes:
            pieces.append(self._buffers[which][start : start + size])
            start += -(-size // _LINE) * _LINE
        return pieces
