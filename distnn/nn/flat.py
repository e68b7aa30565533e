"""Moves weights in and out of a model, so that it can be broadcast without them, beside one flat array.

A model without weights is called a skeleton. Arrays are called compact if they are views that cover one flat buffer
without gaps. Each may have its own axis order there.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from distnn.autodiff.field import DifferentiableField
from distnn.kernels.memory import Array, arranged, axis_order, empty
from distnn.nn.layers.basic import Constant
from distnn.nn.module import Module

M = TypeVar("M", bound=Module)


def weight_order(ndim: int) -> tuple[int, ...]:
    """Returns a weight's memory order. A convolution's is (kernel..., in, out), which its kernels read in place."""
    return (*range(2, ndim), 1, 0) if ndim > 2 else tuple(range(ndim))


def split_flat(flat: Array, model: Module) -> list[Array]:
    """Returns one view of `flat` for each of the model's parameters. The model may be a skeleton."""
    parameters = model.parameters()
    offsets = list(accumulate((math.prod(parameter.shape) for parameter in parameters), initial=0))
    if flat.shape != (offsets[-1],):
        raise ValueError(f"The model has {offsets[-1]:,} weights, but the flat array has shape {flat.shape}.")
    return [
        arranged(flat[start:stop], parameter.shape, parameter.order or weight_order(parameter.ndim))
        for parameter, start, stop in zip(parameters, offsets, offsets[1:])
    ]


def compact(model: Module) -> Array:
    """Moves the model's weights into one new flat buffer, and returns the buffer."""
    parameters = model.parameters()
    flat = empty((sum(math.prod(parameter.shape) for parameter in parameters),))
    views = split_flat(flat, model)
    for view, parameter in zip(views, parameters):
        view[...] = parameter.forward
    put_weight_bias(views, model)
    return flat


def get_and_clear_weight_bias(model: Module) -> list[Array]:
    """Takes the weights out of the model, in order and without a copy. Its gradients are dropped."""
    weights = [parameter.forward for parameter in model.parameters()]
    release_weight_bias(model)
    return weights


def put_weight_bias(weights: Sequence[Array], model: Module) -> None:
    """Makes `weights` the model's parameters without a copy, so a write shows in every model that shares them."""
    _check_fit(weights, model)
    for parameter, weight in zip(model.parameters(), weights):
        parameter.forward = weight


def init_grad_weight_bias(weights: Sequence[Array], model: Module) -> Array:
    """Gives the model its own zeroed flat gradient, laid out like `weights` without sparse tables, and returns it."""
    _check_fit(weights, model)
    weights = [weight for weight, parameter in zip(weights, model.parameters()) if not parameter.sparse]
    flat = empty((sum(weight.size for weight in weights),))
    flat.fill(0)
    for parameter, gradient in zip(model.parameters(), _views_like(weights, flat)):
        parameter.grad = gradient
    return flat


def clone_parameters(params: Sequence[Array] | None) -> list[Array] | None:
    """Copies the arrays. Compact ones come back compact, at the same offsets of one new buffer."""
    if params is None:
        return None
    if _compact_offsets(params) is None:
        return [array.copy(order="K") for array in params]
    clones = _views_like(params, np.empty(sum(array.size for array in params), params[0].dtype))
    for clone, array in zip(clones, params):
        clone[...] = array
    return clones


def clear_tensor(tensors: Iterable[DifferentiableField | None]) -> None:
    """Empties each of these fields. Other fields that share their memory keep their values."""
    for tensor in tensors:
        if tensor is not None:
            tensor.clear()


def release_weight_bias(model: Module) -> None:
    """Detaches the model from its weights and gradients, which stay intact for other models that share them."""
    clear_tensor(model.parameters())


clear_weight_bias = release_weight_bias


def make_meta_model(model: M) -> M:
    """Returns a skeleton: a copy of the model without weights or gradients. The original is unchanged."""
    meta = copy_structure(model)
    release_weight_bias(meta)
    return meta


def copy_structure(model: M) -> M:
    """Returns a copy that shares the model's weights, gradients and transforms."""
    shared: list[object] = [array for parameter in model.parameters() for array in (parameter.forward, parameter.grad)]
    shared += [module.predict_transform for module in model.modules()]
    return copy.deepcopy(model, {id(each): each for each in shared})


def make_up_model(meta: M, weights: Sequence[Array]) -> M:
    """Readies a skeleton for prediction, by giving it `weights` and switching it to evaluation mode."""
    put_weight_bias(weights, meta)
    return meta.eval()


def get_and_clear_consts(model: Module) -> dict[str, Array]:
    """Takes the values out of the model's `Constant` layers without a copy, and returns them by name."""
    layers = _constants(model)
    consts = {name: layer.value for name, layer in layers.items()}
    for layer in layers.values():
        layer.value = np.empty(0, layer.value.dtype)
    return consts


def put_consts(model: Module, consts: Mapping[str, Array]) -> None:
    """Gives the model's `Constant` layers the values in `consts`, without a copy. Other names are ignored."""
    layers = _constants(model)
    if missing := [name for name in layers if name not in consts]:
        raise ValueError(f"No value was given for the constant layers {missing}.")
    for name, layer in layers.items():
        layer.value = consts[name]


def _constants(model: Module) -> dict[str, Constant]:
    named = [(layer.name or path, layer) for path, layer in model.named_modules() if isinstance(layer, Constant)]
    if repeated := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise ValueError(f"Several constant layers are named {repeated[0]!r}. Give each its own name, or none.")
    return dict(named)


def _check_fit(weights: Sequence[Array], model: Module) -> None:
    named = model.named_parameters()
    if len(weights) != len(named):
        raise ValueError(f"The model has {len(named)} parameters, but {len(weights)} weights were given.")
    for (name, parameter), weight in zip(named, weights):
        if weight.shape != parameter.shape:
            raise ValueError(f"Parameter '{name}' has shape {parameter.shape}, but its weight has {weight.shape}.")


def _views_like(arrays: Sequence[Array], flat: Array) -> list[Array]:
    offsets = _compact_offsets(arrays) or accumulate((array.size for array in arrays), initial=0)
    return [
        arranged(flat[offset : offset + array.size], array.shape, axis_order(array))
        for array, offset in zip(arrays, offsets)
    ]


def _compact_offsets(arrays: Sequence[Array]) -> list[int] | None:
    """Returns each array's offset in the buffer that they cover, or None if they are not compact."""
    if not arrays or any(array.base is None or array.base is not arrays[0].base for array in arrays):
        return None
    first = min(array.ctypes.data for array in arrays)
    offsets = [(array.ctypes.data - first) // array.itemsize for array in arrays]
    spans = sorted((offset, offset + array.size) for offset, array in zip(offsets, arrays))
    are_dense = all(array.transpose(axis_order(array)).flags.c_contiguous for array in arrays)
    return offsets if are_dense and all(left[1] == right[0] for left, right in pairwise(spans)) else None
