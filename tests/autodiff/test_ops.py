"""Every op: finite differences in both modes, and PyTorch's values and gradients. A new op needs a line in CASES."""

import importlib
import inspect
import pkgutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from distnn import autodiff
from distnn.autodiff import DifferentiableField, GradientPort, ShapeError, constant, parameter
from distnn.autodiff.fusion import fusing
from distnn.nn import functional
from distnn.nn.random import drawing_from
from tests.autodiff.finite_differences import check_derivatives


def find_ops():
    """The public functions that return a field, exported or not."""
    names = (module.name for module in pkgutil.walk_packages(autodiff.__path__, "distnn.autodiff."))
    return {
        name: function
        for module in [*map(importlib.import_module, names), functional]
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if name[0] != "_" and function.__annotations__.get("return") in (DifferentiableField, "DifferentiableField")
    }


PARTS_OF_OPS = {
    "constant",
    "as_field",
    "pointwise",
    "affine_field",
    "fused_field",
    "symmetric_field",
    "logical",  # It has no derivative.
    "through_axis",
    "sum_by_bag",
    "ramp_embedding",  # These two have only float32, and `test_ensemble` checks their gradients against PyTorch.
    "weighted_rows",
    "fading_sums",  # So have these three, which `test_histories` checks.
    "pair_products",
    "log_partition",
    "with_axis",
    "without_axis",
    "apply",
    "along",
    "clamp_to_numbers",
    "deferred",
    "dropped",
    "with_relu",
}
OPS = {name: op for name, op in find_ops().items() if name not in PARTS_OF_OPS}
OURS = SimpleNamespace(**OPS, array=constant)
TORCH = SimpleNamespace(**{**vars(torch), **vars(torch.nn.functional), "array": torch.tensor})
IDS, MASK, CLASSES = np.array([[1, 3, 1], [0, 2, 1]]), np.array([True, False, True]), np.array([2, -100, 0, 2])
IMAGES, SPECIAL = (2, 4, 5, 7), np.float32([np.nan, -np.inf, 1])
MORE_ACTIVATIONS = "relu6", "hardtanh", "hardsigmoid", "hardswish", "mish", "selu", "logsigmoid"
SMOOTH_FUNCTIONS = "acos asin atan cos erf expm1 log10 log1p log2 reciprocal rsqrt sin square tan".split()  # noqa: SIM905
STEP_FUNCTIONS = "ceil", "floor", "round", "sign", "trunc"

