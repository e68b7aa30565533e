"""Fits on plain processes that fail, or whose slots change, and that must still give `Trainer`'s bits."""

import functools
import gc
import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from distnn import nn
from distnn.callbacks import Callback
from distnn.cluster import connected
from distnn.cluster.worker import DriverLink
from distnn.exchange import ChannelError, DriverSum, SumSpec, mesh
from tests.cluster.processes import ProcessBackend, ProcessTrainer, Slots
from tests.train.helpers import (
    Epochs,
    Fault,
    assert_same_run,
    bits,
    complain,
    die,
    freeze,
    hang,
    make,
    network,
    rows,
    trained,
)

TRAINING, HELD_OUT = rows(), rows(21, seed=1)
on_processes = functools.partial(make, ProcessTrainer)
both_exchanges = pytest.mark.parametrize("exchange", ["driver", "peer"])


def survives(model, markers, epochs=3, on=on_processes, **options):
    """Fits, checks that each fault fired and changed nothing, and returns the history."""
    callback = Epochs()
    trainer = on(model=model, callbacks=[callback], **options)
    history = trainer.fit(TRAINING, epochs, HELD_OUT)
    assert all(marker.exists() for marker in markers)
    assert callback.seen == list(range(1, epochs + 1)) and not multiprocessing.active_children()
    assert_same_run(trainer, trained(TRAINING, epochs, HELD_OUT, replicas=options.get("replicas", 2)))
    return history


def cut(holder):
    """Returns an action that closes the channel of each of the task's objects of the class `holder`."""
    return lambda: [each._channel.close() for each in gc.get_objects() if type(each) is holder] and None


def in_a_task():
    return multiprocessing.parent_process() is not None or "pyspark.daemon" in " ".join(sys.orig_argv)


class DiesOnArrival(nn.Module):
    def __init__(self, marker):
        super().__init__()
        self._marker = marker

    def __setstate__(self, state):
        vars(self).update(state)
        if in_a_task() and not self._marker.exists():
            self._marker.touch()
            die()

    def forward(self, x):
        return x


class BlocksPeers(nn.Identity):
    """Refuses a task's connections to its peers, as a firewall would."""

    def __setstate__(self, state):
        vars(self).update(state)
        if in_a_task():
            mesh.connect = self.refuse

    def refuse(self, *_):
        raise ChannelError("The connection was refused.")


class FailsWhenCollected(nn.Sequential):
    def __init__(self, action, marker):
        super().__init__(*(layer for _, layer in network().named_children()))
        self._plan = [action, marker]

    def extra_parameters(self):
        action, marker = self._plan
        if in_a_task() and not self.parameters()[0].forward.size and not marker.exists():
            marker.touch()
            action()
        return super().extra_parameters()


@both_exchanges
@pytest.mark.parametrize("slots", [1, 2, 3])
def test_any_number_of_slots_gives_the_same_bits(exchange, slots):
    assert survives(network(), [], replicas=5, slots=slots, exchange=exchange).restarts == 0


@pytest.mark.parametrize(
    ("spec", "tasks", "drop", "expected"),
    [
        (SumSpec(2, 1000, 1), 2, 0, "driver"),
        (SumSpec(8, 1000, 1), 8, 0, "peer"),
        (SumSpec(2, 100_000, 1), 2, 0, "peer"),
        (SumSpec(2, 100_000, 1, frozen=((0, 99_000),)), 2, 0, "driver"),
        (SumSpec(8, 100_000, 1), 8, 0.1, "driver"),
    ],
)
def test_auto_takes_the_driver_for_small_sums_and_for_dropping(spec, tasks, drop, expected):
    assert connected.ExchangeSettings("auto", None, drop).for_launch(spec, tasks) == expected


def test_auto_takes_the_driver_if_the_tasks_cannot_reach_each_other(monkeypatch, caplog):
    monkeypatch.setattr(connected, "_SMALL_SUM", 0)
    assert survives(network(BlocksPeers()), [], exchange="auto").restarts == 1
    assert "the driver will sum the gradients" in caplog.text


@both_exchanges
def test_a_frozen_weight_between_others_gives_the_same_bits(exchange):
    def partly_frozen():
        model = network()
        model[4].weight.requires_grad = False
        return model

    trainer = on_processes(model=partly_frozen(), replicas=3, exchange=exchange)
    trainer.fit(TRAINING, 2)
    assert_same_run(trainer, trained(TRAINING, 2, model=partly_frozen(), replicas=3))
    assert bits(trainer.model)["4.weight"] == bits(partly_frozen())["4.weight"]


@both_exchanges
@pytest.mark.parametrize(("action", "step"), [(die, 9), (die, "validation"), (cut(DriverLink), 9)])
def test_a_killed_task_or_a_cut_connection(tmp_path, caplog, action, step, exchange):
    marker = tmp_path / "fired"
    history = survives(network(Fault(action, step, 1, marker)), [marker], exchange=exchange, replicas=3)
    assert "task" in history.restart_causes[0]
    assert f"{history.restart_causes[0]} Relaunching from step" in caplog.text


def test_a_cut_connection_to_the_drivers_sum(tmp_path):
    marker = tmp_path / "fired"
    assert survives(network(Fault(cut(DriverSum), 9, 1, marker)), [marker]).restarts == 1


@pytest.mark.parametrize(("action", "exchange"), [(freeze, "driver"), (hang, "peer")])
def test_a_stopped_or_hung_task(tmp_path, action, exchange):
    marker = tmp_path / "fired"
    history = survives(network(Fault(action, 9, 1, marker)), [marker], exchange=exchange, timeout=2)
    assert "2 s" in history.restart_causes[0]


