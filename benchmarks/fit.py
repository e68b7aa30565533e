"""Whole fits on Fashion-MNIST from a cached DataFrame on local[2], beside TorchDistributor and one PyTorch process.

Wall time runs from the call to the trained model, with ingest and start-up. The rate leaves out the first epoch. Before
the clock starts, each side has used the session once on a few rows. The lone PyTorch process has its arrays at hand.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks import spark_support as support
from distnn.interop import TorchModule


def add_arguments(parser):
    support.add_data_arguments(parser)
    parser.add_argument("--models", nargs="+", choices=["lenet5", "mlp"], default=["lenet5", "mlp"])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="time distnn alone")


def run(args):
    training, test = support.load_fashion(args)
    with support.session() as spark, support.cached_frame(spark, [training]) as df:
        for name in args.models:
            x, x_test = (images.reshape(-1, *support.SHAPES[name]) for images in (training[0], test[0]))
            results = dict(_distnn(df, name, args.epochs, x_test))
            if not args.no_peers:
                results.update(_pytorch(df, (x, training[1]), name, args.epochs, x_test))
            for trainer, (wall_s, epoch_seconds, outputs) in results.items():
                row = {"model": name, "trainer": trainer, "wall_s": wall_s}
                row["samples_per_s"] = support.steady_rate(len(x), epoch_seconds)
                row["accuracy"] = support.accuracy(outputs, test[1])
                if peer := results.get("TorchDistributor"):
                    row["wall_vs_distributor"] = peer[0] / wall_s
                    row["rate_vs_distributor"] = row["samples_per_s"] / support.steady_rate(len(x), peer[1])
                yield row


def _distnn(df, name, epochs, x_test):
    for exchange in "driver", "peer":
        make_trainer = partial(support.make_trainer, name, exchange=exchange)
        yield f"distnn, {exchange}", _fit(make_trainer, df, name, epochs, x_test)


def _fit(make_trainer, df, name, epochs, x_test):
    shape = support.SHAPES[name]
    make_trainer().fit(df.sample(0.02, seed=0), epochs=1, input_shape=shape)
    trainer = make_trainer()
    history, wall_s = support.timed(trainer.fit, df, epochs=epochs, input_shape=shape)
    return wall_s, [record["seconds"] for record in history.epochs], trainer.model.predict(x_test)


def _pytorch(df, arrays, name, epochs, x_test):
    import torch

    from benchmarks import torch_fit

    def wrapped():
        torch.manual_seed(0)
        module = torch_fit.TORCH_MODELS[name]().to(memory_format=torch.channels_last)
        return support.make_trainer(name, TorchModule(module, device="cpu"), exchange="peer")

    yield "TorchModule, peer", _fit(wrapped, df, name, epochs, x_test)
    recipe = epochs, support.BATCH_SIZE, support.LR, support.MOMENTUM
    df.sample(0.02, seed=0).toArrow()
    (state, seconds), wall_s = support.timed(torch_fit.with_distributor, df, name, support.SHAPES[name], recipe)
    yield "TorchDistributor", (wall_s, seconds, torch_fit.outputs(name, state, x_test))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        state, seconds = process.submit(torch_fit.train, *arrays, name, recipe, 2).result()
    yield "PyTorch, 2 threads", (sum(seconds), seconds, torch_fit.outputs(name, state, x_test))
