"""Training and scoring on Apache Spark."""

from distnn.spark.images import read_image_folder
from distnn.spark.session import local_session
from distnn.spark.trainer import SparkTrainer

__all__ = ["SparkTrainer", "local_session", "read_image_folder"]
