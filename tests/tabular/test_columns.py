import numpy as np
import pyarrow as pa

from distnn.tabular.columns import as_seconds, missing_rows


def test_missing_finds_elements_at_any_depth():
    nested = pa.array([[[9.0]], [[1.0, 2.0]], None, [[1.0], [np.nan]], [[None]], [None], []]).slice(1)
    assert missing_rows(nested).tolist() == [False, True, True, True, True, False]


def test_times_as_text_may_have_an_offset_or_not_from_row_to_row():
    texts = pa.array(["1970-01-01T01:00:00Z", "1970-01-01 02:00:00", "1970-01-01", "", None])
    np.testing.assert_array_equal(as_seconds("at", texts, "Europe/Berlin"), [7200, 7200, 0, np.nan, np.nan])
