"""Putting shards together from pieces that arrive in any order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from distnn.data.blocks import Block, BlockFile, join
from distnn.data.shards import Rows, RowsInMemory, RowsOnDisk, Shard, span_rows
from distnn.data.summary import Summary

MEMORY_BYTES = 2**27  # A data set's shards stay in a task's memory up to this size, and go to its disk past it.


class IncompleteShard(ValueError):
    """Some rows did not arrive, or came twice."""


@dataclass
class Piece:
    """Consecutive rows of one replica's shard of the data set `name`, from position `start`.

    A piece with no block says that the shard is here, however few rows it turns out to have.
    """

    name: str
    replica: int
    start: int = 0
    block: Block | None = None


class ShardLoader:
    """Collects the pieces of one data set. `folder` is where shards that are too large for memory go."""

    def __init__(self, summary: Summary, replicas: int, folder: str | None = None) -> None:
        self._summary = summary
        self._replicas = replicas
        self._folder = folder
        self._room = MEMORY_BYTES
        self._parts: dict[int, _Parts] = {}

    def add(self, piece: Piece) -> None:
        if piece.replica not in self._parts:
            size = self._summary.shard_rows(piece.replica, self._replicas) * self._summary.row_bytes
            fits = size <= self._room
            self._room -= size if fits else 0
            self._parts[piece.replica] = _Parts(None if fits else BlockFile(self._folder))
        if piece.block is not None:
            self._parts[piece.replica].add(piece.start, piece.block, span_rows(self._summary))

    def finish(self) -> dict[int, Shard]:
        """The shards that have arrived, by replica, each checked to be whole."""
        summary, shards = self._summary, {}
        for replica in sorted(self._parts):
            parts = self._parts.pop(replica)
            if not parts.cover(summary.shard_rows(replica, self._replicas)):
                raise IncompleteShard(
                    f"If this repeats, the {summary.name} data gave other rows when Spark computed it again. It must "
                    "give the same rows each time: write it to storage, or checkpoint() it, before the fit."
                )
            shards[replica] = Shard(summary, replica, self._replicas, parts.rows(summary))
        return shards


def load_shards(pieces: Iterable[Piece], summary: Summary, replicas: int) -> dict[int, Shard]:
    loader = ShardLoader(summary, replicas)
    for piece in pieces:
        loader.add(piece)
    return loader.finish()


class _Parts:
    """What has arrived of one shard."""

    def __init__(self, file: BlockFile | None) -> None:
        self._file = file
        self._extents: list[tuple[int, int, int]] = []  # Start, stop, and the place in the file or the list.
        self._blocks: list[Block] = []

    def add(self, start: int, block: Block, span: int) -> None:
        stop = start + len(block)
        if self._file is None:
            self._extents.append((start, stop, len(self._blocks)))
            self._blocks.append(block)
            return
        for span_start in range(start - start % span, stop, span):
            first, last = max(start, span_start), min(stop, span_start + span)
            self._extents.append((first, last, self._file.write(block.cut(first - start, last - start))))

    def cover(self, rows: int) -> bool:
        """Whether each of the positions has come exactly once."""
        self._extents.sort()
        return [start for start, _, _ in self._extents] + [rows] == [0] + [stop for _, stop, _ in self._extents]

    def rows(self, summary: Summary) -> Rows:
        places = [place for _, _, place in self._extents]
        if self._file is not None:
            return RowsOnDisk(self._file, [start for start, _, _ in self._extents], places)
        block = join([self._blocks[place] for place in places] or [summary.first_rows.cut(0, 0)])
        return RowsInMemory(block, np.arange(len(block)))
