"""The differentiable functions, one file for each family. Each computes a value and gives its derivatives."""
