"""`from_torch` on whole models: training against PyTorch's, files, Spark, ONNX, and what it refuses."""

import random
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distnn
from benchmarks.torch_families import FAMILIES, GPT
from distnn import optim
from distnn.autodiff import ShapeError
from distnn.interop import export_onnx, from_torch
from distnn.spark import NeuralClassifier, NeuralClassifierModel, SparkTrainer
from tests.interop.test_onnx import assert_same, session_of
from tests.pytorch.test_conversion_ops import rows

FIXTURE = Path(__file__).with_name("converted-version-1.safetensors")
X = np.random.default_rng(0).standard_normal((96, 8), np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int64)


class Small(nn.Module):
    """It has a buffer of its own, a constant, a frozen layer, a tied one, and one named as a method of ours."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 8))
        self.body[4].weight = self.body[0].weight
        self.predict, self.offsets = nn.Linear(8, 2), torch.arange(8.0) / 8
        self.register_buffer("center", torch.zeros(8))

    def forward(self, x):
        y = self.predict(self.body(self.frozen(x - self.center) * self.center.exp() + self.offsets))
        if self.training:
            with torch.no_grad():
                self.center.lerp_(x.mean(0), 0.1)
        return y


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    module = Small()
    return module, from_torch(module, X[:1])


def fitted(trainer, model, rows=(X, Y), **options):
    trainer(model, distnn.nn.CrossEntropyLoss(), optim.Adam(0.02), batch_size=32, replicas=2, **options).fit(
        rows, epochs=4
    )
    return model


@pytest.mark.parametrize(
    "name", [name if name == "llama" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_a_family_trains_as_in_pytorch_and_exports_to_onnx(name, tmp_path):
    family = FAMILIES[name]
    module, ((x, y), (other, _)) = family.build(), family.batches(6)
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    model = from_torch(module, x[:2])
    loss, criterion = (
        (distnn.nn.CrossEntropyLoss(), F.cross_entropy) if family.classes else (distnn.nn.MSELoss(), F.mse_loss)
    )
    before = {key: each.clone() for key, each in module.state_dict().items()}
    distnn.Trainer(model, loss, optim.SGD(1e-3), batch_size=6, replicas=1).fit((x, y), epochs=1)

    def logits(batch):
        return getattr(output := module(torch.tensor(batch)), "logits", output)

    module.train()
    criterion(logits(x), torch.tensor(y)).backward()
    torch.optim.SGD(module.parameters(), 1e-3).step()
    assert list(model.state_dict()) == list(before)
    ours, theirs = (
        np.concatenate([np.ravel(np.asarray(state[key]) - before[key].numpy()) for key, _ in module.named_parameters()])
        for state in (model.state_dict(), module.state_dict())
    )
    assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)

    module.eval().load_state_dict(model.state_dict())
    np.testing.assert_allclose(model.predict(other), logits(other).detach(), atol=2e-4)
    export_onnx(model, other, tmp_path / "model.onnx")
    assert_same(session_of(tmp_path / "model.onnx"), model, x[:3])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "microsoft/resnet-50"])
def test_a_pretrained_model_gives_pytorchs_outputs(name):
    import transformers

    if "bert" in name:
        module, tokenizer = (
            transformers.AutoModel.from_pretrained(name),
            transformers.AutoTokenizer.from_pretrained(name),
        )
        texts = ["An example."], ["Spark holds the rows.", "A longer sentence, with padding beside it.", "Hi"]
        example, inputs = (tokenizer(each, padding=True, return_tensors="pt") for each in texts)
    else:
        module = transformers.AutoModelForImageClassification.from_pretrained(name)
        example, inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}, {"pixel_values": torch.randn(3, 3, 224, 224)}
    found = from_torch(module, example).predict(*(each.numpy() for each in inputs.values()))
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], module(**inputs).values(), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=2e-4)


def test_converting_changes_nothing_in_the_module():
    module = Small()
    module.body[1].eval()
    before, state = {key: each.clone() for key, each in module.state_dict().items()}, torch.get_rng_state()
    from_torch(module, X[:4])
    assert all(torch.equal(each, before[key]) for key, each in module.state_dict().items())
    assert torch.equal(torch.get_rng_state(), state)
    assert (module.training, module.body[1].training, module.predict.weight.grad) == (True, False, None)


def test_weights_stay_tied_and_frozen_and_go_back(small):
    module, model = map(deepcopy, small)
    first, state = model.state_dict(), fitted(distnn.Trainer, model).state_dict()
    assert [key for key in state if np.array_equal(state[key], first[key])] == ["frozen.weight", "frozen.bias"]
    assert model.body[0].weight is model.body[4].weight
    assert state["body.1.num_batches_tracked"] == 12
    module.load_state_dict({key: torch.tensor(array) for key, array in first.items()})
    module.load_state_dict(state)
    np.testing.assert_allclose(model.predict(X), module.eval()(torch.tensor(X)).detach(), atol=1e-5)
    assert model.predict(X[:0]).shape == (0, 2)


def test_a_part_has_its_own_mode_and_can_be_frozen(small):
    model = deepcopy(small[1]).freeze()
    assert not np.array_equal(model(X).forward, model(X).forward)
    model.body[3].eval()
    np.testing.assert_allclose(model(X).forward, small[1].predict(X), atol=1e-5)
    assert all(np.array_equal(array, small[1].state_dict()[key]) for key, array in model.state_dict().items())
    with pytest.raises(TypeError, match="convert again"):
        model.predict = distnn.nn.Linear(8, 3)


def test_it_loads_trains_and_scores_without_pytorch(small, tmp_path):
    distnn.save(small[1], tmp_path / "model")
    np.savez(tmp_path / "rows.npz", X, Y)
    program = """
