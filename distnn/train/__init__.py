"""The step loop, and training without Spark."""
