"""Layers and losses, under PyTorch's names."""

from distnn.nn import functional
from distnn.nn.activations import ELU, GELU, LeakyReLU, LogSoftmax, ReLU, Sigmoid, SiLU, Softmax, Softplus, Tanh
from distnn.nn.adaptive import AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveMaxPool1d, AdaptiveMaxPool2d
from distnn.nn.attention import MultiheadAttention
from distnn.nn.batch_norm import BatchNorm1d, BatchNorm2d
from distnn.nn.class_losses import CrossEntropyLoss, NLLLoss
from distnn.nn.constant import Constant
from distnn.nn.containers import ModuleList, Sequential
from distnn.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from distnn.nn.dropout import Dropout, Dropout2d
from distnn.nn.embedding import Embedding, EmbeddingBag
from distnn.nn.linear import Linear
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.nn.normalization import GroupNorm, LayerNorm
from distnn.nn.pooling import AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from distnn.nn.recurrent import GRU, LSTM
from distnn.nn.regularizers import Regularizer
from distnn.nn.shaping import Flatten, Identity, Unflatten
from distnn.nn.spatial import SpatialConvolution, SpatialShareConvolution, share_convolution
from distnn.nn.transformer import TransformerEncoder, TransformerEncoderLayer
from distnn.nn.value_losses import BCEWithLogitsLoss, HuberLoss, KLDivLoss, L1Loss, MSELoss, PoissonNLLLoss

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
