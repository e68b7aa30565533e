"""Saving and loading the ML stages through Spark, in MLlib's layout."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from pyspark.ml.util import DefaultParamsReader, MLReader, MLWriter
from pyspark.sql.pandas.types import from_arrow_schema

from distnn import storage
from distnn.interop.stage_format import FOLDER, SCHEMA, Part, loading
from distnn.spark.shipping import is_connect

_METADATA = "metadata"


class StageWriter(MLWriter):
    """All that can fail in a stage itself does so when this is made, before anything is overwritten."""

    def __init__(self, stage: Any, parts: list[Part], aside: tuple[str, ...] = ()) -> None:
        super().__init__()
        self._parts = parts
        params, defaults = (
            {param.name: value for param, value in values.items() if param.name not in aside}
            for values in (stage._paramMap, stage._defaultParamMap)
        )
        try:
            json.dumps(params)
        except TypeError as error:
            raise TypeError(f"Cannot save trainerOptions ({error}). Call setTrainerOptions(None) first.") from None
        # Under its public name, so that the class's source file is free to move.
        module = "distnn.spark" if type(stage).__module__.startswith("distnn.") else type(stage).__module__
        name = f"{module}.{type(stage).__name__}"
        self._metadata = {"class": name, "uid": stage.uid, "paramMap": params, "defaultParamMap": defaults}

    def save(self, path: storage.Location) -> None:
        path, spark = str(path), self.sparkSession
        mode = "overwrite" if self.shouldOverwrite else "errorifexists"
        if not is_connect(spark):  # As MLlib does: refuse whatever is there, or delete it.
            files = spark._jvm.org.apache.spark.ml.util.FileSystemOverwrite()  # type: ignore[union-attr]
            try:
                files.handleOverwrite(path, self.shouldOverwrite, spark._jsparkSession)
            except Exception as error:
                if "already exists" not in str(error):
                    raise
                raise FileExistsError(
                    f"'{storage.without_credentials(path)}' exists. To replace it, use write().overwrite().save(path)."
                ) from None
        parts = spark.createDataFrame(self._parts, from_arrow_schema(SCHEMA))
        parts.write.parquet(_within(path, FOLDER), mode, compression="snappy")
        metadata = json.dumps({**self._metadata, "sparkVersion": spark.version})
        spark.createDataFrame([(metadata,)], "value string").coalesce(1).write.mode(mode).text(_within(path, _METADATA))


class StageReader(MLReader):
    def __init__(self, kind: type, make: Callable[[list[Part]], Any]) -> None:
        super().__init__()
        self._kind, self._make = kind, make

    def load(self, path: storage.Location) -> Any:
        path, spark = str(path), self.sparkSession
        with loading(path):
            metadata = json.loads(spark.read.text(_within(path, _METADATA)).collect()[0][0])
            found = metadata["class"].rpartition(".")[2]
            if found != self._kind.__name__:
                raise ValueError(f"it is a {found}, not a {self._kind.__name__}. Use {found}.load")
            rows = spark.read.schema(from_arrow_schema(SCHEMA)).parquet(_within(path, FOLDER)).collect()
            stage = self._make([(name, part, bytes(content)) for name, part, content in rows])
        DefaultParamsReader.getAndSetParams(stage._resetUid(metadata["uid"]), metadata)
        return stage


def _within(path: str, name: str) -> str:
    """To Spark, a question mark is a part of the path. `storage.join` would take it for the start of options."""
    return f"{path.removesuffix('/')}/{name}"
