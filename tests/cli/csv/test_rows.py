"""Stray quotes are told from cells that really span lines, without Spark."""

import pytest

from distnn.cli.csv.rows import check_rows


@pytest.fixture
def check(tmp_path):
    def check(content, separator=","):
        (tmp_path / "a.csv").write_bytes(content.encode())
        return check_rows(str(tmp_path / "a.csv"), "utf-8", separator, 2, [])

    return check


@pytest.mark.parametrize(
    ("content", "separator", "line"),
    [
        ('1,"oops\n2,b\n3,c\n', ",", 1),
        ('1,a\r\n\r\n2,"oops\r\n', ",", 3),
        ('1,"two\nlines"\n2,"5 inch\n3,"b"\n', ",", 3),
        ('a\t1\n"Big Al\t2\n5" nail\t3\nd\t4\n', "\t", 2),
        ('1,a\n2,"5 inch\n3,b\n4,6"\n5,c\n', ",", 2),
        ('1, a\n2, "5 inch\n3, 6"\n', ",", 2),
        ('a;1\n";2\n";3\n', ";", 2),
    ],
)
def test_a_quote_that_swallows_rows_is_named_by_its_line(check, content, separator, line):
    with pytest.raises(ValueError, match=rf"a\.csv' has a quote in line {line} "):
        check(content, separator)


@pytest.mark.parametrize(
    ("content", "long_rows"),
    [
        ('1,"two\nlines" \n2,"""b"", she said"\n', 1),
        ('1,"1 Main St\nParis, France"\n2,"2 High St\nBern, Switzerland"\n', 2),
        ('1,"It costs\n2,000"\n2,"Dear Sir\nHello"\n', 2),
        ('1,5" nail\n2,"Big" Al\n3,6"\n', 0),
    ],
)
def test_other_quotes_are_accepted(check, content, long_rows):
    assert check(content) == (long_rows, None)
