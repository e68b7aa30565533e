"""The Transformer's encoder, which with `is_causal` is also the body of a language model."""

import copy
from collections.abc import Callable

from distnn.arguments import whole_number
from distnn.autodiff.field import DifferentiableField, Operand, as_field
from distnn.autodiff.ops.activations import gelu, relu
from distnn.nn.containers import ModuleList
from distnn.nn.layers.attention import MultiheadAttention
from distnn.nn.layers.dropout import Dropout
from distnn.nn.layers.linear import Linear
from distnn.nn.layers.normalization import LayerNorm
from distnn.nn.module import Module

_ACTIVATIONS: dict[str, Callable[..., DifferentiableField]] = {"relu": relu, "gelu": gelu}


class TransformerEncoderLayer(Module):
    """Applies self-attention and then a feed-forward network, each with a residual connection.

    It normalises each sum, or with `norm_first` each branch's input. Masks are as in `MultiheadAttention`. A fit needs
    `batch_first`.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[..., DifferentiableField] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be 'relu', 'gelu', a function or a layer, but got {activation!r}.")
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm_first = bool(norm_first)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def forward(
        self,
        src: Operand,
        src_mask: Operand | None = None,
        src_key_padding_mask: Operand | None = None,
        is_causal: bool = False,
    ) -> DifferentiableField:
        def attend(x: DifferentiableField) -> DifferentiableField:
            y, _ = self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)
            return self.dropout1(y)

        x = as_field(src)
        if self.norm_first:
            x = attend(self.norm1(x)) + x
            return self._feed_forward(self.norm2(x)) + x
        x = self.norm1(attend(x) + x)
        return self.norm2(self._feed_forward(x) + x)

    def _feed_forward(self, x: DifferentiableField) -> DifferentiableField:
        return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))


class TransformerEncoder(Module):
    """Applies `num_layers` copies of `encoder_layer`, which all start from its weights, and then `norm`."""

    def __init__(
        self, encoder_layer: Module, num_layers: int, norm: Module | None = None, enable_nested_tensor: bool = True
    ) -> None:
        super().__init__()
        self.num_layers = whole_number("num_layers", num_layers)
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.norm = norm

    def forward(
        self,
        src: Operand,
        mask: Operand | None = None,
        src_key_padding_mask: Operand | None = None,
        is_causal: bool | None = None,
    ) -> DifferentiableField:
        x = as_field(src)
        for layer in self.layers:
            x = layer(x, mask, src_key_padding_mask, bool(is_causal))
        return x if self.norm is None else self.norm(x)
