"""Training and scoring on Apache Spark."""

from distnn.spark.images import read_image_folder
from distnn.spark.session import local_session
from distnn.spark.stage_models import NeuralClassifierModel, NeuralRegressorModel
from distnn.spark.stages import NeuralClassifier, NeuralRegressor
from distnn.spark.trainer import SparkTrainer

__all__ = [
    "NeuralClassifier",
    "NeuralClassifierModel",
    "NeuralRegressor",
    "NeuralRegressorModel",
    "SparkTrainer",
    "local_session",
    "read_image_folder",
]
