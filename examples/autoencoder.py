"""A denoising autoencoder: the label is the clean image, and an augmentation of our own adds the noise.

scripts/submit examples/autoencoder.py examples/fashion-mnist
"""

import argparse
import atexit
import logging

import numpy as np
from pyspark.sql import SparkSession

import distnn
from distnn import data, nn, optim
from distnn.spark import SparkTrainer


def add_noise(batch, rng):
    return batch + 0.2 * rng.standard_normal(batch.shape, np.float32)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", help="the IDX files of MNIST or Fashion-MNIST")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--out", help="a path or URI to save the encoder to")
args = parser.parse_args()

logging.basicConfig(format="%(message)s")
logging.getLogger("distnn").setLevel(logging.INFO)  # A line for each epoch.
spark = SparkSession.builder.getOrCreate()
atexit.register(spark.stop)
x, x_test = (images.reshape(len(images), -1) for images, _ in data.load_mnist(args.folder))

encoder = nn.Sequential(nn.Linear(x.shape[1], 256), nn.ReLU(), nn.Linear(256, 32))
decoder = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, x.shape[1]), nn.Sigmoid())
trainer = SparkTrainer(nn.Sequential(encoder, decoder), nn.MSELoss(), optim.Adam(lr=2e-3), augment=[add_noise])
history = trainer.fit((x, x), epochs=args.epochs, validation=(x_test, x_test))

print(f"Test error: {history.epochs[-1]['val_loss']:.4f} (the mean image: {np.mean((x_test - x.mean(0)) ** 2):.4f})")
print(f"The test images' codes have shape {encoder.predict(x_test).shape}")
if args.out:
    distnn.save(encoder, args.out)
