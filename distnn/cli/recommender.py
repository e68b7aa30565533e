"""Trains a recommender on a click log, and applies a saved one, for the commands."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import click
from pyspark.ml.evaluation import RankingEvaluator
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn import storage
from distnn.cli import columns, names, output
from distnn.cli.columns import Typed, family_of
from distnn.cli.options import Dialect, cached, naming_options, start_spark
from distnn.cli.read import Table, find_source, read_table, spark_pattern
from distnn.cli.saved import family_for, whole_encodings
from distnn.cli.train import TrainOptions
from distnn.interop import load_recommender
from distnn.spark import NeuralRecommender, NeuralRecommenderModel
from distnn.spark.columns import quoted
from distnn.spark.ml.persistence import USERS, with_users
from distnn.spark.ml.recommender.factors import spark_type
from distnn.tabular.columns import listed

logger = logging.getLogger("distnn")

OPTIONS = ("user", "item", "time", "rating", "user_features", "item_features")

_SHARED_OPTIONS = ("categorical", "text", "epochs", "batch_size", "lr", "seed", "replicas", "checkpoint_dir")
_RANKED = 10


def is_saved_at(folder: str) -> bool:
    return storage.is_folder(storage.join(folder, USERS))


def train(path: str, out: str, overwrite: bool, dialect: Dialect, options: TrainOptions) -> None:
    if not (options.user and options.item):
        raise ValueError(f"{options.first_of(*OPTIONS)} is for a click log, which needs both --user and --item.")
    if unfit := options.first_of(
        *(each.name for each in fields(options) if each.name not in OPTIONS + _SHARED_OPTIONS)
    ):
        raise ValueError(f"{unfit} does not apply to a click log.")
    with output.writing(out, overwrite, with_users(output.MODEL), [path, options.checkpoint_dir]) as draft:
        given = {role: name for role in OPTIONS[:4] if (name := getattr(options, role))}
        table = _read(path, dialect, given.values())
        table = table.with_fields([*given.values(), *options.user_features, *options.item_features])
        roles = {role: table.find(name) for role, name in given.items()}
        if len(set(roles.values())) < len(roles):
            raise ValueError(f"{', '.join(f'--{role}' for role in roles)} each need a column of their own.")
        lists = {"userFeaturesCols": options.user_features, "itemFeaturesCols": options.item_features}
        lists |= {"categoricalCols": options.categorical, "textCols": options.text}
        found = {param: list(dict.fromkeys(map(table.find, own))) for param, own in lists.items()}
        ids = roles["user"], roles["item"]
        strings = {
            name for name, column in table.columns.items() if table.frame.schema[column].dataType == T.StringType()
        }
        as_written = strings.intersection([*ids, *found["categoricalCols"], *found["textCols"]])
        used = [*roles.values(), *found["userFeaturesCols"], *found["itemFeaturesCols"]]
        wanted = {name: "text" if name in as_written else None for name in used}
        wanted |= {name: "number" for role, name in roles.items() if role == "rating"}
        if table.source.format == "parquet" and roles.get("time") in strings:
            wanted[roles["time"]] = "date"
        typed = _with_ids(columns.with_types(table, wanted), table, dict.fromkeys(ids))
        params: dict[str, Any] = {f"{role}Col": name for role, name in roles.items()}
        params |= found | options.training_params()
        try:
            model = NeuralRecommender(**params).fit(cached(typed.select(wanted)))
        except (ValueError, TypeError) as error:
            raise ValueError(naming_options(str(error))) from error
        logger.info(
            "Learned %s users and %s items.", f"{model.userFactors.count():,}", f"{len(model.stage.item_ids):,}"
        )
        output.save_model(
            model, output.Note(list(table.columns), list(dialect.missing), list(typed.decimal_marks)), draft
        )
    click.echo(f"Saved the model to {storage.without_credentials(out)}")


def predict(folder: str, data: str, out: str | None, overwrite: bool, dialect: Dialect) -> None:
    def scored() -> tuple[DataFrame, list[str]]:
        saved = _SavedRecommender(folder, dialect)
        rows, own = saved.rows(data, "user", "item")
        if "prediction" in map(str.lower, own):
            raise ValueError("The data already has the column 'prediction'. Remove or rename it.")
        scores = F.nanvl("_prediction", F.lit(None).cast("float"))
        return saved.model.transform(rows).select(*own.values(), scores), [*own, "prediction"]

    output.deliver(scored, out, overwrite, find_source(data, dialect.format).format, [folder, data])


def recommend(
    folder: str, top: int, users: str | None, exclude: str | None, out: str | None, overwrite: bool, dialect: Dialect
) -> None:
    def ranked() -> tuple[DataFrame, list[str]]:
        saved = _SavedRecommender(folder, dialect)
        model, barred = saved.model, saved.pairs(exclude)
        ids = model.getUserCol(), model.getItemCol()
        if users:
            lists = model.recommendForUserSubset(saved.rows(users, "user")[0], top, barred)
        else:
            lists = model.recommendForAllUsers(top, barred)
        entries = lists.toDF("user", "best").select("user", F.posexplode("best").alias("place", "entry"))
        rows = entries.select("user", F.col("place") + 1, "entry.*")
        return rows, [ids[0], "rank" + "_" * ("rank" in ids), ids[1], "score" + "_" * ("score" in ids)]

    output.deliver(ranked, out, overwrite, "parquet", [folder, users, exclude])


def evaluate(folder: str, data: str, exclude: str | None, dialect: Dialect, **options: Any) -> dict[str, Any]:
    """Measures the users that the model can recommend for, and with ratings the pairs that it can score."""
    if unfit := [name for name, value in options.items() if value]:
        raise ValueError(f"--{unfit[0]} does not apply to a recommender.")
    saved = _SavedRecommender(folder, dialect)
    model, has_ratings = saved.model, saved.model.stage.scoring.spread is not None
    rows = cached(saved.rows(data, "user", "item", *["rating"] * has_ratings)[0])
    pairs = rows.select(quoted(model.getUserCol()).alias("user"), quoted(model.getItemCol()).alias("item")).dropna()
    lists = model.recommendForUserSubset(rows, _RANKED, saved.pairs(exclude))
    lists = lists.toDF("user", "best").select("user", F.col("best")[model.getItemCol()].alias("best"))
    lists = lists.join(pairs.groupBy("user").agg(F.collect_set("item").alias("own")), "user")
    # The evaluator takes only numbers, so an item becomes its place among the user's own, or a number of none.
    places = F.transform("best", lambda item, at: F.coalesce(F.nullif(F.array_position("own", item), F.lit(0)), -at))
    numbered = (
        places.cast("array<double>").alias("prediction"),
        F.sequence(F.lit(1), F.size("own")).cast("array<double>").alias("label"),
    )
    lists = cached(lists.select(*numbered))
    if not (count := lists.count()):
        raise ValueError(f"The model knows none of the users in {storage.without_credentials(data)!r}.")
    scores: dict[str, Any] = {"users": count}
    for name in "ndcg", "recall":
        scores[f"{name}@{_RANKED}"] = RankingEvaluator(metricName=f"{name}AtK", k=_RANKED).evaluate(lists)  # type: ignore[arg-type]
    if has_ratings:
        errors = F.nanvl(F.col("_prediction") - quoted(model.getRatingCol()), F.lit(None))
        [[scores["rmse"]]] = model.transform(rows).select(F.sqrt(F.avg(errors**2))).collect()
    return scores


class _SavedRecommender:
    """Loads a model, and reads data in the way that its log was read."""

    def __init__(self, folder: str, dialect: Dialect) -> None:
        load_recommender(folder)  # It names what is wrong with a folder before Spark starts.
        start_spark()
        self.model = NeuralRecommenderModel.load(spark_pattern(folder)).setPredictionCol("_prediction")
        self._note = output.load_note(folder)
        self._dialect = self._note.applied_to(dialect)

    def pairs(self, path: str | None) -> DataFrame | None:
        return self.rows(path, "user", "item", features=False)[0] if path else None

    def rows(self, path: str, *roles: str, features: bool = True) -> tuple[DataFrame, dict[str, str]]:
        """Returns the columns of these roles and any features, after the data's own, which the dict names."""
        model, note = self.model, self._note
        kinds = {"user": model.userFactors.schema["id"].dataType, "item": spark_type(model.stage.item_ids)}
        ids = {model._value(f"{role}Col"): kinds[role] for role in roles if role in kinds}
        # A number that is read from text is a float, which would round a long id.
        wanted = {name: "text" if family_of(kind) == "number" else family_of(kind) for name, kind in ids.items()}
        wanted |= {model.getRatingCol(): "number"} if "rating" in roles else {}
        table = _read(path, self._dialect, wanted)
        orders = [note.columns, list(wanted)] if note.columns else []
        present = note.columns if len(note.columns) == len(table.columns) and not table.has_names else table.columns
        for role in kinds.keys() & roles if features else ():
            own = model._value(f"{role}FeaturesCols")
            if any(names.matches(name, list(present)) or name.partition(".")[0] in present for name in own):
                encodings = whole_encodings(own, getattr(model.stage, f"{role}_encoder"))
                wanted = {name: family_for(encodings.get(name)) for name in own} | wanted
        table, typed = columns.as_in_training(table, wanted, orders, None)
        typed = _with_ids(typed, table, ids)
        inputs = (F.col(typed.columns[name]).alias(name) for name in wanted)
        return typed.frame.select("*", *inputs), table.columns | table.exact


def _read(path: str, dialect: Dialect, expected: Iterable[str]) -> Table:
    source = find_source(path, dialect.format)
    if not source.is_table or source.format == "libsvm":
        raise ValueError(f"{source.place} is not a table with the columns {listed(list(expected))}.")
    return read_table(start_spark(), source, dialect, list(expected))


def _with_ids(typed: Typed, table: Table, kinds: Mapping[str, T.DataType | None]) -> Typed:
    """Gives ids that were read as text their types, exactly. One that does not fit its type is no known id.

    In CSV, 7.0 is the id 7, as programs write whole numbers so when their column has a gap.
    """
    added, found = {}, dict(typed.columns)
    for name, kind in kinds.items():
        if typed.frame.schema[column := found[name]].dataType == T.StringType():
            text = f"regexp_replace({column}, '^(-?[0-9]+)[.,]0$', '$1')" if table.source.format == "csv" else column
            found[name] = f"{column}i"
            added[found[name]] = F.expr(f"try_cast({text} AS {kind.simpleString() if kind else 'string'})")
    return typed._replace(frame=typed.frame.withColumns(added), columns=found) if added else typed