@both_exchanges
@pytest.mark.parametrize("kept", [0, 1, "one replica"])
def test_a_stream_of_rows_that_ends_early(monkeypatch, kept, exchange):
    def cut_once(backend, task, tasks):
        monkeypatch.undo()
        pieces = backend.pieces(task, tasks)
        return [piece for piece in pieces if piece.replica == 0] if kept == "one replica" else pieces[:kept]

    monkeypatch.setattr(ProcessBackend, "pieces", cut_once)
    assert "did not get all of its rows" in survives(network(), [], replicas=4, exchange=exchange).restart_causes[0]


def test_a_failure_in_start_up_and_another_during_recovery(tmp_path):
    markers = [tmp_path / name for name in "abc"]
    model = network(DiesOnArrival(markers[0]), Fault(die, 7, 0, markers[1]), Fault(die, 8, 1, markers[2]))
    assert survives(model, markers).restarts >= 3


def test_a_failure_in_the_final_collection(tmp_path):
    marker = tmp_path / "fired"
    assert survives(FailsWhenCollected(die, marker), [marker]).restarts == 1


def test_little_work_is_repeated_within_a_long_epoch(tmp_path, caplog):
    marker = tmp_path / "fired"
    dawdle = Fault(lambda: time.sleep(1.2), 2, 0, tmp_path / "slept")  # So that a snapshot is due.
    survives(network(dawdle, Fault(die, 5, 1, marker)), [marker], epochs=1)
    assert any(f"Relaunching from step {step}." in caplog.text for step in (1, 2, 3, 4))


def test_it_gives_up_with_the_causes_and_the_last_good_weights():
    trainer = on_processes(model=network(Fault(die, 7, 1)), max_restarts=1)
    with pytest.raises(RuntimeError, match=r"(?s)gave up at step 6, after 2 failure.*\n  1\. .*task.*\n  2\. .*task"):
        trainer.fit(TRAINING, 3)
    assert bits(trainer.model) == bits(trained(TRAINING, 1).model)


def test_an_error_of_the_users_code_is_not_retried():
    trainer = on_processes(model=network(Fault(complain, 3, 1)))
    with pytest.raises(ValueError, match=r"Replica 1 on .* raised ValueError: this layer is broken"):
        trainer.fit(TRAINING, 3)
    assert trainer.history.restarts == 0


def interrupted_fit_resumes(on, folder):
    press = functools.partial(os.kill, os.getpid(), signal.SIGINT)
    model = network(Fault(press, 13, 0, folder / "pressed"), Fault(lambda: time.sleep(1), 13))
    with pytest.raises(KeyboardInterrupt):
        on(model=model, checkpoint_dir=folder / "run", checkpoint_every=1000).fit(TRAINING, 1000)
    assert bits(model) == bits(trained(TRAINING, 2).model)
    resumed = trained(TRAINING, 3, model=model, checkpoint_dir=folder / "run", callbacks=[epochs := Epochs()])
    assert epochs.seen == [3]
    assert_same_run(resumed, trained(TRAINING, 3))


def test_ctrl_c_frees_the_slots_and_keeps_the_last_snapshot(tmp_path, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    interrupted_fit_resumes(on_processes, tmp_path)
    assert not multiprocessing.active_children()


def launches(caplog):
    """Returns the task count of each launch that trained."""
    return [int(count) for count in re.findall(r"Training on (\d+) task", caplog.text)]


class UntilOnTasks(Callback):
    """Keeps the fit going, slowly, until it has done an epoch on so many tasks."""

    def __init__(self, caplog, tasks):
        self.caplog, self.tasks = caplog, tasks
        caplog.set_level(logging.INFO, "distnn")

    def on_epoch_end(self, record):
        if launches(self.caplog)[-1] == self.tasks:
            self.stop_training()
        time.sleep(0.2)


@both_exchanges
def test_it_shrinks_around_another_job_and_takes_the_slot_when_that_ends(caplog, exchange):
    slots = Slots(2)
    slots.free.acquire()
    callbacks = [Epochs({2: slots.free.release}), UntilOnTasks(caplog, 2)]
    trainer = on_processes(replicas=4, slots=slots, exchange=exchange, callbacks=callbacks)
    history = trainer.fit(TRAINING, 300, HELD_OUT)
    assert launches(caplog) == [1, 2]
    assert history.restart_causes == ["Only 1 of 2 tasks found a free slot.", "1 more slot(s) came free."]
    assert_same_run(trainer, trained(TRAINING, len(history.epochs), HELD_OUT, replicas=4))


def test_two_fits_that_each_want_every_slot_both_finish():
    slots = Slots(2)
    trainers = [on_processes(seed=seed, slots=slots, exchange=each) for seed, each in enumerate(("driver", "peer"))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda trainer: trainer.fit(TRAINING, 20, HELD_OUT), trainers))
    for seed, trainer in enumerate(trainers):
        assert_same_run(trainer, trained(TRAINING, 20, HELD_OUT, seed=seed))


def test_waiting_behind_other_tasks_or_for_a_callback_is_no_failure(monkeypatch, caplog):
    monkeypatch.setattr(connected, "MIN_START_UP_S", 0)
    slots = Slots(1)
    slots.free.acquire()
    threading.Timer(3, slots.free.release).start()
    trainer = on_processes(slots=slots, timeout=2, max_restarts=0, callbacks=[Epochs({1: lambda: time.sleep(3)})])
    assert trainer.fit(TRAINING, 2).restarts == 0 and "waiting for a slot" in caplog.text
