"""Describes a model or a data set, for `distnn inspect`."""

from collections.abc import Iterator, Mapping

from pyspark.sql import functions as F

from distnn import load, storage
from distnn.cli import images, recommender
from distnn.cli.columns import with_types
from distnn.cli.options import Dialect, start_spark
from distnn.cli.read import Source, find_source, read_table
from distnn.interop import load_recommender, load_stage
from distnn.nn import Module
from distnn.tabular.columns import listed, shown
from distnn.train.history import Record

_SHOWN_EPOCHS = 10


def describe(path: str, dialect: Dialect) -> Iterator[str]:
    if path.endswith(".safetensors"):
        return _network(load(path))
    metadata = storage.list_files(storage.join(path, "metadata"))  # An Iceberg table has that folder too.
    if any(name.startswith("part-") for name in metadata) and not dialect.format:
        return _recommender(path) if recommender.is_saved_at(path) else _stage(path)
    source = find_source(path, dialect.format)
    return _table(source, dialect) if source.is_table else _images(source)


def _network(network: Module) -> Iterator[str]:
    yield f"Network, with {sum(parameter.forward.size for parameter in network.parameters()):,} weights:"
    yield from (f"  {line}" for line in repr(network).splitlines())


def _stage(path: str) -> Iterator[str]:
    stage = load_stage(path)
    if stage.labels is None:
        yield f"Regresses {stage.label_col!r}."
    else:
        yield f"Classifies {stage.label_col!r} into {listed(stage.labels)}."
    yield "Features:"
    yield from _aligned(stage.describe())
    yield from _network(stage.network)
    yield from _history(stage.history)


def _recommender(path: str) -> Iterator[str]:
    model = load_recommender(path)
    (items, rank), feedback = model.item_factors.shape, "clicks" if model.scoring.spread is None else "ratings"
    yield f"Recommends among {items:,} items with {rank} factors, from {feedback}{' in order' * model.network.ordered}."
    for title, encoder in ("User features:", model.user_encoder), ("Item features:", model.item_encoder):
        if encoder:
            yield title
            yield from _aligned(encoder.describe())
    yield from _network(model.network)
    yield from _history(model.history)


def _history(epochs: list[Record]) -> Iterator[str]:
    yield f"Trained for {len(epochs)} epochs:"
    yield from _aligned({f"epoch {record['epoch']}": _scores(record) for record in epochs[-_SHOWN_EPOCHS:]})


def _scores(record: Record) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in record.items() if name.startswith(("loss", "val_")))


def _table(source: Source, dialect: Dialect) -> Iterator[str]:
    """Describes each column. One that cannot be read shows its error, and does not hide the others."""
    table = read_table(start_spark(), source, dialect)
    problems: dict[str, str] = {}
    typed = with_types(table, dict.fromkeys(table.columns), problems)
    frame = typed.frame.select(*typed.columns.values())
    [(rows, *filled)] = frame.agg(F.count("*"), *map(F.count, frame.columns)).collect()
    examples = frame.select(*(F.col(column).cast("string") for column in frame.columns)).head(100)
    yield f"{rows:,} rows of {source.format}, with {len(table.columns)} columns:"
    lines = {}
    for index, (name, field) in enumerate(zip(table.columns, frame.schema)):
        example = next((f", such as {shown(row[index])}" for row in examples if row[index] is not None), "")
        gaps = f"; {rows - filled[index]:,} missing" if filled[index] < rows else ""
        lines[name] = problems.get(name) or f"{field.dataType.simpleString()}{example}{gaps}"
    yield from _aligned(lines)


def _images(source: Source) -> Iterator[str]:
    frame = images.read_images(start_spark(), source, training=True)
    if "label" not in frame.columns:
        yield f"{frame.count():,} images, with no classes."
        return
    counts: dict[object, int] = dict(sorted(frame.groupBy("label").count().collect()))
    yield f"{sum(counts.values()):,} images to train on, in {len(counts)} classes:"
    yield from _aligned({str(label): f"{count:,}" for label, count in counts.items()})


def _aligned(lines: Mapping[str, str]) -> Iterator[str]:
    names = [name if name.isprintable() else repr(name) for name in lines]
    width = max(map(len, names), default=0)
    return (f"  {name:{width}}  {text}" for name, text in zip(names, lines.values()))
