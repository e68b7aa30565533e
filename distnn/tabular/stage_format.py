"""Writes and reads a saved stage's contents: a versioned JSON description, its checksum, and a model file.

They are the rows (name, part, content) of a Parquet table in the stage's folder `data`. So Spark writes and reads them
wherever it keeps its own models, and pyarrow reads them without Spark.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distnn import storage
from distnn.data.arrow import features_of
from distnn.data.batch import Transform
from distnn.formats import model_file
from distnn.formats.description import STOCK_TRANSFORMS, describe_transform, make_kind
from distnn.formats.envelope import Format, loading, truncated
from distnn.nn.module import Module
from distnn.pytorch.module import TorchModule
from distnn.tabular.bags import Bag, Entries, Text
from distnn.tabular.encodings import Category, Number, Scale, Time, Vector, WideVector, digests
from distnn.tabular.explain import Explainer
from distnn.tabular.model import Encoder, FittedStage, PlainColumns, Processing, TableEncoder, processing_of
from distnn.tabular.targets import Classes, Quantity, Several, Target

Part = tuple[str, int, bytes]

FORMAT = Format("saved stage", version=3, description_key="stage.json", checksum_key="stage.xxh3")
FOLDER = "data"
SCHEMA = pa.schema([("name", pa.string()), ("part", pa.int32()), ("content", pa.binary())])

_NETWORK = "network.safetensors"
_PART_BYTES = 4 << 20
_ENCODINGS = {kind.__name__: kind for kind in (Number, Time, Category, Vector, WideVector, Bag, Entries, Text)}
_TARGETS = {kind.__name__: kind for kind in (Classes, Quantity)}


def load_stage(path: storage.Location) -> FittedStage:
    """Returns the fitted `NeuralClassifier` or `NeuralRegressor` that was saved at `path`, without Spark or Java.

    As for `distnn.load`, your own `Module` classes must be imported first.
    """
    parts = read_parts(path)
    with loading(path):
        return stage_from(*unpack(parts))


def read_parts(path: storage.Location) -> list[Part]:
    """Reads the rows of a saved stage's table without Spark."""
    folder, parts = storage.join(path, FOLDER), []
    if not storage.is_folder(path) and not storage.is_file(path):
        raise FileNotFoundError(f"There is no saved stage at '{storage.without_credentials(path)}'.")
    with loading(path):
        if not storage.is_folder(folder):
            raise ValueError(
                f"it has no folder '{FOLDER}'. Give the folder of one fitted stage, such as stages/0_* in a saved "
                "Pipeline or bestModel in a CrossValidator. A model file is read by distnn.load"
            )
        for name in storage.list_files(folder):
            if name.endswith(".parquet") and name[0] not in "._":
                parts += _parts_in(storage.read_bytes(storage.join(folder, name)))
    return parts


def save_stage(stage: FittedStage, path: storage.Location) -> None:
    """Writes what `load_stage` reads, without Spark's metadata."""
    table = pa.table(list(map(list, zip(*parts_of(stage)))), schema=SCHEMA)
    with storage.write_atomically(storage.join(storage.join(path, FOLDER), "part-0.parquet")) as file:
        pq.write_table(table, file)


def pack(description: dict[str, Any], network: Module | None) -> list[Part]:
    """Returns the rows of the table, with each file split into parts of a few megabytes."""
    text, checksum = FORMAT.seal(description, {})  # The network's model file has its own checksum.
    files = {FORMAT.description_key: text.encode(), FORMAT.checksum_key: bytes.fromhex(checksum)}
    if isinstance(network, TorchModule):
        raise TypeError(
            "Cannot save a stage that holds a TorchModule, whose network is code. Save the weights with "
            "distnn.save(model.network, path), load them with distnn.load(path, module=...), and score with "
            "SparkTrainer.predict. A classifier's outputs are in the order of model.labels."
        )
    if network is not None:
        files[_NETWORK] = model_file.to_bytes(network)
    return [part for name, content in files.items() for part in split_file(name, content)]


def split_file(name: str, content: bytes) -> list[Part]:
    starts = range(0, len(content), _PART_BYTES)
    return [(name, part, content[start : start + _PART_BYTES]) for part, start in enumerate(starts)]


def joined_file(name: str, parts: Iterable[Part]) -> bytes:
    """Returns no bytes for a file that is not there."""
    return b"".join(content for _, _, content in sorted(part for part in parts if part[0] == name))


