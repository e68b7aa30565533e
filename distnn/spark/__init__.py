"""Training and scoring on Apache Spark."""

from typing import TYPE_CHECKING

from distnn.lazy import lazy_names

if TYPE_CHECKING:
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

__getattr__ = lazy_names(
    __name__,
    NeuralClassifier="distnn.spark.stages",
    NeuralClassifierModel="distnn.spark.stage_models",
    NeuralRegressor="distnn.spark.stages",
    NeuralRegressorModel="distnn.spark.stage_models",
    SparkTrainer="distnn.spark.trainer",
    local_session="distnn.spark.session",
    read_image_folder="distnn.spark.images",
)


def __dir__() -> list[str]:
    return __all__