# (op, function of a library and the inputs, the inputs' shapes...). It is run with our ops and with PyTorch's.
CASES = [
    ("scaled_dot_product_attention", lambda m, *qkv: m.scaled_dot_product_attention(*qkv), IMAGES, IMAGES, IMAGES),
    ("add", lambda m, a, b: a + b, (2, 3), (2, 3)),
    ("add", lambda m, a, b: 1 + m.add(a, b) + a, (2, 1, 3), (4, 1)),
    ("subtract", lambda m, a, b: 2 - m.subtract(a, b), (3,), (2, 3)),
    ("multiply", lambda m, a, b: m.multiply(a, b) * a * 0.3, (2, 3), ()),
    ("multiply", lambda m, a: a * m.array(IDS) * m.array(MASK), (2, 3)),
    ("divide", lambda m, a, b: m.divide(a, b * b + 1) / 3 + 2 / b.exp(), (2, 1), (2, 3)),
    ("negative", lambda m, a: -a, ()),
    ("pow", lambda m, a: a**3 + m.pow(a * a + 1, -0.7) + a**1, (2, 3)),
    ("matmul", lambda m, a, b: a @ b, (2, 3), (3, 4)),
    ("matmul", lambda m, a, b: a @ b, (5, 2, 3), (3, 4)),
    ("matmul", lambda m, a, b: a @ b, (5, 1, 2, 3), (4, 3, 2)),
    ("matmul", lambda m, a, b: a @ b, (3,), (2, 3, 4)),
    ("matmul", lambda m, a, b: a @ b, (3,), (3, 4)),
    ("matmul", lambda m, a, b: a @ b, (2, 4, 3), (3,)),
    ("matmul", lambda m, a, b: a @ b, (3,), (3,)),
    ("where", lambda m, a, b: m.where(a > 0, a, b) + m.where(m.array(MASK), 1.0, b), (2, 3), (2, 1)),
    ("where", lambda m, a: m.where(~(a <= 0) & (a < 1) | (m.array(IDS) == 1), a, 0.0), (2, 3)),
    ("exp", lambda m, a: a.exp(), (2, 3)),
    ("log", lambda m, a: (a * a + 0.1).log(), (2, 3)),
    ("sqrt", lambda m, a: (a * a + 0.1).sqrt(), (2, 3)),
    ("abs", lambda m, a: abs(a), (2, 3)),
    ("clamp", lambda m, a: a.clamp(-0.5, 0.4) + a.clamp(min=0) + a.clamp(max=0.2), (4, 5)),
    *[(name, lambda m, a, name=name: getattr(m, name)(a * 3), IMAGES) for name in ("relu", "tanh", "sigmoid", "silu")],
    ("leaky_relu", lambda m, a: m.leaky_relu(a) + m.leaky_relu(a, 1.5), IMAGES),
    ("elu", lambda m, a: m.elu(a, 0.7), IMAGES),
    ("gelu", lambda m, a: m.gelu(a * 3), IMAGES),
    ("gelu", lambda m, a: m.gelu(a * 3, approximate="tanh"), IMAGES),
    ("softplus", lambda m, a: m.softplus(a * 30) + m.softplus(a, 2.0, 1.0), IMAGES),
    ("softmax", lambda m, a: a.softmax(1), IMAGES),
    ("log_softmax", lambda m, a: a.log_softmax(-1), IMAGES),
    *[
        (name, lambda m, a, name=name, options=options: getattr(a, name)(**options), (2, 3, 4))
        for name in ("sum", "mean", "var", "amax", "amin", "logsumexp")
        for options in ({"dim": (0, 1, 2)}, {"dim": 1}, {"dim": (0, -1), "keepdim": True})
    ],
    ("mean", lambda m, a: a.mean() + a.sum() + a.var(correction=0), (2, 3)),
    ("amax", lambda m, a: m.stack([a, a]).amax(0), (2, 3)),
    ("reshape", lambda m, a: a.reshape(4, -1) + a.flatten().view(a.size(2), 6) + m.reshape(a, (4, 6)), (2, 3, 4)),
    ("flatten", lambda m, a: a.flatten(1, 2), IMAGES),
    ("unflatten", lambda m, a: a.unflatten(1, (2, -1)), IMAGES),
    ("squeeze", lambda m, a: a.squeeze(0).squeeze(0) + a.squeeze(), (1, 3, 1)),
    ("unsqueeze", lambda m, a: a.unsqueeze(-1).unsqueeze(1), (2, 3)),
    ("transpose", lambda m, a: a.transpose(1, -1), IMAGES),
    ("permute", lambda m, a, b: a.permute(2, 0, -2) + b.T, (2, 3, 4), (3, 2)),
    ("cat", lambda m, a, b: m.cat([a, b, a], -1), (2, 3), (2, 1)),
    ("stack", lambda m, a, b: m.stack([a, b], -1), (2, 3), (2, 3)),
    ("index", lambda m, a: a[1, None, ..., 1::2], IMAGES),
    ("index", lambda m, a: a[m.array(IDS), :, [0, 1, 0]], (4, 2, 3)),
    ("index", lambda m, a: a[a > 0] + a[0, 1], (3, 4)),
    ("gather", lambda m, a: a.gather(1, m.array(IDS)), (3, 4)),
    ("embedding", lambda m, w: m.embedding(m.array(IDS), w), (5, 3)),
    ("embedding", lambda m, w: m.embedding(m.array(IDS), w * m.array([[1], [0], [1], [1]]), -3), (4, 3)),
    ("linear", lambda m, x, w, b: m.linear(x, w, b), (2, 3, 4), (5, 4), (5,)),
    ("conv1d", lambda m, x, w, b: m.conv1d(x, w, b, 2, 1, 2), (2, 3, 9), (4, 3, 3), (4,)),
    ("conv2d", lambda m, x, w, b: m.conv2d(x, w / 4, b, padding=1), IMAGES, (3, 4, 3, 3), (3,)),
    ("conv2d", lambda m, x, w: m.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2), IMAGES[1:], (6, 2, 2, 3)),
    ("conv_transpose2d", lambda m, x, w, b: m.conv_transpose2d(x, w, b, 2, 1, 1, 2), IMAGES, (4, 3, 3, 2), (6,)),
    ("max_pool1d", lambda m, x: m.max_pool1d(x, 3, 2, 1), (2, 3, 8)),
    ("avg_pool1d", lambda m, x: m.avg_pool1d(x, 3, 2, 1), (2, 3, 8)),
    ("max_pool2d", lambda m, x: m.max_pool2d(x, 2), IMAGES),
    ("max_pool2d", lambda m, x: m.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True), IMAGES),
    ("avg_pool2d", lambda m, x: m.avg_pool2d(x, (3, 2), 2, 1, count_include_pad=False), IMAGES),
    ("batch_norm", lambda m, x, w, b: m.batch_norm(x, None, None, w, b, True), IMAGES, (4,), (4,)),
    ("batch_norm", lambda m, x: m.batch_norm(x, None, None, training=True), (6, 3)),
    ("layer_norm", lambda m, x, w, b: m.layer_norm(x, (5, 7), w, b), IMAGES, (5, 7), (5, 7)),
    ("group_norm", lambda m, x, w, b: m.group_norm(x, 2, w, b), IMAGES, (4,), (4,)),
    ("adaptive_avg_pool1d", lambda m, x: m.adaptive_avg_pool1d(x, 3), (2, 3, 7)),
    ("adaptive_max_pool1d", lambda m, x: m.adaptive_max_pool1d(x, 3), (2, 3, 7)),
    *[
        (name, lambda m, x, name=name, size=size: getattr(m, name)(x, size), IMAGES)
        for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d")
        for size in (1, (3, 2), (None, 9))
    ],
    ("cross_entropy", lambda m, x: m.cross_entropy(x, m.array(CLASSES), label_smoothing=0.1) * 3, (4, 3)),
    ("cross_entropy", lambda m, x, y: m.cross_entropy(x, y.softmax(1)), (4, 3), (4, 3)),
    ("nll_loss", lambda m, x: m.nll_loss(x, m.array(CLASSES)), (4, 3)),
    *[
        (name, lambda m, x, y, name=name: getattr(m, name)(x, y.sigmoid(), reduction="none"), (4, 3), (4, 3))
        for name in ("mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy_with_logits", "kl_div")
    ],
    ("poisson_nll_loss", lambda m, x, y: m.poisson_nll_loss(x, y.exp(), full=True), (4, 3), (4, 3)),
    *[(name, lambda m, a, name=name: getattr(m, name)(a * 3), IMAGES) for name in MORE_ACTIVATIONS],
    *[(name, lambda m, a, name=name: getattr(a.sigmoid() * 0.8 + 0.1, name)(), (4, 5)) for name in SMOOTH_FUNCTIONS],
    *[(name, lambda m, a, name=name: getattr(a * 3, name)() + a, (4, 5)) for name in STEP_FUNCTIONS],
    *[
        (name, lambda m, a, name=name: getattr(m.array(SPECIAL), name)() * a, (3,))
        for name in ("isnan", "isinf", "isfinite")
    ],
    *[(name, lambda m, a, b, name=name: getattr(m, name)(a, b), (4, 5), (5,)) for name in ("maximum", "minimum")],
    ("maximum", lambda m, a: m.maximum(a, a * 1), (2, 3)),
    ("pow", lambda m, a, b: a.exp() ** b + 2**b + (a * a + 1) ** 0.5, (2, 3), (3,)),
    ("clamp", lambda m, a, b: a.clamp(b - 0.5, b + 0.5), (4, 5), (5,)),
    ("floor_divide", lambda m, a: m.array(IDS) // 2 * a, (2, 3)),
    ("remainder", lambda m, a, b: a * 3 % (b.exp() + 0.5), (2, 3), (3,)),
    ("masked_fill", lambda m, a, b: a.masked_fill(m.array(MASK), b), (2, 3), ()),
    ("prelu", lambda m, a, w: m.prelu(a, w), IMAGES, (4,)),
    ("glu", lambda m, a: m.glu(a, 1), IMAGES),
    ("to", lambda m, a: (a * 3).long().float() * a.type_as(a), (2, 3)),
    ("std", lambda m, a: a.std(1, keepdim=True) + a.std(), (2, 5)),
    ("norm", lambda m, a: a.norm(2, 1) + a.norm(1, 1) + a.norm(3, 1) + a.norm(np.inf, 1) + (a * 0).norm(2, 1), (2, 5)),
    ("prod", lambda m, a: a.prod(1, keepdim=True), (2, 3)),
    ("cumsum", lambda m, a: a.cumsum(1), (2, 3, 4)),
    *[(name, lambda m, a, name=name: getattr(a > 0, name)(1, keepdim=True) * a, (9, 2)) for name in ("any", "all")],
    *[(name, lambda m, a, name=name: getattr(a, name)(1, keepdim=True) * a, (4, 5)) for name in ("argmax", "argmin")],
    ("argsort", lambda m, a: (a.argsort(1) + 5 * a.argsort(0, True)) * a, (4, 5)),
    ("argsort", lambda m, a: a.max(1).values + a.min(1)[0] * a.max(1).indices + a.max() - a.min(), (4, 5)),
    ("argsort", lambda m, a: a.sort(1, True).values[:, 1:3] + a.topk(2, largest=False).values, (4, 5)),
    ("movedim", lambda m, a: a.movedim(1, -1), IMAGES),
    ("expand", lambda m, a: a.expand(2, -1, 3, 4) * 1, (5, 1, 4)),
    ("repeat", lambda m, a: a.repeat(2, 1, 3), (2, 3)),
    ("repeat_interleave", lambda m, a: a.repeat_interleave(2, 1), IMAGES),
    ("narrow", lambda m, a: a.narrow(1, 1, 2) + a.narrow(1, -2, 2), IMAGES),
    ("narrow", lambda m, a: m.cat([*a.split(3, 3)[::-1], *a.split([2, 5], 3), a.chunk(2, 3)[1]], 3), IMAGES),
    ("narrow", lambda m, a: m.stack(a.unbind(3)[::-1]), IMAGES),
    ("flip", lambda m, a: a.flip(1, -1), IMAGES),
    ("roll", lambda m, a: a.roll((1, -2), (1, 3)), IMAGES),
    ("unfold", lambda m, a: a.unfold(1, 3, 2), (2, 8, 3)),
    ("index_select", lambda m, a: a.index_select(1, m.array(IDS[0])), (2, 4)),
    (
        "index_put",
        lambda m, a, b: a.index_put((m.array(IDS[1]),), b) + a.index_put((m.array(IDS[0]),), b, True),
        (4, 2),
        (2,),
    ),
    ("scatter", lambda m, a, b: a.scatter(1, m.array(IDS[1:]), b), (2, 4), (1, 3)),
    ("scatter_add", lambda m, a, b: a.scatter_add(1, m.array(IDS), b), (2, 4), (2, 3)),
    ("one_hot", lambda m, a: m.one_hot(m.array(IDS), 5) * a, (5,)),
    ("tril", lambda m, a: a.tril(1), IMAGES),
    ("triu", lambda m, a: a.triu(), IMAGES),
    ("einsum", lambda m, a, b: m.einsum("nhqd,nhkd->hnqk", a, b), IMAGES, IMAGES),
    ("einsum", lambda m, a, b, c: m.einsum("...ab,cb,cde", a, b, c.unsqueeze(2)), (2, 3, 4), (5, 4), (5, 2)),
    *[
        ("pad", lambda m, a, mode=mode: m.pad(a, (2, 0, 1, 3), mode), IMAGES)
        for mode in ("reflect", "replicate", "circular")
    ],
    ("pad", lambda m, a: m.pad(a, (2, -1, 0, 0, -1, 0), value=0.5), IMAGES),
    ("interpolate", lambda m, a: m.interpolate(a, scale_factor=(2, 3)), IMAGES),
    *[
        ("interpolate", lambda m, a, options=options: m.interpolate(a, **options), IMAGES)
        for size in ({"size": (8, 3)}, {"scale_factor": 1.7})
        for options in (
            *(size | {"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")),
            size | {"mode": "bilinear", "align_corners": True},
        )
    ],
    ("pixel_shuffle", lambda m, a: m.pixel_shuffle(a, 2), (2, 8, 3, 5)),
    ("conv_transpose1d", lambda m, x, w, b: m.conv_transpose1d(x, w, b, 2, 1, 1), (2, 3, 5), (3, 4, 3), (4,)),
    ("rms_norm", lambda m, x, w: m.rms_norm(x, (7,), w, 1e-6), IMAGES, (7,)),
    ("instance_norm", lambda m, x, w: m.instance_norm(x, weight=w), IMAGES, (4,)),
    ("batch_norm", lambda m, x: m.batch_norm(x, None, None, training=True), (2, 3, 2, 3, 2)),
    ("normalize", lambda m, x: m.normalize(x), IMAGES),
    ("cosine_similarity", lambda m, a, b: m.cosine_similarity(a, b), (3, 4), (1, 4)),
    (
        "scaled_dot_product_attention",
        lambda m, q, k, bias: m.scaled_dot_product_attention(q, k, k, bias, enable_gqa=True),
        IMAGES,
        (2, 2, 3, 7),
        (5, 3),
    ),
]
# PyTorch has no function that takes these arguments and gives the same numbers.
OURS_ONLY = [
    ("global_avg_pool", lambda m, x: m.global_avg_pool(x), IMAGES),
    ("detach", lambda m, x: x.sign().detach() * x, (2, 3)),
    ("attend", lambda m, q, k, v: m.attend(q, k, v, None, True, 0.5, 0.3, 7), IMAGES, IMAGES, IMAGES),
    ("batch_norm", lambda m, x, w, b: m.batch_norm(x, np.ones(4), np.full(4, 2.0), w, b), IMAGES, (4,), (4,)),
    ("attention_weights", lambda m, q, k, b: m.attention_weights(q, k, b, True, 0.5), IMAGES, IMAGES, (2, 1, 1, 5)),
    ("weighted_values", lambda m, w, v: m.weighted_values(w, v), IMAGES, (2, 4, 7, 3)),
    ("dropout", lambda m, x: m.dropout(x, 0.4), IMAGES),
    ("dropout2d", lambda m, x: m.dropout2d(x, 0.4), IMAGES),
]


