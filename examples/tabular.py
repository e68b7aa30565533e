"""A classifier from a table's raw columns: fit, evaluate, save, and score a pandas frame without Spark.

scripts/submit examples/tabular.py customers.csv --label churned
"""

import argparse
import atexit

from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.sql import SparkSession

from distnn.spark import NeuralClassifier

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("path", help="a CSV file with a header")
parser.add_argument("--label", default="label", help="the column to predict from all the others")
parser.add_argument("--out", help="a folder to save the model to, for distnn.interop.load_stage")
args = parser.parse_args()

spark = SparkSession.builder.getOrCreate()
atexit.register(spark.stop)
df = spark.read.csv(args.path, header=True, inferSchema=True, ignoreLeadingWhiteSpace=True)
train, test = df.randomSplit([0.8, 0.2], seed=0)

features = [name for name in df.columns if name != args.label]
model = NeuralClassifier(featuresCol=features, labelCol=args.label, indexedLabelCol="indexedLabel").fit(train)
if args.out:
    model.save(args.out)

for name, encoding in model.stage.describe().items():
    print(f"{name}: {encoding}")
print(model.stage.predict(test.limit(5).toPandas()))  # `stage` needs no Spark.
evaluator = MulticlassClassificationEvaluator(labelCol="indexedLabel", metricName="accuracy")
print(f"Test accuracy: {evaluator.evaluate(model.transform(test)):.2%}")
