"""Deciding what a column of text holds, from the forms of all its cells. What is ambiguous is refused."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from distnn.cli.cells import DATES, NUMBERS, Reading, Tally
from distnn.cli.names import shown
from distnn.cli.options import Dialect

Forms = Mapping[str, Tally]

logger = logging.getLogger("distnn")

_FAMILIES = {"number": NUMBERS, "date": DATES, "boolean": ("boolean",)}
_WORDS = {"text", "worded"}
_NO_VALUES = ("nothing", "clock", "undecodable")


class _Choice(NamedTuple):
    """Two ways to write values: the forms that prove one of them, and those that need to know which it is."""

    proofs: Mapping[str, str]
    doubtful: tuple[str, ...]
    options: str


_DECIMAL = _Choice({"point": ".", "comma": ","}, ("point?", "comma?"), "--decimal . or --decimal ,")
_ORDER = _Choice(
    {"day-first": "day-first", "month-first": "month-first"},
    ("either-first",),
    "--dates day-first or --dates month-first",
)


def choose_readings(
    columns: Mapping[str, Forms],
    wanted: Mapping[str, str | None],
    dialect: Dialect,
    place: str,
    problems: dict[str, str] | None = None,
) -> dict[str, Reading]:
    """`wanted` gives each column's family ("text", "number", "date" or "boolean"), or None to have it found.

    With `problems`, a column that cannot be read is noted there and left as text, in place of an error.
    """
    candidates = [forms for name, forms in columns.items() if wanted[name] != "text" and not _WORDS & set(forms)]
    usual_mark, usual_order = _agreed(candidates, _DECIMAL), _agreed(candidates, _ORDER)

    def choose(name: str, forms: Forms, subject: str) -> Reading:
        family = _family(forms, wanted[name], name, subject)
        if family == "number":
            # In JSON, or where commas part the fields, 1.234 is a fraction unless the file shows otherwise.
            in_doubt = "comma?" in forms or "," in dialect.earlier_marks
            plain = "." if dialect.separator in (",", None) and not in_doubt else None
            kind = "number" if set(forms) & set(NUMBERS) - {"whole"} else "integer"
            return Reading(kind, _style(forms, _DECIMAL, dialect.decimal, usual_mark or plain, subject))
        if family == "date":
            kind = "timestamp" if "clock" in forms else "date"
            return Reading(kind, _style(forms, _ORDER, dialect.dates, usual_order, subject))
        return Reading(family)

    readings = {}
    for name, forms in columns.items():
        try:
            readings[name] = choose(name, forms, f"Column {name!r} of {place}")
        except ValueError as error:
            if problems is None:
                raise
            readings[name], problems[name] = Reading("text"), str(error)
    return readings


def _family(forms: Forms, wanted: str | None, name: str, subject: str) -> str:
    if "undecodable" in forms:
        raise ValueError(
            f"{subject} holds {shown(forms['undecodable'].example)}, with bytes that are not text in this encoding. "
            "Name the file's own, such as --encoding cp1252."
        )
    values = {form: tally for form, tally in forms.items() if form not in _NO_VALUES}
    if wanted == "number" and list(values) == ["boolean"]:
        return "boolean"  # To a model, it is the numbers 0 and 1.
    family = wanted or _commonest(values, subject)
    if family == "text":
        return family
    strays = [form for form in values if form not in _FAMILIES[family]]
    if not strays:
        return family
    example = shown(values[strays[0]].example)
    fix = "Write bare numbers" if strays[0] == "dressed" and family == "number" else "Correct it"
    fix += f", or pass --na {example} if it means that there is no value"
    found = f"{example} ({_count(values, strays):,} of its {_count(values, values):,} values are not plain {family}s)"
    if wanted:
        raise ValueError(f"{subject} must hold {family}s for this model, but it has {found}. {fix}.")
    raise ValueError(f"{subject} looks like {family}s, but it has {found}. {fix}, or --categorical {name!r}.")


def _commonest(values: Forms, subject: str) -> str:
    counts = {family: _count(values, forms) for family, forms in _FAMILIES.items()}
    counts["number"] += _count(values, ["dressed"])
    family = max(counts, key=counts.__getitem__)
    if values and 2 * counts[family] >= _count(values, values):
        return family
    if numbers := [values[form].example for form in NUMBERS if form in values]:
        logger.warning("%s is mostly words, so its numbers, such as %s, are categories too.", subject, numbers[0])
    elif values and 2 * _count(values, ["worded", "dressed"]) >= _count(values, values):
        example = shown(values["worded"].example)
        logger.warning(
            "%s is read as categories. If values such as %s are amounts, write bare numbers.", subject, example
        )
    return "text"


def _count(values: Forms, forms: Iterable[str]) -> int:
    return sum(values[form].cells for form in forms if form in values)


def _agreed(columns: Iterable[Forms], choice: _Choice) -> str | None:
    proven = {style for forms in columns for form, style in choice.proofs.items() if form in forms}
    return proven.pop() if len(proven) == 1 else None


def _style(forms: Forms, choice: _Choice, given: str | None, usual: str | None, subject: str) -> str | None:
    proven = {style: shown(forms[form].example) for form, style in choice.proofs.items() if form in forms}
    if len(proven) > 1:
        raise ValueError(f"{subject} has both {' and '.join(proven.values())}. Write them all in one way.")
    for style, example in proven.items():
        if given not in (None, style):
            raise ValueError(f"{subject} has {example}, which does not fit {choice.options.split()[0]} {given}")
        return style
    doubtful = [forms[form].example for form in choice.doubtful if form in forms]
    if doubtful and not (given or usual):
        raise ValueError(f"{subject} has {shown(doubtful[0])}, which can be read in two ways. Pass {choice.options}")
    return given or usual
