"""Finding a DataFrame's columns by name, and checking their types before any job starts."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.data.arrow import VECTOR_TYPE, ColumnRoles
from distnn.data.local import plain_errors
from distnn.data.readers import InputShape, input_shapes
from distnn.tabular.columns import find_columns

Names = str | Sequence[str]

_PATH = "path"  # Where Spark's binaryFile reader, and read_image_folder, put a row's file.


def select_columns(
    df: DataFrame,
    features_col: Names,
    label_col: Names | None = None,
    weight_col: str | None = None,
    input_shape: InputShape = None,
) -> tuple[ColumnRoles, list[Column]]:
    """The columns' roles, and each column once, as Arrow can carry it."""
    features, labels = _names(features_col), _names(label_col)
    if not features:
        raise ValueError("features_col must name at least one column.")
    arguments = {"features_col": features, "label_col": labels, "weight_col": _names(weight_col)}
    fields = {name: _checked_field(df, name, argument) for argument, names in arguments.items() for name in names}
    encoded = any(isinstance(fields[name].dataType, T.BinaryType) for name in features)
    paths = [field for field in df.schema if field.name == _PATH]
    origin = _PATH if encoded and len(paths) == 1 and isinstance(paths[0].dataType, T.StringType) else None
    if origin:
        fields[origin] = paths[0]
    with plain_errors():
        roles = ColumnRoles(features, input_shapes(input_shape, len(features)), labels, weight_col, origin)
    return roles, [plain_column(fields[name]).alias(f"column{index}") for index, name in enumerate(roles.names)]


def quoted(name: str) -> Column:
    """The column with this very name, dots and backticks included."""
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
    """Spark's vector, or the struct that it unwraps to."""
    if isinstance(kind, T.StructType):
        return kind.names == [field.name for field in VECTOR_TYPE]
    return isinstance(kind, T.UserDefinedType) and type(kind).__name__ == "VectorUDT"


def plain_column(field: T.StructField) -> Column:
    column = quoted(field.name)
    return F.unwrap_udt(column) if isinstance(field.dataType, T.UserDefinedType) else column
