"""Converts float32 to and from bfloat16, which is its top 16 bits and is held in uint16 arrays."""

import numpy as np

from distnn.kernels.jit import kernel


def compress(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Rounds to nearest, with ties to even. NaN stays NaN."""
    _compress(values.view(np.uint32), out)
    return out


def expand(halves: np.ndarray, out: np.ndarray) -> np.ndarray:
    _expand(halves, out.view(np.uint32))
    return out


@kernel
def _compress(bits: np.ndarray, out: np.ndarray) -> None:
    for i in range(bits.size):
        value = bits[i]
        rounded = np.uint32(value + np.uint32(0x7FFF) + ((value >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
        is_nan = (value & np.uint32(0x7FFFFFFF)) > np.uint32(0x7F800000)
        out[i] = np.uint16(0x7FC0) if is_nan else np.uint16(rounded)


@kernel
def _expand(halves: np.ndarray, bits: np.ndarray) -> None:
    for i in range(halves.size):
        bits[i] = np.uint32(halves[i]) << np.uint32(16)
