"""Sparse tables, against PyTorch's, and through a whole fit."""

import numpy as np
import pytest
import torch

import distnn
from distnn import Trainer, models, nn, optim
from distnn.autodiff import parameter
from tests.train.helpers import assert_same_run, bits, make, trained

TABLE_ROWS, SEEN = 40, 25


def clicks(count=60, seed=0):
    rng = np.random.default_rng(seed)
    users, items = rng.integers(SEEN, size=count), rng.integers(SEEN, size=(count, 3))
    return (users, items), (users + items[:, 0]) % 3


def small_ncf():
    distnn.manual_seed(0)
    return models.ncf(TABLE_ROWS, TABLE_ROWS, 4, [6])


def twice_used(lib, sparse, tied=False):
    class Network(lib.Module):
        def __init__(self):
            super().__init__()
            self.table = lib.Embedding(TABLE_ROWS, 4, padding_idx=1, sparse=sparse)
            self.bag = lib.EmbeddingBag(TABLE_ROWS, 4, sparse=sparse, padding_idx=2)
            self.unused = lib.Embedding(3, 2, sparse=sparse)
            self.head = lib.Linear(4, 3)

        def forward(self, users, items):
            hidden = self.table(users) * self.table(items).sum(1) + self.bag(items)
            return (hidden @ self.table.weight.T) if tied else self.head(hidden)

    return Network()


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(
    ("ours", "theirs", "clip", "tied"),
    [
        (optim.SGD(0.1), lambda tables: torch.optim.SGD(tables, 0.1), 0.05, False),
        (optim.SGD(0.01), lambda tables: torch.optim.SGD(tables, 0.01), None, True),
        (optim.Adagrad(0.1), lambda tables: torch.optim.Adagrad(tables, 0.1), None, False),
    ],
    ids=["clipped", "tied", "adagrad"],
)
def test_full_batch_steps_match_pytorchs_dense_ones(replicas, ours, theirs, clip, tied):
    (users, items), y = data = clicks()
    model, twin = twice_used(nn, True, tied), twice_used(torch.nn, False, tied)
    twin.load_state_dict({name: torch.tensor(array) for name, array in model.state_dict().items()})
    Trainer(model, nn.CrossEntropyLoss(), ours, batch_size=len(y), replicas=replicas, clip_grad_norm=clip).fit(data, 3)
    optimizer = theirs(twin.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(torch.tensor(users), torch.tensor(items)), torch.tensor(y)).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), clip or np.inf)
        optimizer.step()
    for name, array in model.state_dict().items():
        np.testing.assert_allclose(array, twin.state_dict()[name], atol=2e-5)


def test_adam_is_pytorchs_sparse_adam_when_the_rows_change():
    model, twin = nn.Embedding(9, 3, sparse=True), torch.nn.Embedding(9, 3, sparse=True)
    twin.weight.data = torch.tensor(model.weight.forward)
    trainer, optimizer = Trainer(model, nn.MSELoss(), optim.Adam(0.1)), torch.optim.SparseAdam(twin.parameters(), 0.1)
    for epoch, ids in enumerate(([0, 1, 1], [1, 5, 7], [0, 7, 7]), 1):
        trainer.fit((np.array(ids), np.ones((3, 3), np.float32)), epoch)
        optimizer.zero_grad()
        ((twin(torch.tensor(ids)) - 1) ** 2).mean().backward()
        optimizer.step()
    np.testing.assert_allclose(model.weight.forward, twin.weight.detach(), atol=1e-5)


@pytest.mark.parametrize(
    "optimizer", [optim.SGD(0.1, 0.9, weight_decay=0.1), optim.AdamW(), optim.LAMB(), optim.Ftrl()]
)
def test_rows_that_no_step_touched_keep_their_bits(optimizer):
    model, before = small_ncf(), small_ncf().users.weight.forward
    trained(clicks(400), 1, model=model, optimizer=optimizer, augment=[])
    assert model.users.weight.forward[SEEN:].tobytes() == before[SEEN:].tobytes()
    assert (model.users.weight.forward[:SEEN] != before[:SEEN]).any(1).all()


def test_a_frozen_table_keeps_its_bits():
    model = small_ncf()
    model.items.freeze()
    trained(clicks(), 1, model=model, augment=[])
    assert [bits(model)[name] == bits(small_ncf())[name] for name in ("items.weight", "users.weight")] == [True, False]


def test_a_saved_and_resumed_run_has_the_same_bits(tmp_path):
    data, options = clicks(33), {"replicas": 3, "augment": []}  # The last step leaves two replicas without a row.
    first = trained(data, 1, model=small_ncf(), checkpoint_dir=tmp_path / "run", **options)
    distnn.save(first.model, tmp_path / "model")
    resumed = make(model=distnn.load(tmp_path / "model"), checkpoint_dir=tmp_path / "run", **options)
    resumed.fit(data, 3)
    assert resumed.model.users.weight.sparse
    assert_same_run(resumed, trained(data, 3, model=small_ncf(), **options))


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)])
@pytest.mark.parametrize("offsets", [None, [0, 0, 3, 5, 9, 12]])
def test_bags_match_pytorchs(mode, weighted, padding_idx, offsets):
    ids = np.array([[1, 4, 1], [2, 2, 2], [0, 2, 3], [4, 5, 0]])
    ids = ids.ravel() if offsets else ids
    scales = np.random.default_rng(0).random(ids.shape, np.float32)
    ours, theirs = (lib.EmbeddingBag(6, 3, mode=mode, padding_idx=padding_idx) for lib in (nn, torch.nn))
    theirs.weight.data = torch.tensor(ours.weight.forward)
    field, tensor = parameter(scales), torch.tensor(scales, requires_grad=True)
    output = ours(ids, offsets, field if weighted else None)
    expected = theirs(torch.tensor(ids), offsets and torch.tensor(offsets), tensor if weighted else None)
    (output**2).sum().activate_sgd()
    (expected**2).sum().backward()
    pairs = [(output.forward, expected.detach()), (ours.weight.grad, theirs.weight.grad)]
    for found, wanted in pairs + [(field.grad, tensor.grad)] * weighted:
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_ncf_scores_a_list_as_it_scores_pairs():
    (users, items), _ = clicks()
    model = small_ncf()
    pairs = np.hstack([model.predict(users, column) for column in items.T])
    np.testing.assert_array_equal(model.predict(users, items), pairs)


def test_wide_and_deep_learns_a_cross_and_a_number():
    rng = np.random.default_rng(0)
    ids, numbers = rng.integers(12, size=(3000, 2)), rng.normal(size=(3000, 1)).astype(np.float32)
    crosses = ids[:, 0] * 12 + ids[:, 1]
    data = (crosses, ids, numbers), (rng.choice([-1, 1], 144)[crosses] + numbers[:, 0] > 0).astype(int)
    trainer = trained(
        data,
        4,
        model=models.wide_and_deep(144, [12, 12], 1, 4, [8]),
        augment=[],
        batch_size=64,
        optimizer=optim.Adam(0.05),
    )
    assert trainer.evaluate(data)["accuracy"] > 0.95
    with pytest.raises(ValueError, match="Got the id 12, but there are 12"):
        trainer.predict((crosses, ids + 1, numbers))
