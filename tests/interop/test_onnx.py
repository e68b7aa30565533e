"""Exported graphs against our own outputs, in onnxruntime. The layers and ops are those of their own tests."""

import inspect
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.sparse
import torch

from distnn import autodiff, manual_seed, models, nn
from distnn.autodiff import DifferentiableField, cat, constant, parameter, where
from distnn.autodiff.field import no_gradient
from distnn.autodiff.tracing import traced
from distnn.interop import TorchModule, export_onnx
from distnn.interop.onnx import export
from distnn.models.ensemble import TableInputs
from distnn.nn import functional
from tests.autodiff import test_ops
from tests.nn import test_layers
from tests.train.helpers import bits


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, list(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ids(count, *shape):
    return np.random.default_rng(shape).integers(count, size=shape)


def flat(output):
    if isinstance(output, dict | tuple | list):
        return [leaf for each in (output.values() if isinstance(output, dict) else output) for leaf in flat(each)]
    return [] if output is None else [np.asarray(output)]


def session_of(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def assert_same(session, model, inputs):
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    with model.evaluating(), no_gradient():
        expected = flat(model(*inputs))
    found = session.run(None, {described.name: x for described, x in zip(session.get_inputs(), inputs, strict=True)})
    for theirs, ours in zip(found, expected, strict=True):
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4 * np.abs(ours[np.isfinite(ours)]).max(initial=1))


@pytest.fixture
def check(tmp_path):
    """Exports with the first of the inputs, and compares on them all."""

    def check(model, *inputs, **options):
        export_onnx(model, inputs[0], tmp_path / "model.onnx", **options)
        session = session_of(tmp_path / "model.onnx")
        for each in inputs:
            assert_same(session, model, each)
        return session

    return check


@pytest.fixture
def refusal(tmp_path):
    def refusal(model, example, **options):
        with pytest.raises(ValueError, match=r"^Cannot export \w+ to ONNX, as ") as caught:
            export_onnx(model, example, tmp_path / "model.onnx", **options)
        assert not list(tmp_path.iterdir())
        return str(caught.value)

    return refusal


def trained(model):
    """With weights and statistics that are off their initial ones and zeros."""
    rng = np.random.default_rng(0)
    for array in [p.forward for p in model.parameters() if p.ndim == 1] + model.extra_parameters():
        array += rng.uniform(0, 0.1, array.shape)
    return model


@pytest.fixture(autouse=True)
def seeded():
    manual_seed(0)


LAYERS = [name for name in nn.__all__ if nn.Module in getattr(getattr(nn, name), "__mro__", ())[1:]]


@pytest.mark.parametrize("name", LAYERS)
def test_every_stock_layer(check, name):
    cases = [case[1:] for case in test_layers.CASES if case[0] == name]
    assert cases
    for make, x in cases:
        batches = [ids(x.max() + 1, n, *x.shape[1:]) if hasattr(x, "max") else normal(n, *x[1:]) for n in (4, 1, 7)]
        check(trained(make(nn)), *batches)


TRAINING_ONLY = ("attend", "cross_entropy", "dropout", "dropout2d")
OPS = [case for case in test_ops.CASES + test_ops.OURS_ONLY if "a[a > 0]" not in inspect.getsource(case[1])]


@test_ops.every(OPS)
def test_every_op_is_exported_unless_it_is_for_training(check, refusal, case):
    name, function, *shapes = case
    model = Function(lambda *inputs: function(test_ops.OURS, *(x[0] for x in inputs)))
    example, other = (tuple(normal(n, *shape) + place for place, shape in enumerate(shapes)) for n in (1, 2))
    if name in TRAINING_ONLY:
        assert re.search("reads a field's values|is random", refusal(model, example))
    else:
        check(model, example, other)


def ensemble():
    inputs = TableInputs(5, [np.full(4, 0.5), np.empty(0), np.full(2, 0.2)], [5, 3], [20], [9])
    model = models.TabularEnsemble(inputs, [8, 8], 0.1, 3, 2, classifies=True)
    for each in model.parameters():
        each.data = normal(*each.shape) / 2
    return model


STOCK_MODELS = {
    "TabularEnsemble": (ensemble, lambda n: (normal(n, 5) * 3, ids(8, n, 2), normal(n, 20), normal(n, 9))),
    "mlp": (lambda: models.mlp([12, 8, 3]), lambda n: normal(n, 12)),
    "lenet5": (models.lenet5, lambda n: normal(n, 1, 28, 28)),
    "cifar_resnet": (lambda: models.cifar_resnet(8), lambda n: normal(n, 3, 32, 32)),
    "cifar_vgg": (models.cifar_vgg, lambda n: normal(n, 3, 32, 32)),
    "resnet18": (models.resnet18, lambda n: normal(n, 3, 64, 64)),
    "resnet50": (models.resnet50, lambda n: normal(n, 3, 64, 64)),
    "ncf": (lambda: models.ncf(9, 7), lambda n: (ids(9, n), ids(7, n, 4))),
    "wide_and_deep": (lambda: models.wide_and_deep(9, [5, 6], 2), lambda n: (ids(9, n, 3), ids(5, n, 2), normal(n, 2))),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n in ("cifar_vgg", "resnet18", "resnet50"))) for n in STOCK_MODELS],
)
def test_every_stock_model(check, name):
    make, inputs = STOCK_MODELS[name]
    check(trained(make()), inputs(1), inputs(6))
    assert set(models.__all__) - set(STOCK_MODELS) == {"TabularNetwork"}  # That only comes from a released stage.


