"""A cost model, not a measurement: the efficiency to expect of one task on each of 8 to 256 hosts.

Efficiency is a replica's compute time over the whole step's time. The step adds a task's own replicas, exchanges, and
gives snapshots their share:

    peer    for each of the real schedule's rounds, there and back:
            latency + messages * message + bytes sent * max(1 / bandwidth, CPU per byte)
    driver  2 * latency + hosts * (message + gradient bytes * max(2 / bandwidth, CPU per byte))

It assumes equal hosts, no stragglers and a network that does not congest. Its inputs are measured on this machine with
TLS, unless they are given as options, and are the first row. `links` checks the peer formula against real sums.
"""

import dataclasses
import timeit

import numpy as np

from benchmarks.exchange import Case, compare
from distnn.exchange import LocalSum, SumSpec
from distnn.exchange.schedule import has_one_round, rounds_of
from distnn.train.loop import SNAPSHOT_SHARE

# The function in distnn.models, its parameter count, and a replica's batch.
MODELS = {
    "lenet5": (61_706, (64, 1, 28, 28)),
    "cifar_resnet": (269_722, (64, 3, 32, 32)),
    "resnet50": (25_557_032, (16, 3, 224, 224)),
}


@dataclasses.dataclass(frozen=True)
class Costs:
    peer_message_us: float  # A task's CPU time for each message that it sends.
    driver_message_us: float  # The driver's for each task.
    peer_byte_ns: float  # A task's for each byte that it sends, with the byte that it receives and the adding.
    driver_byte_ns: float  # The driver's for each byte of each task's gradient.
    add_float_ns: float  # For each float of a task's further replicas.

    def scaled(self, factor):
        return Costs(*(factor * cost for cost in dataclasses.astuple(self)))


def add_arguments(parser):
    names = " ".join(field.name for field in dataclasses.fields(Costs))
    parser.add_argument("--costs", type=float, nargs=5, help=names)
    parser.add_argument("--step-ms", type=float, nargs=3, help=f"one core's step of {', '.join(MODELS)}")
    parser.add_argument("--hosts", type=int, nargs="+", default=[8, 32, 128, 256])
    parser.add_argument("--gbits", type=float, nargs="+", default=[10, 25])
    parser.add_argument("--latency-us", type=float, default=50, help="one way")
    parser.add_argument("--cores", type=int, default=8, help="replicas in each task")


def run(args):
    costs = Costs(*args.costs) if args.costs else measure_costs()
    steps_ms = dict(zip(MODELS, args.step_ms or map(measure_step_ms, MODELS)))
    inputs = dataclasses.asdict(costs) | {f"{name}_step_ms": ms for name, ms in steps_ms.items()}
    yield {"kind": "input"} | {name: round(value, 3) for name, value in inputs.items()}
    for name, (floats, _) in MODELS.items():
        compute_s = steps_ms[name] / 1e3
        own_s = compute_s + (args.cores - 1) * floats * costs.add_float_ns / 1e9
        for gbits in args.gbits:
            for hosts in args.hosts:
                row = {"kind": "model", "model": name, "gbits": gbits, "hosts": hosts}
                for label, model in ("driver", driver_s), ("peer", peer_s):
                    exchange_s = model(costs, floats, hosts, 8e-9 / gbits, args.latency_us / 1e6)
                    row[f"{label}_efficiency"] = round((1 - SNAPSHOT_SHARE) * compute_s / (own_s + exchange_s), 3)
                yield row


def transfers(floats, hosts):
    """The messages and the bytes that the first task sends, for each round there and back."""
    rounds = rounds_of(0, [[task] for task in range(hosts)], list(map(str, range(hosts))), floats)
    there = [(each.sends, len(each.teams[each.team])) for each in rounds]
    back = (
        [] if has_one_round(floats, hosts) else [([link for link in each.receives if link.task], 1) for each in rounds]
    )
    return [
        (len(links), 4 * rows * sum(link.part.stop - link.part.start for link in links)) for links, rows in there + back
    ]


def peer_s(costs, floats, hosts, wire_byte_s, latency_s):
    byte_s = max(wire_byte_s, costs.peer_byte_ns / 1e9)
    return sum(
        latency_s + count * costs.peer_message_us / 1e6 + size * byte_s for count, size in transfers(floats, hosts)
    )


def driver_s(costs, floats, hosts, wire_byte_s, latency_s):
    byte_s = max(2 * wire_byte_s, costs.driver_byte_ns / 1e9)
    return 2 * latency_s + hosts * (costs.driver_message_us / 1e6 + 4 * floats * byte_s)


def measure_costs(processes=16, floats=2_000_000):
    small = [Case(name, "tls", processes, processes) for name in ("peer", "driver")]
    large = [Case(name, "tls", floats) for name in ("peer", "driver")]
    peer_small, driver_small, peer_large, driver_large = compare(small + large, turns=3)
    local, inputs = LocalSum(SumSpec(4, floats, 0)), (np.ones((4, floats), np.float32), np.ones((4, 0)))
    add_s = min(timeit.repeat(lambda: local.add(*inputs), number=1, repeat=5))
    return Costs(
        peer_message_us=1e3 * peer_small["task_cpu_ms"] / sum(count for count, _ in transfers(processes, processes)),
        driver_message_us=1e3 * driver_small["driver_cpu_ms"] / processes,
        peer_byte_ns=1e6 * peer_large["task_cpu_ms"] / (4 * floats),
        driver_byte_ns=1e6 * driver_large["driver_cpu_ms"] / (2 * 4 * floats),
        add_float_ns=1e9 * add_s / (3 * floats),
    )


def measure_step_ms(name):
    from distnn import Trainer, models, nn, optim

    floats, (batch, *shape) = MODELS[name]
    rows = batch * max(1, 3_000_000 // floats)
    rng = np.random.default_rng(0)
    data = rng.random((rows, *shape), np.float32), rng.integers(0, 10, rows)
    optimizer = optim.SGD(lr=1e-3, momentum=0.9)
    trainer = Trainer(getattr(models, name)(), nn.CrossEntropyLoss(), optimizer, batch_size=batch, replicas=1)
    return 1e3 * batch / max(record["samples_per_s"] for record in trainer.fit(data, epochs=3).epochs)
