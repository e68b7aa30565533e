"""A checkpoint is resumed by the program that wrote it, and by no other."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import distnn
from distnn import nn
from distnn.interop import TorchModule
from distnn.spark import NeuralRegressor
from tests.train.helpers import bits, network, rows, trained

PRELUDE = """
import argparse, functools, logging, threading, types
import numpy as np, pandas as pd, torch
from sklearn.preprocessing import StandardScaler
from distnn import autodiff, nn, optim
from distnn.interop import TorchModule

def pinball(output, y, q):
    error = y - output[:, 0]
    return autodiff.where(error > 0, q * error, (q - 1) * error)
"""

# Each sets some of the trainer's arguments, with a number in the place of VALUE.
PROGRAMS = {
    "constant": "def loss(o, y): return pinball(o, y, VALUE)",
    "operator": "exec(f'loss = lambda o, y: o[:, 0] {\"+-\"[VALUE > 0.5]} y')",
    "default": "def loss(o, y, q=VALUE): return pinball(o, y, q)",
    "keyword default": "def loss(o, y, *, q=VALUE): return pinball(o, y, q)",
    "closure": "loss = (lambda q: lambda o, y: pinball(o, y, q))(VALUE)",
    "a helper's global": "Q = VALUE\ndef helper(o, y): return pinball(o, y, Q)\ndef loss(o, y): return helper(o, y)",
    "arguments": "args = argparse.Namespace(q=VALUE, epochs=EPOCHS)\nloss = lambda o, y: pinball(o, y, args.q)",
    "dict": "config = dict(q=VALUE, epochs=EPOCHS)\nloss = lambda o, y: pinball(o, y, config['q'])",
    "module": "config = types.ModuleType('config')\nconfig.Q = VALUE\nloss = lambda o, y: pinball(o, y, config.Q)",
    "partial": "loss = functools.partial(lambda o, y, f: f(o, y), f=lambda o, y: pinball(o, y, VALUE))",
    "object": "class L:\n def __call__(self, o, y): return pinball(o, y, self._q)\nloss = L()\nloss._q = VALUE",
    "class attribute": "class L(nn.Loss):\n q = VALUE\n def forward(s, o, y): return pinball(o, y, s.q)\nloss = L()",
    "method": "class L:\n def f(self, o, y): return pinball(o, y, self.q)\nit = L()\nit.q = VALUE\nloss = it.f",
    "series": "w = pd.Series([1, VALUE, 1])\nloss = lambda o, y: nn.functional.cross_entropy(o, y, w)",
    "tensor": "w = torch.tensor([1, VALUE, 1])\nloss = None\n"
    "model = TorchModule(torch.nn.Linear(6, 3), lambda o, y: torch.nn.functional.cross_entropy(o, y, w))",
    "torch loss": "class L(torch.nn.CrossEntropyLoss): pass\nloss = L(torch.tensor([1, VALUE, 1]))\n"
    "model = TorchModule(torch.nn.Linear(6, 3))",
    "transform": "transform = [lambda x, rng: x * VALUE]",
    "scaler": "scaler = StandardScaler().fit(np.eye(6) * VALUE)\naugment = [lambda x, r: scaler.transform(x)]",
    "long dict": "words = {str(i): i for i in range(999)} | {'a': VALUE}\ntransform = [lambda x, r: x * len(words)]",
    "layer": "class L(nn.Linear):\n def forward(self, x): return super().forward(x) * VALUE\nmodel = L(6, 3)",
    "layer's array": "model = nn.Sequential(nn.Linear(6, 3))\nmodel[0].extra = nn.Constant([VALUE])",
    "buffer": "model = nn.Linear(6, 3)\nmodel.register_buffer('prior', np.arange(50) * VALUE)",
    "torch layer": "class L(torch.nn.Linear):\n def forward(self, x): return super().forward(x) * self.gain\n"
    "model = TorchModule(torch.nn.Sequential(L(6, 3)))\nmodel.module[0].gain = VALUE",
    "schedule": "class S(optim.Schedule):\n def rate(self, time, end): return VALUE\noptimizer = optim.SGD(S(0.1))",
}

RESTLESS = """
calls, cache, lock, log, tags = [], {}, threading.Lock(), logging.getLogger(__name__), {"a", "b", "c", "d"}
count, noise = 0, np.random.default_rng()

def note(x, rng):
    global count
    with lock:
        count += 1
        calls.append(len(x))
    log.debug("%s %s", noise.random(), tags)
    return x * cache.setdefault(count, len(tags) / 4 if "a" in {"a", "e", "f"} else 0)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = torch.nn.GRU(6, 6, batch_first=True), torch.nn.Linear(8, 3)
        self.unused, self.last = torch.nn.Linear(2, 2), None
        self.register_buffer("projection", torch.randn(6, 8))

    def forward(self, x):
        self.last = self.rnn(x[:, None])[0][:, 0].detach()
        return self.head(self.rnn(x[:, None])[0][:, 0] @ self.projection)

