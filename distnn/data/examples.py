"""Chooses the few rows of a data set on which the driver tries a model.

The choice among the chosen rows of several parts is the choice among all their rows, so no partitioning changes it.
"""

import math
from collections.abc import Sequence

import numpy as np

from distnn.data.blocks import Block
from distnn.data.columns import Column
from distnn.data.keys import rank_order, row_keys
from distnn.data.ragged_rows import sizes_of

DISTINCT_ROWS = 8


def choose_examples(block: Block, features: Sequence[Column], labels: dict[int, Column]) -> np.ndarray:
    """The rows of lowest rank whose features differ, then those of extreme lengths. `labels` go by their places."""
    high, rows = block.keys[:, 0], list(_first_distinct(block, features))
    inputs, targets = (
        [lengths_of(column, block, place) for place, column in columns if column.is_ragged]
        for columns in (enumerate(features), labels.items())
    )
    measures = [*inputs, *targets, *(target - each for target in targets for each in inputs)]
    filled = [np.where(lengths, lengths, np.inf) for lengths in inputs]
    for measure in (*measures, *map(np.negative, measures), *filled):
        least = np.flatnonzero(measure == measure.min())
        rows.append(least[high[least].argmin()])
    return np.array(list({high[row]: row for row in rows}.values()))


def lengths_of(column: Column, block: Block, place: int) -> np.ndarray:
    """The steps in each row of a ragged column."""
    return sizes_of(np.asarray(block.columns[place])) // math.prod(column.shape[1:])


def _first_distinct(block: Block, features: Sequence[Column]) -> np.ndarray:
    def among(part: Block) -> np.ndarray:
        order = rank_order(part.keys)
        keys = row_keys(list(zip(features, part.columns)))[order, 0]
        return order[np.sort(np.unique(keys, return_index=True)[1])[:DISTINCT_ROWS]]

    high = block.keys[:, 0]
    for count in 2 * DISTINCT_ROWS, 256 * DISTINCT_ROWS:  # Hashing every row again is a last resort.
        if count < len(block):
            lowest = np.flatnonzero(high <= np.partition(high, count)[count])
            if len(found := among(block.take(lowest))) == DISTINCT_ROWS:
                return lowest[found]
    return among(block)
