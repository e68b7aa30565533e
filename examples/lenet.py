"""LeNet-5 from a DataFrame: train, score the test rows, and count the mistakes with Spark SQL.

scripts/submit examples/lenet.py examples/fashion-mnist
"""

import argparse
import atexit
import logging

import pandas as pd
from pyspark.sql import SparkSession

import distnn
from distnn import data, models, nn, optim
from distnn.spark import SparkTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", help="the IDX files of MNIST or Fashion-MNIST")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out", help="a path or URI to save the model to")
args = parser.parse_args()

logging.basicConfig(format="%(message)s")
logging.getLogger("distnn").setLevel(logging.INFO)  # A line for each epoch.
spark = SparkSession.builder.config("spark.sql.execution.arrow.pyspark.enabled", "true").getOrCreate()
atexit.register(spark.stop)
train, test = (
    spark.createDataFrame(
        pd.DataFrame({"features": list(x.reshape(len(x), -1)), "label": y}), "features array<float>, label long"
    )
    for x, y in data.load_mnist(args.folder)
)

model = models.lenet5(num_classes=10)
trainer = SparkTrainer(model, nn.CrossEntropyLoss(), optim.SGD(lr=0.05, momentum=0.9), metrics=["accuracy"])
history = trainer.fit(train, epochs=args.epochs, validation=test, input_shape=(1, 28, 28))
if args.out:
    distnn.save(model, args.out)

scored = trainer.predict(test, input_shape=(1, 28, 28))
guesses = scored.selectExpr("label", "array_position(prediction, array_max(prediction)) - 1 AS guess")
print("The commonest mistakes:")
guesses.where("guess != label").groupBy("label", "guess").count().orderBy("count", ascending=False).show(5)
print(f"Test accuracy: {history.epochs[-1]['val_accuracy']:.2%}")
