"""A model's folder: a saved stage, and beside it a note of how the training data was written."""

import json
from typing import Any, NamedTuple

from distnn import storage
from distnn.spark.ml.persistence import NOTE, STAGE
from distnn.tabular.encodings import Encoding
from distnn.tabular.model import FittedStage, processing_of

VERSION = 1
MODEL = STAGE._replace(noun="a model that distnn train saved", marker=f"/{NOTE}")


class Note(NamedTuple):
    """`columns` are all those of the training table, in its order, and `missing` are the values given to --na."""

    columns: list[str]
    missing: list[str]
    decimal_marks: list[str]


def save_model(fitted: Any, note: Note, folder: str) -> None:
    fitted.write().write_folder(folder)
    with storage.write_atomically(storage.join(folder, NOTE)) as file:
        file.write(json.dumps({"version": VERSION, **note._asdict()}).encode())


def encodings_of(stage: FittedStage) -> dict[str, Encoding]:
    """Empty for a network that takes its columns as they are."""
    return dict(zip(stage.features, processing_of(stage).encoder.encodings))


def load_note(folder: str) -> Note:
    """A stage that was saved from Python has none."""
    path = storage.join(folder, NOTE)
    if not storage.is_file(path):
        return Note([], [], [])
    try:
        content = json.loads(storage.read_bytes(path))
        if content["version"] == VERSION:
            return Note(*([str(text) for text in content[field]] for field in Note._fields))
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{path!r} is damaged.") from None
    raise ValueError(f"{path!r} has a later format than {VERSION}. Upgrade distnn.")
