"""Saves and loads the ML stages through Spark, in MLlib's layout."""

from __future__ import annotations

import json
import logging
import re
import uuid
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.ml.param import Params
from pyspark.ml.util import DefaultParamsReader, MLReader, MLWriter
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema

from distnn import storage
from distnn.formats.envelope import loading
from distnn.spark.results import HadoopStore, Result, escape_pattern, saving, spark_path
from distnn.spark.shipping import is_connect
from distnn.tabular.stage_format import FOLDER, SCHEMA, Part

logger = logging.getLogger("distnn")

_METADATA = "metadata"
NOTE = "command.json"  # `distnn train` saves this file beside a stage.
STAGE = Result("a saved stage", f"/{FOLDER}/", (f"/{FOLDER}", f"/{_METADATA}"), (f"/{NOTE}",))
USERS = "users"  # A recommender's folder also has this table, of its users' factors.


class StageWriter(MLWriter):
    """Saves a stage. The constructor serialises it, so a stage that cannot be saved fails before any overwriting."""

    def __init__(
        self, stage: Params, parts: list[Part], excluded: tuple[str, ...] = (), users: DataFrame | None = None
    ) -> None:
        super().__init__()
        self._parts, self._users = parts, users
        self._result = STAGE if users is None else with_users(STAGE)
        params, defaults = (
            {param.name: value for param, value in values.items() if param.name not in excluded}
            for values in (stage._paramMap, stage._defaultParamMap)
        )
        try:
            json.dumps(params)
        except TypeError as error:
            raise TypeError(f"Cannot save trainerOptions ({error}). Call setTrainerOptions(None) first.") from None
        # The class is saved under its public name, so that its source file is free to move.
        module = "distnn.spark" if type(stage).__module__.startswith("distnn.") else type(stage).__module__
        name = f"{module}.{type(stage).__name__}"
        self._metadata = {"class": name, "uid": stage.uid, "paramMap": params, "defaultParamMap": defaults}

    def save(self, path: storage.Location) -> None:
        path, spark = _for_spark(path), self.sparkSession
        advice = None if self.shouldOverwrite else "To replace it, use write().overwrite().save(path)."
        if is_connect(spark):
            return self._save_over_connect(path, advice)
        files = HadoopStore(spark, path)
        with saving(files.qualified(path), self._result, advice, lambda: spark) as draft:
            if files.mode(_within(path, FOLDER)):
                self._check_holds_a_stage(path)
            self.write_folder(draft)

    def write_folder(self, location: str) -> None:
        """Writes the stage to a folder that does not exist yet. Without a scheme, that is local."""
        self._write(spark_path(location), "error")

    def _write(self, path: str, mode: str) -> None:
        spark = self.sparkSession
        if self._users is not None:
            self._users.write.parquet(_within(path, USERS), mode, compression="snappy")
        parts = spark.createDataFrame(self._parts, from_arrow_schema(SCHEMA))
        parts.write.parquet(_within(path, FOLDER), mode, compression="snappy")
        metadata = json.dumps({**self._metadata, "sparkVersion": spark.version})
        spark.createDataFrame([(metadata,)], "value string").coalesce(1).write.mode(mode).text(_within(path, _METADATA))

    def _check_holds_a_stage(self, path: str) -> None:
        """Recognises a stage by its table's columns, as MLlib's own models have the same two folders."""
        refusal = FileExistsError(f"{path!r} holds other data than {STAGE.noun}. Save under a new name.")
        try:
            columns = self.sparkSession.read.parquet(escape_pattern(_within(path, FOLDER))).columns
        except Exception as error:  # Spark's type for an unreadable table differs by version and by kind of session.
            raise refusal from error
        if columns != SCHEMA.names:
            raise refusal

    def _save_over_connect(self, path: str, advice: str | None) -> None:
        """Keeps a spare copy while it rewrites the stage's folders, as a client cannot move files."""
        if not (names := self._list_over_connect(path)):
            return self._write(path, "append")
        self._result._replace(files=()).check(
            path, advice, [*names, *{name.rpartition("/")[0] + "/" for name in names}]
        )
        self._check_holds_a_stage(path)
        spare = f"{path}.{uuid.uuid4().hex[:8]}{storage.PARTIAL_SUFFIX}"
        try:
            self._write(spare, "error")
        except BaseException:
            self._delete_over_connect(spare)
            raise
        if self._users is not None:  # They may have been read from the very table that is to be replaced.
            self._users = _read_users(self.sparkSession, spare)
        try:
            self._empty(_within(path, _METADATA))  # Otherwise the new network could load with the old Params.
            self._write(path, "overwrite")
        except BaseException:
            logger.warning("The save to '%s' was cut short, and is tried once more. A whole copy is '%s'.", path, spare)
            self._write(path, "overwrite")
            self._delete_over_connect(spare)
            raise
        self._delete_over_connect(spare)

    def _list_over_connect(self, path: str) -> list[str]:
        """Lists the files that Spark's readers see, each with the folder that it is in."""
        reader = self.sparkSession.read.format("binaryFile").option("recursiveFileLookup", True)
        try:
            files = reader.load(escape_pattern(path)).inputFiles()
        except AnalysisException as error:
            if "PATH_NOT_FOUND" not in str(error):
                raise
            return []
        return sorted("/{}/{}".format(*unquote(file).split("/")[-2:]) for file in files)

    def _empty(self, path: str) -> None:
        self.sparkSession.createDataFrame([], "value string").write.mode("overwrite").text(path)

    def _delete_over_connect(self, path: str) -> None:
        try:
            from pyspark.ml.connect.readwrite import RemoteMLWriter

            RemoteMLWriter.handleOverwrite(path, True)
        except Exception:  # Before Spark 4 a client cannot delete a folder.
            self._empty(path)


class StageReader(MLReader):
    """`make` gets the stage's parts and, with `has_users`, that table."""

    def __init__(self, kind: type, make: Callable[..., Any], has_users: bool = False) -> None:
        super().__init__()
        self._kind, self._make, self._has_users = kind, make, has_users

    def load(self, path: storage.Location) -> Any:
        path, spark = _for_spark(path), self.sparkSession
        with loading(path):
            metadata = json.loads(spark.read.text(_within(path, _METADATA)).collect()[0][0])
            found = metadata["class"].rpartition(".")[2]
            if found != self._kind.__name__:
                raise ValueError(f"it is a {found}, not a {self._kind.__name__}. Use {found}.load")
            rows = spark.read.schema(from_arrow_schema(SCHEMA)).parquet(_within(path, FOLDER)).collect()
            parts = [(name, part, bytes(content)) for name, part, content in rows]
            stage = self._make(parts, _read_users(spark, path)) if self._has_users else self._make(parts)
        DefaultParamsReader.getAndSetParams(stage._resetUid(metadata["uid"]), metadata)
        return stage


def with_users(result: Result) -> Result:
    return result._replace(tables=(*result.tables, f"/{USERS}"))


def _read_users(spark: Any, path: str) -> DataFrame:
    return spark.read.parquet(_within(path, USERS))


def _for_spark(path: storage.Location) -> str:
    """Removes a URI's credentials and options, which Spark would repeat in its errors, log and folder names."""
    path = str(path).removesuffix("/")
    if not storage.is_uri(path) or re.fullmatch(r"file:///[^?]*(\?(?![\w.-]+=)[^?]*)*", path):  # It has no options.
        return path
    return storage.without_credentials(path).partition("?")[0].removesuffix("/")


def _within(path: str, name: str) -> str:
    """Joins a path for Spark, to which a question mark is part of it. `storage.join` would read options there."""
    return f"{path}/{name}"
