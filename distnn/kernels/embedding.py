"""The gradient of a table look-up."""

from distnn.kernels.jit import kernel
from distnn.kernels.memory import Array


@kernel
def add_rows(table: Array, ids: Array, rows: Array) -> None:
    """`np.add.at(table, ids, rows)`, for ids that are known to be in range."""
    for i in range(len(ids)):
        target, row = table[ids[i]], rows[i]
        for j in range(len(row)):
            target[j] += row[j]
