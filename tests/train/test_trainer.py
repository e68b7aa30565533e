"""Fits in one process. `test_oracle.py` checks their numbers, and this file what they promise besides."""

import logging
import threading

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss
from threadpoolctl import threadpool_info, threadpool_limits

import distnn.train.loop
import distnn.train.trainer
from distnn import Trainer, data, nn, optim
from distnn.nn.random import manual_seed
from tests.train.helpers import (
    Epochs,
    Fault,
    assert_same_run,
    bits,
    complain,
    interrupt,
    make,
    network,
    overflow,
    rows,
    trained,
)


def test_it_learns_and_reports_each_epoch():
    trainer = make(optimizer=optim.Adam(lr=0.02))
    history = trainer.fit(rows(500), epochs=4, validation=rows(200, seed=1))
    assert [record["epoch"] for record in history.epochs] == [1, 2, 3, 4]
    last = history.epochs[-1]
    assert last["loss"] < history.epochs[0]["loss"] and last["val_accuracy"] > 0.65
    assert (last["samples"], last["lr"], history.restarts, history.replicas) == (500, 0.02, 0, 2)
    assert last["seconds"] == pytest.approx(last["data_s"] + last["compute_s"] + last["exchange_s"] + last["waiting_s"])
    assert last["samples_per_s"] == pytest.approx(500 / last["seconds"])


def test_validation_and_evaluate_give_scikit_learns_values_for_the_final_model():
    x, y = held_out = rows(9000, seed=1)  # Enough batches for more than one merge.
    trainer = trained(rows(), 2, held_out, replicas=1)
    logits = trainer.predict(x).astype(np.float64)
    expected = {
        "loss": log_loss(y, np.exp(logits) / np.exp(logits).sum(1, keepdims=True)),
        "accuracy": accuracy_score(y, logits.argmax(1)),
    }
    assert trainer.evaluate(held_out) == pytest.approx(expected, rel=1e-5)
    assert {name: trainer.history.epochs[-1][f"val_{name}"] for name in expected} == trainer.evaluate(held_out)


def test_validation_leaves_training_alone():
    assert bits(trained(rows(), 3, rows(40, seed=1)).model) == bits(trained(rows(), 3).model)


def test_row_order_does_not_matter_but_the_seed_and_replicas_do():
    x, y = rows()
    expected = trained((x, y), 2)
    order = np.argsort(y)
    assert_same_run(trained((x[order], y[order]), 2), expected)
    assert_same_run(trained([data.TensorSample(*row) for row in zip(x, y[:, None])], 2), expected)
    assert bits(trained((x, y), 2, seed=1).model) != bits(expected.model)
    assert bits(trained((x, y), 2, replicas=3).model) != bits(expected.model)


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_threads_run_whole_replicas_to_the_same_bits(monkeypatch, cores):
    expected = trained(rows(), 2, rows(40, seed=1), replicas=3)
    seen = set()

    def note_thread(batch, rng):
        seen.add(threading.get_ident())
        assert all(pool["num_threads"] == 1 for pool in threadpool_info() if pool["user_api"] == "blas") or not started
        return batch

    monkeypatch.setattr(distnn.train.trainer, "machine_cores", lambda: cores)
    started = []
    trainer = make(replicas=3, transform=[note_thread], callbacks=[Epochs({1: lambda: started.append(True)})])
    with threadpool_limits(2, "blas"):
        before = [pool["num_threads"] for pool in threadpool_info()]
        trainer.fit(rows(), 2, rows(40, seed=1))
        assert [pool["num_threads"] for pool in threadpool_info()] == before
    assert_same_run(trainer, expected)
    assert min(cores, 2) <= len(seen) <= min(cores, 3)


@pytest.mark.parametrize(("batch_size", "cores", "replicas"), [(128, 2, 2), (128, 64, 4), (16, 8, 1)])
def test_default_replicas_are_the_cores_with_32_rows_each(monkeypatch, caplog, batch_size, cores, replicas):
    monkeypatch.setattr(distnn.train.trainer, "machine_cores", lambda: cores)
    caplog.set_level(logging.INFO, "distnn")
    assert trained(rows(), 1, replicas=None, batch_size=batch_size).history.replicas == replicas
    assert f"Training with replicas={replicas}" in caplog.text


