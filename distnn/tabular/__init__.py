"""Models of tables, without Spark: column statistics, encodings, targets, defaults, and the fitted model."""
