"""Recognises and parses numbers and dates that are written as text. A cell is one string of a column."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distnn.data.columns import DataError

MISSING_WORDS = ("NA", "N/A", "n/a", "NULL", "null")  # As labels, these may be classes.
MISSING = ("", "?", "#N/A", "NaN", r"\N", "<NA>", *MISSING_WORDS)

_SIGN, _EXPONENT, _LEAD = "[-+\u2212]?", r"(e[-+]?\d+)?", r"[1-9]\d{0,2}"
_SPACED = rf"{_LEAD}([ ']\d{{3}})+"
_TIME = r"([t ]\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?( ?(z|utc|[-+]\d\d(:?\d\d)?))?)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_SMALL, _LARGE, _YEAR = "(0?[1-9]|1[0-2])", "(1[3-9]|2[0-9]|3[01])", r"\d\d(\d\d)?"
_DIGITS = "[0-9\uff10-\uff19][0-9\uff10-\uff19., ]*"
_ZONE = r":\d\d(\.\d+)? ?([ap]m ?)?(z|utc|[+-][\d:]+)\s*$"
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
    # These are amounts with a currency or a unit, such as "$5", "(5)" and "5%".
    "with_unit": rf"[-(]?(\p{{Sc}} ?|(usd|eur|gbp|chf) )?{_SIGN}\.?{_DIGITS}(%|\p{{Sc}}|°?[\p{{L}}/]{{1,4}})?[-)]?",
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
    """Holds the number of cells that have one form, and the first of them in sort order."""

    cells: int
    example: str


Forms = Mapping[str, Tally]


class Reading(NamedTuple):
    """Says how to read a column: as one of `TYPES`, with a decimal mark or an order of day and month."""

    kind: str
    style: str | None = None


class Styles(NamedTuple):
    """Describes two ways to write a value, by the forms that prove one way and the forms that fit both."""

    proofs: Mapping[str, str]
    doubtful: tuple[str, ...]

    def proven(self, forms: Forms) -> dict[str, str]:
        """Returns an example of each style that some cell proves."""
        return {style: forms[form].example for form, style in self.proofs.items() if form in forms}

    def choose(self, forms: Forms, fallback: str | None, subject: str, fix: str) -> str | None:
        """Returns the style that the cells prove, or else `fallback`. It raises if that leaves a cell in doubt."""
        proven = self.proven(forms)
        if len(proven) > 1:
            raise DataError(f"{subject} has both {' and '.join(map(repr, proven.values()))}. Write them in one way.")
        style = next(iter(proven), fallback)
        if not style and (doubtful := [forms[form].example for form in self.doubtful if form in forms]):
            raise DataError(f"{subject} has {doubtful[0]!r}, which can be read in two ways. {fix}")
        return style


DECIMAL_MARKS = Styles({"point": ".", "comma": ","}, ("point?", "comma?"))
DATE_ORDERS = Styles({"day-first": "day-first", "month-first": "month-first"}, ("either-first",))


def clean(cells: pa.Array, missing: Sequence[str] = MISSING) -> pa.Array:
    """Trims text, normalises its Unicode and spaces, and replaces the words in `missing` by null."""
    if pc.all(pc.string_is_ascii(cells)).as_py() is False:
        encoded = pc.replace_substring_regex(cells, "[\u00a0\u202f\u2009]", " ").dictionary_encode()
        composed = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
        cells = pa.array(composed, pa.string()).take(encoded.indices)
    cells = pc.utf8_trim(cells, " \t\r\n\0\ufeff")
    return _without(cells, pc.is_in(cells, pa.array(missing, cells.type)))


def fold(text: str) -> str:
    """Normalises a word's spelling: "Yes", "yes " and "yes." all give "yes"."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def tally(cells: pa.Array, counts: Sequence[int] | None = None) -> dict[str, Tally]:
    """Counts the cleaned cells of each form. `counts` says how many rows each cell stands for.

    The extra keys "clock" and "undecodable" count cells with a colon or a replacement character, whatever their form.
    """
    rest = pa.table({"cell": cells, "count": np.ones(len(cells), int) if counts is None else counts}).drop_null()
    found = {"undecodable": rest.filter(pc.match_substring(rest["cell"], "\ufffd"))}
    found["clock"] = rest.filter(pc.match_substring(rest["cell"], ":"))
    for form in FORMS:
        if len(rest):
            fits = _has_form(rest["cell"], form)
            found[form], rest = rest.filter(fits), rest.filter(pc.invert(fits))
    found["text"] = rest
    return {
        form: Tally(pc.sum(some["count"]).as_py(), pc.min(some["cell"]).as_py())
        for form, some in found.items()
        if len(some)
    }