TOKEN = parameter(normal(1, 1, 4))
USES_OF_THE_BATCH_SIZE = {
    "reshape": lambda x: x.reshape(x.shape[0], -1) + x.view(len(x), 12),
    "product": lambda x: x.reshape(x.size(0) * 3, 4).reshape(3, len(x), 2, 2),
    "square": lambda x: (x.flatten(1) @ x.flatten(1).T).reshape(len(x), 1, len(x)),
    "number": lambda x: x / len(x) + (len(x) - 0.5) * x.clamp(max=0.1 * len(x)),
    "comparison": lambda x: where(x * 4 > len(x), x, len(x)),
    "zeros": lambda x: cat([x, np.zeros((len(x), 1, 4)), np.full((len(x), 1, 4), -np.inf)], 1),
    "token": lambda x: cat([TOKEN * np.ones((len(x), 1, 1)), x, np.tile(TOKEN.data, (len(x), 2, 1))], 1),
    "arange": lambda x: x[np.arange(len(x)), (x[:, 0, 0] > 0) * 2] + x[range(len(x)), 1] + x[list(range(len(x))), 0],
    "offsets": lambda x: x.reshape(-1, 4)[np.arange(len(x))[:, None] * 3 + np.array([2, 0])],
    "slice": lambda x: x[: len(x) - 1].sum(0) + x[len(x) - 1] + x[::-1],
    "statistics": lambda x: x - x.mean(0) + x.var((0, 1)),
    "stride": lambda x: x[::2].flatten(1),
}


@pytest.mark.parametrize("name", USES_OF_THE_BATCH_SIZE)
def test_the_batch_size_stays_free(check, name):
    check(Function(USES_OF_THE_BATCH_SIZE[name]), *(normal(n, 3, 4) for n in (3, 1, 4, 12, 100)))


def test_squeeze_keeps_a_batch_of_one_as_predict_does(check):
    model = Function(lambda x, layer: layer(x).squeeze().sigmoid(), nn.Linear(4, 1))
    [found] = check(model, normal(3, 4)).run(None, {"input": normal(1, 4)})
    expected = model.predict(normal(1, 4))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, atol=1e-6)


