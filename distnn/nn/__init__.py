"""Layers and losses, under PyTorch's names."""

from distnn.nn import functional
from distnn.nn.activations import ELU, GELU, LeakyReLU, LogSoftmax, ReLU, Sigmoid, SiLU, Softmax, Softplus, Tanh
from distnn.nn.adaptive import AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveMaxPool1d, AdaptiveMaxPool2d
from distnn.nn.class_losses import CrossEntropyLoss, NLLLoss
from distnn.nn.constant import Constant
from distnn.nn.dropout import Dropout, Dropout2d
from distnn.nn.embedding import Embedding
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.nn.normalization import GroupNorm, LayerNorm
from distnn.nn.shaping import Flatten, Identity, Unflatten
from distnn.nn.value_losses import BCEWithLogitsLoss, HuberLoss, KLDivLoss, L1Loss, MSELoss, PoissonNLLLoss

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "BCEWithLogitsLoss",
    "Constant",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "HuberLoss",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "LogSoftmax",
    "Loss",
    "MSELoss",
    "Module",
    "NLLLoss",
    "PoissonNLLLoss",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Unflatten",
    "functional",
]