def count(forms: Forms, names: Iterable[str] = (*FORMS, "text")) -> int:
    """Counts the cells that have one of these forms. Cells such as "-" and "None" never count."""
    return sum(forms[name].cells for name in names if name in forms and name != "nothing")


def strays(cells: pa.Array, reading: Reading) -> pa.Array:
    """Marks the cleaned cells that do not fit `reading`. With no style, that includes the ambiguous ones."""
    if reading.kind == "number":
        fits = _has_form(cells, "nothing", "whole", "real", "comma" if reading.style == "," else "point")
        fits = fits if reading.style else pc.and_not(fits, _has_form(cells, "comma?"))
    else:
        fits = _has_form(cells, "nothing", "iso", "date", *([reading.style, "either-first"] if reading.style else []))
    return pc.invert(fits).fill_null(False)


def convert(cells: pa.Array, reading: Reading) -> pa.Array:
    """Parses cleaned cells, whose forms have been checked against `reading`."""
    if reading.kind == "text":
        return cells
    cells = _without(cells, _has_form(cells, "nothing"))
    if reading.kind in ("date", "timestamp"):
        return _instants(cells, reading.style == "day-first").cast(TYPES[reading.kind], safe=False)
    if reading.kind != "boolean":
        cells = pc.replace_substring_regex(cells, r"^\+|[ '.]" if reading.style == "," else r"^\+|[ ',]", "")
        cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")
    return cells.cast(TYPES[reading.kind])


def has_zone(cells: pa.Array) -> pa.Array:
    """Marks the times that end in a zone or in an offset from UTC."""
    return pc.match_substring_regex(cells, _ZONE, ignore_case=True).fill_null(False)


def _instants(cells: pa.Array, day_first: bool) -> pa.Array:
    """Parses dates and times. A time that names no zone is taken to be in UTC."""
    if pc.all(_has_form(cells, "iso")).as_py() is not False:
        full = pc.replace_substring_regex(pc.utf8_upper(cells), "^(.{10})$", r"\1T00:00")
        with contextlib.suppress(pa.ArrowInvalid):  # The slow path below names the bad cell in its error.
            return pc.replace_substring_regex(full, r"^(.{11}[\d:.]+)$", r"\1Z").cast(TYPES["timestamp"])
    encoded = cells.dictionary_encode()
    instants = [_instant(text, day_first) for text in encoded.dictionary.to_pylist()]
    return pa.array(instants, TYPES["timestamp"]).take(encoded.indices)


def _instant(text: str, day_first: bool) -> int:
    import pandas as pd  # It is slow to import, and most tasks never come here.

    # pandas would choose the century by today's date. This is POSIX's rule.
    full = _SHORT_YEAR.sub(lambda found: f"{found[1]}{19 if found[2] >= '69' else 20}{found[2]}", text)
    instant = pd.to_datetime(full, format="mixed", dayfirst=day_first and not text[:4].isdigit(), errors="coerce")
    if pd.isna(instant):
        raise ValueError(f"{text!r} is not a date")
    return int(instant.as_unit("us").asm8.astype("int64"))


def _has_form(cells: pa.Array, *names: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({'|'.join(FORMS[name] for name in names)})$", ignore_case=True)


def _without(cells: pa.Array, unwanted: pa.Array) -> pa.Array:
    return pc.if_else(unwanted, pa.scalar(None, cells.type), cells)