PICKS = np.array([[2, 0], [-1, 1]])
KEYS = [
    *[np.s_[:, -1], np.s_[..., 1, None], np.s_[:, 2:0:-1, ::-2], np.s_[:, -9::-1], np.s_[:, 1:99, :-1], np.s_[:, 3:]],
    *[np.s_[:, PICKS], np.s_[:, 1, PICKS], np.s_[:, PICKS, 1], np.s_[:, 1, :, PICKS], np.s_[:, PICKS, ..., 0, [1, 2]]],
    *[np.s_[:, PICKS, [0, 1]], np.s_[:, PICKS, None, [0, 1]], np.s_[:, :, [True, False, True, True]], np.s_[()]],
    *[np.s_[:, np.eye(3, 4) > 0], np.s_[None, :, 0, :, 1], np.s_[:, np.int64(1), np.array(2)]],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing_is_numpys(check, key):
    check(Function(lambda x: x[key]), normal(2, 3, 4, 5), normal(6, 3, 4, 5))


def test_a_backward_slice_from_before_the_start_of_a_varying_axis_is_empty(check):
    shapes = (2, 12), (3, 5), (1, 1), (4, 7)
    check(Function(lambda x: (x[-3::-1], x[:, -7::-2])), *(normal(*shape) for shape in shapes), dynamic_length=True)


def test_integers_and_booleans(check):
    def mixed(k, x):
        mask = (k != 0) & ~(x > 0.1) | k.eq(2)
        counts = mask.sum(1), mask * mask, mask + mask, mask.amax(1), where(mask, k, -k), (k & 1) | ~k, k > 1.5
        return *counts, k / 2, k.mean(1), cat([k, x], 1), abs(k - 2).clamp(0, 1), k.amin(1), k @ k.T, k.relu()

    check(Function(mixed), *((ids(4, n, 5), normal(n, 5)) for n in (2, 6)))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("shape", [(3, 7, 8), (7, 9)])
def test_pooling_at_the_edges(check, ceil_mode, shape):
    layers = [nn.AvgPool2d(3, 2, 1, ceil_mode, *counting) for counting in [(True,), (False,), (False, 5)]]
    layers += [nn.MaxPool2d(2, 3, 1, 3, ceil_mode=ceil_mode), nn.MaxPool2d(3, 3, 1, ceil_mode=ceil_mode)]
    check(
        Function(lambda x, *layers: [layer(x - 9) for layer in layers], *layers), normal(2, *shape), normal(4, *shape)
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("has_state", [False, True])
def test_recurrent_layers_with_lengths_and_states(check, kind, has_state):
    def run(x, lengths, layer):
        start = np.full((4, len(x), 5), 0.5) + x[:, 0, :1] if has_state else None
        return layer(x, (start, -start) if has_state and kind is nn.LSTM else start, lengths=lengths)

    inputs = [
        (normal(n, t, 3), (np.arange(n) * 2 + first) % (t + 1)) for n, t, first in [(2, 6, 6), (7, 4, 0), (1, 1, 0)]
    ]
    check(Function(run, kind(3, 5, 2, batch_first=True, bidirectional=True)), *inputs, dynamic_length=True)


class Reader(nn.Module):
    """Positions from a table, a parameter and an array; masks for padding and for the future."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 8), nn.Embedding(12, 8)
        self.learned = parameter(normal(12, 8))
        self.register_buffer("waves", normal(12, 8))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.words(tokens) + self.places(np.arange(length)) + self.learned[:length] + self.waves[:length]
        x = self.encoder(x, src_key_padding_mask=tokens == 0, is_causal=True)
        x, weights = self.attention(x, x, x, attn_mask=np.triu(np.ones((length, length), bool), 1))
        return {"logits": x @ self.words.weight.T, "mean": x.sum(1) / length, "weights": weights}


def test_a_transformer_at_any_length_up_to_the_examples(check):
    session = check(Reader(), ids(9, 2, 10), ids(3, 5, 7), ids(9, 1, 1), np.zeros((2, 4), int), dynamic_length=True)
    assert [(each.name, each.shape) for each in session.get_inputs() + session.get_outputs()] == [
        ("input", ["batch", "length"]),
        ("logits", ["batch", "length", 9]),
        ("mean", ["batch", 8]),
        ("weights", ["batch", "length", "length"]),
    ]
    for bad in ids(9, 2, 11), np.array([[1, -1]]), np.array([[1, 9]]):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"input": bad})


def test_a_convolution_over_a_varying_length(check):
    def run(x, conv, head):
        y = conv(x.transpose(1, 2))
        pooled = cat([functional.adaptive_max_pool1d(y, 1), functional.adaptive_avg_pool1d(y, 1)], 1)
        return pooled.flatten(1), head(y.transpose(1, 2))

    model = Function(run, nn.Conv1d(3, 4, 5, stride=2), nn.Linear(4, 2))
    check(model, normal(1, 20, 3), normal(4, 5, 3), normal(3, 14, 3), dynamic_length=True)


def clipped(x):
    return DifferentiableField(np.clip(x.forward, -99, 99))


def forgiving(x):
    try:
        return x / float(x.sum())
    except ValueError:
        return x


@traced
def marked(x):
    return constant(x.forward)


def stepwise(x):
    for row in range(len(x)):
        x = x + x[row]
    return x


REFUSED = {
    r"'clipped' \(test_onnx.py, line \d+\) reads": clipped,
    "'forgiving' .* reads": forgiving,
    "'<lambda>' .* reads.* in place of `if`": lambda x: x if x.amax() < 1e9 else -x,
    "'<lambda>' .* reads": lambda x: x + np.asarray(x).mean(),
    "'dropout' .* reads": functional.dropout,
    r"'marked' \(test_onnx.py, line \d+\) has no translation": lambda x: marked(x),
    "'index' .* mask that varies": lambda x: x[x > 0],
    "'add' .* array that is random": lambda x: x + np.random.default_rng().random(4),
    "'add' .* number that is random": lambda x: x + np.random.default_rng().random(),
    "'matmul' .* neither a repetition": lambda x: np.eye(len(x)) @ x,
    "'multiply' .* follows from a size other than": lambda x: x * min(len(x), 1000),
    "'index' .* follows from a size other than": lambda x: x[: len(x) // 2],
    r"other ops for 2 row\(s\) than for 3 row\(s\), from 'index'": stepwise,
    "other ops .* 'tanh'": lambda x: x.tanh() if len(x) == 11 else x,
    "other ops .* 'exp'": lambda x: x.exp() if len(x) > 500 else x,
    "chosen by a size": lambda x: [x + 1, x + 2][len(x) == 1],
    r"fails on 2 row\(s\): Function: Cannot reshape": lambda x: x.reshape(11, 4),
    "'softmax' .* needs a fixed": lambda x: x.softmax(len(x) % 2),
    "returns a int": lambda x: (x, 3),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_be_wrong_for_other_rows_is_refused_by_name(refusal, cause):
    assert re.search(cause, refusal(Function(REFUSED[cause]), normal(11, 4)))


def test_a_loop_over_a_varying_length_is_refused_but_unrolled_over_a_fixed_one(refusal, check):
    model = Function(lambda x: autodiff.stack([x[:, :step].sum(1) for step in range(1, x.shape[1] + 1)], 1))
    assert "no loop or branch on a size" in refusal(model, normal(2, 5, 3), dynamic_length=True)
    assert "length of 3 or more" in refusal(model, normal(2, 2, 3), dynamic_length=True)
    check(model, normal(2, 5, 3), normal(3, 5, 3))


def test_the_model_is_left_as_it_was_and_a_tied_weight_is_stored_once(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    before = bits(model)
    export_onnx(model, normal(2, 4), (tmp_path / "new" / "a b.onnx").as_uri())
    assert bits(model) == before and all(layer.training for layer in model.modules())
    stored = {each.name for each in onnx.load(tmp_path / "new" / "a b.onnx").graph.initializer}
    assert {name for name in stored if name[0] != "/"} == set(before) - {"3.weight"}


def test_an_example_is_read_as_predict_reads_it(tmp_path):
    x = np.eye(4)[:2]
    kinds = [(x, "float"), (x.tolist(), "float"), (scipy.sparse.csr_matrix(x), "float"), (x.astype(np.uint8), "int64")]
    for example, kind in kinds:
        export_onnx(nn.Linear(4, 2), example, tmp_path / "model.onnx")
        [described] = session_of(tmp_path / "model.onnx").get_inputs()
        assert (described.type, described.shape) == (f"tensor({kind})", ["batch", 4])


def test_large_weights_go_beside_the_file(check, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_INLINE_BYTES", 10_000)
    check(models.mlp([50, 40, 30]), normal(2, 50))
    assert (tmp_path / "model.onnx").stat().st_size < 10_000 < (tmp_path / "model.onnx.data").stat().st_size


def test_mistakes_in_the_call(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    for example in normal(0, 4), (normal(2, 4), normal(3, 4)), 1.0, ():
        with pytest.raises(ValueError, match="equally many rows"):
            export_onnx(nn.Linear(4, 2), example, path)
    with pytest.raises(ValueError, match=r"Expected an input of shape \(..., 4\)"):
        export_onnx(nn.Linear(4, 2), normal(2, 5), path)
    with pytest.raises(ValueError, match=r"torch\.onnx\.export"):
        export_onnx(TorchModule(torch.nn.Linear(4, 2)), normal(2, 4), path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"export_onnx needs onnx.*\[onnx\]"):
        export_onnx(nn.Linear(4, 2), normal(2, 4), path)


def test_a_nan_stays_in_its_own_windows(tmp_path):
    x = normal(2, 1, 7, 8)
    export_onnx(nn.AdaptiveAvgPool2d(3), x, tmp_path / "model.onnx")
    x[0, 0, 0, 1], x[1, 0, 6, 7] = np.nan, np.inf
    [found] = session_of(tmp_path / "model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(found, torch.nn.AdaptiveAvgPool2d(3)(torch.tensor(x)), atol=1e-6)
