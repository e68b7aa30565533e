"""What the benchmarks on Spark share: a session, cached frames, the recipe, and the workers' memory."""

import contextlib
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from benchmarks import workloads
from chaos.workload import connect_session
from distnn import data, manual_seed, nn, optim
from distnn.spark import SparkTrainer
from distnn.spark.session import local_session

MODELS = {name: workload.build for name, workload in workloads.MODELS.items()}
SHAPES = {name: workload.input_shape for name, workload in workloads.MODELS.items()}
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # Where Debian's dataset-fashion-mnist puts it.
BATCH_SIZE, LR, MOMENTUM = 128, 0.05, 0.9


def add_data_arguments(parser):
    parser.add_argument("--data", default=FASHION_MNIST, help="folder of Fashion-MNIST's IDX files")
    parser.add_argument("--rows", type=int, default=60_000, help="training rows to use")


def add_stage_arguments(parser):
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--preset", help="the stage's preset, if not its default")


def stage_params(args):
    return {"seed": args.seed, "trainerOptions": {"progress": False}} | ({"preset": args.preset} if args.preset else {})


def load_fashion(args):
    (x, y), test = data.load_mnist(args.data)
    return (x[: args.rows], y[: args.rows]), test


def random_rows(name, count):
    rng = np.random.default_rng(0)
    return rng.random((count, *SHAPES[name]), np.float32), rng.integers(0, 10, count)


@contextlib.contextmanager
def session(cores=2, connect=False):
    """Other processes that start within it can import the benchmarks."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with connect_session(f"local[{cores}]") if connect else local_session(cores) as spark:
        yield spark


def default_session(memory):
    """Spark's own defaults apply, such as compressed shuffles, so this is no `local_session`."""
    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", memory)
    spark = builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


@contextlib.contextmanager
def cached_frame(spark, parts, convert=lambda df: df):
    """Some `(x, y)` pairs as a cached frame of flat `features` and a `label`, in two or more partitions."""
    with tempfile.TemporaryDirectory() as folder:
        halves = (half for x, y in parts for half in zip(np.array_split(x, 2), np.array_split(y, 2)))
        for index, (x, y) in enumerate(halves):
            table = pa.table({"features": pa.FixedSizeListArray.from_arrays(x.ravel(), x[0].size), "label": y})
            pq.write_table(table, f"{folder}/{index}.parquet", row_group_size=4096, use_dictionary=False)
        df = convert(spark.read.parquet(folder)).cache()
        df.count()
        try:
            yield df
        finally:
            df.unpersist(blocking=True)


def make_trainer(name, model=None, **options):
    manual_seed(0)
    options = {"batch_size": BATCH_SIZE, "replicas": 2, "progress": False, **options}
    return SparkTrainer(model or MODELS[name](), nn.CrossEntropyLoss(), optim.SGD(lr=LR, momentum=MOMENTUM), **options)


def timed(action, *args, **options):
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    result = action(*args, **options)
    return result, time.perf_counter() - start


def steady_rate(rows, epoch_seconds):
    """Samples a second after the first epoch, if there is more than one."""
    steady = epoch_seconds[1:] or epoch_seconds
    return rows * len(steady) / sum(steady)


def accuracy(outputs, labels):
    return 100 * float(np.mean(outputs.argmax(axis=1) == labels))


def worker_processes():
    """The Python workers of this process's Spark, and their daemons. Linux only."""
    found, parents = [], [os.getpid()]
    while parents:
        for listing in Path(f"/proc/{parents.pop()}/task").glob("*/children"):
            with contextlib.suppress(OSError):  # Threads and processes come and go.
                children = list(map(int, listing.read_text().split()))
                parents += children
                found += [pid for pid in children if b"pyspark.daemon" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return found


def peak_mib(pids):
    """The most resident memory that any one of the processes has had, since `reset_peaks`."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return max(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def reset_peaks(pids):
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")


@contextlib.contextmanager
def worker_peaks():
    """Lists the workers' peak memory once a second, as a worker may exit before the fit ends."""
    peaks, ended = [], threading.Event()

    def watch():
        while True:
            is_last = ended.wait(1)
            with contextlib.suppress(OSError, ValueError):  # A worker has just exited, or none has started.
                peaks.append(peak_mib(worker_processes()))
            if is_last:
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        ended.set()
        watcher.join()
