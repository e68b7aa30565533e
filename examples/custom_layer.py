"""A layer of your own: write `forward` from ops, and gradients, shipping to executors and saving follow.

scripts/submit examples/custom_layer.py examples/fashion-mnist
"""

import argparse
import atexit
import logging

import numpy as np
from pyspark.sql import SparkSession

import distnn
from distnn import data, nn, optim
from distnn.autodiff import parameter
from distnn.nn import functional as F
from distnn.spark import SparkTrainer


class GatedResidual(nn.Module):
    """`x + scale * value(x) * sigmoid(gate(x))`, with a learned scale for each feature."""

    def __init__(self, width):
        super().__init__()
        self.value = nn.Linear(width, width)
        self.gate = nn.Linear(width, width)
        self.scale = parameter(np.full(width, 0.1))

    def forward(self, x):
        return x + self.scale * self.value(x) * F.sigmoid(self.gate(x))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", help="the IDX files of MNIST or Fashion-MNIST")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--out", help="a path or URI to save the model to; loading it needs the class GatedResidual")
args = parser.parse_args()

logging.basicConfig(format="%(message)s")
logging.getLogger("distnn").setLevel(logging.INFO)  # A line for each epoch.
spark = SparkSession.builder.getOrCreate()
atexit.register(spark.stop)
train, test = data.load_mnist(args.folder)

model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), GatedResidual(128), nn.Linear(128, 10))
print(model)
trainer = SparkTrainer(model, nn.CrossEntropyLoss(), optim.AdamW(lr=2e-3), metrics=["accuracy"])
trainer.fit(train, epochs=args.epochs)
print(f"Test accuracy: {trainer.evaluate(test)['accuracy']:.2%}")
if args.out:
    distnn.save(model, args.out)
