import gc
import inspect
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from distnn.exchange import (
    Aggregator,
    ChannelError,
    ChannelTimeout,
    Credentials,
    LocalSum,
    PeerSum,
    SumSpec,
    Unreachable,
)
from distnn.exchange.schedule import rounds_of
from distnn.exchange.transport.shared_memory import can_share
from distnn.exchange.tree import CHUNK, subtrees
from distnn.kernels.rows import Rows
from distnn.spark.sharding import hosted_by
from tests.exchange.helpers import HOST, LINKS, OPEN_SUMS, draw, driver_sums, hand_in, in_threads, tree_sum

ASSIGNMENTS = [[[0]], [[0], [1]], [[0, 1, 2]], [[0, 6], [1, 4, 5], [2, 3]], [[4], [2], [0], [3], [1]]]
each_exchange = pytest.mark.parametrize("exchange", OPEN_SUMS)


def run_steps(sums, steps):
    """Each step's totals, one from each task. Tasks run ahead of each other as far as the sum lets them."""
    return zip(*in_threads(lambda task_sum: [hand_in(task_sum, *inputs) for inputs in steps], sums))


def assert_tree_bits(totals, gradients, tallies):
    for total in totals:
        assert total.gradient.tobytes() == tree_sum(list(gradients)).tobytes()
        assert total.tally.tobytes() == tree_sum(list(tallies)).tobytes()


def rounded(values):
    return torch.from_numpy(values).bfloat16().float().numpy()


@pytest.mark.parametrize("replicas", [1, 2, 7])
def test_the_local_sum_has_the_trees_bits(replicas):
    spec = SumSpec(replicas, CHUNK + 3, 4)
    assert_tree_bits([hand_in(LocalSum(spec), *draw(spec, 0))], *draw(spec, 0))


@each_exchange
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("size", [0, 2, 2 * CHUNK + 11])
def test_every_task_gets_the_trees_bits_and_keeps_its_own(exchange, link, size):
    for assignment in ASSIGNMENTS:
        spec = SumSpec(sum(map(len, assignment)), size, 3)
        steps = [draw(spec, step) for step in range(3)]
        with OPEN_SUMS[exchange](spec, assignment, link) as (sums, _):
            for step, totals in enumerate(run_steps(sums, steps)):
                assert_tree_bits(totals, *draw(spec, step))
        assert steps[0][0].tobytes() == draw(spec, 0)[0].tobytes()


@pytest.mark.parametrize("link", ["memory", "tcp", "mixed"])
@pytest.mark.parametrize(("tasks", "replicas", "size"), [(5, 5, 3), (7, 23, 1001), (17, 17, 1001), (18, 40, CHUNK + 5)])
def test_many_peers_get_the_trees_bits(link, tasks, replicas, size):
    spec, table = SumSpec(replicas, size, 2, widths=(2,)), np.random.default_rng(0).random((replicas, 9, 2), np.float32)
    touched = [
        [Rows(np.arange(replica % 3, 9, 2), table[replica, replica % 3 :: 2].copy())] for replica in range(replicas)
    ]

    def steps(task_sum):
        for step in range(3):
            inputs = (*draw(spec, step), touched)
            total = task_sum.add(*([each[replica] for replica in task_sum.hosted] for each in inputs))
            assert_tree_bits([total], *inputs[:2])
            assert total.touched[0].values.tobytes() == tree_sum([rows for (rows,) in touched]).values.tobytes()

    with OPEN_SUMS["peer"](spec, [hosted_by(task, tasks, replicas) for task in range(tasks)], link) as (sums, _):
        in_threads(steps, sums)


@pytest.mark.parametrize(
    ("tasks", "depth", "messages"), [(4, 1, 3), (64, 3, 9), (256, 4, 12), (257, 5, 32), (1000, 5, 40)]
)
def test_a_tasks_rounds_and_messages_grow_with_the_logarithm_of_the_tasks(tasks, depth, messages):
    for task in 0, tasks // 3, tasks - 1:
        rounds = rounds_of(task, [[each] for each in range(tasks)], list(map(str, range(tasks))), 10**6)
        assert len(rounds) <= depth
        assert sum(len(each.sends) for each in rounds) <= messages


def test_neighbours_on_a_host_add_first():
    hosts = list("aaabbbbbcc")
    for task in range(len(hosts)):
        first = rounds_of(task, [[each] for each in range(len(hosts))], hosts, 10**6)[0]
        assert {hosts[link.task] for link in first.sends + first.receives} == {hosts[task]}


