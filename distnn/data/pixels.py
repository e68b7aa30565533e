"""The one rule by which bytes become pixels."""

import numpy as np

FULL_SCALE = 255.0


def scale_bytes(values: np.ndarray) -> np.ndarray:
    """Unsigned bytes as C-contiguous float32 in [0, 1]."""
    return np.divide(values, np.float32(FULL_SCALE), dtype=np.float32, order="C")
