"""The time from calling `fit` to the end of its first step: LeNet-5, 1,000 cached rows, local[2].

Two new applications run in turn on one kernel cache, which starts empty. Each session is warm: it has run a Python job
and an Arrow job, but not distnn. Each then fits twice; in the second fit the workers have distnn loaded.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pyspark import TaskContext

from benchmarks import spark_support as support


def add_arguments(parser):
    parser.add_argument("--model", choices=list(support.MODELS), default="lenet5")
    parser.add_argument("--rows", type=int, default=1000)


def run(args):
    with tempfile.TemporaryDirectory() as folder:
        for kernels in "none", "cached":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                first, second = process.submit(_application, folder, args.model, args.rows).result()
            yield {"kernels": kernels, "first_fit_s": first, "second_fit_s": second}


def _application(folder, name, rows):
    os.environ["DISTNN_CACHE_DIR"] = f"{folder}/kernels"
    with support.session() as spark, support.cached_frame(spark, [support.random_rows(name, rows)]) as df:
        spark.sparkContext.parallelize(range(2), 2).map(abs).collect()
        df.mapInArrow(lambda batches: batches, df.schema).count()
        return [_seconds_to_first_step(df, name, Path(folder, "times")) for _ in range(2)]


def _seconds_to_first_step(df, name, times):
    def note_time(batch, rng):
        if TaskContext.get():
            with open(times, "a") as file:
                print(time.time(), file=file)
        return batch

    times.write_text("")
    trainer, start = support.make_trainer(name, augment=[note_time]), time.time()
    trainer.fit(df, epochs=1, input_shape=support.SHAPES[name])
    # Each of the two replicas makes a batch before the first step, and the next one after it.
    return sorted(map(float, times.read_text().split()))[2] - start
