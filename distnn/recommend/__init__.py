"""Recommenders, without Spark: users' histories, what is learned from them, the fitted model and its format."""
