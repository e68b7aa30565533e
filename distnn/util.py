"""Provides BigDL's Util: the functions that send a model to executors apart from its weights, which replicas share."""

from typing import TYPE_CHECKING

import lazy_loader

from distnn.formats.pickles import deserialize
from distnn.kernels.selection import kth_largest, swap
from distnn.nn.flat import (
    clear_tensor,
    clone_parameters,
    get_and_clear_consts,
    get_and_clear_weight_bias,
    init_grad_weight_bias,
    put_consts,
    put_weight_bias,
)

if TYPE_CHECKING:
    from distnn.spark.rdd.replicas import set_extra_parameters_from_model_rdd

__all__ = [
    "clear_tensor",
    "clone_parameters",
    "deserialize",
    "get_and_clear_consts",
    "get_and_clear_weight_bias",
    "init_grad_weight_bias",
    "kth_largest",
    "put_consts",
    "put_weight_bias",
    "set_extra_parameters_from_model_rdd",
    "swap",
]

# It imports pyspark, which the others do without.
__getattr__, *_ = lazy_loader.attach("distnn", [], {"spark.rdd.replicas": ["set_extra_parameters_from_model_rdd"]})
