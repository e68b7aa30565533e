"""Fits that lose something, and must still give `Trainer`'s bits."""

import functools
import os
import signal
import time

import pytest
from pyspark import TaskContext

from distnn import nn
from distnn.exchange import DriverSum
from distnn.spark import task
from distnn.spark.link import DriverLink
from tests.spark.fits import assert_idle, cached_rdds, cut_connection, kill_own_executor, on_spark, wait_for_slots
from tests.train.helpers import Epochs, Fault, assert_same_run, bits, die, freeze, hang, network, rows, trained

slow = pytest.mark.slow
TRAINING, HELD_OUT = rows(), rows(21, seed=1)


def survives(model, markers, epochs=3, **options):
    """Fits, checks that each fault fired and changed nothing, and gives the history."""
    callback = Epochs()
    trainer = on_spark(model=model, callbacks=[callback], **options)
    history = trainer.fit(TRAINING, epochs, HELD_OUT)
    assert all(marker.exists() for marker in markers)
    assert callback.seen == list(range(1, epochs + 1))
    assert_same_run(trainer, trained(TRAINING, epochs, HELD_OUT, replicas=options.get("replicas", 2)))
    return history


@pytest.mark.parametrize("exchange", ["driver", "peer"])
@pytest.mark.parametrize("kept", [0, 1, "one replica"])
def test_a_stream_of_rows_that_ends_early_is_a_loss(spark, tmp_path, monkeypatch, kept, exchange):
    marker = tmp_path / "cut"

    def train_on_cut_stream(assignment, index, pieces):
        from distnn.spark.task import train  # The worker's own, which is not patched.

        pieces = list(pieces)
        if index == 0 and not marker.exists():
            marker.touch()
            first = pieces[0].replica
            pieces = [piece for piece in pieces if piece.replica == first] if kept == "one replica" else pieces[:kept]
        return train(assignment, index, iter(pieces))

    monkeypatch.setattr(task, "train", train_on_cut_stream)
    history = survives(network(), [marker], replicas=4, exchange=exchange)
    assert "did not get all of its rows" in history.restart_causes[0]


class DiesOnArrival(nn.Module):
    def __init__(self, marker):
        super().__init__()
        self._marker = marker

    def __setstate__(self, state):
        vars(self).update(state)
        if TaskContext.get() and not self._marker.exists():
            self._marker.touch()
            die()

    def forward(self, x):
        return x


class FailsWhenCollected(nn.Sequential):
    def extra_parameters(self):
        action, marker = self._plan
        if TaskContext.get() and not self.parameters()[0].forward.size and not marker.exists():
            marker.touch()
            action()
        return super().extra_parameters()


def fails_when_collected(action, marker):
    model = FailsWhenCollected(*(layer for _, layer in network().named_children()))
    model._plan = [action, marker]
    return model


@pytest.mark.parametrize(
    ("action", "step", "exchange"),
    [
        (die, 9, "driver"),
        (functools.partial(cut_connection, DriverLink), 9, "peer"),
        (functools.partial(cut_connection, DriverSum), 9, "driver"),
        pytest.param(die, 9, "peer", marks=slow),
        pytest.param(die, "validation", "driver", marks=slow),
    ],
)
def test_a_killed_worker_or_a_cut_connection(spark, tmp_path, caplog, action, step, exchange):
    marker, cached = tmp_path / "fired", cached_rdds(spark)
    history = survives(network(Fault(action, step, 1, marker)), [marker], exchange=exchange, replicas=3)
    assert "task" in history.restart_causes[0]
    assert f"{history.restart_causes[0]} Relaunching from step" in caplog.text
    assert_idle(spark)
    assert cached_rdds(spark) == cached


@slow
@pytest.mark.parametrize(("action", "exchange"), [(freeze, "driver"), (hang, "peer")])
def test_a_stopped_or_hung_worker(spark, tmp_path, action, exchange):
    marker = tmp_path / "fired"
    history = survives(network(Fault(action, 9, 1, marker)), [marker], exchange=exchange, timeout=10)
    assert "10 s" in history.restart_causes[0]
    assert_idle(spark)
    assert not os.path.exists(f"/proc/{marker.read_text()}/fd/0")