@each_exchange
@pytest.mark.parametrize("frozen", [((0, 40),), ((0, 10), (10, 20), (50, 60)), ((0, 100),)])
def test_frozen_spans_are_not_sent(exchange, frozen):
    spec = SumSpec(3, 100, 1, frozen=frozen)
    gradients, tallies = draw(spec, 0)
    with OPEN_SUMS[exchange](spec, [[0, 1], [2]], "tcp") as (sums, _):
        totals = next(run_steps(sums, [(gradients, tallies)]))
    for start, stop in frozen:
        gradients[:, start:stop] = 0
    assert_tree_bits(totals, gradients, tallies)


@each_exchange
@pytest.mark.parametrize("size", [1000, 3 * CHUNK])
def test_shared_memory_is_not_overwritten_while_another_task_reads_it(exchange, size):
    spec = SumSpec(3, size, 1)

    def wrong_steps(task_sum):
        totals = (task_sum.add([np.full(size, step, np.float32)], [np.ones(1)]) for step in range(200))
        return [step for step, total in enumerate(totals) if not (total.gradient == 3 * step).all()]

    with OPEN_SUMS[exchange](spec, [[0], [1], [2]]) as (sums, _):
        assert in_threads(wrong_steps, sums) == [[], [], []]


@each_exchange
@pytest.mark.parametrize("link", ["tcp", "tls"])
def test_gradients_larger_than_the_socket_buffers_do_not_deadlock(exchange, link):
    spec = SumSpec(2, 4_000_000, 1, timeout_s=20)
    inputs = draw(spec, 0)
    with OPEN_SUMS[exchange](spec, [[0], [1]], link) as (sums, _):
        assert_tree_bits(next(run_steps(sums, [inputs])), *inputs)


@each_exchange
@pytest.mark.parametrize("link", ["memory", "tcp", "mixed"])
@pytest.mark.parametrize("size", [100, 2 * CHUNK + 11])
def test_bf16_rounds_each_tasks_part_and_the_total_once(exchange, link, size):
    assignment = [[0, 6], [1, 4, 5], [2, 3]]
    spec = SumSpec(7, size, 2, "bf16")
    gradients, tallies = draw(spec, 0)
    parts = {t.start: rounded(tree_sum(list(gradients[t]))) for ids in assignment for t in subtrees(ids, 7)}
    expected = rounded(tree_sum([parts.get(replica) for replica in range(7)]))
    with OPEN_SUMS[exchange](spec, assignment, link) as (sums, _):
        for total in next(run_steps(sums, [(gradients, tallies)])):
            assert total.gradient.tobytes() == expected.tobytes()
            assert total.tally.tobytes() == tree_sum(list(tallies)).tobytes()


def test_bf16_adds_in_float32():
    spec = SumSpec(4, 1, 0, "bf16")
    ones = np.array([[256], [1], [1], [0]], np.float32)  # 256 + 1 is 256 in bfloat16.
    assert hand_in(LocalSum(spec), ones, np.zeros((4, 0))).gradient == [258]


@each_exchange
def test_all_tasks_learn_who_came_last(exchange):
    spec = SumSpec(3, 10, 1)

    def two_steps(task_sum):
        hand_in(task_sum, *draw(spec, 0))
        time.sleep(0.5 if task_sum.hosted == [1] else 0)
        return hand_in(task_sum, *draw(spec, 1))

    with OPEN_SUMS[exchange](spec, [[0], [1], [2]]) as (sums, _):
        totals = in_threads(two_steps, sums)
    assert len({(total.last, total.last_s) for total in totals}) == 1
    assert totals[0].last == 1 and totals[0].last_s >= 0.5
    assert totals[1].wait_s == 0 < totals[0].wait_s


@each_exchange
@pytest.mark.parametrize("link", ["memory", "tls"])
@pytest.mark.parametrize(("closed", "woken"), [(0, [0]), (2, [0, 1])])
def test_closing_an_end_wakes_its_own_thread_and_all_who_wait_for_it(exchange, link, closed, woken):
    spec = SumSpec(3, 10, 1, timeout_s=600)
    with ThreadPoolExecutor() as pool, OPEN_SUMS[exchange](spec, [[0], [1], [2]], link) as (sums, _):
        waiting = [pool.submit(hand_in, task_sum, *draw(spec, 0)) for task_sum in sums[:2]]
        time.sleep(0.05)
        sums[closed].close()
        assert all(isinstance(waiting[task].exception(30), ChannelError) for task in woken)


