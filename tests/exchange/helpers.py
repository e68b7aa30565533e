"""Sums over real sockets, with a thread for each task."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from distnn.exchange import Aggregator, Credentials, DriverSum, Listener, PeerSum, connect

HOST = "127.0.0.1"
LINKS = ["memory", "tcp", "tls", "mixed"]


def tree_sum(values):
    """The fixed tree as its definition reads: neighbours in pairs, level by level. None stands for an absent value."""
    while len(values) > 1:
        pairs = [[value for value in values[at : at + 2] if value is not None] for at in range(0, len(values), 2)]
        values = [pair[0] + pair[1] if len(pair) == 2 else next(iter(pair), None) for pair in pairs]
    return values[0]


def draw(spec, step):
    """Gradients and tallies of mixed magnitude, so that another order of addition gives other bits."""
    rng = np.random.default_rng(step)
    scales = 10.0 ** rng.integers(-3, 4, (spec.replicas, 1))
    gradients = (rng.standard_normal((spec.replicas, spec.size), np.float32) * scales).astype(np.float32)
    return gradients, rng.standard_normal((spec.replicas, spec.tally_size)) * scales


def hand_in(task_sum, gradients, tallies):
    total = task_sum.add([gradients[r] for r in task_sum.hosted], [tallies[r] for r in task_sum.hosted])
    return total._replace(gradient=total.gradient.copy())


def in_threads(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def is_local(link, task):
    return link == "memory" or (link == "mixed" and task % 2 == 0)


@contextlib.contextmanager
def channel_pair(link="tcp", timeout_s=10):
    credentials = Credentials.create(tls=link == "tls")
    with (
        Listener(credentials, HOST, timeout_s=timeout_s, local=link == "memory") as listener,
        connect(listener.address, credentials, timeout_s) as client,
        listener.accept(10) as server,
    ):
        yield client, server


@contextlib.contextmanager
def driver_sums(spec, assignment, link="memory", drop=None):
    """The tasks' sums, and the future of the aggregator's `run`."""
    credentials = Credentials.create(tls=link == "tls")
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        sums, channels = [], []
        with Listener(credentials, HOST) as listener:
            for task, hosted in enumerate(assignment):
                address = listener.address if is_local(link, task) else listener.address._replace(local_name="")
                sums.append(stack.enter_context(DriverSum(spec, hosted, connect(address, credentials, 10))))
                channels.append(listener.accept(10))
        aggregator = Aggregator(spec, channels, drop)
        stack.callback(aggregator.close)
        yield sums, pool.submit(aggregator.run)


@contextlib.contextmanager
def peer_sums(spec, assignment, link="memory"):
    credentials = Credentials.create(tls=link == "tls")
    with contextlib.ExitStack() as stack:
        sums = [
            stack.enter_context(PeerSum(spec, hosted, credentials, HOST, is_local(link, task)))
            for task, hosted in enumerate(assignment)
        ]
        in_threads(lambda task: sums[task].join(task, len(sums), sums[0].address), range(len(sums)))
        yield sums, None


OPEN_SUMS = {"driver": driver_sums, "peer": peer_sums}
