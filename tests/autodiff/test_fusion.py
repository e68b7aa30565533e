"""Fused ops against the same ops one by one, and against PyTorch."""

import itertools

import numpy as np
import pytest
import torch

from distnn import nn
from distnn.autodiff import constant, no_gradient, parameter
from distnn.autodiff.field import write_gradients
from distnn.autodiff.fusion import fusing, settle
from distnn.kernels import elementwise
from distnn.kernels.ops import batch_norm
from distnn.nn import functional as F
from tests.autodiff.test_memory_orders import assert_close, layouts, normal

STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b,
    lambda m, a, b: b - a * 0.5,
    lambda m, a, b: a / (b * b + 1),
    lambda m, a, b: m.silu(a) * b.sigmoid(),
    lambda m, a, b: m.gelu(a) + b.tanh().exp(),
    lambda m, a, b: m.hardswish(a) + m.leaky_relu(b, 0.1),
    lambda m, a, b: a.masked_fill(b > 9, 0).relu(),
    lambda m, a, b: a * (b.square().mean(1, keepdim=True) + 1).rsqrt(),
    lambda m, a, b: (a * b).mean((0, 2), keepdim=True) + a,
]


def random_function(seed):
    """Draws steps that each read any two earlier values, so that chains branch, join and grow past their limit.

    It also returns whether the function sums along single axes only, and so promises its bits.
    """
    rng = np.random.default_rng(seed)
    picks = [
        (rng.integers(len(STEPS)), -rng.integers(1, 3), rng.integers(4 + step)) for step in range(rng.integers(30))
    ]

    def function(m, *values):
        values = [*values, values[0] + values[1] * values[2]]
        for step, first, second in picks:
            values.append(STEPS[step](m, values[first], values[second]).tanh())
        return values[-1] + values[-2]

    return function, all(step < len(STEPS) - 1 for step, *_ in picks)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_chain_has_the_bits_of_its_ops_and_pytorchs_gradients(seed):
    (function, is_exact), rng = random_function(seed), np.random.default_rng(seed)
    shape = tuple(rng.choice([2, 5, 16, 33, 70], 3).tolist())
    shapes = shape, (1, *shape[1:]), tuple(np.where(rng.random(3) < 0.5, shape, 1).tolist())
    arrays = [layouts(normal(each, place))[rng.integers(7)] for place, each in enumerate(shapes)]
    fields, tensors = list(map(parameter, arrays)), [torch.tensor(a.astype(float), requires_grad=True) for a in arrays]
    with fusing():
        y = function(F, *fields)
        total = (y * normal(shape, 9)).sum()
    write_gradients(total, [])
    expected = function(torch.nn.functional, *tensors)
    expected.backward(torch.tensor(normal(shape, 9)).double())
    assert_close(y.forward, expected)
    for field, tensor in zip(fields, tensors):
        np.testing.assert_allclose(field.grad, tensor.grad, atol=1e-4 * max(1, tensor.grad.abs().max()))
    if is_exact:
        np.testing.assert_array_equal(y.forward, function(F, *map(constant, arrays)).forward)


@pytest.fixture
def calls(monkeypatch):
    """Returns a function that counts the calls of a kernel from then on."""

    def count(module, name):
        found, kernel = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: found.append(name) or kernel(*args))
        return found

    return count


def test_a_chain_and_its_sum_take_one_pass_each_way(calls):
    x, gate = parameter(normal((40, 50))), parameter(normal((50,)))
    passes = calls(elementwise, "_run")
    with fusing():
        y = (F.silu(x * gate + 1) * x).square().sum(1)
    assert len(passes) == 1
    y.activate_sgd(np.ones(40))
    assert len(passes) == 2


class Block(nn.Module):
    def __init__(self, lib, body):
        super().__init__()
        self.conv, self.norm, self.body = lib.Conv2d(8, 8, 3, padding=1), lib.BatchNorm2d(8), body

    def forward(self, x):
        return self.body(F, self, x)


BODIES = {
    "relu": lambda f, m, x: f.relu(m.conv(x)),
    "pooled": lambda f, m, x: f.max_pool2d(f.relu(m.conv(x)), 2),
    "normalized": lambda f, m, x: f.relu(m.norm(m.conv(x))),
    "relu6": lambda f, m, x: f.relu6(m.norm(m.conv(x) * 1) * 1) + f.relu6(m.norm(m.conv(x))),
    "residual": lambda f, m, x: f.hardtanh(x + m.norm(m.conv(x)), 0, 1.5),
    "product used again": lambda f, m, x: f.relu(y := m.conv(x)) * y,
    "pooled and used again": lambda f, m, x: f.max_pool2d(y := f.relu(m.conv(x)), 1) * y,
    "norm used again": lambda f, m, x: f.relu((y := m.norm(x)) + x) * (y + y),
}


@pytest.mark.parametrize(("name", "training"), list(itertools.product(BODIES, (True, False))))
def test_fused_layers_match_pytorch(name, training):
    ours, x = Block(nn, BODIES[name]).train(training), normal((5, 8, 6, 6)) * 4
    ours.norm.running_mean += 0.3
    theirs = torch.nn.ModuleDict({"conv": torch.nn.Conv2d(8, 8, 3, padding=1), "norm": torch.nn.BatchNorm2d(8)})
    theirs.train(training).load_state_dict({key: torch.tensor(array) for key, array in ours.state_dict().items()})
    field, tensor = parameter(x), torch.tensor(x, requires_grad=True)
    expected = BODIES[name](torch.nn.functional, theirs, tensor)
    with fusing():
        y = ours(field)
    y.activate_sgd(normal(y.shape, 1))
    expected.backward(torch.tensor(normal(y.shape, 1)))
    assert_close(y.forward, expected)
    assert_close(field.grad, tensor.grad)
    assert_close(ours.norm.running_var, theirs.norm.running_var)
    for key, weight in ours.named_parameters():
        if weight.grad is not None:
            np.testing.assert_allclose(weight.grad, theirs.get_parameter(key).grad, atol=1e-3)
    assert_close(ours.predict(x), BODIES[name](torch.nn.functional, theirs.eval(), tensor))


def test_a_residual_block_needs_no_element_wise_pass_and_inference_no_batch_norm(calls):
    passes, norms = calls(elementwise, "_run"), calls(batch_norm, "_normalize")
    with fusing():
        settle(Block(nn, BODIES["residual"])(normal((5, 8, 6, 6))))
    Block(nn, BODIES["normalized"]).predict(normal((5, 8, 6, 6)))
    assert (len(passes), len(norms)) == (0, 1)


def test_a_deferred_op_reads_its_operands_as_they_were():
    weight, state = parameter([1, 2]), np.float32([10, 20])
    with fusing():
        kept = weight * 2 + state
        state[:] = 0
        with no_gradient():
            fixed = kept * 1
    weight.data = [0, 0]
    assert kept.forward.tolist() == fixed.forward.tolist() == [12, 24]
    assert (kept.needs_gradient, fixed.needs_gradient) == (True, False)