@each_exchange
def test_a_silent_task_is_named(exchange):
    spec = SumSpec(2, 10, 1, timeout_s=1)
    with OPEN_SUMS[exchange](spec, [[0], [1]]) as (sums, aggregator):
        with pytest.raises(ChannelError) as raised:
            hand_in(sums[0], *draw(spec, 0))
        error = aggregator.exception(30) if aggregator else raised.value
    assert isinstance(error, ChannelTimeout) and "task 1" in str(error) and "task 0" not in str(error)


def test_the_aggregator_outwaits_a_pause_and_returns_when_all_have_left():
    spec = SumSpec(2, 10, 1, timeout_s=0.5)
    with driver_sums(spec, [[0], [1]]) as (sums, aggregator):
        time.sleep(0.7)
        assert_tree_bits(next(run_steps(sums, [draw(spec, 0)])), *draw(spec, 0))
        for task_sum in sums:
            task_sum.close()
        assert aggregator.result(30) is None


def test_the_drivers_memory_does_not_grow_with_the_replicas():
    file, (lines, first) = inspect.getfile(Aggregator), inspect.getsourcelines(Aggregator)

    def is_in_aggregator(frame):
        return frame.filename == file and first <= frame.lineno < first + len(lines)

    def peak_bytes(replicas):
        spec = SumSpec(replicas, 16 * CHUNK, 1)
        inputs = [np.ones(spec.size, np.float32)] * replicas, np.ones((replicas, 1))
        tracemalloc.start(8)
        with driver_sums(spec, [range(0, replicas, 2), range(1, replicas, 2)], "tcp") as (sums, _):
            assert (next(run_steps(sums, [inputs]))[0].gradient == replicas).all()
            snapshot = tracemalloc.take_snapshot()
        tracemalloc.stop()
        own = [trace for trace in snapshot.traces if any(map(is_in_aggregator, trace.traceback))]
        return sum(trace.size for trace in own) / (4 * spec.size)

    assert 1 < peak_bytes(2) < peak_bytes(32) < 2.5


def test_closing_wakes_a_task_that_is_joining():
    with ThreadPoolExecutor() as pool, PeerSum(SumSpec(2, 1, 1), [0], Credentials.create(), HOST) as task_sum:
        joining = pool.submit(task_sum.join, 0, 2, task_sum.address)
        time.sleep(0.05)
        task_sum.close()
        assert isinstance(joining.exception(30), ChannelError)


def test_a_peer_that_never_connects_is_named():
    task_sum = PeerSum(SumSpec(2, 1, 1, timeout_s=0.1), [0], Credentials.create(), HOST)
    with pytest.raises(Unreachable, match=r"Tasks \[1\] did not connect"):
        task_sum.join(0, 2, task_sum.address)


@each_exchange
def test_a_replica_hosted_twice_is_refused(exchange):
    with (
        pytest.raises(ValueError, match=r"host replicas \[0, 0\]"),
        OPEN_SUMS[exchange](SumSpec(2, 1, 1), [[0], [0]]) as (_, aggregator),
    ):
        aggregator.result(30)


@pytest.mark.parametrize("gradients", [[], [np.ones(3)], [np.ones(2, np.float32)], [np.ones(6, np.float32)[::2]]])
def test_a_misshapen_gradient_is_refused(gradients):
    with pytest.raises(ValueError, match="gradient"):
        LocalSum(SumSpec(1, 3, 1)).add(gradients, [np.ones(1)])


def test_an_unknown_compression_is_refused():
    with pytest.raises(ValueError, match="'fp16'"):
        SumSpec(1, 1, 1, "fp16")


@pytest.mark.skipif(not can_share(), reason="shared memory is not used on this system")
@each_exchange
def test_shared_memory_goes_with_the_sum_and_waits_for_no_garbage_collection(exchange):
    def run():
        spec = SumSpec(2, 10, 1)
        with OPEN_SUMS[exchange](spec, [[0], [1]]) as (sums, serving):
            list(run_steps(sums, [draw(spec, 0)]))
            assert mappings() > before
            for each in sums:
                each.close()
            return serving and serving.result()

    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:distnn")

    gc.collect()
    gc.disable()
    try:
        before = mappings()
        run()
        assert mappings() == before
    finally:
        gc.enable()


@each_exchange
def test_sockets_serve_where_the_system_refuses_shared_memory(exchange, monkeypatch):
    monkeypatch.setattr("distnn.exchange.transport.shared_memory._CLOSE_ON_EXEC", 2**20)  # No such flag exists.
    spec = SumSpec(2, 10, 1)
    with OPEN_SUMS[exchange](spec, [[0], [1]]) as (sums, _):
        assert_tree_bits(*run_steps(sums, [draw(spec, 0)]), *draw(spec, 0))
