"""Whole fits on Fashion-MNIST from a cached DataFrame on local[2], beside TorchDistributor and one PyTorch process.

Each fit is the first in a new Spark application. Wall time runs from the call to the trained model, so it includes
ingest and the workers' start-up. The rate leaves out the first epoch. An earlier application has compiled distnn's
kernels. The lone PyTorch process has its arrays at hand. Over Spark Connect, both trainers run on the server's tasks.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks import spark_support as support
from distnn.interop import TorchModule

RECIPE = support.BATCH_SIZE, support.LR, support.MOMENTUM


def add_arguments(parser):
    support.add_data_arguments(parser)
    parser.add_argument("--models", nargs="+", choices=["lenet5", "mlp"], default=["lenet5", "mlp"])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--trainers", nargs="+", choices=list(_trainers()), default=list(_trainers()))


def run(args):
    trainers = {trainer: _trainers()[trainer] for trainer in args.trainers}
    (x, y), (x_test, y_test) = support.load_fashion(args)
    for name in args.models:
        x, x_test = (images.reshape(-1, *support.SHAPES[name]) for images in (x, x_test))
        _in_new_process(_distnn, (x[:1000], y[:1000]), name, 1, x_test)
        results = {
            trainer: _in_new_process(fit, (x, y), name, args.epochs, x_test, **options)
            for trainer, (fit, options) in trainers.items()
        }
        for trainer, (wall_s, epoch_seconds, outputs) in results.items():
            row = {"model": name, "trainer": trainer, "wall_s": wall_s}
            row["samples_per_s"] = support.steady_rate(len(x), epoch_seconds)
            row["accuracy"] = support.accuracy(outputs, y_test)
            if peer := results.get("TorchDistributor" + ", Connect" * ("Connect" in trainer)):
                row["wall_vs_distributor"] = peer[0] / wall_s
                row["rate_vs_distributor"] = row["samples_per_s"] / support.steady_rate(len(x), peer[1])
            yield row


def _trainers():
    return {
        "distnn": (_distnn, {}),
        "distnn, peer": (_distnn, {"exchange": "peer"}),
        "distnn, Connect": (_distnn, {"connect": True}),
        "TorchModule": (_distnn, {"wrap_torch": True}),
        "TorchDistributor": (_distributor, {}),
        "TorchDistributor, Connect": (_distributor, {"connect": True}),
        "PyTorch, 2 threads": (_pytorch, {}),
    }


def _in_new_process(function, *args, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args, **options).result()


def _distnn(arrays, name, epochs, x_test, wrap_torch=False, connect=False, **options):
    trainer = support.make_trainer(name, _torch_module(name) if wrap_torch else None, **options)
    with support.session(connect=connect) as spark, support.cached_frame(spark, [arrays]) as df:
        history, wall_s = support.timed(trainer.fit, df, epochs=epochs, input_shape=support.SHAPES[name])
    return wall_s, [record["seconds"] for record in history.epochs], trainer.model.predict(x_test)


def _torch_module(name):
    import torch

    from benchmarks.torch_models import TORCH_MODELS

    torch.manual_seed(0)
    return TorchModule(TORCH_MODELS[name]().to(memory_format=torch.channels_last), device="cpu")


def _distributor(arrays, name, epochs, x_test, connect=False):
    from benchmarks import torch_fit

    with support.session(connect=connect) as spark, support.cached_frame(spark, [arrays]) as df:
        fit = torch_fit.with_distributor
        (state, seconds), wall_s = support.timed(fit, df, name, support.SHAPES[name], (epochs, *RECIPE), not connect)
    return wall_s, seconds, torch_fit.outputs(name, state, x_test)


def _pytorch(arrays, name, epochs, x_test):
    from benchmarks import torch_fit

    state, seconds = torch_fit.train(*arrays, name, (epochs, *RECIPE), 2)
    return sum(seconds), seconds, torch_fit.outputs(name, state, x_test)