import sys; sys.modules["torch"] = None
import distnn, numpy as np
model, rows = distnn.load("model"), tuple(np.load("rows.npz").values())
loss, optimizer = distnn.nn.CrossEntropyLoss(), distnn.optim.Adam(0.02)
distnn.Trainer(model, loss, optimizer, batch_size=32, replicas=2).fit(rows, epochs=4)
np.save("scores.npy", model.predict(rows[0]))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(
        np.load(tmp_path / "scores.npy"), fitted(distnn.Trainer, deepcopy(small[1])).predict(X)
    )


def test_a_graph_of_version_1_opens():
    model, module = distnn.load(FIXTURE), GPT(words=7, width=8, depth=1)
    module.load_state_dict(model.state_dict())
    ids = np.arange(10).reshape(2, 5) % 7
    np.testing.assert_allclose(model.predict(ids), module(torch.tensor(ids)).detach(), atol=1e-5)


@pytest.mark.slow
def test_spark_gives_trainers_bits_and_a_stage_saves_it(small, spark, tmp_path):
    frame = spark.createDataFrame(list(zip(X.tolist(), Y.tolist())), "features array<float>, label long")
    ours, theirs = fitted(SparkTrainer, deepcopy(small[1]), frame), fitted(distnn.Trainer, deepcopy(small[1]))
    assert all(np.array_equal(array, theirs.state_dict()[key]) for key, array in ours.state_dict().items())
    stage = NeuralClassifier(model=theirs, epochs=2).fit(frame)
    stage.save(str(tmp_path / "stage"))
    scored = NeuralClassifierModel.load(str(tmp_path / "stage")).transform(frame)
    assert scored.where("prediction = label").count() > 70


def test_a_checkpoint_is_not_resumed_by_another_graph(tmp_path):
    def fit(function):
        model = from_torch(rows(function), X)
        distnn.Trainer(model, distnn.nn.CrossEntropyLoss(), optim.SGD(), checkpoint_dir=tmp_path).fit((X, Y), epochs=1)

    fit(lambda m, x: x.tanh())
    with pytest.raises(ValueError, match="graph="):
        fit(lambda m, x: x.relu())


def test_random_ops_draw_anew_and_follow_their_distributions():
    def noisy(m, x):
        kept = x.new_empty(x.shape[0], 1).bernoulli_(0.8) + 0 * x
        return torch.distributions.Normal(0 * x + 1, 2).rsample(), torch.rand_like(x), kept

    model = from_torch(rows(noisy), X)
    first, second = (model.predict(X.repeat(50, 0), batch_size=4800) for _ in range(2))
    assert [(each.mean(), each.std()) for each in first] == [
        pytest.approx(each, abs=0.04) for each in ((1, 2), (0.5, 0.289), (0.8, 0.4))
    ]
    assert not any(map(np.array_equal, first, second))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 4, sparse=True), nn.Parameter(torch.randn(12, 4))

    def forward(self, ids, hidden, scale=1.0):
        return {
            "sums": ((self.words(ids) + self.places[: ids.size(1)]) * ~hidden[..., None]).sum(1) * scale,
            "none": None,
        }


