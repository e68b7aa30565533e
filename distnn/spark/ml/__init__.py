"""The Spark ML estimators and their models."""
