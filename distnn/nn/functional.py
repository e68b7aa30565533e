"""Layers and losses as functions, with PyTorch's names and arguments."""

from numpy.typing import ArrayLike

from distnn.autodiff.field import DifferentiableField, Operand
from distnn.autodiff.ops.activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from distnn.autodiff.ops.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from distnn.autodiff.ops.dense import linear
from distnn.autodiff.ops.indexing import embedding, one_hot
from distnn.autodiff.ops.normalization import (
    batch_norm,
    cosine_similarity,
    group_norm,
    instance_norm,
    layer_norm,
    normalize,
    rms_norm,
)
from distnn.autodiff.ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from distnn.autodiff.ops.resampling import interpolate, pad, pixel_shuffle
from distnn.nn.layers.attention import scaled_dot_product_attention
from distnn.nn.layers.dropout import dropout, dropout2d
from distnn.nn.loss import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    PoissonNLLLoss,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "dropout2d",
    "elu",
    "embedding",
    "gelu",
    "glu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "max_pool1d",
    "max_pool2d",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pixel_shuffle",
    "poisson_nll_loss",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


def cross_entropy(
    input: Operand,
    target: Operand,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> DifferentiableField:
    loss = CrossEntropyLoss(weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)
    return loss(input, target)


def nll_loss(
    input: Operand,
    target: Operand,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> DifferentiableField:
    return NLLLoss(weight, ignore_index=ignore_index, reduction=reduction)(input, target)


def mse_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> DifferentiableField:
    return MSELoss(reduction)(input, target)


def l1_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> DifferentiableField:
    return L1Loss(reduction)(input, target)


def huber_loss(input: Operand, target: Operand, reduction: str = "mean", delta: float = 1.0) -> DifferentiableField:
    return HuberLoss(reduction, delta)(input, target)


def binary_cross_entropy_with_logits(
    input: Operand,
    target: Operand,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> DifferentiableField:
    return BCEWithLogitsLoss(weight, reduction=reduction, pos_weight=pos_weight)(input, target)


def kl_div(
    input: Operand, target: Operand, *, reduction: str = "mean", log_target: bool = False
) -> DifferentiableField:
    return KLDivLoss(reduction, log_target)(input, target)


def poisson_nll_loss(
    input: Operand,
    target: Operand,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> DifferentiableField:
    return PoissonNLLLoss(log_input, full, eps=eps, reduction=reduction)(input, target)
