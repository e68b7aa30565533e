"""Fine-tunes a pretrained ResNet-18 on your own images: a new head on a frozen backbone.

scripts/submit examples/finetune_resnet.py my-images
"""

import argparse
import atexit

from pyspark.sql import SparkSession

import distnn
from distnn import data, models, nn, optim
from distnn.interop import load_weights
from distnn.spark import SparkTrainer, read_image_folder

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", help="holds train/CLASS/* and test/CLASS/*")
parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a Hugging Face name, a path or a URI")
parser.add_argument("--size", type=int, default=224, help="the side, in pixels, that images are scaled to")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--replicas", type=int, help="default: one for each core, with at least 32 rows a step")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", help="a path or URI to save the model to")
args = parser.parse_args()

spark = SparkSession.builder.getOrCreate()
atexit.register(spark.stop)
train = read_image_folder(spark, f"{args.folder}/train")
classes = train.schema["label"].metadata["classes"]
test = read_image_folder(spark, f"{args.folder}/test", classes)

distnn.manual_seed(args.seed)
model = models.resnet18(num_classes=len(classes))
load_weights(model, args.weights, skip=["fc"])
model.freeze()  # The backward pass stops at the first layer that learns.
model.fc.unfreeze()

as_in_imagenet = data.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
trainer = SparkTrainer(
    model,
    nn.CrossEntropyLoss(),
    optim.AdamW(lr=optim.CosineAnnealingLR(0.01)),
    batch_size=64,
    replicas=args.replicas,
    seed=args.seed,
    metrics=["accuracy"],
    transform=[data.DecodeImage(size=args.size), as_in_imagenet],
    augment=[data.RandomHorizontalFlip()],
)
last = trainer.fit(train, epochs=args.epochs, validation=test).epochs[-1]
print(f"Classes: {', '.join(classes)}")
print(f"Test accuracy: {last['val_accuracy']:.2%}")
if args.out:
    distnn.save(model, args.out)
