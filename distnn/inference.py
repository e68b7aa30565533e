"""Analytics Zoo's InferenceSupportive and EstimateSupportive: what a server needs around a model."""

from distnn.interop.requests import (
    activities_to_batch,
    batch_table_to_lists,
    batch_tensor_to_lists,
    tensor_to_jtensor,
    tensors_to_batch,
)
from distnn.interop.timing import throughputing, throughputing_with_loss, timing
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
