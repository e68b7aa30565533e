"""The forms that a cell's text can have, and the values that they stand for. It works on Arrow, without Spark."""

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distnn.cli.names import shown

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "NULL", "null", r"\N", "<NA>")

_SIGN, _EXPONENT, _LEAD = "[-+\u2212]?", r"(e[-+]?\d+)?", r"[1-9]\d{0,2}"
_SPACED = rf"{_LEAD}([ ']\d{{3}})+"
_TIME = r"([t ]\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?( ?(z|utc|[-+]\d\d(:?\d\d)?))?)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_SMALL, _LARGE, _YEAR = "(0?[1-9]|1[0-2])", "(1[3-9]|2[0-9]|3[01])", r"\d\d(\d\d)?"
_DIGITS = "[0-9\uff10-\uff19][0-9\uff10-\uff19., ]*"
_SHORT_YEAR = re.compile(r"^(\d\d?[-/. ]\w+\.?[-/. ])(\d\d)(?!\d)")

# A cell has the first form that fits it, and is "text" if none does.
FORMS = {
    "whole": rf"{_SIGN}(\d{{1,18}}|{_LEAD}([ ']\d{{3}}){{1,5}})",
    "point?": rf"{_SIGN}{_LEAD}\.\d{{3}}",  # 1.234 is a fraction in London, and over a thousand in Berlin.
    "comma?": rf"{_SIGN}{_LEAD},\d{{3}}",
    "real": rf"{_SIGN}(\d+{_EXPONENT}|inf|infinity)",
    "point": rf"{_SIGN}((\d+|{_SPACED})\.\d*{_EXPONENT}|\.\d+{_EXPONENT}|{_LEAD}(,\d{{3}})+(\.\d*)?)",
    "comma": rf"{_SIGN}((\d*|{_SPACED}),\d+{_EXPONENT}|{_LEAD}(\.\d{{3}})+(,\d*)?)",
    "boolean": "true|false",
    "nothing": r"-+|\.|na|nan|nat|n/a|null|none",  # Among words, these may be words.
    "iso": r"\d{4}-\d\d-\d\d([t ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(z|[-+]\d\d:\d\d)?)?",
    "date": rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[- ]{_MONTH}[- ]{_YEAR}|{_MONTH} \d\d?,? \d{{4}}){_TIME}",
    "day-first": rf"({_LARGE}[-/]{_SMALL}[-/]{_YEAR}|\d\d?\.{_SMALL}\.\d{{4}}|\d\d\.(0\d|1[0-2])\.\d\d){_TIME}",
    "month-first": rf"({_SMALL}[-/]{_LARGE}[-/]{_YEAR}|{_SMALL}\.{_LARGE}\.\d{{4}}){_TIME}",
    "either-first": rf"{_SMALL}[-/]{_SMALL}[-/]{_YEAR}{_TIME}",
    "ordinal": r"\d+(st|nd|rd|th)",
    "dressed": rf"[-(]?(\p{{Sc}} ?|(usd|eur|gbp|chf) )?{_SIGN}\.?{_DIGITS}(%|\p{{Sc}}|°?[\p{{L}}/]{{1,4}})?[-)]?",
    # "12 years", "<5" and "kr 5" may be amounts, or the names of groups.
    "worded": (
        rf"""([<>~=≤≥'"]+ ?|\p{{L}}{{1,3}}(\p{{Sc}} ?|\.? )){_SIGN}{_DIGITS}"?"""
        rf"|{_SIGN}{_DIGITS}(\+|[\p{{L}}/²³]+)"
    ),
}
NUMBERS = ("whole", "point?", "comma?", "real", "point", "comma")
DATES = ("iso", "date", "day-first", "month-first", "either-first")
TYPES = {
    "text": pa.string(),
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
}


class Tally(NamedTuple):
    cells: int
    example: str


class Reading(NamedTuple):
    """How to read a column: as one of `TYPES`, with a decimal mark or an order of day and month."""

    kind: str
    style: str | None = None


def clean(cells: pa.Array, missing: Sequence[str] = ()) -> pa.Array:
    """Text without the differences that nobody can see, and null where it says that there is no value."""
    if pc.all(pc.string_is_ascii(cells)).as_py() is False:
        encoded = pc.replace_substring_regex(cells, "[\u00a0\u202f\u2009]", " ").dictionary_encode()
        composed = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
        cells = pa.array(composed, pa.string()).take(encoded.indices)
    cells = pc.utf8_trim(cells, " \t\r\n\0\ufeff")
    return _without(cells, pc.is_in(cells, pa.array([*MISSING, *missing])))


def tally(cells: pa.Array) -> dict[str, Tally]:
    """How many clean cells have each form. "clock" and "undecodable" count cells that have another form too."""
    rest = cells.drop_null()
    found = {"undecodable": rest.filter(pc.match_substring(rest, "\ufffd"))}
    found["clock"] = rest.filter(pc.match_substring(rest, ":"))
    for form in FORMS:
        if len(rest):
            fits = _has_form(rest, form)
            found[form], rest = rest.filter(fits), rest.filter(pc.invert(fits))
    found["text"] = rest
    return {form: Tally(len(some), pc.min(some).as_py()) for form, some in found.items() if len(some)}


def convert(cells: pa.Array, reading: Reading) -> pa.Array:
    """The values of clean cells, whose forms have been checked against `reading`."""
    if reading.kind == "text":
        return cells
    cells = _without(cells, _has_form(cells, "nothing"))
    if reading.kind in ("date", "timestamp"):
        return _instants(cells, reading.style == "day-first").cast(TYPES[reading.kind], safe=False)
    if reading.kind != "boolean":
        cells = pc.replace_substring_regex(cells, r"^\+|[ '.]" if reading.style == "," else r"^\+|[ ',]", "")
        cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")
    return cells.cast(TYPES[reading.kind])


def _instants(cells: pa.Array, day_first: bool) -> pa.Array:
    """A time that names no zone is in UTC."""
    if pc.all(_has_form(cells, "iso")).as_py() is not False:
        full = pc.replace_substring_regex(pc.utf8_upper(cells), "^(.{10})$", r"\1T00:00")
        with contextlib.suppress(pa.ArrowInvalid):  # The slow way names the cell as it was written.
            return pc.replace_substring_regex(full, r"^(.{11}[\d:.]+)$", r"\1Z").cast(TYPES["timestamp"])
    encoded = cells.dictionary_encode()
    instants = [_instant(text, day_first) for text in encoded.dictionary.to_pylist()]
    return pa.array(instants, TYPES["timestamp"]).take(encoded.indices)


def _instant(text: str, day_first: bool) -> int:
    # pandas would choose the century by today's date. This is POSIX's rule.
    full = _SHORT_YEAR.sub(lambda found: f"{found[1]}{19 if found[2] >= '69' else 20}{found[2]}", text)
    instant = pd.to_datetime(full, format="mixed", dayfirst=day_first and not text[:4].isdigit(), errors="coerce")
    if pd.isna(instant):
        raise ValueError(f"{shown(text)} is not a date")
    return int(instant.as_unit("us").asm8.astype("int64"))


def _has_form(cells: pa.Array, form: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({FORMS[form]})$", ignore_case=True)


def _without(cells: pa.Array, unwanted: pa.Array) -> pa.Array:
    return pc.if_else(unwanted, pa.scalar(None, cells.type), cells)
