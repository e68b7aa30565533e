"""Provides what a server needs around a model, after Analytics Zoo's InferenceSupportive and EstimateSupportive.

Requests and replies are lists indexed `[sample][input or output]`, and are converted to and from a model's batches. The
timing functions call a function once and log at INFO how long it took, or nothing if it raises.
"""

import logging
from collections.abc import Callable, Sequence
from time import get_clock_info, perf_counter
from typing import Any, TypeVar

import numpy as np

from distnn.autodiff.field import as_field
from distnn.nn.flat import clear_weight_bias, make_meta_model, make_up_model, release_weight_bias

__all__ = [
    "activities_to_batch",
    "batch_table_to_lists",
    "batch_tensor_to_lists",
    "clear_weight_bias",
    "make_meta_model",
    "make_up_model",
    "release_weight_bias",
    "tensor_to_jtensor",
    "tensors_to_batch",
    "throughputing",
    "throughputing_with_loss",
    "timing",
]

T = TypeVar("T")

_TICK_S = get_clock_info("perf_counter").resolution

logger = logging.getLogger("distnn")


def tensor_to_jtensor(tensor: Any) -> np.ndarray:
    """Returns a field's or an array's values as an ndarray that shares their memory. Other floats become float32."""
    return as_field(tensor).forward


def tensors_to_batch(tensors: Sequence[Any]) -> np.ndarray:
    """Stacks copies of tensors of one shape on a new first axis."""
    arrays = [tensor_to_jtensor(tensor) for tensor in tensors]
    if not arrays:
        raise ValueError("A batch needs at least one tensor, but there are none.")
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(f"Sample {index} has shape {array.shape}, but sample 0 has {arrays[0].shape}.")
    return tensor_to_jtensor(np.stack(arrays))


def activities_to_batch(inputs: Sequence[Sequence[Any]], batch_size: int) -> np.ndarray | list[np.ndarray]:
    """Stacks `inputs[sample][slot]` into one array, or into a list of one per slot when there are several."""
    if len(inputs) != batch_size:
        raise ValueError(f"batch_size is {batch_size}, but there are {len(inputs)} samples.")
    for index, sample in enumerate(inputs):
        if not isinstance(sample, Sequence):
            raise TypeError(f"Each sample is a list of tensors, but sample {index} is a {type(sample).__name__}.")
        if len(sample) != len(inputs[0]):
            raise ValueError(f"Sample {index} has {len(sample)} tensors, but sample 0 has {len(inputs[0])}.")
    table = [tensors_to_batch(slot) for slot in zip(*inputs)]
    if not table:
        raise ValueError("A batch needs at least one tensor, but there are none.")
    return table[0] if len(table) == 1 else table


def batch_tensor_to_lists(t: Any, batch_size: int) -> list[list[np.ndarray]]:
    """Returns, for each sample, a list that holds a copy of its row of `t`."""
    return batch_table_to_lists([t], batch_size)


def batch_table_to_lists(table: Sequence[Any], batch_size: int) -> list[list[np.ndarray]]:
    """Returns lists whose entry `[i][j]` is a copy of row i of tensor j, so that replies share no memory."""
    arrays = [tensor_to_jtensor(tensor) for tensor in table]
    for index, array in enumerate(arrays):
        if array.shape[:1] != (batch_size,):
            raise ValueError(f"batch_size is {batch_size}, but tensor {index} has shape {array.shape}.")
    return [[array[row, ...].copy() for array in arrays] for row in range(batch_size)]


def timing(name: str, f: Callable[[], T]) -> T:
    """Returns `f()`, and logs its wall time."""
    result, seconds = _timed(f)
    logger.info("%s", _duration(name, seconds))
    return result


def throughputing(name: str, batch: int, f: Callable[[], T]) -> T:
    """Returns `f()`, which handles `batch` records, and logs its wall time and the records per second."""
    result, seconds = _timed(f)
    logger.info("%s, %.1f records/s", _duration(name, seconds), batch / seconds)
    return result


def throughputing_with_loss(name: str, batch: int, f: Callable[[], T]) -> T:
    """Does what `throughputing` does, and logs the result as the loss."""
    result, seconds = _timed(f)
    logger.info("%s, %.1f records/s, loss %s", _duration(name, seconds), batch / seconds, result)
    return result


def _timed(f: Callable[[], T]) -> tuple[T, float]:
    start = perf_counter()
    result = f()
    return result, max(perf_counter() - start, _TICK_S)


def _duration(name: str, seconds: float) -> str:
    return "{} took {} s {} ms".format(name, *divmod(round(seconds * 1000), 1000))
