import copy

import numpy as np
import pytest
import torch

from distnn import models, nn
from distnn.autodiff import parameter
from distnn.nn import SpatialConvolution, SpatialShareConvolution, share_convolution

both_kinds = pytest.mark.parametrize("kind", [SpatialConvolution, SpatialShareConvolution])


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run(model, x):
    """The output, then the gradients of the input and of each parameter, for a fixed output gradient."""
    x = parameter(x)
    model.zero_grad()
    output = model(x)
    output.activate_sgd(values(*output.shape, seed=1))
    return [output.forward.copy(), x.grad, *(p.grad.copy() for p in model.parameters())]


def assert_matches_pytorch(layer, x, **options):
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, *(p.forward for p in layer.parameters()))]
    output = torch.nn.functional.conv2d(*tensors, **options)
    output.backward(torch.from_numpy(values(*output.shape, seed=1)))
    for ours, theirs in zip(run(layer, x), [output.detach(), *(tensor.grad for tensor in tensors)], strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.numpy().dtype)
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-4, atol=1e-4)


def scratches(model):
    return {layer._scratch for layer in model.modules() if hasattr(layer, "_scratch")}


@both_kinds
@pytest.mark.parametrize("shape", [(1, 1, 3, 3), (1, 3, 3)])
def test_a_worked_example_whose_gradients_accumulate(kind, shape):
    layer = kind(1, 1, 2, 2, init_weight=np.arange(1, 5).reshape(1, 1, 1, 2, 2), init_bias=[0])
    for calls in 1, 2:
        x = parameter(np.arange(1, 10).reshape(shape))
        output = layer(x)
        output.sum().activate_sgd()
        assert output.shape == (*shape[:-2], 2, 2) and output.forward.squeeze().tolist() == [[37, 47], [67, 77]]
        assert x.grad.squeeze().tolist() == [[1, 3, 2], [4, 10, 6], [3, 7, 4]]
        assert (layer.weight.grad.squeeze() / calls).tolist() == [[12, 16], [24, 28]]
        assert layer.bias.grad.tolist() == [4 * calls]


@both_kinds
@pytest.mark.parametrize("with_bias", [True, False])
def test_width_comes_first_and_any_batch_size_follows_any_other(kind, with_bias):
    layer = kind(4, 6, 3, 2, 2, 1, 1, 2, 2, with_bias=with_bias)
    assert layer.weight.shape == (6, 2, 2, 3) and len(layer.parameters()) == 1 + with_bias
    assert (layer.kernel_w, layer.kernel_h, layer.stride_w, layer.pad_h, layer.n_group) == (3, 2, 2, 2, 2)
    for batch in (2,), (19,), (1,), ():
        assert_matches_pytorch(layer, values(*batch, 4, 5, 8), stride=(1, 2), padding=(2, 1), groups=2)


def test_initial_values_are_uniform_within_the_fan_in_bound():
    layer = SpatialShareConvolution(4, 300, 3, 3)
    for array in layer.weight.forward, layer.bias.forward:
        assert 0.95 / 6 < -array.min() <= 1 / 6 and 0.95 / 6 < array.max() <= 1 / 6


def test_propagate_back_skips_only_the_input_gradient():
    plain = SpatialShareConvolution(2, 3, 2, 2)
    first = SpatialShareConvolution(2, 3, 2, 2, 1, 1, 0, 0, 1, False)
    first.load_state_dict(plain.state_dict())
    (output, gradient, *rest), expected = run(first, values(2, 2, 4, 4)), run(plain, values(2, 2, 4, 4))
    assert gradient is None
    np.testing.assert_equal([output, *rest], [expected[0], *expected[2:]])


def test_a_penalty_is_added_once_per_backward_call():
    penalties = {"w_regularizer": nn.Regularizer(l1=0.5, l2=2), "b_regularizer": nn.Regularizer(l2=3)}
    plain, penalised = SpatialShareConvolution(2, 3, 2, 2), SpatialShareConvolution(2, 3, 2, 2, **penalties)
    penalised.load_state_dict(plain.state_dict())
    added = [ours - base for ours, base in zip(run(penalised, values(5, 2, 4, 4)), run(plain, values(5, 2, 4, 4)))]
    weight, bias = plain.weight.forward, plain.bias.forward
    for found, expected in zip(added, [0, 0, 0.5 * np.sign(weight) + 2 * weight, 3 * bias]):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_given_arrays_are_adopted_without_a_copy():
    given = [values(2, 3, 1, 2, 2), values(6), np.ones((2, 3, 1, 2, 2), np.float32), np.ones(6, np.float32)]
    layer = SpatialShareConvolution(2, 6, 2, 2, 1, 1, 0, 0, 2, True, None, None, *given)
    held = layer.weight.forward, layer.bias.forward, layer.weight.grad, layer.bias.grad
    assert all(map(np.shares_memory, given, held))
    layer(np.ones((1, 2, 2, 2), np.float32)).sum().activate_sgd()
    assert (given[2] == 2).all() and (given[3] == 2).all()


