"""Full-batch fits against one PyTorch process, at several replica counts."""

import numpy as np
import pytest
import torch

from distnn import Trainer, nn, optim
from distnn.nn.random import manual_seed
from tests.train.helpers import bits, rows

STEPS = 4


def plain(library):
    return library.Sequential(library.Linear(6, 8), library.Tanh(), library.Linear(8, 3))


def pair(build):
    manual_seed(0)
    ours, theirs = build(nn), build(torch.nn)
    theirs.load_state_dict({name: torch.from_numpy(array) for name, array in ours.state_dict().items()})
    return ours, theirs


def torch_fit(model, loss, optimizer, x, y, clip=lambda parameters: None):
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        value = loss(model(torch.from_numpy(x)), torch.from_numpy(y))
        value.backward()
        clip(model.parameters())
        optimizer.step()
        losses.append(value.item())
    return losses


def assert_close(trainer, theirs, losses):
    assert [record["loss"] for record in trainer.history.epochs] == pytest.approx(losses, abs=1e-5)
    for name, array in trainer.model.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            np.testing.assert_allclose(array, theirs.state_dict()[name], atol=1e-5, err_msg=name)


def fit(model, loss, optimizer, data, **options):
    trainer = Trainer(model, loss, optimizer, batch_size=len(data[0]), **options)
    trainer.fit(data, STEPS)
    return trainer


@pytest.mark.parametrize("replicas", [1, 2, 5])
@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}), ("Adam", {"lr": 0.01})]
)
def test_steps_match(replicas, name, settings):
    ours, theirs = pair(plain)
    data = rows(33)
    trainer = fit(ours, nn.CrossEntropyLoss(), getattr(optim, name)(**settings), data, replicas=replicas)
    optimizer = getattr(torch.optim, name)(theirs.parameters(), **settings)
    assert_close(trainer, theirs, torch_fit(theirs, torch.nn.CrossEntropyLoss(), optimizer, *data))


@pytest.mark.parametrize("replicas", [1, 3, 16])
def test_class_weights_and_ignored_rows_weigh_as_in_one_process(replicas):
    ours, theirs = pair(plain)
    x, y = rows(20)
    y[:13] = -100  # Some replicas hold nothing else.
    weight = np.array([0.1, 1, 5], np.float32)
    trainer = fit(ours, nn.CrossEntropyLoss(weight=weight), optim.SGD(lr=0.1), (x, y), replicas=replicas)
    loss = torch.nn.CrossEntropyLoss(weight=torch.from_numpy(weight))
    assert_close(trainer, theirs, torch_fit(theirs, loss, torch.optim.SGD(theirs.parameters(), lr=0.1), x, y))


def test_row_weights_give_a_weighted_mean():
    ours, theirs = pair(plain)
    x, y = rows(20)
    weights = np.arange(20, dtype=np.float32)
    trainer = fit(ours, nn.CrossEntropyLoss(), optim.SGD(lr=0.1), (x, y, weights), replicas=3)

    def loss(output, labels):
        return torch.nn.functional.cross_entropy(output, labels, reduction="none") @ torch.tensor(
            weights / weights.sum()
        )

    assert_close(trainer, theirs, torch_fit(theirs, loss, torch.optim.SGD(theirs.parameters(), lr=0.1), x, y))


@pytest.mark.parametrize("kind", ["norm", "value"])
def test_clipping_acts_on_the_whole_batchs_gradient(kind):
    ours, theirs = pair(plain)
    data = rows(33)
    trainer = fit(ours, nn.CrossEntropyLoss(), optim.SGD(lr=0.5), data, replicas=3, **{f"clip_grad_{kind}": 0.05})
    clip = getattr(torch.nn.utils, f"clip_grad_{kind}_")
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    losses = torch_fit(theirs, torch.nn.CrossEntropyLoss(), optimizer, *data, lambda weights: clip(weights, 0.05))
    assert_close(trainer, theirs, losses)


def test_convolutions_and_batch_statistics_of_one_replica_match():
    def build(library):
        return library.Sequential(
            library.Conv2d(2, 4, 3, padding=1),
            library.BatchNorm2d(4),
            library.ReLU(),
            library.MaxPool2d(2),
            library.Conv2d(4, 3, 3),
            library.Flatten(),
        )

    ours, theirs = pair(build)
    x = np.random.default_rng(0).normal(size=(12, 2, 6, 6)).astype(np.float32)
    y = np.random.default_rng(1).normal(size=(12, 3)).astype(np.float32)
    trainer = fit(ours, nn.MSELoss(), optim.SGD(lr=0.05), (x, y), replicas=1)
    assert_close(
        trainer, theirs, torch_fit(theirs, torch.nn.MSELoss(), torch.optim.SGD(theirs.parameters(), 0.05), x, y)
    )


def test_running_means_are_averaged_over_equal_replicas():
    x, y = rows(40)
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))
    fit(model, nn.CrossEntropyLoss(), optim.SGD(lr=0.1), (x, y), replicas=4)
    np.testing.assert_allclose(model.state_dict()["0.running_mean"], (1 - 0.9**STEPS) * x.mean(0), atol=1e-6)


def test_unused_and_frozen_weights_keep_their_bits_and_a_tied_one_gets_the_sum():
    def build(library):
        class Network(library.Module):
            def __init__(self):
                super().__init__()
                self.backbone = library.Sequential(library.Linear(6, 3), library.BatchNorm1d(3))
                self.first, self.second, self.unused = (library.Linear(3, 3) for _ in range(3))
                self.second.weight = self.first.weight

            def forward(self, x):
                return self.second(self.first(self.backbone(x)).tanh())

        return Network()

    ours, theirs = pair(build)
    ours.backbone.freeze()
    theirs.backbone.requires_grad_(False).eval()
    before = bits(ours)
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    trainer = fit(ours, nn.CrossEntropyLoss(), optim.SGD(**settings), rows(33), replicas=3)
    optimizer = torch.optim.SGD(theirs.parameters(), **settings)
    assert_close(trainer, theirs, torch_fit(theirs, torch.nn.CrossEntropyLoss(), optimizer, *rows(33)))
    changed = {name.partition(".")[0] for name, after in bits(ours).items() if after != before[name]}
    assert changed == {"first", "second"}
