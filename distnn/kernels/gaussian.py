"""The standard normal distribution function, which GELU needs and NumPy lacks."""

import math

import numpy as np

from distnn.kernels.jit import kernel
from distnn.kernels.memory import FLOAT, Array, empty_like


def normal_cdf(x: Array) -> Array:
    """Within 2e-7 for float32, and exact for float64."""
    if x.dtype != FLOAT:
        return np.vectorize(math.erfc, otypes=[x.dtype])(-x / math.sqrt(2)) / 2
    y = empty_like(x)
    y[...] = x
    _normal_cdf_in_place(y.ravel("K"))
    return y


@kernel
def _normal_cdf_in_place(x: Array) -> None:
    # Formula 7.1.28 of Abramowitz and Stegun's handbook. It calls nothing, so the loop vectorises.
    for i in range(len(x)):
        z = abs(np.float64(x[i])) * math.sqrt(0.5)
        p = 0.0092705272 + z * (0.0001520143 + z * (0.0002765672 + z * 0.0000430638))
        p = 1 + z * (0.0705230784 + z * (0.0422820123 + z * p))
        for _ in range(4):
            p *= p
        x[i] = 0.5 / p if x[i] < 0 else 1 - 0.5 / p
