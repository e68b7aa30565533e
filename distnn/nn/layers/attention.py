"""Attention, as in "Attention is all you need" (Vaswani et al., 2017)."""

import math

import numpy as np

from distnn.arguments import whole_number
from distnn.autodiff.field import DifferentiableField, Operand, Parameter, ShapeError, as_field, parameter, recording
from distnn.autodiff.ops.arithmetic import where
from distnn.autodiff.ops.attention import attend, attention_weights, weighted_values
from distnn.autodiff.ops.dense import linear
from distnn.nn.layers.dropout import checked_probability, dropout
from distnn.nn.layers.linear import Linear
from distnn.nn.module import Module
from distnn.nn.random import draw_seed, generator


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> DifferentiableField:
    """Attends over (N, heads, positions, features), or that without heads. Here True in a mask means "attend"."""
    mask = None if attn_mask is None else _checked_mask(attn_mask, "attn_mask")
    return attention(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: DifferentiableField | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    shares_keys: bool,
) -> DifferentiableField:
    """Works like `scaled_dot_product_attention`, but takes any mask."""
    q, k, v = fields = [as_field(each) for each in (query, key, value)]
    if not q.ndim == k.ndim == v.ndim in (3, 4):
        raise ShapeError(f"Expected inputs with three axes each, or four, but got {[each.shape for each in fields]}.")
    while mask is not None and mask.ndim < q.ndim:
        mask = mask.unsqueeze(0)
    if shares_keys or (q.ndim == 4 and k.shape[1] == 1 < q.shape[1]):
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    if q.ndim == 3:
        q, k, v = (each.unsqueeze(1) for each in (q, k, v))
        mask = None if mask is None else mask.unsqueeze(1)
    factor = q.shape[-1] ** -0.5 if scale is None else float(scale)
    y = attend(q, k, v, mask, bool(is_causal), factor, p, draw_seed() if checked_probability(p) else 0)
    return y.squeeze(1) if fields[0].ndim == 3 else y


class MultiheadAttention(Module):
    """Attends over (T, N, features), or (N, T, features) with `batch_first`, which a fit needs.

    It returns the output and the weights. In a mask True means "do not attend", and floats are added to the scores.
    `key_padding_mask` is (N, keys), and `attn_mask` (queries, keys) or (N * num_heads, queries, keys).
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = whole_number("embed_dim", embed_dim), whole_number("num_heads", num_heads)
        if embed_dim % num_heads:
            raise ValueError(f"The number of heads must divide the width, but got {num_heads} and {embed_dim}.")
        self.kdim = self.embed_dim if kdim is None else whole_number("kdim", kdim)
        self.vdim = self.embed_dim if vdim is None else whole_number("vdim", vdim)
        self.dropout, self.batch_first = checked_probability(dropout), bool(batch_first)
        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = _xavier(3 * embed_dim, embed_dim) if is_packed else None
        if not is_packed:
            self.q_proj_weight = _xavier(embed_dim, embed_dim)
            self.k_proj_weight = _xavier(embed_dim, self.kdim)
            self.v_proj_weight = _xavier(embed_dim, self.vdim)
        self.in_proj_bias = parameter(np.zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            self.out_proj.bias.forward.fill(0)

    def forward(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        key_padding_mask: Operand | None = None,
        need_weights: bool = True,
        attn_mask: Operand | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[DifferentiableField, DifferentiableField | None]:
        q, k, v = (self._heads(as_field(x), index) for index, x in enumerate((query, key, value)))
        bias = self._bias(key_padding_mask, attn_mask, q.shape[0], q.shape[2], k.shape[2])
        weights, p = None, self.dropout * self.training
        if need_weights:
            weights = dropout(attention_weights(q, k, bias, bool(is_causal), q.shape[3] ** -0.5), p)
            y, weights = weighted_values(weights, v), weights.mean(1) if average_attn_weights else weights
        else:
            y = attention(q, k, v, bias, p, is_causal, None, False)
        y = self.out_proj(y.transpose(1, 2).flatten(2))
        return y if self.batch_first else y.transpose(0, 1), weights

    def _heads(self, x: DifferentiableField, index: int) -> DifferentiableField:
        """Projects the query (0), key (1) or value (2), and returns it as (N, heads, positions, features)."""
        width = (self.embed_dim, self.kdim, self.vdim)[index]
        rows = slice(index * self.embed_dim, (index + 1) * self.embed_dim)
        if x.ndim != 3 or x.shape[2] != width:
            name, axes = ("query", "key", "value")[index], "N, T" if self.batch_first else "T, N"
            raise ShapeError(f"Expected a {name} of shape ({axes}, {width}), but got {x.shape}.")
        packed = self.in_proj_weight
        weight = getattr(self, f"{'qkv'[index]}_proj_weight") if packed is None else packed[rows]
        bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
        y = linear(x if self.batch_first else x.transpose(0, 1), weight, bias)
        return y.unflatten(2, (self.num_heads, self.embed_dim // self.num_heads)).transpose(1, 2)

    def _bias(
        self, key_padding_mask: Operand | None, attn_mask: Operand | None, rows: int, queries: int, keys: int
    ) -> DifferentiableField | None:
        bias = None
        if attn_mask is not None:
            bias, shapes = (
                _additive_mask(attn_mask, "attn_mask"),
                ((queries, keys), (rows * self.num_heads, queries, keys)),
            )
            if bias.shape not in shapes:
                raise ShapeError(f"Expected an attn_mask of shape {shapes[0]} or {shapes[1]}, but got {bias.shape}.")
            bias = bias.unflatten(0, (1, 1, queries) if bias.ndim == 2 else (rows, self.num_heads))
        if key_padding_mask is not None:
            padding = _additive_mask(key_padding_mask, "key_padding_mask")
            if padding.shape != (rows, keys):
                hint = "" if self.batch_first else " Is batch_first=True missing?"
                raise ShapeError(f"Expected a key_padding_mask of shape {(rows, keys)}, but got {padding.shape}.{hint}")
            padding = padding.unflatten(1, (1, 1, keys))
            bias = padding if bias is None else bias + padding
        return bias


def _additive_mask(mask: Operand, name: str) -> DifferentiableField:
    field = _checked_mask(mask, name)
    return where(field, -math.inf, 0.0) if field.dtype.kind == "b" else field


def _checked_mask(mask: Operand, name: str) -> DifferentiableField:
    field = as_field(mask)
    if field.dtype.kind == "b":
        return field
    if field.dtype.kind != "f":
        raise TypeError(f"{name} must hold booleans or floats, not {field.dtype}. Compare it, as in ids == 0.")
    if recording.enabled and not field.needs_gradient and _is_zeros_and_ones(field.forward):
        raise ValueError(
            f"{name} holds the floats 0 and 1, which would be added to the scores and hide nothing. "
            "A boolean column reaches the model as floats, so compare it, as in mask == 1."
        )
    return field


def _is_zeros_and_ones(mask: np.ndarray) -> bool:
    return mask.max(initial=0) == 1 and bool(((mask == 0) | (mask == 1)).all())


def _xavier(rows: int, columns: int) -> Parameter:
    bound = math.sqrt(6 / (rows + columns))
    return parameter(generator().uniform(-bound, bound, (rows, columns)))
