import socket
import time

import pytest

from distnn.cluster.coordinator import Stragglers
from distnn.nn.random import generator
from distnn.train.loop import Report
from distnn.train.state import Position
from tests.cluster.test_coordinator import on_processes
from tests.train.helpers import Fault, network, rows


def observe(intervals, hosted=(1, 1, 1)):
    stragglers = Stragglers()
    for working_s in intervals:
        reports = [
            Report(Position(), {"data_s": 0, "compute_s": seconds}, "", dict.fromkeys(range(count), ()))
            for seconds, count in zip(working_s, hosted)
        ]
        stragglers.observe({f"task {task} on host{task}": report for task, report in enumerate(reports)}, threads=1)


def test_only_a_task_that_stays_slow_for_its_share_is_named_and_only_once(caplog):
    observe([(1, 30, 1), (1, 1, 1)] * 5)
    observe([(1, 2, 1)] * 9, hosted=(1, 2, 1))
    assert not caplog.records
    observe([(1, 1, 3)] * 9)
    [warning] = caplog.messages
    assert "task 2 on host2, which persistently takes 3.0 times" in warning


@pytest.mark.slow
def test_the_log_names_the_slow_task_and_its_host(caplog):
    on_processes(model=network(Fault(lambda: time.sleep(0.1), replica=1))).fit(rows(), 8)
    assert f" on {socket.gethostname()}, which persistently" in caplog.text


@pytest.mark.slow
def test_drop_percentage_goes_on_without_a_replica_that_stalls_now_and_then():
    def stall():
        time.sleep(0.05 if generator().random() < 0.03 else 0)

    trainer = on_processes(model=network(Fault(stall, replica=1)), drop_percentage=0.1, batch_size=8)
    history = trainer.fit(rows(1200), 4, rows(200, seed=1))
    samples = [record["samples"] for record in history.epochs]
    assert samples[:2] == [1200, 1200] and all(600 <= count < 1200 for count in samples[2:])
    assert history.restarts == 0 and history.epochs[-1]["val_accuracy"] > 0.65
