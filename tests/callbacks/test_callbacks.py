import threading

import numpy as np
import pytest

from distnn import metrics, optim
from distnn.callbacks import Callback, EarlyStopping
from tests.train.helpers import Epochs, assert_same_run, bits, complain, interrupt, make, network, rows, trained

# Labels that contradict the training rows', so the validation loss soon rises for good.
X, Y = rows(60, seed=1)
CONTRARY = (X, np.where(np.arange(60) % 2, Y, 2 - Y))


def stopped_early(epochs=30, callbacks=(), **options):
    stopper = EarlyStopping(patience=3)
    trainer = make(callbacks=[*callbacks, stopper], optimizer=optim.Adam(lr=0.02), **options)
    trainer.fit(rows(), epochs, CONTRARY)
    return trainer, stopper


def test_hooks_come_in_order_and_see_the_epochs_weights():
    class Notes(Callback):
        def __init__(self):
            self.lock, self.calls = threading.Lock(), []

        def on_fit_begin(self):
            self.calls.append("begin")

        def on_epoch_end(self, record):
            self.calls.append(bits(self.model))
            record.clear()

        def on_fit_end(self):
            self.calls.append("end")

    notes = Notes()
    assert_same_run(trained(rows(), 2, callbacks=[notes]), trained(rows(), 2))
    assert notes.calls == ["begin", bits(trained(rows(), 1).model), bits(trained(rows(), 2).model), "end"]


def test_a_stop_ends_this_fit_only():
    epochs = Epochs({2: lambda: epochs.stop_training()})
    trainer = trained(rows(), 5, callbacks=[epochs])
    assert_same_run(trainer, trained(rows(), 2))
    trainer.fit(rows(), 5)
    assert epochs.seen == [1, 2, 3, 4, 5]


def test_a_callback_that_raises_loses_no_epoch_for_anyone():
    raising, later = Epochs({2: complain}), Epochs()
    trainer = make(callbacks=[raising, later])
    with pytest.raises(ValueError, match="broken"):
        trainer.fit(rows(), 3)
    trainer.fit(rows(), 3)
    assert raising.seen == later.seen == [1, 2, 3]
    assert_same_run(trainer, trained(rows(), 3))


def test_early_stopping_restores_the_best_epoch():
    trainer, stopper = stopped_early()
    losses = [record["val_loss"] for record in trainer.history.epochs]
    assert stopper.best_epoch == np.argmin(losses) + 1 == len(losses) - 3 < 27
    assert bits(trainer.model) == bits(trained(rows(), stopper.best_epoch, optimizer=optim.Adam(lr=0.02)).model)
    assert trainer.evaluate(CONTRARY)["loss"] == stopper.best == min(losses)


def test_early_stopping_survives_a_resume_and_stays_stopped(tmp_path):
    expected, stopper = stopped_early()
    with pytest.raises(KeyboardInterrupt):
        stopped_early(callbacks=[Epochs({stopper.best_epoch + 1: interrupt})], checkpoint_dir=tmp_path)
    for left in (2, 0):
        epochs = Epochs()
        assert_same_run(stopped_early(callbacks=[epochs], checkpoint_dir=tmp_path)[0], expected)
        assert len(epochs.seen) == left


def test_restoring_the_best_weights_does_not_derail_a_second_fit():
    expected, stopper = stopped_early()
    trainer, _ = stopped_early(stopper.best_epoch + 1)
    trainer.fit(rows(), 30, CONTRARY)
    assert_same_run(trainer, expected)


@pytest.mark.parametrize(
    ("settings", "values", "best_epoch", "stopping"),
    [
        ({"monitor": "val_accuracy", "patience": 2}, [0.5, 0.7, 0.6, 0.7], 2, True),
        ({"monitor": "val_rmse", "patience": 2}, [3, 4, 2, 5], 3, False),
        ({"monitor": "loss", "patience": 2, "min_delta": 0.1}, [1, 0.95, 0.91], 1, True),
        ({"monitor": "val_auc", "patience": 2}, [np.nan, 0.6, np.nan], 2, False),
        ({"monitor": "val_mine", "patience": 0, "mode": "max"}, [1, 2, 3], 3, False),
    ],
)
def test_what_counts_as_better(settings, values, best_epoch, stopping):
    stopper = EarlyStopping(**settings)
    stopper.model = network()
    for epoch, value in enumerate(values, 1):
        assert not stopper.stopping
        stopper.on_epoch_end({"epoch": epoch, settings["monitor"]: value})
    assert (stopper.best_epoch, stopper.stopping) == (best_epoch, stopping)


@pytest.mark.parametrize("name", [name for name in metrics.__all__ if name != "Metric"])
def test_every_stock_metric_has_a_direction(name):
    kind = getattr(metrics, name)
    metric = kind(5) if name in ("TopKAccuracy", "HitRatio", "NDCG") else kind()
    assert EarlyStopping(f"val_{metric.name}").mode == ("min" if name in ("MAE", "RMSE") else "max")


def test_a_monitors_direction_follows_from_whole_words():
    assert [EarlyStopping(f"val_{name}").mode for name in ("top5", "top_5_error", "gloss_accuracy")] == [
        "max",
        "min",
        "max",
    ]
    with pytest.raises(ValueError, match="Pass mode="):
        EarlyStopping("val_stopping_distance")


def test_a_monitor_that_cannot_work_fails_before_training():
    with pytest.raises(ValueError, match="Pass mode="):
        EarlyStopping("val_mine")
    epochs = Epochs()
    with pytest.raises(ValueError, match=r"monitors 'val_loss'.*validation="):
        trained(rows(), 1, callbacks=[epochs, EarlyStopping()])
    assert not epochs.seen


def test_a_failure_reaches_every_callback_and_keeps_its_own_error(tmp_path):
    class Witness(Callback):
        def on_fit_error(self, error):
            self.error = error
            raise RuntimeError("and so is this callback")

    witnesses = [Witness(), Witness()]
    with pytest.raises(ValueError, match="this layer is broken") as caught:
        trained(rows(), 3, callbacks=[Epochs({2: complain}), *witnesses], checkpoint_dir=tmp_path)
    assert [witness.error for witness in witnesses] == [caught.value] * 2
