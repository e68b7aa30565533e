"""Runs neighbouring layers as one fused op, which saves passes over memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.autodiff.field import DifferentiableField, constant, recording
from distnn.kernels.memory import empty_like
from distnn.nn.layers.activations import ReLU
from distnn.nn.layers.convolution import Conv1d, Conv2d
from distnn.nn.layers.linear import Linear
from distnn.nn.layers.normalization import BatchNorm, BatchNorm2d
from distnn.nn.layers.pooling import MaxPool2d
from distnn.nn.module import Module

# Layers are recognised by their `forward`, so that a subclass which overrides it is not fused.
_TAKE_RELU = (Linear.forward, Conv1d.forward, Conv2d.forward, BatchNorm.forward, MaxPool2d.forward)


def run_in_turn(layers: Sequence[Module], x: Any) -> Any:
    """Feeds each layer the output of the one before, and fuses the layers that can be fused."""
    layers, kinds, index = list(layers), [getattr(type(layer), "forward", None) for layer in layers] + [None], 0
    for i in range(len(layers)):
        # They commute, and pooling first leaves the ReLU a fraction of the values.
        if kinds[i] is ReLU.forward and kinds[i + 1] is MaxPool2d.forward:
            layers[i : i + 2], kinds[i : i + 2] = (layers[i + 1], layers[i]), (kinds[i + 1], kinds[i])
    while index < len(layers):
        is_folded = kinds[index] is Conv2d.forward and kinds[index + 1] is BatchNorm.forward
        last = index + is_folded
        relu = kinds[last] in _TAKE_RELU and kinds[last + 1] is ReLU.forward
        if is_folded:
            x = convolve_and_normalize(layers[index], layers[last], x, relu=relu)
        else:
            x = layers[index](x, relu=True) if relu else layers[index](x)
        index = last + 1 + relu
    return x


def convolve_and_normalize(
    conv: Any, norm: Any, x: DifferentiableField, residual: DifferentiableField | None = None, relu: bool = False
) -> DifferentiableField:
    """Returns `relu(norm(conv(x)) + residual)` for any two layers. Inference folds batch norm into the weights."""
    if type(norm).forward is not BatchNorm.forward:
        y = norm(conv(x)) if residual is None else norm(conv(x)) + residual
        return ReLU()(y) if relu else y
    if recording.enabled or residual is not None or not _can_fold(conv, norm, x):
        return norm(conv(x), residual=residual, relu=relu)
    scale = (1 if norm.weight is None else norm.weight.forward) / np.sqrt(norm.running_var + norm.eps)
    shift = ((0 if conv.bias is None else conv.bias.forward) - norm.running_mean) * scale
    weight = np.multiply(conv.weight.forward, scale[:, None, None, None], out=empty_like(conv.weight.forward))
    return conv.convolve(x, constant(weight), constant(shift if norm.bias is None else shift + norm.bias.forward), relu)


def _can_fold(conv: Any, norm: Any, x: DifferentiableField) -> bool:
    """Returns whether batch norm can be folded. It cannot for mismatched shapes, so that the layers report them."""
    is_pair = type(conv).forward is Conv2d.forward and isinstance(norm, BatchNorm2d) and norm.uses_running_statistics
    return is_pair and len(x.shape) == 4 and (x.shape[1], conv.out_channels) == (conv.in_channels, norm.num_features)