model, transform, loss = TorchModule(Net(), lambda o, y: torch.nn.functional.cross_entropy(o, y)), [note], None
"""


def run(program, folder, epochs, value=0.1, **options):
    names = {"__name__": "program"}
    exec(PRELUDE + program.replace("VALUE", str(value)).replace("EPOCHS", str(epochs)), names)
    options |= {name: names[name] for name in ("model", "loss", "transform", "augment", "optimizer") if name in names}
    return trained(rows(32), epochs, checkpoint_dir=folder, **options)


@pytest.mark.parametrize("case", PROGRAMS)
def test_a_changed_value_anywhere_in_the_users_code_makes_another_run(case, tmp_path):
    first = run(PROGRAMS[case], tmp_path, 1).history.epochs
    with pytest.raises(ValueError, match="holds another run"):
        run(PROGRAMS[case], tmp_path, 1, 0.9)
    assert run("# A comment moves every line.\n" + PROGRAMS[case], tmp_path, 2).history.epochs[:1] == first


def test_the_error_shows_a_number_but_no_text_and_has_a_way_out(tmp_path):
    program = "Q, TOKEN = VALUE, 'secret VALUE'\ndef loss(o, y): return pinball(o, y, Q) if TOKEN else None"
    first = run(program, tmp_path, 1).history.epochs
    with pytest.raises(ValueError, match=r"Q: 0\.1 there, 0\.9 here") as error:
        run(program, tmp_path, 2, 0.9)
    assert "secret" not in str(error.value) and b"secret" not in next(tmp_path.iterdir()).read_bytes()
    assert run(program, tmp_path, 2, 0.9, strict_resume=False).history.epochs[:1] == first


def test_counters_caches_and_random_weights_do_not_make_another_run(tmp_path):
    trainer = run(RESTLESS, tmp_path, 1)
    trainer.predict(rows()[0])
    first = trainer.fit(rows(32), 2).epochs
    assert run(RESTLESS, tmp_path, 3).history.epochs[:2] == first


@pytest.mark.slow
def test_a_program_without_a_seed_resumes_in_a_new_process(tmp_path):
    first = run(RESTLESS, tmp_path, 1).history.epochs[0]
    program = f"from {__name__} import *; print(run(RESTLESS, {str(tmp_path)!r}, 2).history.epochs[0])"
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True)
        == f"{first}\n"
    )


@pytest.mark.parametrize("library", [nn, torch.nn])
def test_another_frozen_backbone_makes_another_run(library, tmp_path):
    def fit(backbone, epochs, frozen=True):
        layers = library.Sequential(library.Linear(6, 4), library.Linear(4, 3))
        model = layers if library is nn else TorchModule(layers)
        model.load_state_dict(model.state_dict() | {"0.weight": np.eye(4, 6) * backbone, "0.bias": np.zeros(4)})
        layers[0].weight.requires_grad = not frozen
        return trained(rows(), epochs, model=model, checkpoint_dir=tmp_path).history.epochs

    first = fit(1, 1)
    for frozen in True, False:
        with pytest.raises(ValueError, match=r"frozen parameter '0\.weight'"):
            fit(2, 2, frozen)
    assert fit(1, 2, frozen=False)[:1] == first
    assert len(fit(1, 1)) == 2  # A program of both phases runs again.
    with pytest.raises(ValueError, match="frozen parameter"):
        fit(2, 1)


def test_a_layer_that_the_run_has_trained_may_be_frozen(tmp_path):
    expected = bits(trained(rows(), 1, checkpoint_dir=tmp_path).model[:2])
    model = network()
    model[:2].freeze()
    assert bits(trained(rows(), 2, model=model, checkpoint_dir=tmp_path).model[:1]).items() <= expected.items()


@pytest.mark.slow
def test_a_stage_gives_each_transform_a_folder(spark, tmp_path):
    df = spark.createDataFrame([([1.0, 2.0], 3.0), ([2.0, 1.0], 0.0)], "features array<float>, label double")

    def fit(scale):
        distnn.manual_seed(0)
        stage = NeuralRegressor(model=nn.Linear(2, 1), transforms=[lambda x, rng: x * scale], epochs=1)
        return stage.setParams(checkpointDir=tmp_path).fit(df).history.epochs

    assert fit(1) == fit(1) != fit(2) and len(list(tmp_path.iterdir())) == 2
