"""Parquet files that Spark's reader refuses, or whose columns disagree."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

NOON = 1_704_110_400 * 10**9


def write(name, compression="snappy", **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name, compression=compression)


def described(distnn, path):
    return dict(line.split(maxsplit=1) for line in distnn("inspect", path).splitlines()[1:])


def test_the_types_of_pandas_and_pyarrow_are_read(distnn):
    cases = {
        "ns": (pa.array([NOON + 1001], pa.timestamp("ns")), "timestamp_ntz, such as '2024-01-01 12:00:00.000001'"),
        "zoned": (pa.array([NOON], pa.timestamp("ns", "Asia/Tokyo")), "timestamp, such as '2024-01-01 12:00:00'"),
        "nested": (pa.array([[{"at": NOON}]], pa.large_list(pa.struct({"at": pa.timestamp("ns")}))), "12:00:00}]"),
        "clock": (pa.array([datetime.time(9, 30)]), "string, such as '09:30:00.000000'"),
        "wait": (pa.array([90], pa.duration("s")), "00:01:30"),
        "half": (pa.array(np.array([1.5], np.float16)), "float, such as '1.5'"),
        "long": (pa.array([decimal.Decimal(10**40 + 1)]), f"string, such as '{10**40 + 1}'"),
        "unsigned": (pa.array([2**64 - 1], pa.uint64()), f"such as '{2**64 - 1}'"),
        "category": (pa.array(["a"]).dictionary_encode(), "string, such as 'a'"),
        "Category": (pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2)), "array<float>, such as '[1.0, 2.0]'"),
        "map": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.uint8())), "{a -> 1}"),
        "month": (pa.array(pd.period_range("1970-03", periods=1, freq="M")), "bigint, such as '2'"),
        "none": (pa.nulls(1), "1 missing"),
    }
    if pa.cpp_version_info.major < 16:  # It cannot write and cast float16.
        del cases["half"]
    write("a.parquet", **{name: values for name, (values, _) in cases.items()})
    found = described(distnn, "a.parquet")
    assert list(found) == list(cases) and all(text in found[name] for name, (_, text) in cases.items()), found


def test_a_compression_that_spark_lacks_is_read(distnn):
    write("a.parquet", "brotli", x=[7])
    assert described(distnn, "a.parquet") == {"x": "bigint, such as '7'"}


@pytest.mark.parametrize("second", [1, 1.5], ids=["by Spark", "by pyarrow"])
def test_a_folders_value_is_as_written(distnn, second):
    write("t/shop=007/day=2024-01-31/a.parquet", x=[1])
    write("t/shop=007/day=2024-01-31/b.parquet", x=[second], y=["a"])
    found = described(distnn, "t")
    assert found["shop"] == "string, such as '007'" and found["day"] == "date, such as '2024-01-31'"
    assert found["y"] == "string, such as 'a'; 1 missing"
    assert found["x"].startswith("bigint" if second == 1 else "double")


def test_parts_that_disagree_about_a_columns_type_name_it(distnn):
    write("t/a.parquet", age=[1])
    write("t/b.parquet", age=["old"])
    assert "Field age has incompatible types" in distnn("inspect", "t", fails=True)
