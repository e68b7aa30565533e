"""The character example's loss on a text file, beside PyTorch's with the same recipe.

Both start from the same weights and see the same batches, on one core. They differ only by rounding.
"""

import argparse
from collections.abc import Iterator
from time import thread_time

import torch

import distnn
from benchmarks import workloads
from benchmarks.torch_models import TORCH_TEXT_MODELS
from distnn import nn, optim
from distnn.data.readers import read_rows
from examples.char_model import BATCH_SIZE, CLIP_NORM, LEARNING_RATE, MODELS, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", help="a UTF-8 text file, such as Tiny Shakespeare")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> Iterator[dict]:
    workloads.keep_freed_memory()
    torch.set_num_threads(1)
    alphabet, train, test = read_text(args.text)
    for name in args.models:
        distnn.manual_seed(args.seed)
        ours, theirs = MODELS[name](len(alphabet)), TORCH_TEXT_MODELS[name](len(alphabet))
        theirs.load_state_dict({key: torch.tensor(array) for key, array in ours.state_dict().items()})
        options = {"batch_size": BATCH_SIZE, "clip_grad_norm": CLIP_NORM, "seed": args.seed, "replicas": 1}
        trainer = distnn.Trainer(ours, nn.CrossEntropyLoss(), optim.Adam(LEARNING_RATE), progress=False, **options)
        began = thread_time()
        trainer.fit(train, args.epochs)
        between = thread_time()
        fit_torch(theirs, train, args.epochs, args.seed)
        seconds = {"distnn_cpu_s": between - began, "torch_cpu_s": thread_time() - between}
        losses = {"distnn_test_loss": trainer.evaluate(test)["loss"], "torch_test_loss": torch_loss(theirs, test)}
        yield {"model": name, **{key: f"{loss:.4f}" for key, loss in losses.items()}, **seconds}


def fit_torch(model: torch.nn.Module, train: tuple, epochs: int, seed: int) -> None:
    [shard], optimizer = read_rows(train).shards(1), torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    for epoch in range(epochs):
        for batch in shard.batches(seed, epoch, BATCH_SIZE):
            optimizer.zero_grad()
            x, y = torch.tensor(batch.features[0]), torch.tensor(batch.labels[0])
            torch.nn.functional.cross_entropy(model(x), y.flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
            optimizer.step()


@torch.no_grad()
def torch_loss(model: torch.nn.Module, test: tuple) -> float:
    model.eval()
    batches = zip(*(torch.tensor(array).split(BATCH_SIZE) for array in test))
    total = sum(torch.nn.functional.cross_entropy(model(x), y.flatten(), reduction="sum").item() for x, y in batches)
    return total / test[1].size
