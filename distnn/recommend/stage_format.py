"""Writes and reads a fitted recommender as a saved stage, with one more file: an Arrow table of the items."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from distnn import storage
from distnn.formats.envelope import DamagedError, loading
from distnn.recommend.model import FittedRecommender, Scoring
from distnn.tabular import stage_format
from distnn.tabular.stage_format import Part

_ITEMS = "items.arrow"


def load_recommender(path: storage.Location) -> FittedRecommender:
    """Returns the `NeuralRecommenderModel` that was saved at `path`, without Spark or Java, and without its users."""
    parts = stage_format.read_parts(path)
    with loading(path):
        return recommender_from(parts)[0]


def parts_of(model: FittedRecommender, **more: Any) -> list[Part]:
    """Returns the rows of the stage's table. `more` is added to its description."""
    factors = pa.FixedSizeListArray.from_arrays(model.item_factors.ravel(), model.item_factors.shape[1])
    table, sink = pa.table({"id": model.item_ids, "factors": factors}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    items = sink.getvalue().to_pybytes()
    encoders = [each and stage_format.describe_encoder(each) for each in (model.user_encoder, model.item_encoder)]
    own = {"scoring": asdict(model.scoring), "encoders": encoders, "items": xxh3_128_hexdigest(items)}
    description = {"recommender": own, "history": model.history, **more}
    return stage_format.pack(description, model.network) + stage_format.split_file(_ITEMS, items)


def recommender_from(parts: Sequence[Part]) -> tuple[FittedRecommender, dict[str, Any]]:
    """Returns the model and its whole description. Call it inside `loading`."""
    saved, network = stage_format.unpack(parts)
    if "recommender" not in saved:
        raise ValueError("it is not a fitted recommender. A classifier or a regressor is opened with load_stage")
    own, items = saved["recommender"], stage_format.joined_file(_ITEMS, parts)
    if network is None or xxh3_128_hexdigest(items) != own["items"]:
        raise DamagedError("it is damaged (its network or its items are not whole)")
    ids, factors = (column.combine_chunks() for column in pa.ipc.open_stream(items).read_all().columns)
    matrix = factors.flatten().to_numpy().reshape(len(ids), -1).copy()
    encoders: Any = (each and stage_format.rebuild_encoder(each) for each in own["encoders"])
    return FittedRecommender(network, ids, matrix, saved["history"], Scoring(**own["scoring"]), *encoders), saved
