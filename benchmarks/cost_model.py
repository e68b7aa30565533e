"""A cost model, not a measurement: the efficiency to expect of one task on each of 8 to 256 hosts.

Efficiency is a replica's compute time over the whole step's time. The step adds a task's own replicas, then exchanges:

    peer    rounds * (latency + peers * message) + bytes sent * max(1 / bandwidth, CPU per byte)
    driver  2 * latency + hosts * (message + gradient bytes * max(2 / bandwidth, CPU per byte))

It assumes equal hosts, no stragglers and a network that does not congest. Its inputs are measured on this machine,
unless they are given as options, and are the first row.
"""

import dataclasses
import timeit

import numpy as np

from benchmarks.exchange import Case, compare
from distnn.exchange import LocalSum, SumSpec
from distnn.exchange.peer import has_one_round

# The function in distnn.models, its parameter count, and a replica's batch.
MODELS = {
    "lenet5": (61_706, (64, 1, 28, 28)),
    "cifar_resnet": (269_722, (64, 3, 32, 32)),
    "resnet50": (25_557_032, (16, 3, 224, 224)),
}


@dataclasses.dataclass(frozen=True)
class Costs:
    peer_message_us: float  # A task's CPU time for each peer and round.
    driver_message_us: float  # The driver's for each task.
    peer_byte_ns: float  # A task's for each byte that it sends, with the byte that it receives and the adding.
    driver_byte_ns: float  # The driver's for each byte of each task's gradient.
    add_float_ns: float  # For each float of a task's further replicas.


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
                for label, model, width in (("driver", driver_s, 4), ("peer", peer_s, 4), ("peer_bf16", peer_s, 2)):
                    exchange_s = model(costs, floats, width, hosts, 8e-9 / gbits, args.latency_us / 1e6)
                    row[f"{label}_efficiency"] = round(compute_s / (own_s + exchange_s), 3)
                yield row


def peer_s(costs, floats, width, hosts, wire_byte_s, latency_s):
    rounds, sent = (1, floats * (hosts - 1)) if has_one_round(floats, hosts) else (2, 2 * floats * (hosts - 1) / hosts)
    float_s = max(width * wire_byte_s, 4 * costs.peer_byte_ns / 1e9)  # Rounding costs the CPU what the bytes save.
    return rounds * (latency_s + (hosts - 1) * costs.peer_message_us / 1e6) + sent * float_s


def driver_s(costs, floats, width, hosts, wire_byte_s, latency_s):
    float_s = max(2 * width * wire_byte_s, 4 * costs.driver_byte_ns / 1e9)
    return 2 * latency_s + hosts * (costs.driver_message_us / 1e6 + floats * float_s)


def measure_costs(processes=16, floats=11_000_000):
    small = [Case(name, "tcp", 1, processes) for name in ("peer", "driver")]
    large = [Case(name, "tcp", floats) for name in ("peer", "driver")]
    peer_small, driver_small, peer_large, driver_large = compare(small + large, turns=3)
    local, inputs = LocalSum(SumSpec(4, floats, 0)), (np.ones((4, floats), np.float32), np.ones((4, 0)))
    add_s = min(timeit.repeat(lambda: local.add(*inputs), number=1, repeat=5))
    return Costs(
        peer_message_us=1e3 * peer_small["task_cpu_ms"] / (processes - 1),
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
