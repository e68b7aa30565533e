"""A folder of parts gives all of its current rows and all of its columns, or an error."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from distnn.cli.options import Dialect
from distnn.cli.read import find_source, read_table


def write(name, rows=1, **columns):
    frame, path = pd.DataFrame({"x": range(rows), **columns}), Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    elif path.suffix == ".libsvm":
        path.write_text("1 1:2\n" * rows)
    else:
        frame.to_json(path, orient="records", lines=True)


@pytest.mark.parametrize("format", ["parquet", "jsonl", "libsvm"])
def test_a_part_in_a_plain_subfolder_is_read(distnn, format):
    write(f"t/a.{format}", 30)
    write(f"t/late [2] 5%/b.{format}", 60)
    assert distnn("inspect", "t").startswith("90 rows")


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_the_names_of_subfolders_are_columns(distnn, format):
    write(f"t/region=a%2Fb c+/year=2023/a.{format}", 3)
    write(f"t/region=__HIVE_DEFAULT_PARTITION__/year=2023/late/a.{format}", 2)
    assert distnn("inspect", "t").splitlines() == [
        f"5 rows of {format.removesuffix('l')}, with 3 columns:",
        "  x       bigint, such as '0'",
        "  region  string, such as 'a/b c+'; 2 missing",
        "  year    bigint, such as '2023'",
    ]


@pytest.mark.parametrize("other", ["t/b.parquet", "t/shop=1/b.parquet", "t/old/region=b/b.parquet"])
def test_parts_under_other_keys_are_named(distnn, other):
    write("t/region=a/a.parquet")
    write(other)
    assert repr(other.removeprefix("t/")) in distnn("inspect", "t", fails=True)


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_a_column_that_the_first_part_lacks_is_read(distnn, format):
    write(f"t/a.{format}", 2)
    write(f"t/b.{format}", 3, y=7)
    assert "y  bigint, such as '7'; 2 missing" in distnn("inspect", "t")


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_a_column_that_parts_spell_differently_is_named(distnn, format):
    write(f"t/a.{format}", Age=1)
    write(f"t/b.{format}", age=2)
    assert "'Age' and others have 'age'" in distnn("inspect", "t", fails=True)


@pytest.mark.parametrize(
    ("log", "folder", "kind"),
    [
        ("t/_delta_log/00000000000000000001.json", "t", "Delta Lake"),
        ("t/_delta_log/00000000000000000001.json", "t/data/day=1", "Delta Lake"),
        ("t/data/_delta_log/00000000000000000001.json", "t", "Delta Lake"),
        ("t/metadata/v2.metadata.json", "t", "Iceberg"),
        ("t/metadata/00001-ab.metadata.json", "t/data", "Iceberg"),
        ("t/.hoodie/hoodie.properties", "t", "Hudi"),
        ("t/data/day=1/.hoodie_partition_metadata", "t/data/day=1", "Hudi"),
        ("t/manifest/manifest-list-ab-0", "t/data", "Paimon"),
        ("t/delta_0000002_0000002_0000/b.parquet", "t", "Hive"),
        ("t/data/_spark_metadata/0", "t/data/day=1", "streaming"),
    ],
)
def test_a_table_that_keeps_dead_files_is_refused(distnn, log, folder, kind):
    write("t/data/day=1/a.parquet")
    write(log)
    assert re.search(f"{kind}.*save it as plain Parquet", distnn("inspect", folder, fails=True))


def test_a_streaming_query_gives_only_its_committed_rows(distnn, spark, tmp_path):
    write("in/a.parquet", 50)
    rows = spark.readStream.schema("x long").parquet(str(tmp_path / "in"))
    options = {"header": True, "checkpointLocation": str(tmp_path / "state")}
    rows.writeStream.trigger(availableNow=True).start(str(tmp_path / "t"), "csv", **options).awaitTermination()
    write("t/part-00001-failed.csv", 70)
    assert distnn("inspect", "t").startswith("50 rows")


def test_a_databricks_folder_gives_only_its_committed_rows(distnn):
    for job, rows in (1, 70), (2, 50), (3, 9):
        write(f"t/part-0-tid-{job}-a.parquet", rows)
        Path(f"t/_started_{job}").touch()
    Path("t/_committed_1").write_text(json.dumps({"added": ["part-0-tid-1-a.parquet"], "removed": []}))
    Path("t/_committed_2").write_text(
        json.dumps({"added": ["part-0-tid-2-a.parquet"], "removed": ["part-0-tid-1-a.parquet"]})
    )
    assert distnn("inspect", "t").startswith("50 rows")


def test_the_index_of_pandas_counts_as_unnamed(spark, tmp_path):
    pd.DataFrame({"x": [1, 2], "Unnamed: 0": [4, 1]}, index=[5, 5]).to_parquet(tmp_path / "a.parquet")
    table = read_table(spark, find_source(str(tmp_path / "a.parquet"), None), Dialect())
    assert table.unnamed == ["Unnamed: 0", "__index_level_0__"]


@pytest.mark.slow
def test_the_index_of_pandas_is_no_feature(distnn):
    pd.DataFrame({"x": [1, 2, 3, 4], "Unnamed: 0": [4, 1, 9, 9], "label": list("aabb")}, index=[5, 2, 2, 8]).to_parquet(
        "a.parquet"
    )
    output = distnn("train", "a.parquet", "--out", "model", "--epochs", 1, "--replicas", 1)
    assert "Reading as numbers: 'x'." in output and "'Unnamed: 0', '__index_level_0__', with no name" in output
