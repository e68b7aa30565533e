"""A pandas frame's columns as the Arrow arrays that Spark would have sent."""

import re
import sys
from datetime import datetime, timedelta
from typing import Any

import dateutil.tz
import numpy as np
import pyarrow as pa

from distnn.data.arrow import VECTOR_TYPE
from distnn.data.columns import DataError
from distnn.tabular.columns import find_columns
from distnn.tabular.encodings import Time

_SESSION_ZONE = "spark.sql.session.timeZone"


def to_arrow(frame: Any, name: str) -> pa.Array:
    """The column with this name or, as in Spark, with this name in another case."""
    labels = list(map(str, frame.columns))
    places = find_columns(name, labels)
    if len(places) != 1:
        raise DataError(f"The model needs one column '{name}', but the frame has {len(places)} among {labels}.")
    series = frame.iloc[:, places[0]]
    try:
        array = _objects(series) if series.dtype == object else pa.array(series)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"Column '{name}' cannot be read ({error}). Give all its values one type.") from None
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def check_time_zone(encoding: Time, array: pa.Array) -> None:
    """Spark hands pandas its instants as bare clock readings in the session's zone, which may not be the model's."""
    pyspark = sys.modules.get("pyspark")
    if not (pyspark and encoding.zoned and pa.types.is_timestamp(array.type) and not array.type.tz):
        return
    if task := pyspark.TaskContext.get():
        zone = task.getLocalProperty(_SESSION_ZONE)  # None, unless it was set: the default is the host's.
    elif session := pyspark.sql.SparkSession.getActiveSession():
        zone = session.conf.get(_SESSION_ZONE)
    else:
        return
    if zone != encoding.zone and _offsets(zone) != _offsets(encoding.zone):
        raise DataError(
            f"Column '{encoding.name}' holds times without a zone. The model was fitted in {encoding.zone}, but "
            f"Spark's session is in {zone or 'another zone'}, so they could be in either. Set {_SESSION_ZONE} to "
            f"{encoding.zone}, or give the column its zone with dt.tz_localize."
        )


def _offsets(zone: str | None) -> list[timedelta | None]:
    """From UTC, in each month of a year."""
    found = dateutil.tz.gettz(zone and re.sub("^(?=[+-])", "UTC", zone))
    return [found and found.utcoffset(datetime(2024, month, 15)) for month in range(1, 13)]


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
