"""Copies named arrays into a model's own, all or nothing."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from distnn.kernels.memory import Array


def copy_state(source: Mapping[str, ArrayLike], target: Mapping[str, Array]) -> None:
    # PyTorch's batch norm also counts its batches, for a cumulative average that ours does not offer.
    given = {
        name: np.asarray(array)
        for name, array in source.items()
        if name in target or not name.endswith("num_batches_tracked")
    }
    faults = {
        "missing": [name for name in target if name not in given],
        "surplus": [name for name in given if name not in target],
        "misshapen": [
            f"{name} is {array.shape} but the model's is {target[name].shape}"
            for name, array in given.items()
            if name in target and array.shape != target[name].shape
        ],
        "not numbers": [name for name, array in given.items() if array.dtype.kind not in "fiub"],
    }
    if any(faults.values()):
        listed = "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in faults.items() if names)
        raise ValueError(f"These arrays do not fit the model, so none was loaded:{listed}")
    for name, array in given.items():
        target[name][...] = array
