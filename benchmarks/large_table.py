"""NeuralClassifier on a large generated table of raw columns, beside SparkXGBClassifier, both at their defaults.

Each gets a fresh application on local[2], and is timed from the call. XGBoost's time includes the indexing and
assembling that it needs. The label depends on 17 numbers and 6 strings, through trends, waves, steps and products.
"""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler

from benchmarks import spark_support as support
from distnn.spark import NeuralClassifier
from distnn.train.progress import Progress

MODELS = ("distnn", "xgboost")
NUMBERS, CATEGORIES = 24, (3, 10, 40, 200, 1000, 5000)
FILE_CELLS = 7_500_000


def add_arguments(parser):
    parser.add_argument("--rows", type=int, default=1_000_000, help="training rows; a tenth as many are tested")
    parser.add_argument("--columns", type=int, default=1, metavar="SCALE", help="times 24 numbers and 6 strings")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--memory", default="4g", help="for the JVM")
    support.add_stage_arguments(parser)


def run(args):
    with tempfile.TemporaryDirectory() as scratch:
        folder, rng = Path(scratch), np.random.default_rng(1)
        write_table(folder / "train", args.rows, args.columns, rng)
        write_table(folder / "test", max(1000, args.rows // 10), args.columns, rng)
        for name in args.models:
            yield {"model": name, **support.in_new_process(_application, name, folder, args)}


def write_table(folder, rows, scale, rng):
    folder.mkdir()
    files = max(2, -(-rows * scale * (NUMBERS + len(CATEGORIES)) // FILE_CELLS))
    for file in range(files):
        pq.write_table(_table(len(range(file, rows, files)), scale, rng), folder / f"{file}.parquet")


def _table(rows, scale, rng):
    """Columns past the first 24 numbers and 6 strings are noise."""
    effects = np.random.default_rng(0)
    x = rng.normal(size=(NUMBERS * scale, rows))
    codes = [(size * rng.random(rows) ** 2).astype(int) for size in CATEGORIES * scale]
    logits = effects.normal(0, 0.3, 8) @ x[:8] + np.sin(2 * x[8]) + 0.7 * x[9] * x[10] + (x[11] > 0.5) * x[12]
    logits += 0.5 * np.abs(x[13]) + 0.8 * ((x[14] > 0) ^ (x[15] > 1))
    logits += sum(effects.normal(0, 0.35, size)[code] for size, code in zip(CATEGORIES, codes))
    logits += effects.normal(0, 0.4, CATEGORIES[1])[codes[1]] * x[16]
    x[::3] = np.exp(x[::3])
    words = pa.array([f"v{code}" for code in range(max(CATEGORIES))])
    columns = {f"x{place}": values for place, values in enumerate(x)}
    columns |= {f"s{place}": words.take(code) for place, code in enumerate(codes)}
    return pa.table(columns | {"label": (rng.random(rows) < 1 / (1 + np.exp(2 - logits))).astype(int)})


def _application(name, folder, args):
    with support.default_session(args.memory) as spark:
        train, test = (spark.read.parquet((folder / part).as_uri()) for part in ("train", "test"))
        estimator = _stage(train, args) if name == "distnn" else trees(train, args)
        with _step_times() as steps, support.worker_peaks() as peaks:
            start = time.perf_counter()
            model, fit_s = support.timed(estimator.fit, train)
        auc = BinaryClassificationEvaluator(numBins=0).evaluate(model.transform(test))
    first = {"first_step_s": steps[0] - start} if steps else {}
    return {"fit_s": fit_s, **first, "auc": auc, "worker_mib": max(peaks)}


def _stage(df, args):
    return NeuralClassifier(featuresCol=df.drop("label").columns, **support.stage_params(args))


def trees(df, args):
    from xgboost.spark import SparkXGBClassifier

    strings, numbers = ([name for name, kind in df.dtypes if kind == wanted] for wanted in ("string", "double"))
    indices = [f"{name}_index" for name in strings]
    stages = [
        StringIndexer(inputCols=strings, outputCols=indices, handleInvalid="keep"),
        VectorAssembler(inputCols=numbers + indices, outputCol="features"),
        SparkXGBClassifier(num_workers=2, random_state=args.seed),
    ]
    return Pipeline(stages=stages)


@contextmanager
def _step_times():
    """Lists each time at which the driver hears of a finished step."""
    times = []

    def note(progress, position):
        if position.step:
            times.append(time.perf_counter())

    with mock.patch.object(Progress, "on_progress", note):
        yield times
