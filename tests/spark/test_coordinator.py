"""Who gets into a launch. The connections are real, and need no Spark."""

from contextlib import closing

import pytest

from distnn.exchange import ChannelError, Credentials, Listener
from distnn.spark.coordinator import Coordinator
from distnn.spark.link import DriverLink


@pytest.fixture
def coordinator():
    credentials = Credentials.create()
    with closing(Coordinator(Listener(credentials, "127.0.0.1"), credentials)) as made:
        yield made


def link(gathering, task=0):
    return closing(DriverLink(gathering.invitation.connect("task", task), task))


def test_a_task_of_an_old_launch_is_turned_away(coordinator):
    old, new = coordinator.gather(30), coordinator.gather(30)
    with link(old) as stale, pytest.raises(ChannelError):
        stale.ask("join", {})
    assert not old.tasks and not new.tasks and new.events.empty()


def test_a_speculative_copy_neither_replaces_a_task_nor_counts_as_a_loss(coordinator):
    with closing(coordinator.gather(30)) as gathering, link(gathering) as first:
        assert first.ask("join", {}).message["admitted"]
        with link(gathering) as copy:
            assert not copy.ask("join", {}).message["admitted"]
        assert first.ask("join", {}).message["admitted"] and gathering.events.empty()


def test_closing_a_gathering_stops_its_tasks_at_their_next_batch(coordinator):
    gathering = coordinator.gather(30)
    with link(gathering) as task:
        task.ask("join", {})
        gathering.close()
        task.wait_for_dismissal()
        with pytest.raises(ChannelError, match="the driver"):
            task.tick()