@pytest.mark.parametrize("given", [{}, {"init_weight": values(3, 2, 2, 2)}, {"init_bias": values(3)}])
def test_reset_keeps_a_given_weight_or_bias(given):
    layer = SpatialShareConvolution(2, 3, 2, 2, **given)
    before = layer.state_dict()
    layer.reset()
    for name, array in layer.state_dict().items():
        assert np.array_equal(array, before[name]) == (f"init_{name}" in given)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: SpatialShareConvolution(2, 2, 3, 3, pad_w=-1, pad_h=-1), "negative"),
        (lambda: SpatialShareConvolution(3, 4, 1, 1, n_group=2), "divide"),
        (lambda: SpatialShareConvolution(4, 3, 1, 1, n_group=2), "divide"),
        (lambda: SpatialShareConvolution(1, 1, 2, 2, init_weight=np.ones(5)), r"init_weight has shape \(5,\)"),
        (lambda: SpatialShareConvolution(1, 1, 2, 2, init_bias=[0], with_bias=False), "no bias"),
        (lambda: SpatialShareConvolution(2, 1, 2, 2)(values(1, 3, 4, 4)), r"\(1, 3, 4, 4\)"),
        (lambda: SpatialShareConvolution(1, 1, 5, 2)(values(1, 1, 9, 4)), r"9\D+4"),
        (lambda: SpatialShareConvolution(1, 1, 1, 1)(values(4, 4)), r"\(4, 4\)"),
        (lambda: SpatialShareConvolution.from_conv(nn.Linear(2, 2)), "not a Linear"),
    ],
)
def test_mistakes_are_explained(call, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        call()


def test_from_conv_copies_weights_gradients_and_settings():
    conv, x = SpatialConvolution(4, 2, 3, 2, 2, 1, 1, 0, 2, w_regularizer=nn.Regularizer(l2=1)), values(2, 4, 5, 5)
    unscaled = run(conv, x)
    conv.name, conv.scale_w, conv.scale_b = "stem", 2.0, 0.5
    expected = run(conv, x)
    np.testing.assert_equal(expected[2:], [unscaled[2] * 2, unscaled[3] / 2])

    layer = SpatialShareConvolution.from_conv(conv)
    assert (type(layer), type(conv), layer.name) == (SpatialShareConvolution, SpatialConvolution, "stem")
    for ours, theirs in zip(layer.parameters(), conv.parameters(), strict=True):
        np.testing.assert_array_equal(ours.grad, theirs.grad)
        assert not np.shares_memory(ours.forward, theirs.forward) and not np.shares_memory(ours.grad, theirs.grad)
    np.testing.assert_equal(run(layer, x), expected)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 3, 3, padding=1)
        self.branches = {"deep": [nn.Sequential(SpatialConvolution(3, 3, 1, 1), nn.Tanh())]}
        self.twice = SpatialShareConvolution(3, 3, 3, 3, pad_w=1, pad_h=1)
        self.first = self.stem.__call__  # A reference that no list of children shows.

    def forward(self, x):
        x = self.first(x)
        return self.twice(self.twice(x) + self.branches["deep"][0](x))


def test_sharing_reaches_every_convolution_and_shares_no_weights():
    model = Graph()
    parameters = model.parameters()
    assert share_convolution(model) is model
    layers = [model.first.__self__, model.branches["deep"][0][0], model.twice]
    assert {type(layer) for layer in layers} == {SpatialShareConvolution}
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and len(parameters) == 6
    [first], [second] = scratches(model), scratches(share_convolution(model))
    assert first is not second


def test_a_bare_convolution_is_converted():
    conv = nn.Conv2d(1, 1, 1)
    assert share_convolution(conv) is conv and type(conv) is SpatialShareConvolution


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_later_layers_do_not_spoil_an_earlier_ones_gradient(batch):
    model, x = Graph(), values(*batch, 2, 6, 6)
    expected = run(model, x)
    np.testing.assert_equal(run(share_convolution(model), x), expected)


@pytest.mark.parametrize("make", [models.cifar_resnet, models.cifar_vgg])
def test_sharing_saves_memory_and_changes_no_bit(make):
    bare, x = make(), values(4, 3, 32, 32)
    shared = share_convolution(copy.deepcopy(bare))
    for ours, expected in zip(run(shared, x), run(bare, x), strict=True):
        assert expected.any() and ours.tobytes() == expected.tobytes()
    [pair], own = scratches(shared), [scratch.nbytes for scratch in scratches(bare)]
    assert 0 < max(own) <= pair.nbytes < sum(own) / 2