def every(cases):
    return pytest.mark.parametrize("case", cases, ids=[case[0] for case in cases])


def inputs_of(case, dtype=np.float64):
    rng = np.random.default_rng(1)
    return [np.asarray(rng.standard_normal(shape), dtype) for shape in case[2:]]


def run_ours(case, *fields):
    with drawing_from(0):
        return case[1](OURS, *fields)


def assert_close(ours, theirs):
    assert ours.dtype == np.float32
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_every_op_has_a_case():
    assert {case[0] for case in CASES + OURS_ONLY} == set(OPS)
    assert set(functional.__all__) <= set(OPS)


@every(CASES + OURS_ONLY)
def test_finite_differences(case):
    check_derivatives(lambda *fields: run_ours(case, *fields), *inputs_of(case))


@every(CASES)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("scope", [nullcontext, fusing])
def test_float32_matches_pytorch_and_writes_to_nothing_it_was_given(case, order, scope):
    arrays = [np.array(array, order=order) for array in inputs_of(case, np.float32)]
    ours, theirs = [parameter(a.copy(order)) for a in arrays], [torch.tensor(a, requires_grad=True) for a in arrays]
    with scope():
        output, expected = run_ours(case, *ours), case[1](TORCH, *theirs)
    seed = np.random.default_rng(2).standard_normal(output.shape, np.float32)
    output.activate_sgd(seed)
    expected.backward(torch.tensor(seed))
    assert isinstance(output.forward, np.ndarray)
    assert_close(output.forward, expected.detach().numpy())
    assert_close(output.backward, seed)
    for array, field, tensor in zip(arrays, ours, theirs):
        assert_close(field.backward, tensor.grad.numpy())
        np.testing.assert_array_equal(field.forward, array)
    exact = run_ours(case, *(parameter(a, np.float64) for a in arrays)).total_derivative()
    np.testing.assert_allclose(output.total_derivative(), exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("error", [np.full(6, 1e-4), np.eye(6)[4] * 1e-3], ids=["everywhere", "in one element"])
def test_the_checker_rejects_a_slightly_wrong_derivative(mode, error):
    def sine(x, error):
        slopes = {each: np.cos(x.forward) * (1 + error * (each == mode)) for each in ("forward", "reverse")}
        port = GradientPort(x, lambda t: t * slopes["forward"], lambda g: g * slopes["reverse"])
        return DifferentiableField(np.sin(x.forward), input=port)

    check_derivatives(lambda x: sine(x, 0), np.arange(6))
    with pytest.raises(AssertionError, match=f"{mode} mode"):
        check_derivatives(lambda x: sine(x, error), np.arange(6))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["tanh", "sigmoid", "silu", "elu", "gelu", "softplus", "leaky_relu", *MORE_ACTIVATIONS]
)
def test_activations_match_pytorch_at_zero_and_far_from_it(name):
    values = np.float32([-1e6, -200, -30, 0, 30, 200, 1e6, *np.linspace(-8, 8, 1001)])
    x, tensor = parameter(values), torch.tensor(values, requires_grad=True)
    output, expected = OPS[name](x), getattr(TORCH, name)(tensor)
    output.sum().activate_sgd()
    expected.sum().backward()
    assert_close(output.forward, expected.detach().numpy())
    assert_close(x.backward, tensor.grad.numpy())


