"""A snapshot as bytes: safetensors, with a versioned JSON description and a checksum in its metadata."""

import dataclasses
import json
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from distnn.train.snapshot import Position, Snapshot, checksum

VERSION = 1

Fingerprint = dict[str, str]


class DamagedCheckpoint(ValueError):
    """The bytes are not those that were written."""


def encode(snapshot: Snapshot, fingerprint: Fingerprint) -> bytes:
    arrays = {"weights": snapshot.weights}
    arrays |= {f"optimizer/{name}": array for name, array in snapshot.optimizer_state.items()}
    arrays |= {f"extras/{index}": array for index, array in enumerate(snapshot.extras)}
    callback_values: dict[str, dict[str, Any]] = {}
    for callback, state in snapshot.callback_states.items():
        arrays |= {f"callbacks/{callback}/{k}": v for k, v in state.items() if isinstance(v, np.ndarray)}
        callback_values[callback] = {k: v for k, v in state.items() if not isinstance(v, np.ndarray)}
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}  # safetensors ignores strides.
    description = json.dumps(
        {
            "version": VERSION,
            "fingerprint": fingerprint,
            "position": dataclasses.asdict(snapshot.position),
            "replicas": snapshot.replicas,
            "records": snapshot.records,
            "callbacks": callback_values,
            "seconds": snapshot.seconds,
        },
        default=_plain_number,
    )
    metadata = {"distnn.checkpoint": description, "checksum": _checksum(arrays, description)}
    return safetensors.numpy.save(arrays, metadata)


def decode(content: bytes) -> tuple[Snapshot, Fingerprint]:
    """Raises `DamagedCheckpoint`, or a plain ValueError for a sound file of a later version."""
    try:
        arrays = safetensors.numpy.load(content)
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        if _checksum(arrays, metadata["distnn.checkpoint"]) != metadata["checksum"]:
            raise ValueError("its checksum does not match")
        description = json.loads(metadata["distnn.checkpoint"])
        if description["version"] == VERSION:
            return _snapshot(arrays, description), dict(description["fingerprint"])
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedCheckpoint(f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from None
    raise ValueError(
        f"it has format version {description['version']}, but this distnn reads version {VERSION}. Upgrade distnn"
    )


def _snapshot(arrays: dict[str, np.ndarray], description: dict[str, Any]) -> Snapshot:
    def under(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    extras = under("extras/")
    return Snapshot(
        Position(**description["position"]),
        description["replicas"],
        arrays["weights"],
        under("optimizer/"),
        [extras[str(index)] for index in range(len(extras))],
        description["records"],
        {name: values | under(f"callbacks/{name}/") for name, values in description["callbacks"].items()},
        description["seconds"],
    )


def _checksum(arrays: dict[str, np.ndarray], description: str) -> str:
    names = sorted(arrays)
    layout = json.dumps([(name, arrays[name].dtype.str, arrays[name].shape) for name in names])
    return checksum((arrays[name] for name in names), description + layout)


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A callback's state_dict may hold ndarrays and JSON values, but one holds {value!r}.")
