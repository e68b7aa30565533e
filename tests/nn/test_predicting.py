"""Joining the outputs of chunks."""

import numpy as np
import pytest

from distnn.nn.predicting import in_chunks


def test_chunks_are_joined_in_order():
    rows = np.arange(10).reshape(5, 2)
    whole, first = in_chunks(5, 2, lambda chunk: (rows[chunk], rows[chunk, 0]))
    assert whole.tolist() == rows.tolist() and first.tolist() == [0, 2, 4, 6, 8]


def test_a_narrower_chunk_is_refused_and_not_broadcast():
    with pytest.raises(ValueError, match=r"shape \(3,\), and others \(1,\)"):
        in_chunks(4, 2, lambda chunk: np.ones((2, 1 if chunk.start else 3)))