@slow
def test_a_loss_in_start_up_and_another_during_recovery(spark, tmp_path):
    markers = [tmp_path / name for name in "abc"]
    model = network(DiesOnArrival(markers[0]), Fault(die, 7, 0, markers[1]), Fault(die, 8, 1, markers[2]))
    assert survives(model, markers).restarts >= 3


@slow
def test_a_loss_in_the_final_collection(spark, tmp_path):
    marker = tmp_path / "fired"
    assert survives(fails_when_collected(die, marker), [marker]).restarts >= 1


def test_little_work_is_repeated_within_a_long_epoch(spark, tmp_path, caplog):
    marker = tmp_path / "fired"
    dawdle = Fault(lambda: time.sleep(1.2), 2, 0, tmp_path / "slept")  # So that a snapshot is due.
    survives(network(dawdle, Fault(functools.partial(cut_connection, DriverLink), 5, 1, marker)), [marker], epochs=1)
    assert any(f"Relaunching from step {step}." in caplog.text for step in (1, 2, 3, 4))


def test_it_gives_up_with_the_causes_and_the_last_good_weights(spark):
    trainer = on_spark(model=network(Fault(functools.partial(cut_connection, DriverLink), 7, 1)), max_restarts=1)
    with pytest.raises(RuntimeError, match=r"(?s)gave up at step 6, after 2 loss.*\n  1\. .*task.*\n  2\. .*task"):
        trainer.fit(TRAINING, 3)
    assert bits(trainer.model) == bits(trained(TRAINING, 1).model)
    assert_idle(spark)


def test_ctrl_c_frees_the_slots_and_keeps_the_last_snapshot(spark, tmp_path):
    press = functools.partial(os.kill, os.getpid(), signal.SIGINT)
    model = network(Fault(press, 13, 0, tmp_path / "pressed"), Fault(lambda: time.sleep(1), 13))
    trainer = on_spark(model=model, checkpoint_dir=tmp_path / "run", checkpoint_every=1000)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(TRAINING, 1000)
    assert_idle(spark)
    assert bits(model) == bits(trained(TRAINING, 2).model)
    resumed = trained(
        TRAINING, 3, model=network(Fault(), Fault()), checkpoint_dir=tmp_path / "run", callbacks=[e := Epochs()]
    )
    assert e.seen == [3]
    assert_same_run(resumed, trained(TRAINING, 3))


@slow
def test_a_job_that_the_user_cancels_is_not_relaunched(spark):
    context = spark.sparkContext
    context.setJobGroup("mine", "a fit")
    try:
        trainer = on_spark(callbacks=[Epochs({1: lambda: context.cancelJobGroup("mine")})])
        with pytest.raises(RuntimeError, match="cancelled"):
            trainer.fit(TRAINING, 100_000)
    finally:
        context._jsc.clearJobGroup()
    assert trainer.history.restarts == 0
    assert_idle(spark)


@slow
def test_a_killed_worker_on_an_executor(cluster, tmp_path):
    wait_for_slots(cluster, 2)
    marker = tmp_path / "fired"
    assert survives(network(Fault(die, 9, 1, marker)), [marker]).restarts >= 1
    assert_idle(cluster)


@slow
@pytest.mark.parametrize("moment", ["training", "collection"])
def test_a_killed_executor(cluster, tmp_path, moment):
    wait_for_slots(cluster, 2)
    marker = tmp_path / "fired"
    if moment == "training":
        model = network(Fault(kill_own_executor, 9, 1, marker))
    else:
        model = fails_when_collected(kill_own_executor, marker)
    assert survives(model, [marker], replicas=4, exchange="peer").restarts >= 1
    assert_idle(cluster)
    wait_for_slots(cluster, 2)
