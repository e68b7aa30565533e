"""Deciding what a column of text holds, from the forms of all its cells. What is ambiguous is refused."""

from collections.abc import Iterable, Mapping

from distnn.cli.names import shown
from distnn.cli.options import Dialect
from distnn.tabular.text_forms import DATE_ORDERS, DATES, DECIMAL_MARKS, NUMBERS, Forms, Reading, Styles, count

_FAMILIES = {"number": NUMBERS, "date": DATES, "boolean": ("boolean",)}
_WORDS = {"text", "worded"}
_NO_VALUES = ("nothing", "clock", "undecodable")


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
    usual_mark, usual_order = _agreed(candidates, DECIMAL_MARKS), _agreed(candidates, DATE_ORDERS)

    def choose(name: str, forms: Forms, subject: str) -> Reading:
        family = _family(forms, wanted[name], name, subject)
        if family == "number":
            # In JSON, or where commas part the fields, 1.234 is a fraction unless the file shows otherwise.
            in_doubt = "comma?" in forms or "," in dialect.earlier_marks
            plain = "." if dialect.separator in (",", None) and not in_doubt else None
            kind = "number" if set(forms) & set(NUMBERS) - {"whole"} else "integer"
            return Reading(
                kind, _style(forms, DECIMAL_MARKS, "--decimal", dialect.decimal, usual_mark or plain, subject)
            )
        if family == "date":
            kind = "timestamp" if "clock" in forms else "date"
            return Reading(kind, _style(forms, DATE_ORDERS, "--dates", dialect.dates, usual_order, subject))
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
    family = wanted or _commonest(values)
    if family == "text":
        return family
    strays = [form for form in values if form not in _FAMILIES[family]]
    if not strays:
        return family
    example = shown(values[strays[0]].example)
    fix = "Write bare numbers" if strays[0] == "dressed" and family == "number" else "Correct it"
    fix += f", or pass --na {example} if it means that there is no value"
    found = f"{example} ({count(values, strays):,} of its {count(values):,} values are not plain {family}s)"
    if wanted:
        raise ValueError(f"{subject} must hold {family}s for this model, but it has {found}. {fix}.")
    raise ValueError(f"{subject} looks like {family}s, but it has {found}. {fix}, or --categorical {name!r}.")


def _commonest(values: Forms) -> str:
    counts = {family: count(values, forms) for family, forms in _FAMILIES.items()}
    counts["number"] += count(values, ["dressed"])
    family = max(counts, key=counts.__getitem__)
    return family if values and 2 * counts[family] >= count(values) else "text"


def _agreed(columns: Iterable[Forms], styles: Styles) -> str | None:
    proven = {style for forms in columns for style in styles.proven(forms)}
    return proven.pop() if len(proven) == 1 else None


def _style(forms: Forms, styles: Styles, option: str, given: str | None, usual: str | None, subject: str) -> str | None:
    fix = "Pass " + " or ".join(f"{option} {style}" for style in styles.proofs.values())
    style = styles.choose(forms, given or usual, subject, fix)
    if style and given not in (None, style):
        raise ValueError(f"{subject} has {shown(styles.proven(forms)[style])}, which does not fit {option} {given}")
    return style
