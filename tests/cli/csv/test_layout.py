"""Where the table lies in a CSV file, without Spark."""

import pytest

from distnn.cli.csv.layout import find_layout
from distnn.cli.options import Dialect


@pytest.mark.parametrize(
    ("content", "expected", "names"),
    [
        ("39,Bern,low\n50,,high\n", [], ["c1", "c2", "c3"]),
        ("39,,\n39,Bern,low\n50,,high\n", [], ["c1", "c2", "c3"]),
        ("p,x,s\ne,x,s\np,b,y\n", [], ["c1", "c2", "c3"]),
        ("class,cap,stem\ne,x,s\np,b,y\n", [], ["class", "cap", "stem"]),
        ("1,5;2,5\n3,5;4,5\n", [], ["c1", "c2"]),
        ("town,2023,2024\nBern,1,2\n", ["Town"], ["town", "2023", "2024"]),
        ("person,place,money\nage,city,income\n39,Bern,low\n", ["income"], ["age", "city", "income"]),
        ("Target,income,,,\na,b,c,d,income\n1,2,3,4,low\n", ["income"], ["a", "b", "c", "d", "income"]),
        (",age\n0,39\n1,50\n", [], ["", "age"]),
        ("0,1,2,3\n0.5,7,1,1\n", [], ["0", "1", "2", "3"]),
        (",0,1\n0,7,1\n", [], ["", "0", "1"]),
        ("age\n39\n50\n", [], ["age"]),
    ],
)
def test_the_header_is_told_from_data(tmp_path, content, expected, names):
    (tmp_path / "a.csv").write_text(content, "utf-8")
    layout = find_layout(str(tmp_path / "a.csv"), Dialect(), expected)
    assert layout.names == names and (layout.has_header or not layout.above)
