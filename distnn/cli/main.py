"""Defines the commands and their help. Each imports its code when it runs, so that --help does not wait for pyspark."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from distnn.cli.options import COUNT, Dialect, column_list, reads_data
from distnn.version import __version__

_PRESETS = ("fast", "balanced", "best")
_LOSSES = ("squaredError", "absoluteError", "huber", "poisson", "tweedie")
_NETWORKS = ("lenet5", "resnet20", "vgg", "resnet18", "resnet50")
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, RuntimeError, FloatingPointError, MemoryError)
_MAX_CHARACTERS = 1000
_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)
_OVERWRITE = click.option("--overwrite", is_flag=True, help="Replace an earlier result at --out.")
_EXCLUDE = click.option("--exclude", metavar="DATA", help="Recommenders: pairs to leave out, such as the training log.")


class OneLineGroup(click.Group):
    """Reports a user's error in one line, where click would add the usage and Python a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line(ctx):
            return super().parse_args(ctx, args or ["--help"])

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line(ctx):
            return super().invoke(ctx)


@contextlib.contextmanager
def _one_line(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        hint = f"See '{(error.ctx or ctx).command_path} --help'."
        from distnn.storage import hide_credentials  # It imports pyarrow, which --help should not wait for.

        raise click.UsageError(f"{hide_credentials(' '.join(error.format_message().split()))} {hint}") from None
    except (click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except Exception as error:
        from_spark = type(error).__module__.startswith(("pyspark", "py4j"))
        if ctx.meta.get("debug") or not (from_spark or isinstance(error, _USER_ERRORS)):
            raise
        raise click.ClickException(_summarize(error, from_spark)) from None


def _summarize(error: Exception, from_spark: bool) -> str:
    """Reduces an error to one line. Of a trace from Spark, that is the innermost cause."""
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.strerror}: {error.filename!r}" if error.filename else error.strerror
    elif from_spark or "Traceback (most recent call last)" in text:
        in_python = re.findall(r"^(?:distnn[\w.]*\.)?\w+Error: (.+)", text, re.MULTILINE)
        in_java = re.findall(r"^(?:Caused by)?: [\w.$]+: (.+)", text, re.MULTILINE)
        text = (in_python or in_java or text.strip().splitlines()[:1] or [repr(error)])[-1]
    line = "".join(character if character.isprintable() else " " for character in " ".join(text.split()))
    return line if len(line) <= _MAX_CHARACTERS else f"{line[:_MAX_CHARACTERS]}... (--debug shows the rest)"


def _sizes(_: Any, __: Any, value: str | None) -> list[int] | None:
    return None if value is None else [COUNT(size) for size in value.split(",") if size]


def _probabilities(_: Any, __: Any, value: str | None) -> list[float] | None:
    return None if value is None else sorted(set(map(_SHARE, value.split(","))))


def _finite(_: Any, __: Any, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


def _print_script(ctx: click.Context, _: Any, wanted: bool) -> None:
    if wanted:
        click.echo(Path(__file__).parents[1] / "__main__.py")
        ctx.exit()


@click.group(cls=OneLineGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="distnn")
@click.option(
    "--script", is_flag=True, callback=_print_script, expose_value=False, help="Print the file to give spark-submit."
)
def main() -> None:
    """Train neural networks on Spark, from tables, images and click logs.

    \b
      distnn train adult.csv --label income --out model
      distnn evaluate model test.csv
      distnn predict model new.csv --out scored.csv

    Data is a path or URI: a CSV, Parquet, JSON lines or libsvm file, or a folder of such parts; a folder with a
    subfolder of images for each class; or a folder of CIFAR-10 or IDX (MNIST) files.

    Spark starts on this machine, and needs Java. To use a cluster:

    \b
      spark-submit --master yarn "$(distnn --script)" train ...
    """


@main.command(short_help="Train a model on a table, on images or on a click log.")
@click.argument("data")
@click.option("--label", metavar="COLUMN", help="The column to predict, by name or number. [default: label]")
@click.option("--out", required=True, metavar="FOLDER", help="Where to save the model.")
@_OVERWRITE
@click.option("--task", type=click.Choice(["classify", "regress"]), help="[default: found from the label]")
@column_list("--features", "Use only these columns, or fields such as device.os.")
@column_list("--ignore", "Columns to leave out.")
@column_list("--categorical", "Columns of codes, such as postcodes, that are not to be read as numbers.")
@column_list("--text", "Columns of free text. [default: strings of words that seldom repeat]")
@click.option("--weight", metavar="COLUMN", help="A column with each row's weight.")
@click.option("--balanced", is_flag=True, help="Weigh the classes equally, however rare they are.")
@click.option("--threshold", type=_SHARE, help="Predict the second of two classes above this probability.")
@click.option("--loss", type=click.Choice(_LOSSES), help="What a regression minimises. [default: squaredError]")
@click.option("--quantiles", metavar="0.05,0.95", callback=_probabilities, help="Also predict these quantiles.")
@click.option("--initial-model", metavar="FOLDER", help="Tables: go on from this model, with its columns.")
@click.option("--validation", metavar="DATA", help="Data to measure after each epoch.")
@click.option("--patience", type=COUNT, help="Stop after this many epochs without a better validation loss.")
@click.option("--preset", type=click.Choice(_PRESETS), help="Tables: how much time to spend. [default: balanced]")
@click.option("--epochs", type=COUNT, help="Passes over the data. [default: from the data]")
@click.option("--batch-size", type=COUNT, help="Rows in each step. [default: from the number of rows]")
@click.option("--lr", type=click.FloatRange(min=0, min_open=True), callback=_finite, help="The learning rate.")
@click.option("--hidden", metavar="128,64", callback=_sizes, help="Tables: the sizes of the hidden layers.")
@click.option("--network", type=click.Choice(_NETWORKS), help="Images. [default: lenet5 for IDX, or else resnet20]")
@click.option("--image-size", type=click.IntRange(8, 1024), help="Images: the side in pixels. [default: the network's]")
@click.option("--augment", is_flag=True, help="Images: shift and mirror them at random.")
@click.option("--user", metavar="COLUMN", help="Click logs: the users' ids. With --item, it trains a recommender.")
@click.option("--item", metavar="COLUMN", help="Click logs: the items' ids.")
@click.option("--time", metavar="COLUMN", help="Click logs: the events' times, to predict what comes next.")
@click.option("--rating", metavar="COLUMN", help="Click logs: ratings to predict. [default: each row is a click]")
@column_list("--user-features", "Click logs: the columns that describe the user.")
@column_list("--item-features", "Click logs: the columns that describe the item.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, show_default=True, help="Fixes the randomness.")
@click.option("--replicas", type=COUNT, help="Copies of the model that share a step. [default: the cores]")
@click.option("--checkpoint-dir", metavar="FOLDER", help="Keep checkpoints here, and resume from them.")
@reads_data
def train(data: str, out: str, overwrite: bool, dialect: Dialect, **options: Any) -> None:
    """Train a model on DATA, and save it.

    \b
      distnn train adult.csv --label income --ignore id --out model
      distnn train photos/train --validation photos/test --out model
      distnn train clicks.csv --user visitor --item page --time at --out model

    In a table, every column but the label is a feature: numbers, categories, free text, dates, arrays and objects, with
    gaps or without. A label of text, booleans or up to 20 whole numbers is classified, and any other is regressed. The
    same data, --seed and --replicas give the same model.
    """
    from distnn.cli import recommender
    from distnn.cli.train import TrainOptions, train

    given = TrainOptions(**options)
    (recommender.train if given.first_of(*recommender.OPTIONS) else train)(data, out, overwrite, dialect, given)


@main.command(short_help="Measure a model on labelled data.")
@click.argument("model")
@click.argument("data")
@click.option("--label", metavar="COLUMN", help="The column of true values. [default: as in training]")
@click.option("--weight", metavar="COLUMN", help="A column with each row's weight. [default: all weigh alike]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--report", metavar="FILE", help="Also write an HTML page of curves, tables and the columns' effects.")
@click.option("--overwrite", is_flag=True, help="Replace the file at --report.")
@_EXCLUDE
@reads_data
def evaluate(model: str, data: str, as_json: bool, exclude: str | None, **options: Any) -> None:
    """Measure MODEL on DATA, which has labels.

    \b
      distnn evaluate model test.csv --report review.html

    A classifier gets accuracy, F1, log loss and, for two classes, AUC. A regressor gets RMSE, MAE and R2. Of a CIFAR-10
    or IDX folder, the test images are used. A recommender gets NDCG and recall among its 10 best items, and with
    ratings RMSE.
    """
    from distnn.cli import recommender, score

    if recommender.is_saved_at(model):
        scores = recommender.evaluate(model, data, exclude, **options)
    elif exclude:
        raise ValueError("--exclude applies only to a recommender.")
    else:
        scores = score.evaluate(model, data, **options)
    lines = (f"{name:9} {value:{'.5g' if isinstance(value, float) else ''}}" for name, value in scores.items())
    click.echo(json.dumps(scores) if as_json else "\n".join(lines))


@main.command(short_help="Add a model's predictions to data.")
@click.argument("model")
@click.argument("data")
@click.option("--out", metavar="PATH", help="Where to write. [default: show the first rows]")
@_OVERWRITE
@reads_data
def predict(model: str, data: str, out: str | None, overwrite: bool, dialect: Dialect) -> None:
    """Write DATA's rows with MODEL's predictions.

    The new columns are 'prediction' and, for a classifier, 'confidence' and a 'probability_CLASS' for each class. A
    regressor that was trained with --quantiles adds a 'quantile_P' for each. A recommender scores each row's user and
    item.

    An --out that ends in .csv, .tsv, .jsonl or .parquet is one file. Any other is a folder of parts, which suits large
    data: CSV or JSON lines if DATA is, and otherwise Parquet.
    """
    from distnn.cli import recommender, score

    (recommender.predict if recommender.is_saved_at(model) else score.predict)(model, data, out, overwrite, dialect)


@main.command(short_help="List a recommender's best items for each user.")
@click.argument("model")
@click.option("--top", type=COUNT, default=10, show_default=True, help="Items for each user.")
@click.option("--users", metavar="DATA", help="Only for the users in this table. [default: all]")
@_EXCLUDE
@click.option("--out", metavar="PATH", help="Where to write, as for predict. [default: show the first rows]")
@_OVERWRITE
@reads_data
def recommend(model: str, **options: Any) -> None:
    """Write a row for each user and each of their best items, with its 'rank' and 'score'.

    \b
      distnn recommend model --exclude clicks.csv --out best.csv
    """
    from distnn.cli import recommender

    recommender.recommend(model, **options)


@main.command(short_help="Describe a model, or show how data is read.")
@click.argument("path")
@reads_data
def inspect(path: str, dialect: Dialect) -> None:
    """Describe the model or the data at PATH.

    For a model: its label, columns, network and training history. That needs no Java. For data: its rows, and the type
    that each column is read as.
    """
    from distnn.cli.inspect import describe

    click.echo("\n".join(describe(path, dialect)))
