"""`predict` and a stage's `transform` of a cached DataFrame on local[2], beside predict_batch_udf with PyTorch.

PyTorch has the same weights, one thread a task, channels last, batch norm folded, and the best of several batch sizes.
The sides take turns, and each reports its fastest pass after a warm-up. The rows are random. The workers,
which both sides share, keep freed memory, as suits PyTorch.
"""

import numpy as np
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import ArrayType, FloatType

from benchmarks import spark_support as support
from benchmarks.workloads import keep_freed_memory
from distnn.spark import NeuralClassifier
from distnn.spark.predict import predict

ROWS = {"mlp": 60_000, "lenet5": 60_000, "resnet20": 4_000}


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", choices=list(ROWS), default=["lenet5", "resnet20"])
    parser.add_argument("--rows", type=int, help="the default suits each model")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--torch-batch-sizes", nargs="+", type=int, default=[64, 512])
    parser.add_argument("--compile", action="store_true", help="try torch.compile too, which takes minutes")


def run(args):
    with support.session() as spark:
        for name in args.models:
            rows = args.rows or ROWS[name]
            with support.cached_frame(spark, [support.random_rows(name, rows)]) as df:
                yield {"model": name, "rows": rows, **_compare(df, name, rows, args)}


def _compare(df, name, rows, args):
    stage = NeuralClassifier(model=support.MODELS[name](), inputShape=support.SHAPES[name], epochs=1).fit(df.limit(256))
    model = stage.network
    ways = {"distnn": lambda rows: predict(rows, model, input_shape=support.SHAPES[name]), "transform": stage.transform}
    for batch_size in args.torch_batch_sizes:
        for compiled in {False, args.compile}:
            ways[f"batch {batch_size}{', compiled' * compiled}"] = _pytorch(name, model, batch_size, compiled)
    seconds = {way: [] for way in ways}
    for repeat in range(1 + args.repeats):
        for way, score in ways.items():
            writer = score(df if repeat else df.sample(0.1, seed=0)).select("prediction").write.format("noop")
            seconds[way].append(support.timed(writer.mode("overwrite").save)[1])
    rates = {way: rows / min(passes[1:]) for way, passes in seconds.items()}
    ours, as_stage, best = rates.pop("distnn"), rates.pop("transform"), max(rates, key=rates.get)
    outputs = [np.array(ways[way](df.limit(8)).select("prediction").collect()) for way in ("distnn", best)]
    return {
        "distnn_rows_per_s": ours,
        "pytorch_rows_per_s": rates[best],
        "pytorch_mode": best,
        "ratio": ours / rates[best],
        "transform_ratio": as_stage / rates[best],
        "max_difference": float(np.abs(outputs[0] - outputs[1]).max()),
    }


def _pytorch(name, model, batch_size, compiled):
    state = model.state_dict()

    def load():
        import torch
        from torch.fx.experimental.optimization import fuse

        from benchmarks.torch_models import TORCH_MODELS

        torch.set_num_threads(1)
        keep_freed_memory()
        network = TORCH_MODELS[name]().eval()
        network.load_state_dict({key: torch.from_numpy(array) for key, array in state.items()})
        network = fuse(network).to(memory_format=torch.channels_last)
        network = torch.compile(network) if compiled else network

        def score(x):
            x = torch.from_numpy(x)
            with torch.inference_mode():
                return network(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x).numpy()

        return score

    shapes = [list(support.SHAPES[name])]
    udf = predict_batch_udf(load, return_type=ArrayType(FloatType()), batch_size=batch_size, input_tensor_shapes=shapes)
    return lambda rows: rows.withColumn("prediction", udf("features"))
