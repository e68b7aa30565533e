"""A pandas frame's columns as the Arrow arrays that Spark would have sent."""

from typing import Any

import numpy as np
import pyarrow as pa

from distnn.data.arrow import VECTOR_TYPE
from distnn.data.columns import DataError


def to_arrow(frame: Any, name: str) -> pa.Array:
    """The column with this name or, as in Spark, with this name in another case."""
    labels = list(map(str, frame.columns))
    places = [place for place, label in enumerate(labels) if label == name]
    places = places or [place for place, label in enumerate(labels) if label.lower() == name.lower()]
    if len(places) != 1:
        raise DataError(f"The model needs one column '{name}', but the frame has {len(places)} among {labels}.")
    series = frame.iloc[:, places[0]]
    try:
        array = _objects(series) if series.dtype == object else pa.array(series)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"Column '{name}' cannot be read ({error}). Give all its values one type.") from None
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _objects(series: Any) -> pa.Array:
    first = next(iter(series.dropna()), None)
    if hasattr(first, "toArray") or isinstance(first, dict):
        return pa.array(series.map(_vector, na_action="ignore"), VECTOR_TYPE)
    if isinstance(first, np.ndarray) and first.ndim > 1:
        return pa.array(series.map(np.ndarray.tolist, na_action="ignore"))
    return pa.array(series)


def _vector(cell: Any) -> dict[str, Any]:
    """From one of pyspark's vectors, or from what pandas reads of one in a Parquet file."""
    if isinstance(cell, dict):
        return cell
    if hasattr(cell, "indices"):
        return {"type": 0, "size": cell.size, "indices": cell.indices, "values": cell.values}
    return {"type": 1, "values": cell.toArray()}
