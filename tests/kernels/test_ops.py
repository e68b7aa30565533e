"""The vector activations, softmax, layer norm and dropout, at sizes and values that the layers' tests do not reach."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from distnn.kernels import instructions
from distnn.kernels.elementwise import run
from distnn.kernels.instructions import Expression, Program
from distnn.kernels.ops.attention import Attention
from distnn.kernels.ops.dropout import drop
from distnn.kernels.ops.layer_norm import normalize_rows
from distnn.kernels.ops.softmax import probabilities, through_softmax

MAGNITUDES = np.r_[np.geomspace(1e-30, 1e6, 5000), np.linspace(0, 20, 5001)]
VALUES = np.float32(np.r_[MAGNITUDES, -MAGNITUDES])
FUNCTIONS = {
    instructions.ERF: (torch.erf, 6e-7),
    instructions.SIGMOID: (torch.sigmoid, 1e-37),
    instructions.TANH: (torch.tanh, 0),
    instructions.SILU: (torch.nn.functional.silu, 1e-35),
    instructions.GELU: (torch.nn.functional.gelu, 5e-7),
    instructions.GELU_BY_TANH: (lambda x: torch.nn.functional.gelu(x, approximate="tanh"), 1e-7),
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def execute(instruction, values):
    x = Expression()
    return run(Program([x], [Expression(instruction, x, 1.0)]), [values], values.shape, (values.shape,))[0]


def exact(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_are_accurate_everywhere(function):
    (oracle, floor), x = FUNCTIONS[function], exact(VALUES)
    oracle(x).sum().backward()
    np.testing.assert_allclose(execute(function, VALUES), oracle(x).detach(), rtol=5e-7, atol=floor)
    np.testing.assert_allclose(execute(function + instructions.TO_SLOPE, VALUES), x.grad, atol=3e-6)
    assert np.isnan(execute(function, np.float32([np.nan])))


@pytest.mark.parametrize(("function", "oracle"), [(instructions.EXP, np.exp), (instructions.EXPM1, np.expm1)])
def test_exponentials_are_accurate_up_to_overflow(function, oracle):
    values = np.float32([*VALUES, *np.linspace(-110, 95, 4001), np.inf, -np.inf, np.nan])
    with np.errstate(over="ignore"):
        expected = oracle(np.float64(values)).astype(np.float32)
    np.testing.assert_allclose(execute(function, values), expected, rtol=5e-7, atol=3e-45)


def test_gates_saturate():
    ends = np.float32([-np.inf, -3e38, 3e38, np.inf])
    assert execute(instructions.SIGMOID, ends).tolist() == [0, 0, 1, 1]
    assert execute(instructions.TANH, ends).tolist() == [-1, -1, 1, 1]


@pytest.mark.parametrize(("shape", "axis"), [((3, 70, 301), 1), ((3, 70, 301), 2), ((5, 9, 3), 1), ((50_000,), 0)])
def test_softmax(shape, axis):
    x, change = exact(5 * normal(*shape)), normal(*shape)[::-1]
    x.softmax(axis).backward(exact(change.copy()))
    y = probabilities(5 * normal(*shape), axis)
    np.testing.assert_allclose(y, x.softmax(axis).detach(), rtol=1e-5)
    np.testing.assert_allclose(through_softmax(y, change, axis), x.grad, atol=1e-5)


def test_softmax_of_what_is_not_finite():
    x = np.float32([[-np.inf, 0], [-np.inf, -np.inf], [np.nan, 0], [0, np.nan], [np.inf, 0], [-3e38, 3e38]])
    np.testing.assert_array_equal(probabilities(x, 1), torch.tensor(x).softmax(1))


@pytest.mark.parametrize(("rows", "features"), [(601, 7), (3, 4096)])
def test_layer_norm(rows, features):
    arrays, change = (normal(rows, features) + 10, *normal(2, features)), normal(features, rows).T
    x, *affine = tensors = list(map(exact, arrays))
    expected = torch.nn.functional.layer_norm(x, [features], *affine)
    expected.backward(exact(change))
    y, backward = normalize_rows(*arrays, 1e-5)
    for actual, wanted in zip((y, *backward(change)), (expected.detach(), *(tensor.grad for tensor in tensors))):
        np.testing.assert_allclose(actual, wanted, atol=2e-5 * wanted.abs().max().item())


def test_dropout_masks_are_independent_across_positions_and_keys():
    size = 2**18
    masks = [drop(np.ones(size, np.float32), (0,), 0.5, key) - 1 for key in (0, 1, 2**32, 2**62 + 12345)]
    for first in masks:
        for second in masks:
            correlations = np.fft.irfft(np.fft.rfft(first) * np.fft.rfft(second).conj()) / np.sqrt(size)
            assert np.abs(correlations[first is second :]).max() < 6  # Standard deviations, at every lag.


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")])
def test_narrower_vectors(cpu, features):
    tests = [
        __file__,
        "tests/nn/test_sequences.py",
        "-k",
        "not (narrower or mistakes or derivatives or multihead)",
        "-q",
        "-x",
    ]
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", "pytest", *tests], env=environment, check=True, timeout=550)


@pytest.mark.parametrize(("queries", "keys", "features", "values"), [(1, 1, 1, 1), (65, 65, 64, 64), (37, 130, 8, 45)])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("bias_shape", [None, (2, 1, 1, -1), (1, 3, -2, -1)])
def test_attention(queries, keys, features, values, is_causal, bias_shape):
    arrays = [normal(2, 3, queries, features), normal(features, keys, 3, 2).T, normal(2, 3, keys, values)]
    bias = bias_shape and normal(*({-1: keys, -2: queries}.get(size, size) for size in bias_shape))
    (q, k, v), change = map(exact, arrays), normal(2, 3, values, queries).swapaxes(2, 3)
    attention = Attention(*arrays, bias, is_causal, 0.3, 0.25, 7)
    scores = q @ k.mT * 0.3 + (0 if bias is None else exact(bias))
    if is_causal:
        scores = scores.masked_fill(torch.ones(queries, keys).triu(1) > 0, -np.inf)
    expected = scores.softmax(3) * exact(drop(np.ones(scores.shape, np.float32), (0, 1, 3, 2), 0.25, 7)) @ v
    expected.backward(exact(change))
    for ours, theirs in zip([attention.result(), *attention.adjoints(change)], (expected, q.grad, k.grad, v.grad)):
        np.testing.assert_allclose(ours, theirs.detach(), atol=3e-5)