def test_element_wise_results_keep_their_inputs_memory_order():
    x = constant(np.ones((2, 5, 7, 4), np.float32).transpose(0, 3, 1, 2))
    results = [x + x, x * np.ones((4, 1, 1)), 1 - x, x.tanh(), functional.gelu(x), functional.dropout(x)]
    assert {y.forward.strides for y in [*results, functional.group_norm(x, 2)]} == {x.forward.strides}


def test_integers_stay_exact():
    ids = constant(np.array([2**60 + 1]))
    assert (ids + 2)[0].item() == autodiff.cat([ids, ids * 0 + 2]).sum().item() == 2**60 + 3
    assert (ids / 2).forward.dtype == (ids * 0.5).forward.dtype == np.float32


def test_two_fields_are_compared_by_their_elements():
    x = parameter([1.0, 2.0])
    assert ((x == x * 1) * x).forward.tolist() == [1, 2]
    assert (x != x * x).forward.tolist() == (x == [0, 2]).forward.tolist() == [False, True]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ["adaptive_avg_pool1d", "adaptive_avg_pool2d"])
def test_a_value_that_is_not_finite_stays_in_its_own_windows(name):
    values = np.random.default_rng(0).standard_normal((2, 7, 8), np.float32)
    values[0, 0, 1], values[1, 6, 7] = np.nan, np.inf
    x, tensor = parameter(values), torch.tensor(values, requires_grad=True)
    output, expected = getattr(functional, name)(x, 3), getattr(torch.nn.functional, name)(tensor, 3)
    output.sum().activate_sgd()
    expected.sum().backward()
    np.testing.assert_allclose(output.forward, expected.detach(), atol=1e-6)
    np.testing.assert_allclose(x.backward, tensor.grad, atol=1e-6)