def unpack(parts: Sequence[Part]) -> tuple[dict[str, Any], Any]:
    """Returns the description, and the network or None. Call it inside `loading`."""
    text, checksum, network = (
        joined_file(name, parts) for name in (FORMAT.description_key, FORMAT.checksum_key, _NETWORK)
    )
    if not text:
        raise ValueError("it is not one of distnn's stages, or was not saved to the end")
    description = FORMAT.unseal(text.decode(errors="replace"), checksum.hex(), {})
    if description["version"] == 1:
        _migrate_categories(description.get("encoder", {}).get("encodings", []))
    return description, model_file.from_file(io.BytesIO(network)) if network else None


def _migrate_categories(encodings: list[dict[str, Any]]) -> None:
    """Converts version 1's categories, which listed the rare values after those with an embedding."""
    for each in encodings:
        if each["kind"] == "Category":
            values, learned = each["values"], each.pop("learned")
            each |= {"values": values[:learned], "rare": digests(values[learned:]) if each.pop("complete") else None}


def parts_of(stage: FittedStage, **more: Any) -> list[Part]:
    """Returns the rows for a fitted stage. `more` is added to its description."""
    processing = processing_of(stage)
    description = {
        "features": stage.features,
        "history": stage.history,
        "encoder": describe_encoder(processing.encoder),
        "target": _describe_target(processing.target),
        "output_cols": processing.output_cols,
        "handle_invalid": processing.handle_invalid,
        "explainer": processing.explainer and asdict(processing.explainer),
    }
    return pack(description | more, stage.network)


def stage_from(saved: dict[str, Any], network: Module | None) -> FittedStage:
    if "recommender" in saved:
        raise ValueError("it is a recommender. Open it with load_recommender, or NeuralRecommenderModel.load")
    if "encoder" not in saved:
        raise ValueError("it is an estimator. Save the model that its `fit` returns")
    if network is None:
        raise ValueError("it is damaged (its network is missing)")
    encoder, target = rebuild_encoder(saved["encoder"]), _rebuild_target(saved["target"])
    explainer = Explainer(**saved["explainer"]) if saved.get("explainer") else None
    processing = Processing(encoder, target, saved["output_cols"], saved["handle_invalid"], explainer)
    return FittedStage(network, saved["features"], saved["history"], processing)


def describe_transforms(transforms: Sequence[Transform]) -> list[dict[str, Any]]:
    for transform in transforms:
        if type(transform) not in STOCK_TRANSFORMS.values():
            raise TypeError(
                f"Cannot save the transform {transform!r}: a saved stage holds no code, so only the stock ones "
                f"({', '.join(STOCK_TRANSFORMS)}). Make it a layer of the model, or apply it to the DataFrame first."
            )
    return list(map(describe_transform, transforms))


def rebuild_transforms(described: list[dict[str, Any]]) -> list[Transform]:
    return [make_kind(STOCK_TRANSFORMS, each) for each in described]


def describe_encoder(encoder: Encoder) -> dict[str, Any]:
    if isinstance(encoder, TableEncoder):
        return {"encodings": list(map(_with_kind, encoder.encodings))}
    return {"names": encoder.names, "shapes": encoder.shapes, "transforms": describe_transforms(encoder.transforms)}


def rebuild_encoder(saved: dict[str, Any]) -> Encoder:
    if "encodings" in saved:
        encodings = [each | {"scales": [Scale(**scale) for scale in each["scales"]]} for each in saved["encodings"]]
        return TableEncoder([make_kind(_ENCODINGS, each) for each in encodings])
    return PlainColumns(features_of(saved["names"], saved["shapes"]), rebuild_transforms(saved["transforms"]))


def _describe_target(target: Target) -> Any:
    return list(map(_with_kind, target.targets)) if isinstance(target, Several) else _with_kind(target)


def _rebuild_target(saved: Any) -> Target:
    return (
        Several([make_kind(_TARGETS, each) for each in saved])
        if isinstance(saved, list)
        else make_kind(_TARGETS, saved)
    )


def _with_kind(record: Any) -> dict[str, Any]:
    return {"kind": type(record).__name__, **asdict(record)}


def _parts_in(content: bytes) -> list[Part]:
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read()
    except (pa.ArrowInvalid, OSError) as error:
        raise truncated(error) from None
    return list(zip(*table.to_pydict().values())) if table.column_names == SCHEMA.names else []