@pytest.fixture(scope="module")
def masked():
    module, ids = Masked(), np.arange(24).reshape(2, 12) % 9
    return module, from_torch(module, {"hidden": ids > 5, "ids": ids, "scale": 2.0})


@pytest.mark.parametrize("length", [1, 2, 12])
def test_inputs_come_by_name_or_in_order_at_any_length_and_as_floats(masked, length):
    (module, model), ids = masked, np.arange(3 * length).reshape(3, length) % 9
    expected = module(torch.tensor(ids), torch.tensor(ids > 5), 2.0)["sums"].detach()
    np.testing.assert_allclose(model(ids=ids, hidden=ids > 5).forward, expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(ids > 5, ids.astype(float)), expected, atol=1e-5)
    assert model.words.weight.sparse


@pytest.mark.parametrize(
    ("hidden", "ids", "kind", "message"),
    [
        (np.zeros((2, 13)), np.zeros((2, 13)), ShapeError, r"shape\[1\] <= 12, but got \(2, 13\)"),
        (np.zeros((2, 1)), np.zeros((2, 5)), ShapeError, r"ids.shape\[1\] == hidden.shape\[1\]"),
        (np.zeros(2), np.zeros((2, 5)), ShapeError, r"hidden of shape \(any, any\)"),
        (np.zeros((2, 5)), np.full((2, 5), 0.5), ValueError, "ids was int64, but this input holds 0.5"),
    ],
)
def test_an_input_that_the_graph_was_not_made_for_is_refused(masked, hidden, ids, kind, message):
    with pytest.raises(kind, match=message):
        masked[1].predict(hidden, ids)


def test_a_branch_on_a_length_is_kept_to_its_side():
    model = from_torch(rows(lambda m, x: x.sum(1) if x.size(1) > 4 else x.mean(1)), np.ones((2, 6, 8)))
    assert model.predict(np.ones((2, 5, 8))).shape == (2, 8)
    with pytest.raises(ShapeError, match=r"x.shape\[1\] >= 5"):
        model.predict(np.ones((2, 4, 8)))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def counts_calls(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x * m.calls


REFUSED = {
    r"lacks the op aten.fft_rfft.*test_conversion.py, line \d+: .*torch.fft": lambda m, x: torch.fft.rfft(x).abs(),
    r"control flow depends on a tensor's values.*line \d+: .*if x.sum": lambda m, x: x if x.sum() > 0 else -x,
    r"depends on the batch size.*x.shape\[0\] <= 100": lambda m, x: x * 2 if x.size(0) > 100 else x,
    r"depends on the batch size": lambda m, x: torch.stack([row.tanh() for row in x]),
    r"output 0 differs.*\(1, 8\)": lambda m, x: x * 2 if x.size(0) == 1 else x,
    r"gradient of 'scale' differs.*custom `backward`": lambda m, x: Reversal.apply(x),
    "Python's or NumPy's random numbers": lambda m, x: x * random.random(),
    "changes the parameter 'scale'": lambda m, x: x.detach() * m.scale.data.clamp_(0, 9) + m.scale,
    "computes in float16": lambda m, x: x.half().float(),
    "state outside its buffers": counts_calls,
}


@pytest.mark.parametrize(("message", "function"), REFUSED.items())
def test_what_cannot_convert_is_refused_with_the_way_out(message, function):
    with pytest.raises(ValueError, match=rf"^Cannot convert Snippet, as .*{message}.*TorchModule\(module\)"):
        from_torch(rows(function), X)


@pytest.mark.parametrize(
    ("module", "example", "kind", "message"),
    [
        (distnn.nn.ReLU(), X, TypeError, "takes a torch.nn.Module"),
        (nn.Linear(8, 2), X.tolist(), TypeError, "example must be a batch"),
        (nn.Linear(8, 2), X[:0], ValueError, "example is empty"),
        (nn.Linear(7, 2), X, ValueError, "module itself fails"),
        (nn.Linear(8, 2).double(), X, TypeError, r"Call module.float\(\)"),
        (nn.LazyLinear(2), X, ValueError, "no shape yet"),
    ],
)
def test_a_wrong_argument_is_named(module, example, kind, message):
    with pytest.raises(kind, match=message):
        from_torch(module, example)
