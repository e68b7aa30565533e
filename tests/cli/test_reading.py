"""A CSV file as people save it gives the clean file's cells, or names the cause."""

import gzip

import pandas as pd
import pytest

from distnn.cli.csv.layout import find_layout
from distnn.cli.options import Dialect
from distnn.cli.read import find_source, read_table
from distnn.cli.typed import with_types

CLEAN = 'age,city,income\n39,Zürich,low\n50,"Paris, ""Texas""",high\n28,,low\n'
BODY = CLEAN.partition("\n")[2]
NAMES = ["age", "city", "income"]
ROWS = [("39", "Zürich", "low"), ("50", 'Paris, "Texas"', "high"), ("28", None, "low")]


@pytest.fixture
def read(spark, tmp_path):
    def read(content, name="people.csv", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = find_source(str(tmp_path / name.partition("/")[0]), None)
        return read_table(spark, source, Dialect(**options))

    return read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace("\n", "\r\n", 1), {}),
        (CLEAN.replace(",", ";").replace("Paris;", "Paris,"), {}),
        (CLEAN.replace(",", "\t").replace("Paris\t", "Paris,").encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.replace(",", ", ").replace("Paris, ", "Paris,"), {}),
        ("\nPeople of 2024\n\nExported,yesterday\n" + CLEAN + ",,\n  \n\n", {}),
        ("People of 2024,,\n,,\n" + CLEAN, {}),
        (",,\n" + CLEAN, {}),
        (CLEAN.replace("\n28", "\nage,city,income\n28"), {}),
        ("sep=,\n" + CLEAN.replace("\n", ",\n"), {}),
        ("|1x3 Cross validator\n" + BODY, {"columns": tuple(NAMES)}),
        ("\ufeff" + BODY, {"columns": tuple(NAMES)}),
        (gzip.compress(CLEAN.encode()), {"name": "people [2] *.CSV.gz"}),
    ],
    ids=range(14),
)
def test_the_clean_files_cells(read, content, options):
    table = read(content, **options)
    assert table.frame.select(*(table.columns[name] for name in NAMES)).collect() == ROWS


@pytest.mark.parametrize(
    ("content", "expected", "names"),
    [
        (BODY, [], ["c1", "c2", "c3"]),
        ("39,,\n" + BODY, [], ["c1", "c2", "c3"]),
        ("p,x,s\ne,x,s\np,b,y\n", [], ["c1", "c2", "c3"]),
        ("class,cap,stem\ne,x,s\np,b,y\n", [], ["class", "cap", "stem"]),
        ("1,5;2,5\n3,5;4,5\n", [], ["c1", "c2"]),
        ("town,2023,2024\nBern,1,2\n", ["Town"], ["town", "2023", "2024"]),
        ("person,place,money\n" + CLEAN, ["income"], NAMES),
        ("Target,income,,,\na,b,c,d,income\n1,2,3,4,low\n", ["income"], ["a", "b", "c", "d", "income"]),
        (",age\n0,39\n1,50\n", [], ["", "age"]),
        ("age\n39\n50\n", [], ["age"]),
    ],
)
def test_the_header_is_told_from_data(tmp_path, content, expected, names):
    (tmp_path / "a.csv").write_text(content, "utf-8")
    layout = find_layout(str(tmp_path / "a.csv"), Dialect(), expected)
    assert layout.names == names and (layout.has_header or not layout.above)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("age,city\n", "has no rows"),
        (CLEAN.encode("cp1252"), "is not utf-8 text.*--encoding cp1252"),
        (CLEAN.encode("utf-16"), "--encoding utf-16"),
        ("a,a\n1,2\n", "several columns named 'a'"),
        ("a,b\n0,1,2\n1,3,4\n", "2 column names.*rows of 3 fields"),
        ("x" * 2**21, "no whole row"),
        (CLEAN + "31,Paris, Texas,low\n", "more or fewer fields, such as '31,Paris, Texas,low'"),
        (CLEAN + "31,Par", "more or fewer fields, such as '31,Par'"),
    ],
    ids=range(9),
)
def test_the_cause_is_named(read, content, message):
    with pytest.raises(ValueError, match=message):
        table = read(content)
        with_types(table, dict.fromkeys(table.columns))


@pytest.mark.parametrize("content", ["2024\na,b\n20,24\n0,1\n", "0,1\n20,24\n0,1\n"])
def test_a_row_is_not_lost_for_looking_like_those_above_the_data(read, content):
    table = read(content, header=True)
    assert table.frame.select(*table.columns.values()).collect() == [("20", "24"), ("0", "1")]


@pytest.mark.parametrize(
    ("content", "warns"),
    [
        ('size,note\n1,"oops\n2,b\n3,c\n', True),
        ('note\tsize\n"Big Al\t1\n5" nail\t2\nd\t3\n', True),
        ('size,note\n1,"two\nlines"\n2,"""b"", she said"\n', False),
    ],
)
def test_rows_that_an_open_quote_swallows_are_named(read, caplog, content, warns):
    table = read(content)
    with_types(table, {"size": None})
    assert ("close the quote" in caplog.text) == warns


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_na_holds_in_every_format_and_spelling(read, format):
    frame = pd.DataFrame({"pay": [-999.0, 1.5], "town": ["Bern", "unknown"]})
    content = {
        "csv": frame.to_csv(index=False),
        "jsonl": frame.to_json(orient="records", lines=True),
        "parquet": frame.to_parquet(),
    }
    table = read(content[format], f"a.{format}", missing=("-999", "unknown"))
    typed = with_types(table, dict.fromkeys(table.columns))
    assert typed.frame.select(*typed.columns.values()).collect() == [(None, "Bern"), (1.5, None)]


@pytest.mark.parametrize("name", ["export 12:30.csv", "parts/12:30.csv"])
def test_a_name_that_spark_cannot_open_is_the_cause(read, name):
    with pytest.raises(ValueError, match="a colon in its name"):
        read(CLEAN, name)


def test_a_folders_parts_are_one_table(read):
    read(CLEAN, "parts/a.csv")
    read("age,city,income\n", "parts/b.csv")
    assert read(CLEAN.upper(), "parts/c.csv").frame.count() == 6
    with pytest.raises(ValueError, match=r"'a\.csv' and 'd\.csv' are not"):
        read("city,age,income\nBern,3,low\n", "parts/d.csv")


def test_a_row_with_nothing_but_a_surplus_field_is_not_taken_for_an_empty_one(read):
    with pytest.raises(ValueError, match="more or fewer fields"):
        with_types(read(CLEAN + ",,,lost\n", header=True, separator=","), dict.fromkeys(NAMES))
