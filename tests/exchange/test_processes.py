"""What only separate processes can show."""

import gc
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from distnn.exchange import ChannelError, Credentials, Listener, PeerSum, SumSpec
from distnn.exchange.transport.shared_memory import can_share
from tests.exchange.helpers import HOST, draw, hand_in, tree_sum

pytestmark = pytest.mark.skipif(not can_share(), reason="shared memory is not used on this system")

PEER = """
import pickle, sys
from distnn.exchange import PeerSum
spec, credentials, root, (gradients, tallies) = pickle.load(sys.stdin.buffer)
task_sum = PeerSum(spec, [1], credentials, root.host)
task_sum.join(1, 2, root)
task_sum.add(gradients[1:], tallies[1:])
sys.stdin.read()
"""

BESIDE_THE_DRIVER = """
from distnn.exchange import Credentials, Listener, connect
credentials = Credentials.create()
channel = connect(Listener(credentials, "192.0.2.1").address, credentials, 30)
print(channel.local, channel.own_host)
"""


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:distnn")


def test_a_killed_peer_is_named_and_leaves_no_shared_memory():
    spec, credentials = SumSpec(2, 300_000, 1), Credentials.create()
    gc.collect()
    files, mappings = os.listdir("/dev/shm"), shared_mappings()
    with (
        subprocess.Popen([sys.executable, "-c", PEER], stdin=subprocess.PIPE) as peer,
        PeerSum(spec, [0], credentials, HOST) as task_sum,
    ):
        pickle.dump((spec, credentials, task_sum.address, draw(spec, 0)), peer.stdin)
        peer.stdin.flush()
        task_sum.join(0, 2, task_sum.address)
        assert hand_in(task_sum, *draw(spec, 0)).gradient.tobytes() == tree_sum(list(draw(spec, 0)[0])).tobytes()
        assert shared_mappings() == mappings + 4
        peer.kill()
        with pytest.raises(ChannelError, match="task 1"):
            hand_in(task_sum, *draw(spec, 1))
    del task_sum
    gc.collect()
    assert shared_mappings() == mappings and os.listdir("/dev/shm") == files


@pytest.fixture
def namespaces():
    if subprocess.run(["sh", "-c", "unshare --net ip link"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make a network namespace")


def test_a_task_beside_the_driver_offers_its_peers_an_address_other_than_loopback(namespaces):
    setup = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
    command = ["unshare", "--net", "sh", "-c", setup, "sh", sys.executable, "-c", BESIDE_THE_DRIVER]
    assert subprocess.check_output(command, text=True).split() == ["True", "192.0.2.1"]


def test_another_network_namespace_counts_as_another_host(namespaces):
    program = "import socket, sys; sys.exit(socket.socket(socket.AF_UNIX).connect_ex('\\0' + sys.argv[1]))"
    with Listener(Credentials.create(), HOST) as listener:
        command = [sys.executable, "-c", program, listener.address.local_name]
        assert subprocess.run(command).returncode == 0
        assert subprocess.run(["unshare", "--net", *command]).returncode != 0
