from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from distnn.data.arrow import read_column

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
DENSE, SPARSE = (1, None, None, [1, 0, 3]), (0, 3, [1], [2])


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        ([1.5, 2.5], pa.float64(), None),
        ([True, False], pa.bool_(), None),
        ([2**60 + 1, -1], pa.int64(), None),
        ([Decimal(2**60 + 1), Decimal(3)], pa.decimal128(20, 0), None),
        ([Decimal("0.25"), Decimal(3)], pa.decimal128(9, 2), None),
        ([b"a\0", b""], pa.large_binary(), None),
        ([[1, 2], [3, 4]], pa.list_(pa.float32(), 2), None),
        ([[[1], [2]], [[3], [4]]], pa.large_list(pa.list_(pa.int16())), None),
        ([DENSE, DENSE], VECTOR, [[1, 0, 3], [1, 0, 3]]),
        ([SPARSE, (0, 3, [], [])], VECTOR, [[0, 2, 0], [0, 0, 0]]),
        ([SPARSE, DENSE, SPARSE, DENSE], VECTOR, [[0, 2, 0], [1, 0, 3]] * 2),
    ],
)
def test_a_slice_of_each_type(cells, kind, expected):
    _, values = read_column("c", pa.array([cells[-1], None, *cells, None], kind).slice(2, len(cells)))
    assert values.tolist() == (expected or cells)


def test_floats_are_not_copied():
    floats = np.ones(12, np.float32)
    _, values = read_column("c", pa.ListArray.from_arrays([0, 6, 12], floats), (2, 3))
    assert values.shape == (2, 2, 3) and np.shares_memory(values, floats)


@pytest.mark.parametrize(
    ("cells", "kind", "message"),
    [
        ([1, None], None, "a null. Drop"),
        ([[1], None], None, "a null. Drop"),
        ([DENSE, None], VECTOR, "a null. Drop"),
        ([[1, None]], None, "null element"),
        ([[[1], None]], None, "null element"),
        ([[1.0], [1, 2, 3], [1, 2]], None, r"shape \(1,\) and of shape \(3,\)"),
        ([[[1], [1, 2, 3]]], None, r"shape \(2, 1\) and of shape \(2, 3\)"),
        ([DENSE, (0, 4, [], [])], VECTOR, r"shape \(3,\) and of shape \(4,\)"),
        ([(0, 3, [3], [1])], VECTOR, "the index 3"),
        ([(0, 3, [1], [np.nan])], VECTOR, "nan"),
        ([[], []], pa.list_(pa.list_(pa.float32())), "no values"),
        ([Decimal(2**70)], pa.decimal128(30, 0), "do not fit"),
        (["cat"], None, "not numbers"),
    ],
)
def test_faults_name_the_column(cells, kind, message):
    with pytest.raises(ValueError, match=f"Column 'c' holds .*{message}"):
        read_column("c", pa.array(cells, kind))
