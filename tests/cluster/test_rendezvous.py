"""Who gets into a launch, over real connections."""

from contextlib import closing

import numpy as np
import pytest

from distnn.cluster import protocol
from distnn.cluster.rendezvous import Server
from distnn.cluster.worker import DriverLink
from distnn.exchange import ChannelError, Credentials, Listener
from distnn.train.loop import Report
from distnn.train.state import Position


@pytest.fixture
def server():
    credentials = Credentials.create()
    with closing(Server(Listener(credentials, "127.0.0.1"), credentials)) as made:
        yield made


def link(rendezvous):
    return closing(DriverLink(rendezvous.info.connect("task", 0)))


def test_a_task_of_an_old_launch_is_turned_away(server):
    old, new = server.new_launch(30), server.new_launch(30)
    with link(old) as stale, pytest.raises(ChannelError):
        stale.reply()
    assert not old.tasks and not new.tasks and new.inbox.empty()


def test_a_speculative_copy_neither_replaces_a_task_nor_counts_as_a_failure(server):
    with closing(server.new_launch(30)) as rendezvous, link(rendezvous) as first:
        assert first.reply().admitted
        with link(rendezvous) as copy:
            assert not copy.reply().admitted
        first.tick()
        assert len(rendezvous.tasks) == 1 and rendezvous.inbox.empty()


def test_closing_a_rendezvous_stops_its_tasks_at_their_next_batch(server):
    rendezvous = server.new_launch(30)
    with link(rendezvous) as task:
        task.reply()
        rendezvous.close()
        task.wait_until_dismissed()
        with pytest.raises(ChannelError, match="the driver"):
            task.tick()


def test_a_message_arrives_with_its_types_keys_and_arrays(server):
    sent = Report(Position(3, 1, loss_sum=0.1), {"array": 1.5}, "", {4: [np.arange(3)], 5: []}, np.ones(2, np.float32))
    with closing(server.new_launch(30)) as rendezvous, rendezvous.info.connect("task", 7) as channel:
        protocol.send(channel, sent)
        assert repr(rendezvous.inbox.get(timeout=30)) == repr((7, sent))
