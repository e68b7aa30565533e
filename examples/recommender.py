"""Trains NCF on a Parquet table of clicks, with the columns `user` and `item`. Ids may be numbers or strings.

scripts/submit examples/recommender.py CLICKS
"""

import argparse
import atexit

import numpy as np
from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as F

import distnn
from distnn import models, nn, optim
from distnn.spark import SparkTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("clicks")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--out", default="recommender", help="a folder for the model and the tables of ids")
args = parser.parse_args()

spark = SparkSession.builder.getOrCreate()
atexit.register(spark.stop)
clicks = spark.read.parquet(args.clicks).select("user", "item").dropna().distinct()


def numbered(column):
    """A table's rows are numbered from 0, without gaps."""
    ids = clicks.select(column).distinct().orderBy(column).rdd.map(lambda row: row[0]).zipWithIndex()
    return ids.toDF([column, f"{column}_id"]).cache()


users, items = numbered("user"), numbered("item")
num_items = items.count()

# A row's candidates are its own item, then others drawn at random. So the right position, the label, is always 0.
rows = clicks.join(users, "user").join(items, "item").withColumn("label", F.lit(0))
shuffled = Window.partitionBy("user_id").orderBy(F.xxhash64("user_id", "item_id"))
rows = rows.withColumn("held_out", F.row_number().over(shuffled) == 2).cache()
others = [F.pmod(F.xxhash64("user_id", F.lit(draw)), F.lit(num_items)) for draw in range(99)]
validation = rows.where("held_out").withColumn("item_id", F.array("item_id", *others))


def add_negatives(batch, rng):
    user, item = batch
    return user, np.column_stack([item, rng.integers(num_items, size=(len(item), 4))])


model = models.ncf(users.count(), num_items)
trainer = SparkTrainer(
    model,
    nn.CrossEntropyLoss(),
    optim.Adam(lr=0.005),
    batch_size=256,
    augment=[add_negatives],
    metrics=["hit_ratio_at_10", "ndcg_at_10"],
)
history = trainer.fit(rows.where("not held_out"), args.epochs, validation, features_col=["user_id", "item_id"])

print("Hit ratio: {val_hit_ratio_at_10:.3f}. NDCG: {val_ndcg_at_10:.3f}.".format(**history.epochs[-1]))
distnn.save(model, f"{args.out}/model.safetensors")
users.write.mode("overwrite").parquet(f"{args.out}/users")
items.write.mode("overwrite").parquet(f"{args.out}/items")
