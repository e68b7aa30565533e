"""Columns of text, from their cells to their values, without Spark."""

import math
from datetime import date, datetime, timezone

import pyarrow as pa
import pytest

from distnn.cli.columns import choose_readings
from distnn.cli.options import Dialect
from distnn.tabular import text_forms


def read(texts, beside=(), wanted=None, separator=",", **options):
    dialect = Dialect(separator=separator, **options)
    missing = [*text_forms.MISSING, *dialect.missing]
    own, other = (text_forms.clean(pa.array(column, pa.string()), missing) for column in (texts, beside))
    found = {"x": text_forms.tally(own), "y": text_forms.tally(other)}
    return text_forms.convert(
        own, choose_readings(found, {"x": wanted, "y": None}, dialect, "the file")["x"]
    ).to_pylist()


def utc(*parts):
    return datetime(*parts, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("texts", "options", "values"),
    [
        ([" 1 ", "+2", "\u22123", "9007199254740993", "007"], {}, [1, 2, -3, 9007199254740993, 7]),
        (["1.5", ".5", "2.", "1E-2", "1.5e+3", "-Inf"], {}, [1.5, 0.5, 2.0, 0.01, 1500.0, -math.inf]),
        (["1", "?", "NA", "n/a", "", None, "-", "None", "#N/A", "nan"], {}, [1] + [None] * 9),
        (["1", "-999"], {"missing": ("-999",)}, [1, None]),
        (["1,234.5", "1,234", "1,234,567"], {}, [1234.5, 1234.0, 1234567.0]),
        (["1.234,5", "1.234", "0,125", "1,5E+02"], {}, [1234.5, 1234.0, 0.125, 150.0]),
        (["1\u00a0234,5", "12\u202f000"], {}, [1234.5, 12000.0]),
        (["1'234.5"], {}, [1234.5]),
        (["1.234"], {}, [1.234]),
        (["1.234"], {"separator": ";", "beside": ["0,5"]}, [1234.0]),
        (["1,234"], {"beside": ["0.5"]}, [1234.0]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["TRUE", "false", "NA"], {}, [True, False, None]),
        (["true"], {"wanted": "number"}, [True]),
        (["007", "7"], {"wanted": "text"}, ["007", "7"]),
        (["Zu\u0308rich ", "New\u00a0York", "None", "?"], {}, ["Zürich", "New York", "None", None]),
        (["9th", "10th", "11th"], {}, ["9th", "10th", "11th"]),
        (["2024-01-02", "9999-12-31", None], {}, [date(2024, 1, 2), date(9999, 12, 31), None]),
        (["2024/01/02", "2 Jan 2024", "January 2, 2024", "02-Jan-24"], {}, [date(2024, 1, 2)] * 4),
        (["02/01/2024", "31/01/2024", "2024-01-03"], {}, [date(2024, 1, 2), date(2024, 1, 31), date(2024, 1, 3)]),
        (["1/2/24", "1/31/24", "?"], {}, [date(2024, 1, 2), date(2024, 1, 31), None]),
        (["1/31/69", "31 Jan 68", "1/31/75 0:00"], {}, [utc(1969, 1, 31), utc(2068, 1, 31), utc(1975, 1, 31)]),
        (["01.31.2024"], {}, [date(2024, 1, 31)]),
        (["02.01.2024"], {}, [date(2024, 1, 2)]),
        (["02/01/2024"], {"dates": "day-first"}, [date(2024, 1, 2)]),
        (["02/01/2024"], {"beside": ["01/31/2024"]}, [date(2024, 2, 1)]),
        (["2024-01-02T15:00:00+01:00", "2024-01-02 14:00", "2024-01-02T14:00:00.0Z"], {}, [utc(2024, 1, 2, 14)] * 3),
        (["1/31/2024 2:00 PM", "2024-01-31 15:00:00 +0100"], {}, [utc(2024, 1, 31, 14)] * 2),
    ],
)
def test_values(texts, options, values):
    found = read(texts, **options)
    assert found == values and list(map(type, found)) == list(map(type, values))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["1", "2", "about 3"], {}, "'x' .* looks like numbers, but it has 'about 3'.*--na 'about 3'.*--categorical"),
        (["1", "#DIV/0!"], {}, "#DIV/0!"),
        (["$1,200.50", "$3"], {}, "Write bare numbers"),
        (["12%", "13 kg", "(4.5)", "7-", "3 €"], {}, "5 of its 5 values"),
        (["1,234"], {}, "'1,234', which can be read in two ways. Pass --decimal"),
        (["1.234"], {"separator": ";"}, "Pass --decimal"),
        (["2.900"], {"training_marks": [","]}, "Pass --decimal"),
        (["1.5", "2,5"], {}, "has both '1.5' and '2,5'"),
        (["1.5"], {"decimal": ","}, "'1.5', which does not fit --decimal ,"),
        (["01/02/2024"], {}, "Pass --dates"),
        (["31/01/2024", "01/31/2024"], {}, "has both"),
        (["01.02.2024", "01.31.2024"], {}, "has both"),
        (["+5%", ".5%", "\u22125%"], {}, "3 of its 3 values"),
        (["2024-01-02", "soon"], {}, "looks like dates, but it has 'soon'"),
        (["31/02/2024"], {}, "'31/02/2024' is not a date"),
        (["2024-02-31"], {}, "'2024-02-31' is not a date"),
        (["45000"], {"wanted": "date"}, "must hold dates for this model, but it has '45000'"),
        (["Z\ufffdrich"], {}, "--encoding"),
    ],
)
def test_what_is_in_doubt_is_named(texts, options, message):
    with pytest.raises(ValueError, match=message):
        read(texts, **options)


@pytest.mark.parametrize("text", ["A1", "10-19", "<=50K", "1st-4th", "12 years"])
def test_codes_and_words_stay_text(text):
    assert read([text]) == [text]
