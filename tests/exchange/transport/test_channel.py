import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from distnn.exchange import ChannelError, ChannelTimeout
from tests.exchange.helpers import channel_pair, in_threads

each_link = pytest.mark.parametrize("link", ["memory", "tcp", "tls"])


@each_link
def test_a_message_and_its_arrays_arrive_unchanged(link):
    arrays = {
        "strided": np.arange(24.0).reshape(2, 3, 4).T,
        "empty": np.zeros((0, 3), np.int64),
        "scalar": np.array(7, np.float16),
        "flags": np.array([True, False]),
        "large": np.random.default_rng(0).random(2_000_000),
        **{f"small {index}": np.arange(index) for index in range(40)},
    }
    message = {"kind": "état", "loss": math.inf, "ids": [2**63, None]}
    with channel_pair(link) as (client, server), ThreadPoolExecutor() as pool:
        assert (client.local, client.encrypted) == (link == "memory", link == "tls")
        pool.submit(client.send, message, arrays)
        received = server.receive()
    assert received.message == message and list(received.arrays) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(received.arrays[name], array, strict=True)


@pytest.mark.slow
def test_an_array_past_2_gib_arrives():
    array = np.zeros((1 << 31) + 5, np.uint8)
    array[:: 1 << 20] = array[-1] = 9
    with channel_pair(timeout_s=120) as (client, server), ThreadPoolExecutor() as pool:
        pool.submit(client.send, {}, {"array": array})
        received = server.receive().arrays["array"]
    assert received.shape == array.shape and np.count_nonzero(received) == 2050
    assert (received[:: 1 << 20] == 9).all() and received[-1] == 9


@each_link
def test_threads_may_send_beside_each_other_and_beside_a_receiver(link):
    def send(end, value):
        for _ in range(10):
            end.send({"value": value}, {"array": np.full(100_000, value)})
        return True

    def receive(end):
        return all(
            (arrays["array"] == message["value"]).all() for message, arrays in (end.receive() for _ in range(20))
        )

    with channel_pair(link) as ends:
        jobs = [(send, end, value) for end in ends for value in (1, 2)] + [(receive, end) for end in ends]
        assert all(in_threads(lambda job: job[0](*job[1:]), jobs))


@each_link
def test_waiting_in_vain_leaves_the_channel_usable(link):
    with channel_pair(link) as (client, server):
        assert not client.poll() and not server.poll()
        with pytest.raises(ChannelTimeout):
            server.receive(0.01)
        client.send({"late": True})
        assert server.receive().message == {"late": True}


@each_link
def test_a_frame_that_stops_halfway_times_out(link):
    with channel_pair(link) as (client, server):
        client.write(b"\x10\0\0\0[{}")
        server.timeout_s = 0.05
        with pytest.raises(ChannelTimeout):
            server.receive(math.inf)
        assert server.closed


@each_link
def test_sending_to_an_end_that_never_reads_times_out(link):
    with channel_pair(link) as (client, _):
        client.timeout_s = 0.1
        with pytest.raises(ChannelTimeout):
            client.send({}, {"array": np.zeros(10_000_000)})


@each_link
@pytest.mark.parametrize(("closed", "cause"), [(0, "lost"), (1, "this end closed it")])
def test_closing_either_end_wakes_a_receiver(link, closed, cause):
    with ThreadPoolExecutor() as pool, channel_pair(link) as ends:
        waiting = pool.submit(ends[1].receive, math.inf)
        time.sleep(0.02)
        ends[closed].close()
        with pytest.raises(ChannelError, match=cause):
            waiting.result(30)
        with pytest.raises(ChannelError):
            ends[1].send({})


def test_an_oversized_frame_closes_the_channel():
    with channel_pair() as (client, server):
        client.write(b"\xff\xff\xff\xff")
        with pytest.raises(ChannelError, match="4294967295 bytes, and the limit is"):
            server.receive()
        assert server.closed


def test_what_cannot_be_sent_is_refused_before_any_byte_goes():
    with channel_pair() as (client, server):
        with pytest.raises(TypeError, match="'names' has dtype object"):
            client.send({}, {"names": np.array([None])})
        with pytest.raises(ValueError, match="over the limit"):
            client.send({"text": "x" * (17 << 20)})
        assert not server.poll()
