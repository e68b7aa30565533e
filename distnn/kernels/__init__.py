"""The hot loops, which take and return arrays. Each has a NumPy version that defines it, and a fast one in numba."""
