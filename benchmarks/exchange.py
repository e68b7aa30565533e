"""The gradient sum alone, between processes on this machine: beside gloo, by process count, and with delay.

`ms` is the median time of sums run back to back. The methods of a comparison take turns, and each figure is the median
of its turns. With more processes than cores they queue for the CPU, so read the CPU time of a sum there.
"""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time

import numpy as np

from benchmarks.delay import FAR_HOST, NEAR_HOST, DelayingRelay
from distnn.exchange import Aggregator, Credentials, DriverSum, Listener, PeerSum, SumSpec, connect

SIZES = (61_706, 235_146, 11_000_000)  # LeNet-5, the MLP, about ResNet-18
TALLY_SIZE = 16
TIMEOUT_S = 120
WARM_UP_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Case:
    exchange: str  # peer, driver, gloo, or gloo-batch: gloo under SCHED_BATCH, which helps it where no core is spare
    link: str  # memory, as within a host; tls, as between hosts; or tcp, with TLS turned off
    floats: int
    processes: int = 2
    compression: str | None = None
    delay_ms: float = 0.0  # One way.
    on_own_hosts: bool = False  # Each task enters a network namespace that `links` has made.

    @property
    def steps(self):
        if self.on_own_hosts:
            return 15
        return int(np.clip(3e8 / ((self.floats + 50_000 * self.processes) * self.processes), 8, 300))

    @property
    def spec(self):
        return SumSpec(self.processes, self.floats, TALLY_SIZE, self.compression, TIMEOUT_S)

    @property
    def host(self):
        return NEAR_HOST if self.delay_ms else FAR_HOST


def host_address(task):
    return f"192.0.2.{task + 2}"


def add_arguments(parser):
    parts = ["gloo", "processes", "delay"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--floats", type=int, nargs="+", default=SIZES, help="the process counts use the first")
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--delay-ms", type=float, default=1.0, help="one way")
    parser.add_argument("--turns", type=int, default=3)


def run(args):
    ours = ("peer", "driver")
    if "gloo" in args.parts:
        for floats in args.floats:
            cases = [Case(name, "tcp", floats) for name in ("gloo", "gloo-batch")]
            cases += [Case(name, link, floats) for name in ours for link in ("memory", "tcp", "tls")]
            cases += [Case("peer", link, floats, compression="bf16") for link in ("tcp", "tls")]
            rows = compare(cases, args.turns)
            gloo_ms = min(row["ms"] for row in rows[:2])
            yield from ({**row, "speed_over_gloo": round(gloo_ms / row["ms"], 2)} for row in rows)
    if "processes" in args.parts:
        for count in args.processes:
            yield from compare([Case(name, link, args.floats[0], count) for name in ours for link in ("memory", "tcp")])
    if "delay" in args.parts:
        for floats in args.floats:
            yield from compare([Case(name, "tcp", floats, delay_ms=args.delay_ms) for name in ours])


def compare(cases, turns=1):
    """A row for each case."""
    results = np.median([[measure(case) for case in cases] for _ in range(turns)], axis=0)
    names = ("ms", "task_cpu_ms", "driver_cpu_ms")
    return [
        dataclasses.asdict(case) | {name: round(1000 * float(s), 3) for name, s in zip(names, seconds)}
        for case, seconds in zip(cases, results)
    ]


def measure(case):
    """A sum's seconds: on the clock, of one task's CPU, and of the driver's CPU."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch.distributed"])
    credentials = Credentials.create(tls=case.link == "tls")
    with contextlib.ExitStack() as stack:

        def start(function, *arguments):
            pipe, theirs = context.Pipe()
            process = context.Process(target=function, args=(case, credentials, theirs, *arguments), daemon=True)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            return pipe

        folder = stack.enter_context(tempfile.TemporaryDirectory())
        tasks = [start(_task, task) for task in range(case.processes)]
        listening = {"driver": lambda: [start(_driver)], "peer": lambda: tasks}.get(case.exchange, list)()
        addresses = [pipe.recv() for pipe in listening]
        for address in addresses if case.delay_ms else ():
            stack.callback(DelayingRelay(address.port, case.delay_ms / 1000).close)
        for pipe in tasks:
            pipe.send(addresses[0] if addresses else folder)
        clock_s, cpu_s = zip(*(pipe.recv() for pipe in tasks))
        driver_cpu_s = listening[0].recv() if case.exchange == "driver" else 0.0
    return max(clock_s), statistics.mean(cpu_s), driver_cpu_s


def _task(case, credentials, pipe, task):
    opener = {"peer": _peer, "driver": _driver_task}.get(case.exchange, _gloo)
    with opener(case, credentials, pipe, task) as add:
        for _ in range(WARM_UP_STEPS):
            gradient = np.full(case.floats, 1, np.float32)
            assert (add(gradient) == case.processes).all()
        gradient.fill(0)  # gloo adds in place.
        began_cpu_s, times = time.process_time(), [time.perf_counter()]
        for _ in range(case.steps):
            add(gradient)
            times.append(time.perf_counter())
        pipe.send((float(np.median(np.diff(times))), (time.process_time() - began_cpu_s) / case.steps))


@contextlib.contextmanager
def _peer(case, credentials, pipe, task):
    host, bind_host = case.host, FAR_HOST
    if case.on_own_hosts:
        host = bind_host = host_address(task)
        with open(f"/run/netns/host{task}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    with PeerSum(case.spec, [task], credentials, host, case.link == "memory", bind_host) as task_sum:
        pipe.send(task_sum.address)
        task_sum.join(task, case.processes, pipe.recv())
        yield _adding(task_sum)


@contextlib.contextmanager
def _driver_task(case, credentials, pipe, task):
    with DriverSum(case.spec, [task], connect(pipe.recv(), credentials, TIMEOUT_S)) as task_sum:
        yield _adding(task_sum)


def _adding(task_sum):
    tallies = [np.zeros(TALLY_SIZE)]
    return lambda gradient: task_sum.add([gradient], tallies).gradient


def _driver(case, credentials, pipe):
    with Listener(credentials, case.host, bind_host=FAR_HOST, local=case.link == "memory") as listener:
        pipe.send(listener.address)
        aggregator = Aggregator(case.spec, [listener.accept(TIMEOUT_S) for _ in range(case.processes)])
    began_cpu_s = time.process_time()
    aggregator.run()
    pipe.send((time.process_time() - began_cpu_s) / (WARM_UP_STEPS + case.steps))


@contextlib.contextmanager
def _gloo(case, credentials, pipe, task):
    import torch.distributed

    def add(gradient):
        torch.distributed.all_reduce(torch.from_numpy(gradient))
        return gradient

    if case.exchange == "gloo-batch":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{pipe.recv()}/store", world_size=case.processes, rank=task)
    yield add
    torch.distributed.destroy_process_group()
