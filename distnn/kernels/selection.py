"""Finds the k-th largest value of a list or an array, in place."""

from typing import Any

import numpy as np

NO_THRESHOLD = 2**63 - 1


def kth_largest(arr: Any, l: int, r: int, k: int) -> Any:
    """Returns the k-th largest of `arr[l..r]`, a list or an array, in linear time.

    `r` is inclusive, `k=1` is the maximum and duplicates count. `k=0` gives `2**63 - 1`, a threshold that nothing
    passes. The range is reordered in place, with its k largest values first.
    """
    if l < 0 or r >= len(arr) or r < l - 1:
        raise ValueError(f"The range {l}..{r} does not lie within the {len(arr)} values; both ends are inclusive.")
    if not 0 <= k <= r - l + 1:
        raise ValueError(f"k must be from 0 to {r - l + 1}, the length of the range {l}..{r}, but it is {k}.")
    if k == 0:
        return NO_THRESHOLD
    values = arr[l : r + 1]
    order = np.argpartition(values, len(values) - k)[::-1]
    arr[l : r + 1] = values[order] if isinstance(values, np.ndarray) else [values[i] for i in order]
    return arr[l + k - 1]


def swap(arr: Any, i: int, j: int) -> None:
    """Exchanges two entries of a list or an array in place."""
    if isinstance(arr, np.ndarray):
        arr[[i, j]] = arr[[j, i]]  # Rows of an array are views, which a tuple swap would overwrite.
    else:
        arr[i], arr[j] = arr[j], arr[i]
