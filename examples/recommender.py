"""Fits a recommender to a Parquet table of clicks, with the columns `user` and `item`. Ids may be of any type.

scripts/submit examples/recommender.py CLICKS
"""

import argparse
import atexit

from pyspark.ml.evaluation import RankingEvaluator
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from distnn.spark import NeuralRecommender

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("clicks")
parser.add_argument("--out", default="recommender", help="a folder for the model")
args = parser.parse_args()

spark = SparkSession.builder.getOrCreate()
atexit.register(spark.stop)
clicks = spark.read.parquet(args.clicks)
is_test = F.xxhash64("user", "item") % 5 == 0
train, test = clicks.where(~is_test), clicks.where(is_test)

model = NeuralRecommender(userCol="user", itemCol="item").fit(train)
model.write().overwrite().save(args.out)


def as_numbers(items):
    """The evaluator takes only doubles."""
    return F.transform(items, lambda item: F.xxhash64(item).cast("double"))


best = model.recommendForAllUsers(10, exclude=train).select(
    "user", as_numbers("recommendations.item").alias("prediction")
)
wanted = test.groupBy("user").agg(as_numbers(F.collect_set("item")).alias("label"))
print(f"NDCG@10: {RankingEvaluator(metricName='ndcgAtK', k=10).evaluate(best.join(wanted, 'user')):.3f}")
