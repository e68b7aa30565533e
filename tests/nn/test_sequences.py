"""Recurrent and attention layers against PyTorch, in the options that take or give several fields."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from distnn import autodiff, nn
from distnn.autodiff import ShapeError, constant, parameter
from distnn.autodiff.ops.attention import attention_weights, weighted_values
from distnn.autodiff.ops.recurrent import GATES, STATES, recurrent
from distnn.nn import functional as F
from distnn.nn.random import drawing_from
from tests.autodiff.finite_differences import check_derivatives
from tests.nn.test_layers import twins

LENGTHS = np.array([4, 7, 1, 6, 7])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def flattened(outputs):
    return [leaf for each in outputs for leaf in flattened(each)] if isinstance(outputs, tuple) else [outputs]


def compare(make, call, *arrays):
    """`call(module, convert, *inputs)` must give equal outputs and gradients. `convert` makes a constant."""
    ours, theirs = twins(make)
    fields, tensors = list(map(parameter, arrays)), [torch.tensor(array, requires_grad=True) for array in arrays]
    outputs, expected = flattened(call(ours, np.asarray, *fields)), flattened(call(theirs, torch.tensor, *tensors))
    sum((output * normal(*output.shape)).sum() for output in outputs).activate_sgd()
    sum((output * torch.tensor(normal(*output.shape))).sum() for output in expected).backward()
    pairs = [(output.forward, other) for output, other in zip(outputs, expected, strict=True)]
    pairs += [(field.grad, tensor.grad) for field, tensor in zip(fields, tensors)]
    pairs += [(weight.grad, theirs.get_parameter(name).grad) for name, weight in ours.named_parameters()]
    for actual, wanted in pairs:
        assert (actual.shape, actual.dtype) == (wanted.shape, np.float32)
        np.testing.assert_allclose(actual, wanted.detach(), atol=2e-5 * max(1, wanted.abs().max().item()))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["full", "packed"])
@pytest.mark.parametrize(
    ("units", "layers", "bidirectional", "batch_first"),
    [(3, 1, False, False), (37, 2, True, True), (144, 1, True, False)],
)
def test_recurrent_layers(name, lengths, units, layers, bidirectional, batch_first):
    def call(layer, convert, x, *state):
        state = state if name == "LSTM" else state[0]
        if convert is np.asarray:
            return layer(x, state, lengths=lengths)
        if lengths is None:
            return layer(x, state)
        output, final = layer(pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False), state)
        return pad_packed_sequence(output, batch_first)[0], final

    x, states = normal(5, 7, 9) if batch_first else normal(7, 5, 9), normal(2, layers * (1 + bidirectional), 5, units)
    options = {"batch_first": batch_first, "bidirectional": bidirectional}
    compare(lambda lib: getattr(lib, name)(9, units, layers, **options), call, x, *states[: STATES[name.lower()]])


def test_recurrent_dropout_lies_between_the_layers():
    compare(lambda lib: lib.LSTM(9, 4, 3, dropout=1.0), lambda layer, _, x: layer(x), normal(7, 5, 9))


def test_a_row_of_no_length_keeps_its_state():
    state = normal(1, 2, 4)
    output, final = nn.GRU(3, 4)(normal(5, 2, 3), state, lengths=[0, 5])
    assert not output.forward[:, 0].any()
    np.testing.assert_array_equal(final.forward[:, 0], state[:, 0])


PADDING = np.arange(7) >= LENGTHS[:, None]
MASKS = {
    "none": {},
    "padding": {"key_padding_mask": PADDING},
    "boolean": {"attn_mask": (normal(19, 7) > 0) & (np.arange(7) > 0), "key_padding_mask": PADDING},
    "floats for each head": {"attn_mask": normal(10, 19, 7), "key_padding_mask": normal(5, 7)},
}


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("options", [{"batch_first": True}, {"kdim": 3, "vdim": 5, "bias": False}], ids=str)
def test_multihead_attention(masks, options):
    def call(layer, convert, *inputs):
        given = {name: convert(mask) for name, mask in MASKS[masks].items()}
        return layer(*inputs, **given, average_attn_weights=masks == "padding")

    inputs = [normal(5, 19, 12), normal(5, 7, options.get("kdim", 12)), normal(5, 7, options.get("vdim", 12)) ** 2]
    inputs = inputs if "batch_first" in options else [each.swapaxes(0, 1) for each in inputs]
    compare(lambda lib: lib.MultiheadAttention(12, 2, **options), call, *inputs)


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
@pytest.mark.parametrize("positions", [7, 150])
def test_transformer_layer(norm_first, activation, positions):
    def call(layer, convert, x):
        causal = None if convert is np.asarray else torch.ones(positions, positions, dtype=bool).triu(1)
        return layer(x, causal, convert(np.arange(positions) >= positions * LENGTHS[:, None] // 7), is_causal=True)

    def make(lib):
        return lib.TransformerEncoderLayer(16, 4, 24, 0.0, activation, batch_first=True, norm_first=norm_first)

    compare(make, call, normal(5, positions, 16))


@pytest.mark.parametrize("heads", [(), (2,)])
def test_the_attention_function_with_a_learned_bias_and_a_query_that_sees_nothing(heads):
    def call(_, convert, q, k, v, bias):
        attend = (F if convert is np.asarray else torch.nn.functional).scaled_dot_product_attention
        mask = convert((normal(4, 6) > 0) & (np.arange(4) > 0)[:, None])
        return attend(q, k, v, bias, scale=0.3), attend(q, k, v, mask), attend(q, k, v, is_causal=True)

    inputs = normal(3, *heads, 4, 5), normal(3, *heads, 6, 5), normal(3, *heads, 6, 2), normal(4, 6)
    compare(lambda lib: lib.Identity(), call, *inputs)


def test_attention_drops_weights_in_training_only():
    layer, x = nn.MultiheadAttention(4, 2, 0.25, batch_first=True), normal(20, 30, 4)
    with drawing_from(0):
        dropped = layer(x, x, x, average_attn_weights=False)[1].forward
    whole = layer.eval()(x, x, x, average_attn_weights=False)[1].forward
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(dropped[dropped > 0] * 0.75, whole[dropped > 0], rtol=1e-6)


def recurrent_op(cell):
    def op(x, state, *weights):
        output, *final = recurrent(cell, x, [state[i] for i in range(len(state))], *weights, [2, 3], reverse=True)
        return autodiff.cat([output, autodiff.stack(final)])

    width = 2 * GATES[cell]
    weights = normal(width, 4), normal(width, 2), *normal(2, width)
    return op, (normal(3, 2, 4), normal(STATES[cell], 2, 2), *weights)


OPS = {
    "lstm": recurrent_op("lstm"),
    "gru": recurrent_op("gru"),
    "attention": (
        lambda q, k, v, bias: weighted_values(attention_weights(q, k, bias, True, 0.7), v),
        (normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 3), normal(1, 2, 3, 5)),
    ),
    "layer_norm": (lambda x, *affine: F.layer_norm(x, [5], *affine), (normal(2, 3, 5), *normal(2, 5))),
}


@pytest.mark.parametrize("name", OPS)
def test_both_derivatives_match_finite_differences_and_the_kernels_agree(name):
    op, arrays = OPS[name]
    check_derivatives(op, *arrays)
    # Squared, so that the inputs do not all move at one rate, which a softmax or a norm would hide.
    single, double = (op(*(parameter(a, dtype) ** 2 for a in arrays)) for dtype in (np.float32, np.float64))
    assert np.abs(double.total_derivative()).max() > 0.1
    np.testing.assert_allclose(single.total_derivative(), double.total_derivative(), rtol=1e-3, atol=1e-4)


def test_a_row_has_the_same_bits_in_any_batch_and_with_any_padding():
    lstm = nn.LSTM(8, 20, 2, batch_first=True, bidirectional=True)
    encoder = nn.TransformerEncoderLayer(40, 4, 24, activation="gelu", batch_first=True).eval()

    def run(x, lengths):
        return encoder(lstm(x, lengths=lengths)[0], None, np.arange(x.shape[1]) >= lengths[:, None]).forward

    x, lengths = normal(21, 140, 8), np.arange(21) * 6 + 1
    together = run(x, lengths)
    for row in 0, 3, 20:
        alone = run(x[row : row + 1, : lengths[row]], lengths[row : row + 1])
        np.testing.assert_array_equal(alone[0], together[row, : lengths[row]])


X = normal(5, 7, 4)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.LSTM(3, 2, batch_first=True)(X), ShapeError, r"LSTM: .*\(N, T, 3\), but got \(5, 7, 4\)"),
        (lambda: nn.GRU(4, 2)(X[0]), ShapeError, r"\(T, N, 4\), but got \(7, 4\)"),
        (lambda: nn.GRU(4, 2)(X, normal(1, 5, 2)), ShapeError, r"initial state of shape \(1, 7, 2\)"),
        (lambda: nn.LSTM(4, 2)(X, LENGTHS), TypeError, "lengths="),
        (lambda: nn.LSTM(4, 2)(X, lengths=LENGTHS), ShapeError, "each of 7 rows"),
        (lambda: nn.LSTM(4, 2, batch_first=True)(X, lengths=LENGTHS + 1), ValueError, "length 8"),
        (lambda: nn.LSTM(4, 0), ValueError, "hidden_size"),
        (lambda: nn.MultiheadAttention(4, 3), ValueError, "must divide"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, PADDING), ShapeError, "batch_first"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X[1:]), ShapeError, "Each key needs a value"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, attn_mask=PADDING), ShapeError, r"\(5, 5\) or \(14, 5, 5\)"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, constant(PADDING.T * 1)), TypeError, "booleans or floats"),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation="swish"), ValueError, "'swish'"),
        (lambda: F.cross_entropy(X, PADDING * 1), ShapeError, r"transpose\(1, 2\)"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
