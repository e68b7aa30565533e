"""The cost model's error: real sums between network namespaces on throttled links, beside what it predicts.

Run it through `scripts/hosts --sums`. Each task is a process on a host of its own, and uses TLS. The tasks share this
machine's cores, so the prediction multiplies their CPU time by the tasks per core. The links add no latency.
"""

import os
import statistics
import subprocess

from benchmarks import cost_model
from benchmarks.exchange import Case, compare, host_address
from chaos.hosts import build_network, require_own_network


def add_arguments(parser):
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4, 8, 13, 32, 64])
    parser.add_argument("--gbits", type=float, nargs="+", default=[0.1, 1, 10])
    parser.add_argument("--model", choices=list(cost_model.MODELS), default="cifar_resnet")


def run(args):
    require_own_network()
    hosts = {f"host{task}": host_address(task) for task in range(max(args.hosts))}
    build_network(hosts)
    costs, (floats, _), errors = cost_model.measure_costs(), cost_model.MODELS[args.model], []
    for gbits in args.gbits:
        for host in hosts:
            # A smaller burst than one offloaded segment would make the kernel drop packets.
            limit = f"rate {gbits}gbit burst {max(70_000, round(gbits * 12_500))} latency 1s"
            subprocess.run(f"tc -n {host} qdisc replace dev eth0 root tbf {limit}".split(), check=True)
        for count in args.hosts:
            [row] = compare([Case("peer", "tls", floats, count, on_own_hosts=True)])
            crowded = costs.scaled(max(1, count / len(os.sched_getaffinity(0))))
            predicted_ms = 1e3 * cost_model.peer_s(crowded, floats, count, 8e-9 / gbits, 0)
            errors.append(predicted_ms / row["ms"] - 1)
            yield {"gbits": gbits, "hosts": count, "ms": row["ms"], "predicted_ms": predicted_ms, "error": errors[-1]}
    yield {"median_error": statistics.median(map(abs, errors)), "lowest": min(errors), "highest": max(errors)}
