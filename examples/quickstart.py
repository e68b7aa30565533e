"""Train LeNet-5 on Spark in local mode, print its test accuracy, and save it."""

import argparse
import sys
from pathlib import Path

import distnn
from distnn import data, models, nn, optim
from distnn.spark import SparkTrainer, local_session

SAMPLE = Path(__file__).with_name("fashion-mnist")

parser = argparse.ArgumentParser("scripts/quickstart", description=__doc__)
parser.add_argument("folder", nargs="?", default=SAMPLE, help="MNIST-style IDX files (default: a Fashion-MNIST sample)")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--out", default="lenet.safetensors", help="where to save the model (default: %(default)s)")
args = parser.parse_args()

try:
    (x, y), test = data.load_mnist(args.folder)
except (OSError, ValueError) as error:
    sys.exit(str(error))
print(f"Training LeNet-5 on the {len(x):,} images in {args.folder}", flush=True)

with local_session():
    model = models.lenet5(num_classes=int(y.max()) + 1)
    trainer = SparkTrainer(
        model,
        nn.CrossEntropyLoss(),
        optim.SGD(lr=optim.CosineAnnealingLR(0.05), momentum=0.9),
        batch_size=64,
        replicas=2,
        metrics=["accuracy"],
        progress=True,
    )
    history = trainer.fit((x, y), epochs=args.epochs, validation=test)

print(f"Test accuracy: {history.epochs[-1]['val_accuracy']:.2%}")
distnn.save(model, args.out)
print(f"Saved the model. Use it with distnn.load({args.out!r}).predict(images)")