X = constant(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda: X + X.T, ShapeError, r"\(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda: X @ X, ShapeError, r"\(2, 3\) and \(2, 3\)"),
        (lambda: X.reshape(4, -1), ShapeError, r"\(2, 3\) to \(4, -1\)"),
        (lambda: X.sum(2), ShapeError, r"dim=2.*\(2, 3\)"),
        (lambda: X.permute(0, 0), ShapeError, "each axis"),
        (lambda: autodiff.cat([X, X.T]), ShapeError, r"\(2, 3\), \(3, 2\)"),
        (lambda: autodiff.stack([X, X.T]), ShapeError, "equal shapes"),
        (lambda: autodiff.cat(X, X), ValueError, "a list"),
        (lambda: X + "1", TypeError, "holds numbers"),
        (lambda: X.sum().backward(), TypeError, "activate_sgd"),
        (lambda: X.expand(3, 3), ShapeError, r"\(2, 3\) to \(3, 3\)"),
        (lambda: X.split([1, 1], 1), ShapeError, r"sizes \[1, 1\]"),
        (lambda: autodiff.einsum("ii", X), ShapeError, "a label of its own"),
        (lambda: functional.pad(X, (3, 0), "reflect"), ShapeError, "too small"),
        (lambda: functional.layer_norm(X, (3,), np.ones(1)), ShapeError, r"weight of shape \(3,\), but got \(1,\)"),
        (lambda: functional.layer_norm(X, (3,), None, X), ShapeError, r"bias of shape \(3,\), but got \(2, 3\)"),
        (lambda: functional.group_norm(X, 1, np.ones((3, 1))), ShapeError, r"weight of shape \(3,\)"),
        (lambda: functional.group_norm(X, 1, None, np.ones((1, 3))), ShapeError, r"bias of shape \(3,\)"),
        (lambda: functional.embedding([0], X, padding_idx=2), ValueError, "padding_idx=2 is not a row"),
        (lambda: functional.scaled_dot_product_attention(*[X[None]] * 3, np.tri(2)), ValueError, "mask == 1"),
        (lambda: functional.embedding([2], X), ValueError, "id 2.*0 to 1"),
        (lambda: functional.embedding([-1], X), ValueError, "id -1"),
        (lambda: functional.embedding([0.5], X), ValueError, "id 0.5.*integers"),
    ],
)
def test_mistakes_are_named(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()
