"""The step loop, the state of a fit, and training without Spark."""