@pytest.mark.parametrize(("count", "batch_size", "replicas"), [(33, 1, 3), (33, 7, 3), (33, 64, 3), (4, 16, 8)])
def test_every_row_is_used_once_an_epoch_even_if_a_replica_has_none(count, batch_size, replicas):
    x, y = rows(count)
    seen = []

    def note(batch, rng):
        seen.extend(batch[:, 0].tolist())
        return batch

    callback = Epochs({1: seen.clear})
    trainer = trained(
        (x, y), 2, rows(1, seed=1), batch_size=batch_size, replicas=replicas, augment=[note], callbacks=[callback]
    )
    assert sorted(seen) == sorted(x[:, 0].tolist())
    assert all(np.isfinite(array).all() for array in trainer.model.state_dict().values())
    assert np.isfinite(trainer.history.epochs[-1]["val_loss"])


def test_a_second_fit_goes_on_to_the_total(caplog):
    optimizer = optim.Adam(lr=optim.ReduceLROnPlateau(0.1, patience=0, threshold=0.5))
    trainer = trained(rows(), 2, optimizer=optimizer)
    history = trainer.fit(rows(), 5)
    assert_same_run(trainer, trained(rows(), 5, optimizer=optimizer))
    assert history.epochs[-1]["lr"] < history.epochs[1]["lr"]

    before = bits(trainer.model)
    assert len(trainer.fit(rows(), 5).epochs) == 5
    assert "Nothing is left to train" in caplog.text and bits(trainer.model) == before


def test_a_second_fit_that_would_skip_other_rows_or_an_unfrozen_layer_is_refused():
    model = network()
    model[0].freeze()
    trainer = trained(rows(), 2, model=model)
    with pytest.raises(ValueError, match=r"rows have changed.*pass epochs=4"):
        trainer.fit(rows(seed=1), 2)
    model.unfreeze()
    with pytest.raises(ValueError, match=r"model has changed.*pass epochs=3"):
        trainer.fit(rows(), 1)
    assert len(trainer.fit(rows(seed=1), 4).epochs) == 4


def test_a_second_fit_starts_from_weights_that_the_user_has_loaded():
    trainer = trained(rows(), 1, optimizer=optim.SGD(lr=0.0))
    state = trainer.model.state_dict()
    trainer.model.load_state_dict({**state, "4.bias": np.full(3, 7, np.float32)})
    trainer.fit(rows(50, seed=2), 2)
    assert trainer.model.state_dict()["4.bias"].tolist() == [7, 7, 7]


def test_snapshots_in_mid_epoch_change_nothing_and_a_failed_fit_goes_on_from_the_last(monkeypatch, tmp_path):
    expected = trained(rows(), 3)
    monkeypatch.setattr(distnn.train.loop.SnapshotTimer, "is_due", lambda self: True)
    steps = []
    model = network(Fault(interrupt, 9, marker=tmp_path / "fired"), Fault(lambda: steps.append(1)))
    trainer = make(model=model)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(rows(), 3)
    assert bits(model) != bits(network())
    trainer.fit(rows(), 3)
    assert_same_run(trainer, expected)
    assert len(steps) == 18


def test_a_layers_own_error_comes_through_and_the_model_holds_the_last_epoch():
    trainer = make(model=network(Fault(complain, 9, replica=1)))
    with pytest.raises(ValueError, match=r"^this layer is broken$"):
        trainer.fit(rows(), 3)
    assert bits(trainer.model) == bits(trained(rows(), 1).model)


def test_a_loss_that_is_not_finite_names_the_step():
    trainer = make(model=network(Fault(overflow, 20, replica=1)))
    with pytest.raises(FloatingPointError, match="nan at step 20, in epoch 4"):
        trainer.fit(rows(), 5)
    assert bits(trainer.model) == bits(trained(rows(), 3).model)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_weights_that_are_not_finite_never_become_the_result():
    model = network()
    trainer = make(model=model, loss=lambda output, y: (output * 0).sqrt().sum(), batch_size=96, metrics=[])
    with pytest.raises(FloatingPointError, match="not finite after step 1"):
        trainer.fit(rows(), 1)
    assert bits(model) == bits(network())


