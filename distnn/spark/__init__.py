"""Training and scoring on Apache Spark."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from distnn.spark.images import read_image_folder
    from distnn.spark.ml.estimators import NeuralClassifier, NeuralRegressor
    from distnn.spark.ml.models import NeuralClassifierModel, NeuralRegressorModel
    from distnn.spark.ml.recommender.estimator import NeuralRecommender
    from distnn.spark.ml.recommender.model import NeuralRecommenderModel
    from distnn.spark.ml.review.summary import BinaryClassificationSummary, ClassificationSummary, RegressionSummary
    from distnn.spark.session import local_session
    from distnn.spark.trainer import SparkTrainer

__all__ = [
    "BinaryClassificationSummary",
    "ClassificationSummary",
    "NeuralClassifier",
    "NeuralClassifierModel",
    "NeuralRecommender",
    "NeuralRecommenderModel",
    "NeuralRegressor",
    "NeuralRegressorModel",
    "RegressionSummary",
    "SparkTrainer",
    "local_session",
    "read_image_folder",
]

# A Python worker imports this package, and would otherwise wait for pyspark.ml and pandas.
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "images": ["read_image_folder"],
        "ml.estimators": ["NeuralClassifier", "NeuralRegressor"],
        "ml.models": ["NeuralClassifierModel", "NeuralRegressorModel"],
        "ml.recommender.estimator": ["NeuralRecommender"],
        "ml.recommender.model": ["NeuralRecommenderModel"],
        "ml.review.summary": ["BinaryClassificationSummary", "ClassificationSummary", "RegressionSummary"],
        "session": ["local_session"],
        "trainer": ["SparkTrainer"],
    },
)
