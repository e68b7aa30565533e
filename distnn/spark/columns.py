"""Finds a DataFrame's columns by name, and checks their types before any job starts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.data.arrow import VECTOR_TYPE, ColumnRoles, Columns, features_of
from distnn.data.columns import plain_errors
from distnn.data.readers import InputShape
from distnn.data.summary import Packed
from distnn.tabular.columns import find_columns

Names = str | Sequence[str]

_PATH = "path"  # Where Spark's binaryFile reader, and read_image_folder, put a row's file.


@dataclass(frozen=True)
class Selection:
    """Holds the arguments by which a user says how to read the rows."""

    features_col: Names = "features"
    label_col: Names | None = "label"
    weight_col: str | None = None
    input_shape: InputShape = None

    def roles_in(self, df: DataFrame) -> ColumnRoles:
        """Finds the columns in `df`, and checks their types."""
        features, labels = _names(self.features_col), _names(self.label_col)
        if not features:
            raise ValueError("features_col must name at least one column.")
        origin = origin_of(df, features)
        for argument, names in ("label_col", labels), ("weight_col", _names(self.weight_col)):
            for name in names:
                _checked_field(df, name, argument)
        with plain_errors():
            return ColumnRoles(features_of(features, self.input_shape, origin), labels, self.weight_col)


@dataclass(frozen=True)
class EncodedFrame:
    """A DataFrame with its encoder, which a fit takes in place of features and labels.

    In each task, `encode(batches, source)` packs batches of the columns `names`. `source` names the rows for errors.
    """

    df: DataFrame
    names: Sequence[str]
    encode: Callable[[Iterable[Columns], str], Iterable[Packed]]


def origin_of(df: DataFrame, features: Sequence[str]) -> str | None:
    """Checks the features' types. If one holds the bytes of files, it returns the column with the files' paths."""
    kinds = [_checked_field(df, name, "features_col").dataType for name in features]
    paths = [field.dataType for field in df.schema if field.name == _PATH]
    return _PATH if T.BinaryType() in kinds and len(paths) == 1 and isinstance(paths[0], T.StringType) else None


def columns_of(df: DataFrame, names: Sequence[str], argument: str = "featuresCol") -> list[Column]:
    """Returns the columns in types that Arrow can carry. They are renamed, as mapInArrow fails on dots and repeats."""
    return [plain_column(find_field(df, name, argument)).alias(f"column{index}") for index, name in enumerate(names)]


def quoted(name: str) -> Column:
    """Returns the column with exactly this name, dots and backticks included."""
    return F.col("`" + name.replace("`", "``") + "`")


def _names(given: Names | None) -> tuple[str, ...]:
    names = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"Columns are given by name, not as {type(name).__name__}. Add one with withColumn first.")
    return names


def find_field(df: DataFrame, name: str, argument: str) -> T.StructField:
    found = [df.schema[place] for place in find_columns(name, df.schema.names)]
    if not found:
        raise ValueError(f"The DataFrame has no column '{name}'. Set {argument} to one of {df.columns}.")
    if len(found) > 1:
        raise ValueError(f"The DataFrame has {len(found)} columns named '{name}'. Drop or rename all but one.")
    return found[0]


def _checked_field(df: DataFrame, name: str, argument: str) -> T.StructField:
    field = find_field(df, name, argument)
    kind = element = field.dataType
    while isinstance(element, T.ArrayType):
        element = element.elementType
    if not (isinstance(element, T.NumericType | T.BooleanType) or isinstance(kind, T.BinaryType) or is_vector(kind)):
        fix = "Number its values with StringIndexer" if isinstance(kind, T.StringType) else "Cast or encode it"
        raise TypeError(
            f"Column '{name}' has the type {kind.simpleString()}, but {argument} takes numbers, arrays of numbers, "
            f"vectors or binary. {fix} first."
        )
    return field


def is_vector(kind: T.DataType) -> bool:
    """Says whether the type is Spark's vector, or the struct that it unwraps to."""
    if isinstance(kind, T.StructType):
        return kind.names == [field.name for field in VECTOR_TYPE]
    return isinstance(kind, T.UserDefinedType) and type(kind).__name__ == "VectorUDT"


def plain_column(field: T.StructField) -> Column:
    column = quoted(field.name)
    return F.unwrap_udt(column) if isinstance(field.dataType, T.UserDefinedType) else column