def test_constants_and_a_model_in_evaluation_mode_train():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.shift = network(), nn.Constant(np.zeros(3, np.float32))

        def forward(self, x):
            return self.inner(x) + self.shift(x)

    model = Shifted().eval()
    trained(rows(), 2, model=model)
    assert bits(model.inner) == bits(trained(rows(), 2).model)
    assert model.shift.value.shape == (3,) and not model.training


def test_predict_applies_transform_to_a_copy_but_not_augment():
    def double(batch, rng):
        batch *= 2
        return batch

    x, y = rows(300)
    trainer = trained((x, y), 1, transform=[double])
    np.testing.assert_allclose(trainer.predict(x), trainer.model.eval()(2 * x).forward, atol=1e-6)
    assert np.array_equal(x, rows(300)[0])


def test_whole_labels_as_doubles_train_as_integers_do():
    x, y = rows()
    assert_same_run(trained((x, y.astype(np.float64)), 1), trained((x, y), 1))


@pytest.mark.parametrize("bad", [-1, 3, 0.5])
@pytest.mark.parametrize("where", ["training", "validation"])
def test_a_bad_label_is_named_before_any_step(bad, where):
    x, y = rows()
    spoiled = y.astype(np.float64)
    spoiled[17] = bad
    sets = {"training": (x, y), "validation": (x, y), where: (x, spoiled)}
    trainer = make(model=network(Fault(lambda: pytest.fail("It trained."))))
    with pytest.raises(ValueError, match=rf"^[^']*\by holds {bad}\b"):
        trainer.fit(sets["training"], 1, sets["validation"])


def test_empty_and_misshapen_data_fail_before_any_step():
    x, y = rows()
    trainer = make()
    with pytest.raises(ValueError, match="training data has no rows"):
        trainer.fit((x[:0], y[:0]))
    with pytest.raises(ValueError, match="validation data has no rows"):
        trainer.fit((x, y), validation=(x[:0], y[:0]))
    with pytest.raises(ValueError, match="Layer '0'"):
        trainer.fit((x, y), validation=(x[:, :5], y))
    assert bits(trainer.model) == bits(network())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 16.5}, "batch_size must be a whole number"),
        ({"replicas": 0}, "replicas must be at least 1"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"optimizer": optim.SGD}, "not the class SGD"),
        ({"optimizer": optim.SGD(groups={"head": {"lr": 1}})}, "matches no parameter"),
        ({"optimizer": optim.SGD(lr=optim.ReduceLROnPlateau(0.1, monitor="val_auc"))}, "monitors 'val_auc'"),
        ({"model": lambda x: x}, "model must be a distnn.nn.Module .* not a function"),
        ({"model": nn.Linear(6, 3).freeze()}, "nothing to train"),
        ({"metrics": ["acuracy"]}, "Unknown metric"),
        ({"augment": [data.RandomHorizontalFlip]}, "augment takes functions"),
        ({"callbacks": [print]}, "Callback subclass"),
        ({"clip_grad_norm": -1}, "clip_grad_norm"),
        ({"checkpoint_every": 10}, "no checkpoint_dir"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(**options).fit(rows())


def test_several_inputs_keep_their_ids_exact():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.dense = nn.Embedding(3, 3), nn.Linear(6, 3)

        def forward(self, ids, x):
            return self.table(ids) + self.dense(x)

    manual_seed(0)
    x, y = rows()
    trainer = Trainer(Towers(), nn.CrossEntropyLoss(), optim.Adam(lr=0.2), batch_size=16, metrics=["accuracy"])
    trainer.fit(((y, x), y), 5)
    assert trainer.evaluate(((y, x), y))["accuracy"] == 1
    assert np.array_equal(trainer.predict((y, x)).argmax(1), y)
