"""Whole steps of NCF on one core, as its user table grows, beside PyTorch with sparse and with dense gradients.

Ids are uniform, which is the hardest case for the caches. Both sides use Adam; PyTorch's sparse tables use SparseAdam.
"""

import itertools
import sys

import numpy as np
import torch

from benchmarks import workloads
from distnn import models, nn, optim
from distnn.data.batch import MiniBatch
from distnn.kernels.memory import Pool
from distnn.train.replica import Blueprint

ITEMS, BATCHES = 20_000, 2000
MAX_DENSE_USERS = 200_000  # Beyond this, a dense step is far slower than a sparse one.


def add_arguments(parser):
    parser.add_argument("--users", type=int, nargs="+", default=[50_000, 5_000_000])
    parser.add_argument("--embedding-dim", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=4)


def run(args):
    workloads.keep_freed_memory()
    torch.set_num_threads(1)
    steps = {}
    for users in args.users:
        rng = np.random.default_rng(0)
        batches = rng.integers([[users], [ITEMS], [2]], size=(BATCHES, 3, args.batch_size))
        steps[users, "distnn"] = _our_step(models.ncf(users, ITEMS, args.embedding_dim), batches)
        for mode in ["sparse", "dense"][: 1 + (users <= MAX_DENSE_USERS)]:
            steps[users, mode] = _torch_step(TorchNCF(users, args.embedding_dim, mode == "sparse"), batches)
    times = workloads.median_seconds(steps, args.seconds)
    for users in args.users:
        own = {mode: seconds for (size, mode), seconds in times.items() if size == users}
        yield {"users": users, **workloads.comparison(own), "vs_first": own["distnn"] / times[args.users[0], "distnn"]}


class TorchNCF(torch.nn.Module):
    def __init__(self, users, width, sparse):
        super().__init__()
        self.width, self.sparse = width, sparse
        self.users, self.items = (torch.nn.Embedding(size, 2 * width, sparse=sparse) for size in (users, ITEMS))
        sizes = itertools.pairwise([2 * width, 64, 32, 16])
        self.tower = torch.nn.Sequential(*(x for pair in sizes for x in (torch.nn.Linear(*pair), torch.nn.ReLU())))
        self.output = torch.nn.Linear(width + 16, 1)

    def forward(self, users, items):
        user, item = self.users(users).split(self.width, 1), self.items(items).split(self.width, 1)
        return self.output(torch.cat([user[0] * item[0], self.tower(torch.cat([user[1], item[1]], 1))], 1))


def _our_step(model, batches):
    blueprint, weights = Blueprint.of(model)
    replica = blueprint.make_replica(weights, nn.BCEWithLogitsLoss())
    updater, pool = optim.Adam().bind(blueprint.segments, tables=len(blueprint.widths)), Pool()
    steps = enumerate(itertools.cycle(batches))

    def step():
        number, (users, items, labels) = next(steps)
        with pool:
            _, weight, used = replica.differentiate(MiniBatch((users, items), (labels,)))
        updater.step(weights, replica.gradient, weight, used, number, sys.maxsize, sys.maxsize, replica.touched())

    return step


def _torch_step(model, batches):
    tables, rest = [model.users.weight, model.items.weight], [*model.tower.parameters(), *model.output.parameters()]
    if model.sparse:
        optimizers = [torch.optim.SparseAdam(tables), torch.optim.Adam(rest, fused=True)]
    else:
        optimizers = [torch.optim.Adam(tables + rest, fused=True)]
    tensors = itertools.cycle(torch.from_numpy(batches))

    def step():
        users, items, labels = next(tensors)
        model.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(users, items)[:, 0], labels.float()).backward()
        for optimizer in optimizers:
            optimizer.step()

    return step
