"""Holds out some of a shard's rows, so that a fit can tell when it begins to overfit.

What is held out must be as new as the rows that the model will score. Usually those have new features, so rows with
equal features stay together: a copy left behind by oversampling, or by a large weight, would reward memorising. But in
a table of counts, such as visits by product, new rows repeat the known features. There each copy is drawn alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distnn.data.batch import MiniBatch
from distnn.data.blocks import Block, join
from distnn.data.columns import Column
from distnn.data.hashing import hash_rows
from distnn.data.repeats import copies_of
from distnn.data.shards import Shard, ShardRows
from distnn.data.summary import Summary

_HOLDOUT_STREAM = 0x686F6C64


@dataclass
class HeldOut:
    """One replica's held-out rows, which are scored as a validation shard is."""

    summary: Summary
    block: Block
    replicas = 1  # They are scored in whole batches.

    def in_order(self, batch_size: int, padding: Sequence[int] = ()) -> Iterator[MiniBatch]:
        for start in range(0, len(self.block), batch_size):
            yield self.summary.batch(self.block, np.arange(start, min(start + batch_size, len(self.block))), padding)


def hold_out(shard: Shard, share: float, by_copy: bool, seed: int, tick: Callable[[], None]) -> tuple[Shard, HeldOut]:
    """Returns the shard without about `share` of its weight, and the rows that have that weight.

    The first keeps every row in its place, if only with the weight 0, so its batches are those of `shard`. `tick`
    is called for each window of rows.
    """
    summary, rng = shard.summary, np.random.default_rng([seed, shard.replica, _HOLDOUT_STREAM])
    example = _with_weights(summary, summary.first_rows, _weights(summary, summary.first_rows))
    blocks, positions, remaining, start = [example.cut(0, 0)], [np.arange(0)], [np.empty(0, np.float32)], 0
    for window, order in shard.windows():
        tick()
        block = window.take(order).restore()
        weights = _weights(summary, block)
        if by_copy:
            copies = copies_of(weights)
            held = (weights * (rng.binomial(copies, share) / copies)).astype(np.float32)
        else:
            held = weights * (hash_rows(block.columns[: len(summary.features)], seed) < math.floor(share * 2**64))
        rows = np.flatnonzero(held)
        blocks.append(_with_weights(summary, block.take(rows), held[rows]))
        positions.append(start + rows)
        remaining.append(weights[rows] - held[rows])
        start += len(block)
    weighted = replace(summary, weights=Column("The weights", "float", ()), first_rows=example)
    rest = _Remaining(summary, shard.rows, np.concatenate(positions), np.concatenate(remaining))
    return Shard(weighted, shard.replica, shard.replicas, rest), HeldOut(weighted, join(blocks))


@dataclass
class _Remaining:
    """A shard's rows, with lower `weights` at the sorted `positions`."""

    summary: Summary
    rows: ShardRows
    positions: np.ndarray
    weights: np.ndarray

    def fetch(self, spans: list[tuple[int, int]]) -> tuple[Block, np.ndarray]:
        block, order = self.rows.fetch(spans)
        weights, done = _weights(self.summary, block), 0
        for start, stop in spans:
            within = slice(*np.searchsorted(self.positions, (start, stop)))
            weights[order[self.positions[within] - start + done]] = self.weights[within]
            done += stop - start
        return _with_weights(self.summary, block, weights), order


def _weights(summary: Summary, block: Block) -> np.ndarray:
    return np.array(block.columns[-1], np.float32) if summary.weights else np.ones(len(block), np.float32)


def _with_weights(summary: Summary, block: Block, weights: np.ndarray) -> Block:
    return Block((*(block.columns[:-1] if summary.weights else block.columns), weights), block.keys, block.shrunk)
