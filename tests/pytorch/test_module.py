"""TorchModule against plain PyTorch. "cpu:0" stands in for a GPU: it takes the path of any other device."""

import contextlib
import copy
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn as tnn
from torch.utils.checkpoint import checkpoint

import distnn
from distnn import Trainer, nn, optim
from distnn.callbacks import EarlyStopping
from distnn.interop import TorchModule
from distnn.pytorch.devices import choose_device, gpu_index
from distnn.pytorch.module import free_gpu_memory
from distnn.pytorch.op import running_on
from distnn.train import trainer as trainer_module
from distnn.train.replica import Blueprint
from tests.train.helpers import assert_same_run, bits, make, rows, trained

X, Y = DATA = rows(48)
each_device = pytest.mark.parametrize("device", ["cpu", "cpu:0"])


class Awkward(tnn.Module):
    """Convolution, tied, frozen and unused weights, a table, and two inputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = tnn.Conv2d(2, 3, (1, 2)).to(memory_format=torch.channels_last)
        self.first, self.second, self.unused = tnn.Linear(6, 6), tnn.Linear(6, 6), tnn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.table, self.head, self.scale = tnn.Embedding(3, 6), tnn.Linear(6, 3), tnn.Parameter(torch.tensor(0.5))
        self.head.bias.requires_grad = False

    def forward(self, x, ids):
        hidden = self.conv(x.view(-1, 2, 1, 3)).flatten(1) + self.table(ids)
        return self.head(self.second(self.first(hidden).tanh()) * self.scale)


def noisy(**options):
    """With batch norm, whose cumulative average depends on an integer buffer, and dropout."""
    torch.manual_seed(0)
    layers = tnn.Linear(6, 8), tnn.BatchNorm1d(8, momentum=None), tnn.ReLU(), tnn.Dropout(0.3), tnn.Linear(8, 3)
    return TorchModule(tnn.Sequential(*layers), **options)


def assert_follows_pytorch(module, trainer, inputs, loss, optimizer):
    twin = copy.deepcopy(module)
    optimizer = optimizer(twin.parameters())
    history = trainer.fit(inputs, 3)
    for record in history.epochs:
        optimizer.zero_grad()
        value = loss(twin)
        value.backward()
        optimizer.step()
        assert record["loss"] == pytest.approx(value.item(), rel=1e-4)
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), atol=2e-5, rtol=1e-4)


@each_device
@pytest.mark.parametrize("place", ["distnn", "module", "trainer"])
def test_steps_match_pytorch_with_uneven_class_weights(device, place):
    module, ids, weight = Awkward(), Y[::-1].copy(), torch.tensor([1.0, 3.0, 0.5])
    theirs = tnn.CrossEntropyLoss(weight, ignore_index=2, label_smoothing=0.1)
    ours = nn.CrossEntropyLoss(weight.tolist(), ignore_index=2, label_smoothing=0.1)
    model = TorchModule(module, theirs if place == "module" else None, device)
    loss = {"distnn": ours, "module": None, "trainer": theirs}[place]
    assert_follows_pytorch(
        module,
        Trainer(model, loss, optim.SGD(0.1, 0.9, weight_decay=0.1), batch_size=48, replicas=3),
        ((X, ids), Y.astype(float)),
        lambda twin: theirs(twin(torch.tensor(X), torch.tensor(ids)), torch.tensor(Y)),
        lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1),
    )
    assert module.conv.weight.is_contiguous(memory_format=torch.channels_last)


class TwoHeads(tnn.Linear):
    def forward(self, x):
        return {"a": super().forward(x), "b": super().forward(x * x)}


def both_heads(output, y):
    return ((output["a"][:, 0] - y) ** 2 + output["b"][:, 0] ** 2).mean()


@pytest.mark.parametrize("in_torch", [True, False])
def test_a_function_takes_several_outputs(in_torch):
    module = TwoHeads(6, 1)
    model, loss = (TorchModule(module, both_heads), None) if in_torch else (TorchModule(module), both_heads)
    assert_follows_pytorch(
        module,
        Trainer(model, loss, optim.SGD(0.01), batch_size=48, replicas=5),
        DATA,
        lambda twin: both_heads(twin(torch.tensor(X)), torch.tensor(Y)),
        lambda parameters: torch.optim.SGD(parameters, 0.01),
    )


def test_one_label_a_row_is_not_broadcast_and_rows_have_weights():
    module, weights = tnn.Linear(6, 1), torch.rand(48)
    assert_follows_pytorch(
        module,
        Trainer(TorchModule(module), tnn.MSELoss(), optim.Adam(0.01), batch_size=48, replicas=2),
        (X, Y, weights.numpy()),
        lambda twin: ((twin(torch.tensor(X))[:, 0] - torch.tensor(Y)) ** 2 * weights).sum() / weights.sum(),
        lambda parameters: torch.optim.Adam(parameters, 0.01),
    )


def test_it_trains_between_layers_of_ours():
    ours = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 4), nn.Linear(4, 3))
    mixed = nn.Sequential(nn.Linear(6, 5), TorchModule(tnn.Linear(5, 4)), nn.Linear(4, 3))
    mixed.load_state_dict(ours.state_dict())
    for model in (ours, mixed):
        trained(DATA, 2, model=model, optimizer=optim.SGD(0.05))
    for name, array in ours.state_dict().items():
        np.testing.assert_allclose(mixed.state_dict()[name], array, atol=1e-5)


def test_it_may_change_its_input_in_place():
    ours = nn.Sequential(nn.Linear(6, 3), nn.ReLU())
    mixed = nn.Sequential(nn.Linear(6, 3), TorchModule(tnn.ReLU(inplace=True)))
    mixed.load_state_dict(ours.state_dict())
    for model in (ours, mixed):
        trained(DATA, 1, model=model, optimizer=optim.SGD(0.05))
    np.testing.assert_allclose(mixed.state_dict()["0.weight"], ours.state_dict()["0.weight"], atol=1e-5)


def is_optimizer(kind):
    return optim.Optimizer in kind.__mro__[1:]


@pytest.mark.parametrize("kind", [kind for kind in map(vars(optim).get, optim.__all__) if is_optimizer(kind)])
def test_every_optimizer_steps_alike_on_a_device(kind):
    options = {"optimizer": kind(0.01), "clip_grad_norm": 0.5, "clip_grad_value": 0.1}
    models = [TorchModule(Awkward(), device=device) for device in ("cpu", "cpu:0")]
    for model in models:
        trained(((X, Y), Y), 1, model=model, augment=[], **options)
    torch.testing.assert_close(*(model.module.state_dict() for model in models))
    assert bits(models[1]) != bits(TorchModule(Awkward()))


@each_device
def test_threads_restarts_and_the_global_seed_change_no_bit(device, tmp_path, monkeypatch):
    data, options = rows(35), {"replicas": 3, "validation": rows(9, 1)}  # The last step gives each replica one row.
    expected = trained(data, 3, model=noisy(device=device), callbacks=[EarlyStopping()], **options)
    monkeypatch.setattr(trainer_module, "machine_cores", lambda: 1)
    for epochs in (1, 3):
        model = noisy(device=device)
        state = torch.manual_seed(epochs).get_state()
        resumed = trained(data, epochs, model=model, callbacks=[EarlyStopping()], checkpoint_dir=tmp_path, **options)
        assert torch.equal(torch.get_rng_state(), state)
    assert_same_run(resumed, expected)
    assert model.module[1].num_batches_tracked > 0 and model.module[1].running_mean.all()


def test_a_checkpoint_is_not_read_in_another_memory_format(tmp_path):
    options = {"augment": [], "checkpoint_dir": tmp_path}
    trained(((X, Y), Y), 1, model=TorchModule(Awkward()), **options)
    with pytest.raises(ValueError, match="order"):
        trained(((X, Y), Y), 2, model=TorchModule(Awkward().to(memory_format=torch.contiguous_format)), **options)


def test_replicas_read_the_flat_weights_in_place():
    blueprint, weights = Blueprint.of(TorchModule(Awkward()))
    replica = blueprint.make_replica(weights, nn.MSELoss())
    weights[:] = 7
    assert all((tensor == 7).all() for tensor in replica.model.module.parameters())
    assert sum(tensor.numel() for tensor in blueprint.skeleton.module.parameters()) == 0


def test_a_frozen_backbone_keeps_its_statistics_and_a_new_head_is_found():
    model = noisy().freeze()
    model.module[4] = tnn.Linear(8, 3)
    before = bits(model)
    trained(DATA, 1, model=model)
    assert [name for name, value in bits(model).items() if value != before[name]] == ["4.weight", "4.bias"]


@each_device
def test_predictions_are_pytorchs_and_leave_the_mode(device):
    model = noisy(device=device)
    trainer = trained(DATA, 1, model=model)
    found = model.predict(X)
    assert all(layer.training for layer in model.module.modules())
    expected = model.module.eval()(torch.tensor(X)).detach()
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert trainer.evaluate(DATA)["loss"] == pytest.approx(tnn.CrossEntropyLoss()(expected, torch.tensor(Y)).item())


def test_a_new_head_on_a_module_in_evaluation_mode_predicts_without_dropout():
    module = tnn.Sequential(tnn.Linear(6, 8), tnn.Identity()).eval()  # As `from_pretrained` leaves one.
    module[1] = tnn.Sequential(tnn.BatchNorm1d(8), tnn.Dropout(0.5))
    found = TorchModule(module).predict(X)
    assert module[1][1].training and not module[1][0].num_batches_tracked
    np.testing.assert_allclose(found, module.eval()(torch.tensor(X)).detach(), atol=1e-6)


def test_a_loss_draws_from_the_seed_of_the_fit():
    def smudged(output, y):
        return tnn.functional.cross_entropy(output + torch.randn_like(output), y)

    found = []
    for seed in (1, 2):
        model = noisy(loss=smudged)
        state = torch.manual_seed(seed).get_state()
        found.append(bits(trained(DATA, 1, model=model, loss=None).model))
        assert torch.equal(torch.get_rng_state(), state)
    assert found[0] == found[1]


class Recomputing(tnn.Sequential):
    def __init__(self, reentrant=None, first=1):
        torch.manual_seed(0)
        super().__init__(tnn.Linear(6, 64), tnn.Linear(64, 64), tnn.Dropout(), tnn.Linear(64, 3))
        self.reentrant, self.first = reentrant, first

    def run(self, x, layers):
        for layer in layers:
            time.sleep(1e-4)  # The other thread gets a turn.
            x = layer(x)
        return x

    def forward(self, x):
        x, rest = self.run(x, list(self)[: self.first]), list(self)[self.first : -1]
        x = self.run(x, rest) if self.reentrant is None else checkpoint(self.run, x, rest, use_reentrant=self.reentrant)
        return self[-1](x)


def test_checkpointed_dropout_on_two_threads_gives_the_bits_of_the_plain_network(monkeypatch):
    monkeypatch.setattr(trainer_module, "machine_cores", lambda: 2)
    models = [TorchModule(Recomputing(reentrant)) for reentrant in (None, False)]
    state = torch.get_rng_state()
    assert_same_run(*(trained(DATA, 10, model=model) for model in models))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("first", [0, 1], ids=["from the input", "after a layer"])
def test_reentrant_checkpointing_names_the_fix(first):
    with pytest.raises(ValueError, match="Pass use_reentrant=False"):
        trained(DATA, 1, model=TorchModule(Recomputing(True, first)))


class MaxNorm(tnn.Linear):
    def forward(self, x):
        if self.training:
            self.weight.data = self.weight.data.renorm(2, 0, 10.0)
        return super().forward(x)


@each_device
def test_a_parameter_that_leaves_the_flat_weights_is_refused(device):
    with pytest.raises(ValueError, match=r"changes the parameter '0\.weight'"):
        trained(DATA, 1, model=TorchModule(tnn.Sequential(MaxNorm(6, 3)), device=device))


class Flattening(tnn.GRU):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x[:, None])[0][:, 0]


def test_a_recurrent_layer_on_a_device_keeps_to_the_flat_weights(monkeypatch):
    def as_cudnn_does(layer):
        for tensor in layer.parameters():
            if layer.training:  # The driver's trial run is on the CPU, where it does nothing.
                tensor.data = tensor.data.clone()

    models = [TorchModule(Flattening(6, 3, batch_first=True), device=device) for device in ("cpu", "cpu:0")]
    models[1].load_state_dict(models[0].state_dict())
    trained(DATA, 1, model=models[0])
    monkeypatch.setattr(tnn.RNNBase, "flatten_parameters", as_cudnn_does)
    trained(DATA, 1, model=models[1])
    torch.testing.assert_close(*(model.module.state_dict() for model in models))


def test_a_module_that_was_moved_after_wrapping_is_refused():
    model = TorchModule(tnn.Linear(6, 3))
    weights = model.state_dict()
    model.module.to("meta")
    for use in (lambda: trained(DATA, 1, model=model), lambda: model.load_state_dict(weights)):
        with pytest.raises(ValueError, match=r"'weight' is on meta.*module\.cpu\(\)"):
            use()


def test_the_tasks_gpu_is_the_current_one(monkeypatch):
    entered = []
    monkeypatch.setattr(torch.cuda, "device", lambda device: entered.append(device) or contextlib.nullcontext())
    for device in ("cpu", "cuda:1"):
        with running_on(torch.device(device), draws=False):
            pass
    assert entered == [torch.device("cuda:1")]


def test_a_task_hands_back_gpu_memory_only_if_it_used_a_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append(torch.cuda.is_initialized()))
    for used in (False, True):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda used=used: used)
        free_gpu_memory()
    assert calls == [True]


def test_autocast_rounds_but_learns():
    exact, rounded = (trained(DATA, 3, model=noisy(autocast=autocast)) for autocast in (None, "bfloat16"))
    assert 0 < abs(exact.history.epochs[-1]["loss"] - rounded.history.epochs[-1]["loss"]) < 0.02


def test_its_file_holds_weights_for_the_callers_module(tmp_path):
    model = trained(DATA, 1, model=noisy()).model
    distnn.save(model, tmp_path / "model")
    assert bits(distnn.load(tmp_path / "model", module=noisy().module)) == bits(model)
    with pytest.raises(ValueError, match="module="):
        distnn.load(tmp_path / "model")
    with pytest.raises(TypeError, match="TorchModule"):
        distnn.save(nn.Sequential(model), tmp_path / "nested")


@pytest.mark.parametrize(
    ("visible", "address", "index"),
    [("", "2", 2), ("2,3", "3", 1), ("1,2", "0", 0), ("1,2", "1", 1), ("GPU-a,GPU-b", "GPU-b", 1)],
)
def test_sparks_address_becomes_cudas_index(monkeypatch, visible, address, index):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_index(address) == index


def test_parameters_are_aligned_on_a_device():
    blueprint, weights = Blueprint.of(TorchModule(tnn.Linear(13, 50), device="cpu:0"))
    replica = blueprint.make_replica(weights, nn.MSELoss(), blueprint.upload(weights))
    assert [tensor.data_ptr() % 16 for tensor in replica.model.module.parameters()] == [0, 0]


def test_a_task_says_why_it_leaves_a_gpu_alone(monkeypatch, caplog):
    monkeypatch.setattr("pyspark.TaskContext.get", lambda: SimpleNamespace(resources=dict))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device("auto") == "cpu"
    assert "device='cuda'" in caplog.text


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: TorchModule(nn.Linear(2, 2)), "takes a torch.nn.Module"),
        (lambda: TorchModule(tnn.Linear(2, 2).double()), "'weight' is torch.float64"),
        (lambda: TorchModule(tnn.LazyLinear(2)), "Run a batch"),
        (lambda: noisy(autocast="float16"), "bfloat16"),
        (lambda: noisy(loss=tnn.Linear(2, 2)), "has parameters"),
        (lambda: make(model=noisy(loss=tnn.MSELoss())), "one of the two"),
        (lambda: make(model=noisy(), loss=None), "loss must be"),
        (lambda: make(model=tnn.Linear(2, 2)), "TorchModule"),
        (lambda: make(loss=tnn.MSELoss()), "needs a TorchModule"),
        (lambda: trained((X, Y + 1), 1, model=noisy(), loss=tnn.CrossEntropyLoss()), "holds 3"),
        (lambda: trained(DATA, 1, model=noisy(), loss=tnn.CrossEntropyLoss(reduction="sum")), "reduction='sum'"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()
