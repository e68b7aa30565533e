"""The time to 77% test accuracy on Fashion-MNIST, beside MLlib's MultilayerPerceptronClassifier.

Both fit a 784-256-128-10 network to one cached frame of vectors on local[2], after a warm-up on a few rows. Neither can
be stopped at an accuracy, so each gets the least work known to reach it, and `reached` says whether it did.
"""

import numpy as np
from pyspark.ml.classification import MultilayerPerceptronClassifier
from pyspark.ml.functions import array_to_vector

from benchmarks import spark_support as support

TARGET = 77


def add_arguments(parser):
    support.add_data_arguments(parser)
    parser.add_argument("--epochs", type=int, default=1, help="for distnn")
    parser.add_argument("--iterations", type=int, default=34, help="of L-BFGS, for MLlib")


def run(args):
    training, (x_test, y_test) = support.load_fashion(args)
    with support.session() as spark, support.cached_frame(spark, [training], _with_vectors) as df:
        few = df.sample(0.02, seed=0)
        support.make_trainer("mlp").fit(few, epochs=1)
        trainer = support.make_trainer("mlp")
        _, ours_s = support.timed(trainer.fit, df, epochs=args.epochs)
        ours = support.accuracy(trainer.model.predict(x_test.reshape(-1, 784)), y_test)

        classifier = MultilayerPerceptronClassifier(layers=[784, 256, 128, 10], seed=0)
        classifier.setMaxIter(1).fit(few)
        model, mllib_s = support.timed(classifier.setMaxIter(args.iterations).fit, df)
        with support.cached_frame(spark, [(x_test, y_test)], _with_vectors) as test:
            mllib = 100 * float(np.mean(model.transform(test).selectExpr("prediction = label").collect()))

    for name, wall_s, accuracy in ("distnn", ours_s, ours), ("MLlib", mllib_s, mllib):
        reached = accuracy >= TARGET
        yield {
            "trainer": name,
            "wall_s": wall_s,
            "accuracy": accuracy,
            "reached": reached,
            "vs_mllib": mllib_s / wall_s,
        }


def _with_vectors(df):
    return df.withColumn("features", array_to_vector("features"))
