"""The hot loops, which take and return arrays. Most have a NumPy version that defines them, and one in numba."""
