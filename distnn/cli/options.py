"""The options that all the commands share: how the data is written, and the Spark session that reads it.

pyspark is imported only when a session starts, so that --help does not wait for it.
"""

from __future__ import annotations

import codecs
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

Command = Callable[..., None]

COUNT = click.IntRange(min=1)

_FORMATS = ("csv", "parquet", "json", "libsvm", "images", "cifar", "idx")
_PARAM_OPTIONS = {"categoricalCols": "--categorical", "textCols": "--text", "featuresCol": "--features"}
_PARAM_OPTIONS |= {"initialModel": "--initial-model", "quantileProbabilities": "--quantiles"}
_PARAM_OPTIONS |= {f"{role}Col": f"--{role}" for role in ("user", "item", "time", "rating")}
_PARAM_OPTIONS |= {f"{role}FeaturesCols": f"--{role}-features" for role in ("user", "item")}
_SQL_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",  # So that a file reads the same on every machine.
    "spark.sql.legacy.javaCharsets": "true",  # Spark 4 otherwise refuses cp1252.
    "spark.sql.caseSensitive": "true",  # Spark would otherwise keep only one of the JSON keys Age and age.
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # Spark would read shop=007 as shop 7.
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",  # Spark's default does not say that a time is in UTC.
}


@dataclass(frozen=True)
class Dialect:
    """Describes how a file is written, as far as the user has said. Whatever is None is found from the file."""

    format: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    columns: tuple[str, ...] = ()
    decimal: str | None = None
    dates: str | None = None
    missing: tuple[str, ...] = ()
    training_marks: Sequence[str] = ()  # The decimal marks of the file that the model was trained on.


def column_list(flag: str, help: str) -> Callable[[Command], Command]:
    """Makes an option for a list of columns, which may be repeated or joined by commas."""
    return click.option(flag, multiple=True, metavar="A,B,...", callback=_split, help=help)


def _split(_: Any, __: Any, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(","))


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


def _settings(_: Any, __: Any, values: tuple[str, ...]) -> dict[str, str]:
    if wrong := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{wrong[0]!r} is not KEY=VALUE.")
    return dict(value.split("=", 1) for value in values)


_CONF_HELP = "A Spark setting, such as spark.driver.memory=8g. Repeatable."
_OPTIONS: list[Callable[[Any], Any]] = [
    click.option("--format", type=click.Choice(_FORMATS), help="The data's format, if its name does not say."),
    click.option("--sep", "separator", callback=_separator, help="CSV: the separator. [default: , ; | or tab]"),
    click.option("--encoding", default="utf-8", callback=_encoding, show_default=True, help="CSV: the encoding."),
    click.option("--header/--no-header", default=None, help="CSV: whether a row names the columns. [default: found]"),
    column_list("--columns", "CSV: names for all the columns."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if the file leaves it in doubt."),
    click.option("--dates", type=click.Choice(["day-first", "month-first"]), help="How to read 01/02/2024."),
    click.option("--na", "missing", multiple=True, help="Text that means no value, as ? and NA do. Repeatable."),
    click.option("--cores", type=COUNT, help="Cores for local Spark. [default: all]"),
    click.option("--conf", multiple=True, metavar="KEY=VALUE", callback=_settings, help=_CONF_HELP),
    click.option("--debug", is_flag=True, help="Show traces and Spark's log."),
]


def naming_options(message: str) -> str:
    """Makes a stage's message name the command's options, in place of the Params that those set."""
    for param, option in _PARAM_OPTIONS.items():
        message = message.replace(param, option)
    return message


class _EchoHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + naming_options(record.getMessage()), err=True)


def reads_data(command: Command) -> Command:
    """Adds the shared options, gives the command those for reading as one `dialect`, and shows distnn's log."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        click.get_current_context().meta.update({name: options.pop(name) for name in ("cores", "conf", "debug")})
        dialect = Dialect(**{field.name: options.pop(field.name) for field in fields(Dialect) if field.name in options})
        logger, handler = logging.getLogger("distnn"), _EchoHandler()
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            command(dialect=dialect, **options)
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

    for option in reversed(_OPTIONS):
        run = option(run)
    return run


def start_spark() -> SparkSession:
    """Returns a session with the command's settings. Spark stops with the command, unless it was running before."""
    from pyspark import SparkContext

    from distnn.spark.session import is_submitted, local_session

    ctx = click.get_current_context()
    conf, running = ctx.meta.get("conf", {}), SparkContext._active_spark_context is not None
    shared = local_session(ctx.meta.get("cores"), config={} if running else conf)
    if not running:
        ctx.call_on_close(shared.stop)
    if not running and not is_submitted():  # Under spark-submit, the cluster's log level holds.
        shared.sparkContext.setLogLevel("WARN" if ctx.meta.get("debug") else "OFF")  # Spark logs errors with traces.
        for name in "DataFrameQueryContextLogger", "SQLQueryContextLogger":
            logging.getLogger(name).disabled = not ctx.meta.get("debug")
    spark = shared.newSession()
    for key, value in _SQL_SETTINGS.items():
        spark.conf.set(key, conf.get(key, value))
    activate = spark._jsparkSession.setActiveSession  # Spark 3 infers a schema with the active session's settings.
    activate(spark._jsparkSession)
    ctx.call_on_close(lambda: activate(shared._jsparkSession))
    return spark


def cached(frame: DataFrame) -> DataFrame:
    """Persists rows that are read more than once, until the command ends."""
    click.get_current_context().call_on_close(frame.unpersist)
    return frame.persist()
