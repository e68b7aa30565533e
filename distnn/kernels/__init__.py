"""The hot loops: arrays in, arrays out. `reference` defines the answers, and the numba kernels make them fast."""
