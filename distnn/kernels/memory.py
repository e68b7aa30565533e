"""Allocates aligned float32 buffers, and reuses them between steps, as fresh memory costs a page fault per 4 KiB."""

import functools
import math
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Order = tuple[int, ...]  # The logical axes from outermost to innermost.

FLOAT = np.dtype(np.float32)
_ALIGNMENT_BYTES = 64
_LINE = _ALIGNMENT_BYTES // FLOAT.itemsize
_ARENA_FLOATS, _LARGE_FLOATS = 1 << 25, 1 << 16


def _aligned(size: int) -> Array:
    memory = np.empty(size + _LINE, FLOAT)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES // FLOAT.itemsize
    return memory[start : start + size]


@functools.lru_cache(4096)
def _size_class(size: int) -> int:
    """Rounds up to one of eight sizes per power of two. That bounds a pool, and wastes at most an eighth."""
    step = 1 << max(int(size).bit_length() - 4, 6)
    return -(-size // step) * step


def _first_unviewed(blocks: list[Array], references: int) -> Array | None:
    for block in blocks:
        if sys.getrefcount(block) == references:
            return block
    return None


# The reference count that this loop sees for a block without views. It depends on the version of Python.
_UNVIEWED = next(count for count in range(1, 9) if _first_unviewed([np.empty(0)], count) is not None)


class _Active(threading.local):
    def __init__(self) -> None:
        self.pools: list[Pool] = []
        self.workspace = np.empty(0, FLOAT)


_active = _Active()


class _Arenas:
    """Cuts blocks from a few large allocations, which NumPy asks the system to back with huge pages.

    A block takes the first gap that is large enough, and frees it when the block is garbage collected.
    """

    def __init__(self) -> None:
        self._arenas: list[tuple[memoryview, list[tuple[int, int, weakref.ref]]]] = []

    def cut(self, size: int) -> Array:
        for memory, taken in self._arenas:
            taken[:] = [entry for entry in taken if entry[2]() is not None]
            start = 0
            for index, (begins, ends, _) in enumerate([*taken, (len(memory), 0, None)]):
                if begins - start >= size:
                    # Made through a memoryview, a block is the base of its own views, rather than the arena.
                    block = np.frombuffer(memory[start : start + size], FLOAT)
                    # The margin starts blocks that a kernel streams side by side in different cache sets.
                    taken.insert(index, (start, start + (size // _LINE + 5) * _LINE, weakref.ref(block)))
                    return block
                start = ends
        self._arenas.append((_aligned(max(size, _ARENA_FLOATS)).data, []))
        return self.cut(size)


class Pool:
    """Serves this thread's calls of `empty`, in a `with` block, from memory that no array views any longer.

    Every view holds a reference to its block, so memory is never handed out while anyone can still see it. Large blocks
    are cut anew each time, so that all sizes share one space. Small ones are kept by size, which is quicker.
    """

    def __init__(self) -> None:
        self._small: defaultdict[int, list[Array]] = defaultdict(list)
        self._for_small, self._for_large = _Arenas(), _Arenas()

    def __enter__(self) -> "Pool":
        _active.pools.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _active.pools.pop()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Pool, ()

    def take(self, size: int) -> Array:
        if size >= _LARGE_FLOATS:
            return self._for_large.cut(size)
        blocks = self._small[size := _size_class(size)]
        block = _first_unviewed(blocks, _UNVIEWED)
        if block is None:
            blocks.insert(0, block := self._for_small.cut(size))
        return block


def empty(shape: Sequence[int]) -> Array:
    """Returns an uninitialised, C-contiguous float32 array that starts on a cache line."""
    size, pools = math.prod(shape), _active.pools
    return np.ndarray(shape, FLOAT, pools[-1].take(size) if pools else _aligned(size))


def workspace(size: int) -> Array:
    """Returns this thread's scratch memory, of at least `size` floats, which one call of a kernel may use."""
    if len(_active.workspace) < size:
        _active.workspace = _aligned(size)
    return _active.workspace


def axis_order(array: Array) -> tuple[int, ...]:
    """Returns the axes from outermost to innermost in memory."""
    return _order_of(array.strides)


@functools.lru_cache(4096)
def _order_of(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def arranged(memory: Array, shape: Sequence[int], order: Sequence[int]) -> Array:
    """Views flat `memory` as an array of `shape`, whose axes are laid out in `order`."""
    return memory.reshape([shape[axis] for axis in order]).transpose(sorted(range(len(order)), key=order.__getitem__))


def allocate(shape: tuple[int, ...], order: Order) -> tuple[Array, Array]:
    """Returns a new array in `order`, and its flat memory."""
    permuted_shape, inverse = _permuted(shape, order)
    permuted = empty(permuted_shape)
    return permuted.transpose(inverse), permuted.ravel()


def strides_in(shape: tuple[int, ...], order: Order) -> list[int]:
    """Returns the stride, in elements, of each logical axis of an array that is stored in `order`."""
    return [math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))]


@functools.lru_cache(1024)
def _permuted(shape: tuple[int, ...], order: Order) -> tuple[tuple[int, ...], Order]:
    return tuple(shape[axis] for axis in order), tuple(order.index(axis) for axis in range(len(order)))


def empty_like(array: Array) -> Array:
    """Returns an uninitialised array with the shape, type and memory order of `array`."""
    if array.dtype != FLOAT:
        return np.empty_like(array)
    if array.flags.c_contiguous:
        return empty(array.shape)
    return arranged(empty((array.size,)), array.shape, axis_order(array))


class Scratch:
    """A convolution's working memory: one buffer for its transformed input, and one for its gradients.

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
            self._buffers[which] = _aligned(needed)
        pieces, start = [], 0
        for size in sizes:
            pieces.append(self._buffers[which][start : start + size])
            start += -(-size // _LINE) * _LINE
        return pieces
