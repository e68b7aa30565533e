"""Layers and losses, under PyTorch's names."""

from distnn.nn import functional
from distnn.nn.containers import ModuleList, Sequential
from distnn.nn.layers.activations import ELU, GELU, LeakyReLU, LogSoftmax, ReLU, Sigmoid, SiLU, Softmax, Softplus, Tanh
from distnn.nn.layers.attention import MultiheadAttention
from distnn.nn.layers.basic import Constant, Flatten, Identity, Unflatten
from distnn.nn.layers.convolution import Conv1d, Conv2d, ConvTranspose2d
from distnn.nn.layers.dropout import Dropout, Dropout2d
from distnn.nn.layers.embedding import Embedding, EmbeddingBag
from distnn.nn.layers.linear import Linear
from distnn.nn.layers.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm
from distnn.nn.layers.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from distnn.nn.layers.recurrent import GRU, LSTM
from distnn.nn.layers.spatial import Regularizer, SpatialConvolution, SpatialShareConvolution, share_convolution
from distnn.nn.layers.transformer import TransformerEncoder, TransformerEncoderLayer
from distnn.nn.loss import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    Loss,
    MSELoss,
    NLLLoss,
    PoissonNLLLoss,
)
from distnn.nn.module import Module

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Constant",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "GroupNorm",
    "HuberLoss",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "Loss",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "PoissonNLLLoss",
    "ReLU",
    "Regularizer",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SpatialConvolution",
    "SpatialShareConvolution",
    "Tanh",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Unflatten",
    "functional",
    "share_convolution",
]
