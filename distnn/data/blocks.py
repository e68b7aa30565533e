"""Rows packed by column: the unit in which they are moved, sorted and stored."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from distnn.data.values import Values, concatenate, offsets_of, size_in_bytes, take


@dataclass(eq=False)
class Block:
    """Some rows. A `Summary` says what the columns mean."""

    columns: tuple[Values, ...]
    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + sum(map(size_in_bytes, self.columns))

    def take(self, rows: np.ndarray) -> Block:
        return Block(tuple(take(values, rows) for values in self.columns), self.keys.take(rows, axis=0))

    def cut(self, start: int, stop: int) -> Block:
        return Block(tuple(values[start:stop] for values in self.columns), self.keys[start:stop])

    def bounded(self, max_bytes: int) -> Iterator[Block]:
        """Views of the rows, each of about `max_bytes` at most."""
        step = self.rows_in(max_bytes)
        return (self.cut(start, start + step) for start in range(0, len(self), step))

    def rows_in(self, size_bytes: int) -> int:
        return max(1, size_bytes * len(self) // max(1, self.nbytes))

    def split(self, groups: np.ndarray) -> Iterator[tuple[int, Block]]:
        """Each group that has rows, with those rows. `groups` holds a small number for each row."""
        order = np.argsort(groups, kind="stable")
        counts = np.bincount(groups)
        offsets = offsets_of(counts)
        for group in np.flatnonzero(counts).tolist():
            yield group, self if counts[group] == len(self) else self.take(order[offsets[group] : offsets[group + 1]])


def join(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    columns = tuple(map(concatenate, zip(*(block.columns for block in blocks))))
    return Block(columns, np.concatenate([block.keys for block in blocks]))


def coalesce(blocks: Iterable[Block], min_bytes: int) -> Iterator[Block]:
    """The same rows, in blocks of at least `min_bytes` but for the last."""
    held: list[Block] = []
    held_bytes = 0
    for block in blocks:
        held.append(block)
        held_bytes += block.nbytes
        if held_bytes >= min_bytes:
            joined, held, held_bytes = join(held), [], 0
            yield joined
    if held:
        yield join(held)


class BlockFile:
    """Blocks set aside in a nameless file, which vanishes with its process."""

    def __init__(self, folder: str | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, block: Block) -> int:
        """Returns the offset to read it back from."""
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(block, self._file, protocol=5)
        return offset

    def read(self, offset: int) -> Block:
        self._file.seek(offset)
        return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
