"""Ranks rows that no one process can hold, by an external sort on their keys in bounded memory.

First each partition counts its rows by key range, and sends them to their ranges. The counts add up to the number of
rows before each range. Then each range is sorted alone, and its rows go to the replicas in turn.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from distnn.data.blocks import Block, BlockFile, coalesce, join, key_range, key_sum, rank_order
from distnn.data.shards import Piece
from distnn.data.summary import Packed, Summary

SORT_BYTES = 2**24  # This much is sorted at a time.
PIECE_BYTES = 2**21  # A piece holds at most this much, unless one row is larger.
_MIN_PART_BYTES = 2**17  # Before a split, blocks are joined until each part would be about this large.


@dataclass
class KeyCounts:
    """Holds the summary of the rows seen so far, and each key range's row count and key sum."""

    summary: Summary | None = None
    rows: Counter[int] = field(default_factory=Counter)
    key_sums: Counter[int] = field(default_factory=Counter)

    def merge(self, other: KeyCounts) -> None:
        if other.summary is not None:
            self._include(other.summary)
        self.rows.update(other.rows)
        self.key_sums.update(other.key_sums)

    def scatter(self, packed: Iterable[Packed], ranges: int) -> Iterator[tuple[int, Block]]:
        """Splits the rows by key range, and counts them on the way."""
        for block in _coalesce_for_split(self._blocks(packed), ranges):
            for index, part in block.split(key_range(block.keys, ranges)):
                self.rows[index] += len(part)
                self.key_sums[index] += key_sum(part.keys)
                yield from ((index, piece) for piece in part.bounded(PIECE_BYTES))

    def _blocks(self, packed: Iterable[Packed]) -> Iterator[Block]:
        for summary, block in packed:
            self._include(summary)
            yield block.shrink()

    def _include(self, summary: Summary) -> None:
        self.summary = summary if self.summary is None else self.summary.merge(summary)


def sort_range(
    blocks: Iterable[Block], index: int, ranges: int, counts: KeyCounts, replicas: int, folder: str | None = None
) -> Iterator[Piece]:
    """Sorts the rows of one key range, and yields them as pieces for the replicas.

    If they are not the rows that were counted, it yields none of them, and `ShardLoader` finds them missing.
    """
    summary = counts.summary
    assert summary is not None
    if index == 0:
        yield from (Piece(summary.name, replica) for replica in range(replicas))
    buckets = 1 + counts.rows[index] * (summary.row_bytes + 32) // SORT_BYTES  # Sorting takes 32 more bytes a row.
    with closing(BlockFile(folder)) as file:
        offsets, rows, keys = defaultdict(list), 0, 0
        for block in _coalesce_for_split(blocks, buckets):
            rows, keys = rows + len(block), keys + key_sum(block.keys)
            for bucket, part in block.split(key_range(block.keys, ranges * buckets) % buckets):
                offsets[bucket].append(file.write(part))
        if (rows, keys) != (counts.rows[index], counts.key_sums[index]):
            return
        rank = sum(count for other, count in counts.rows.items() if other < index)
        for bucket in sorted(offsets):
            for block, order in _sorted(map(file.read, offsets.pop(bucket))):
                yield from round_robin(summary.name, block, order, rank, replicas)
                rank += len(order)


def round_robin(name: str, block: Block, order: np.ndarray, first_rank: int, replicas: int) -> Iterator[Piece]:
    """Gives the block's rows `order` to the replicas in turn. The first of them has the rank `first_rank`."""
    step = block.rows_in(PIECE_BYTES)
    for skip in range(min(replicas, len(order))):
        position, replica = divmod(first_rank + skip, replicas)
        rows = order[skip::replicas]
        for start in range(0, len(rows), step):
            yield Piece(name, replica, position + start, block.take(rows[start : start + step]))


def _coalesce_for_split(blocks: Iterable[Block], parts: int) -> Iterator[Block]:
    return coalesce(blocks, min(SORT_BYTES, parts * _MIN_PART_BYTES))


def _sorted(blocks: Iterable[Block]) -> Iterator[tuple[Block, np.ndarray]]:
    """Yields a block with the indices of its rows in rank order, a bounded number at a time.

    Copies of a row share a key, so no split by key can separate them. They are held once, with a count.
    """
    held: Block | None = None
    distinct = counts = np.arange(0)
    for block in coalesce(blocks, 2 * SORT_BYTES):
        counts = np.concatenate([counts, np.ones(len(block), np.int64)])
        held = block if held is None else join([held.take(distinct), block])
        order = rank_order(held.keys)
        keys = held.keys[order]
        firsts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]).any(axis=1)))
        distinct, counts = order[firsts], np.add.reduceat(counts[order], firsts)
    assert held is not None
    ends, step = np.cumsum(counts), held.rows_in(2 * SORT_BYTES)
    for start in range(0, ends[-1], step):
        yield held, distinct[np.searchsorted(ends, np.arange(start, min(start + step, ends[-1])), side="right")]
