"""BigDL's convolution layers with their weight penalties, and `share_convolution`, which pools scratch memory."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from distnn.autodiff.field import DifferentiableField, GradientPort, Parameter, recording
from distnn.kernels.memory import FLOAT, Array, Scratch
from distnn.nn.layers.convolution import Conv2d, Convolution
from distnn.nn.layers.linear import uniform_parameter
from distnn.nn.module import Module

Penalty = Callable[[Array], Array]

M = TypeVar("M", bound=Module)


@dataclass(frozen=True)
class Regularizer:
    """The penalty l1 * sum(|w|) + l2 / 2 * sum(w²). Calling it with weights returns the penalty's gradient.

    To penalise a whole model, an optimizer's `weight_decay` is simpler.
    """

    l1: float = 0.0
    l2: float = 0.0

    def __call__(self, weights: Array) -> Array:
        return self.l1 * np.sign(weights) + self.l2 * weights


def _regularized(weight: DifferentiableField, penalty: Penalty | None, scale: float) -> DifferentiableField:
    """Returns `weight` unchanged, but adds the penalty's gradient to its gradient and scales the sum by `scale`."""
    if penalty is None and scale == 1:
        return weight

    def adjoint(gradient: Array) -> Array:
        return scale * (gradient if penalty is None else gradient + recording.loss_weight * penalty(weight.forward))

    return DifferentiableField(weight.forward, input=GradientPort(weight, lambda tangent: tangent, adjoint))


class SpatialConvolution(Conv2d):
    """A `Conv2d` whose arguments give the width first.

    `propagate_back=False` sends no gradient to the input. The regularizers are functions from weights to a penalty's
    gradient, and `scale_w` and `scale_b` multiply the gradients. The `init_` arrays are adopted without a copy if they
    are float32; a weight may have PyTorch's shape, or BigDL's with the groups first.
    """

    # These defaults apply to a `Conv2d` that `share_convolution` has converted.
    name: str | None = None
    propagate_back = True
    w_regularizer: Penalty | None = None
    b_regularizer: Penalty | None = None
    scale_w = scale_b = 1.0
    _keeps_weight = _keeps_bias = False

    def __init__(
        self,
        n_input_plane: int,
        n_output_plane: int,
        kernel_w: int,
        kernel_h: int,
        stride_w: int = 1,
        stride_h: int = 1,
        pad_w: int = 0,
        pad_h: int = 0,
        n_group: int = 1,
        propagate_back: bool = True,
        w_regularizer: Penalty | None = None,
        b_regularizer: Penalty | None = None,
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
        init_grad_weight: ArrayLike | None = None,
        init_grad_bias: ArrayLike | None = None,
        with_bias: bool = True,
    ) -> None:
        if pad_w < 0 or pad_h < 0:
            raise ValueError(f"Padding cannot be negative, but is {pad_w, pad_h}. Conv2d takes padding='same'.")
        if not with_bias and (init_bias is not None or init_grad_bias is not None):
            raise ValueError("with_bias=False leaves no bias to take init_bias or init_grad_bias.")
        geometry = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w)
        super().__init__(n_input_plane, n_output_plane, *geometry, groups=n_group, bias=with_bias)
        self.propagate_back, self.w_regularizer, self.b_regularizer = propagate_back, w_regularizer, b_regularizer
        self._keeps_weight, self._keeps_bias = init_weight is not None, init_bias is not None
        self._adopt(self.weight, "weight", init_weight, init_grad_weight)
        if self.bias is not None:
            self._adopt(self.bias, "bias", init_bias, init_grad_bias)

    n_input_plane = property(lambda self: self.in_channels)
    n_output_plane = property(lambda self: self.out_channels)
    n_group = property(lambda self: self.groups)
    with_bias = property(lambda self: self.bias is not None)
    kernel_h, kernel_w = property(lambda self: self.kernel_size[0]), property(lambda self: self.kernel_size[1])
    stride_h, stride_w = property(lambda self: self.stride[0]), property(lambda self: self.stride[1])
    pad_h, pad_w = property(lambda self: self.padding[0]), property(lambda self: self.padding[1])

    def convolve(
        self, x: DifferentiableField, weight: DifferentiableField, bias: DifferentiableField | None
    ) -> DifferentiableField:
        weight = _regularized(weight, self.w_regularizer, self.scale_w)
        bias = None if bias is None else _regularized(bias, self.b_regularizer, self.scale_b)
        return super().convolve(x if self.propagate_back else x.detach(), weight, bias)

    def reset(self) -> None:
        """Draws new weights, except those that the constructor was given, and zeroes the gradients."""
        for parameter, is_kept in (self.weight, self._keeps_weight), (self.bias, self._keeps_bias):
            if parameter is not None and not is_kept:
                parameter.forward[...] = uniform_parameter(parameter.shape, self.weight.forward[0].size).forward
        self.zero_grad()

    def _adopt(self, parameter: Parameter, role: str, value: ArrayLike | None, gradient: ArrayLike | None) -> None:
        def fitted(given: ArrayLike, argument: str) -> Array:
            array, (outputs, *rest) = np.asarray(given, FLOAT), parameter.shape
            if array.shape not in (parameter.shape, (self.groups, outputs // self.groups, *rest)):
                raise ValueError(f"{argument} has shape {array.shape}, but the layer's {role} has {parameter.shape}.")
            return array if array.shape == parameter.shape else array.reshape(parameter.shape)

        if value is not None:
            parameter.forward = fitted(value, f"init_{role}")
        if gradient is not None:
            parameter.grad = fitted(gradient, f"init_grad_{role}")


class SpatialShareConvolution(SpatialConvolution):
    """A convolution whose scratch memory belongs to the whole model once that has been through `share_convolution`."""

    @classmethod
    def from_conv(cls, conv: Conv2d) -> "SpatialShareConvolution":
        """Returns a new layer with the settings of `conv`, and copies of its weights and gradients."""
        if not isinstance(conv, Conv2d):
            raise TypeError(f"from_conv takes a Conv2d or a SpatialConvolution, not a {type(conv).__name__}.")
        layer = cls.__new__(cls)
        vars(layer).update(
            vars(conv), weight=copy.deepcopy(conv.weight), bias=copy.deepcopy(conv.bias), _scratch=Scratch()
        )
        return layer


def share_convolution(model: M) -> M:
    """Gives all of the model's convolutions one new pair of scratch buffers, and returns the model.

    Each `Conv2d` and `SpatialConvolution` becomes a `SpatialShareConvolution` in place, so every reference to it, and
    every tied weight, still holds. Results stay exactly the same.
    """
    scratch = Scratch()
    for layer in model.modules():
        if isinstance(layer, Convolution):
            layer._scratch = scratch
        if type(layer) in (Conv2d, SpatialConvolution):
            layer.__class__ = SpatialShareConvolution
    return model
