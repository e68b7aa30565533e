"""The options that the commands share."""

import codecs
import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import click

Command = Callable[..., None]

FORMATS = ("csv", "parquet", "json", "libsvm", "images", "cifar", "idx")
COUNT = click.IntRange(min=1)


@dataclass(frozen=True)
class Dialect:
    """What the user has said about how a file is written. Whatever is None is found from the file."""

    format: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    columns: tuple[str, ...] = ()
    decimal: str | None = None
    dates: str | None = None
    missing: tuple[str, ...] = ()
    earlier_marks: tuple[str, ...] = ()  # The decimal marks of the file that the model was trained on.


def names(flag: str, help: str) -> Callable[[Command], Command]:
    """Makes an option for a list of columns, which may be repeated or joined by commas."""
    return click.option(flag, multiple=True, metavar="A,B,...", callback=_split, help=help)


def _split(_: Any, __: Any, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(","))


def sizes(_: Any, __: Any, value: str | None) -> list[int] | None:
    return None if value is None else [COUNT(size) for size in value.split(",") if size]


def finite(_: Any, __: Any, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


def _separator(_: Any, __: Any, value: str | None) -> str | None:
    value = "\t" if value in ("tab", r"\t") else value
    if value is not None and (len(value) != 1 or value in '"\r\n'):
        raise click.BadParameter(f"{value!r} is not one character, or 'tab'.")
    return value


def _encoding(_: Any, __: Any, value: str) -> str:
    try:
        "".encode(value)
    except LookupError:
        raise click.BadParameter(f"{value!r} is not an encoding. Try utf-8, cp1252 or utf-16.") from None
    return codecs.lookup(value).name


def _settings(ctx: click.Context, _: Any, values: tuple[str, ...]) -> None:
    if wrong := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{wrong[0]!r} is not KEY=VALUE.")
    ctx.meta["conf"] = dict(value.split("=", 1) for value in values)


def _remember(ctx: click.Context, option: click.Parameter, value: Any) -> None:
    ctx.meta[str(option.name)] = value


_READING: list[Callable[[Any], Any]] = [
    click.option("--format", type=click.Choice(FORMATS), help="The data's format, if its name does not say."),
    click.option("--sep", "separator", callback=_separator, help="CSV: the separator. [default: , ; | or tab]"),
    click.option("--encoding", default="utf-8", callback=_encoding, show_default=True, help="CSV: the encoding."),
    click.option("--header/--no-header", default=None, help="CSV: whether a row names the columns. [default: found]"),
    names("--columns", "CSV: names for all the columns."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if the file leaves it in doubt."),
    click.option("--dates", type=click.Choice(["day-first", "month-first"]), help="How to read 01/02/2024."),
    click.option("--na", "missing", multiple=True, help="Text that means no value, as ? and NA do. Repeatable."),
]
_CONF_HELP = "A Spark setting, such as spark.driver.memory=8g. Repeatable."
_for_session = functools.partial(click.option, callback=_remember, expose_value=False)
_RUNNING = [
    _for_session("--cores", type=COUNT, help="Cores for local Spark. [default: all]"),
    _for_session("--conf", multiple=True, metavar="KEY=VALUE", callback=_settings, help=_CONF_HELP),
    _for_session("--debug", is_flag=True, help="Show traces and Spark's log."),
]


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


def reads_data(command: Command) -> Command:
    """Adds the shared options, gives the command those for reading as one `dialect`, and shows distnn's log."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        dialect = Dialect(**{field.name: options.pop(field.name) for field in fields(Dialect) if field.name in options})
        logger, notes = logging.getLogger("distnn"), _Notes()
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(notes)
        try:
            command(dialect=dialect, **options)
        finally:
            logger.removeHandler(notes)
            logger.setLevel(level)

    for option in reversed(_READING + _RUNNING):
        run = option(run)
    return run
