"""A ResNet on CIFAR-10, with random crops and flips drawn on the executors.

scripts/submit --driver-memory 2g examples/cifar_resnet.py cifar-10-batches-bin
scripts/submit examples/cifar_resnet.py my-images --images
"""

import argparse
import atexit
import logging

from pyspark.sql import SparkSession

import distnn
from distnn import data, models, nn, optim
from distnn.spark import SparkTrainer, read_image_folder

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", help="CIFAR-10's binary files")
parser.add_argument("--images", action="store_true", help="the folder holds train/CLASS/* and test/CLASS/* instead")
parser.add_argument("--depth", type=int, default=20)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--replicas", type=int, help="default: one for each core, with at least 32 rows a step")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint-dir", help="with it, a rerun goes on from where this one stopped")
parser.add_argument("--out", help="a path or URI to save the model to")
args = parser.parse_args()

logging.basicConfig(format="%(message)s")
logging.getLogger("distnn").setLevel(logging.INFO)  # A line for each epoch.
spark = SparkSession.builder.getOrCreate()
atexit.register(spark.stop)
normalize = data.Normalize(data.Cifar10DataLoader.train_mean, data.Cifar10DataLoader.train_std)
if args.images:
    train = read_image_folder(spark, f"{args.folder}/train")
    classes = train.schema["label"].metadata["classes"]
    test = read_image_folder(spark, f"{args.folder}/test", classes)
    num_classes, transform = len(classes), [data.DecodeImage(size=32), normalize]
else:
    train, test = data.load_cifar10(args.folder)
    num_classes, transform = 10, [normalize]

distnn.manual_seed(args.seed)
model = models.cifar_resnet(depth=args.depth, num_classes=num_classes)
trainer = SparkTrainer(
    model,
    nn.CrossEntropyLoss(),
    optim.SGD(lr=optim.CosineAnnealingLR(0.1), momentum=0.9, weight_decay=5e-4),
    batch_size=128,
    replicas=args.replicas,
    seed=args.seed,
    metrics=["accuracy"],
    transform=transform,
    augment=[data.RandomCrop(32, padding=4), data.RandomHorizontalFlip()],
    checkpoint_dir=args.checkpoint_dir,
)
last = trainer.fit(train, epochs=args.epochs, validation=test).epochs[-1]
print(f"Training loss: {last['loss']:.3f}")
print(f"Test accuracy: {last['val_accuracy']:.2%}")
if args.out:
    distnn.save(model, args.out)
