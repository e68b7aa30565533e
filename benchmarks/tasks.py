"""Two tasks against one, at 64 rows a replica, beside independent processes that take bare steps.

A bare step is forward, backward and update on fixed batches, with no Spark, no shuffling and no exchange. So two
independent processes show the most that this machine's two cores can give. The rows are random.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from threadpoolctl import threadpool_limits

from benchmarks import spark_support as support
from benchmarks.workloads import our_step, random_batches

ROWS = 64
STEPS = {"mlp": 800, "lenet5": 500, "resnet20": 20}  # In an epoch.


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", choices=list(STEPS), default=["lenet5", "resnet20"])
    parser.add_argument("--steps", type=int, help="steps in each of three epochs; the default suits each model")


def run(args):
    with support.session():
        for name in args.models:
            steps = args.steps or STEPS[name]
            bare = {processes: _bare_rate(name, 2 * steps, processes) for processes in (1, 2)}
            yield from (_row(name, f"{count} bare", rate, bare[1], bare) for count, rate in bare.items())
            one_task = _spark_rate(name, steps, 1, "driver")
            yield _row(name, "1 task", one_task, one_task, bare)
            for exchange in "driver", "peer":
                yield _row(name, f"2 tasks, {exchange}", _spark_rate(name, steps, 2, exchange), one_task, bare)


def _row(name, way, rate, rate_of_one, bare):
    ratios = {"vs_one": rate / rate_of_one, "vs_two_processes": rate / bare[2], "vs_twice_bare": rate / (2 * bare[1])}
    return {"model": name, "way": way, "samples_per_s": rate, **ratios}


def _spark_rate(name, steps, tasks, exchange):
    rows = steps * ROWS * tasks
    trainer = support.make_trainer(name, replicas=tasks, batch_size=ROWS * tasks, exchange=exchange)
    history = trainer.fit(support.random_rows(name, rows), epochs=3)
    return support.steady_rate(rows, [record["seconds"] for record in history.epochs])


def _bare_rate(name, steps, processes):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, context, _keep_barrier, (context.Barrier(processes),)) as pool:
        return sum(pool.map(_take_bare_steps, [name] * processes, [steps] * processes))


def _keep_barrier(barrier):
    global _barrier
    _barrier = barrier


def _take_bare_steps(name, steps):
    step = our_step(support.MODELS[name](), random_batches(ROWS, support.SHAPES[name]))
    with threadpool_limits(1):
        for _ in range(3):
            step()
        _barrier.wait(timeout=300)
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return steps * ROWS / (time.perf_counter() - start)
