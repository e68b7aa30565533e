"""The folder that keeps a run's newest snapshots.

A snapshot as bytes: safetensors, with a versioned JSON description and a checksum in its metadata.
"""

import dataclasses
import json
import logging
import re
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from distnn import storage
from distnn.train.state import Position, Snapshot, checksum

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


logger = logging.getLogger("distnn")

_CHECKPOINT = re.compile(r"step-\d{12}\.safetensors")
_LEFTOVER = re.compile(r"\.[0-9a-f]{32}" + re.escape(storage.PARTIAL_SUFFIX))


class Checkpoints:
    """Reads, writes and prunes `step-N.safetensors` in a folder that belongs to one run. Other files are left alone."""

    def __init__(self, folder: storage.Location, keep: int) -> None:
        self.folder = folder
        self.keep = keep
        self.name = storage.without_credentials(folder)
        self._saved: Position | None = None
        self._damaged: set[str] = set()

    def load_newest(self) -> tuple[Snapshot, Fingerprint] | None:
        """The newest sound checkpoint, or None if the folder has none at all."""
        if storage.is_file(self.folder):
            raise ValueError(f"checkpoint_dir must be a folder, but '{self.name}' is a file.")
        for name in reversed(self._list(_CHECKPOINT)):
            location = storage.join(self.folder, name)
            try:
                snapshot, fingerprint = decode(storage.read_bytes(location))
            except DamagedCheckpoint as damage:
                logger.warning(
                    "Skipping the damaged checkpoint '%s': %s.", storage.without_credentials(location), damage
                )
                self._damaged.add(name)
            except ValueError as error:
                raise ValueError(f"Cannot resume from '{storage.without_credentials(location)}': {error}.") from None
            else:
                self._saved = snapshot.position
                return snapshot, {name: storage.hide_credentials(fact) for name, fact in fingerprint.items()}
        if self._damaged:
            raise ValueError(
                f"Every checkpoint in '{self.name}' is damaged: {', '.join(sorted(self._damaged))}. "
                "Restore one, or delete them to start again."
            )
        return None

    def check_same_run(self, differences: list[str], way_out: str = "") -> None:
        if differences:
            more = [f"and {len(differences) - 8} more"] if len(differences) > 8 else []
            raise ValueError(
                f"checkpoint_dir '{self.name}' holds another run. Use a new folder, or put back what differs:\n  "
                + "\n  ".join(differences[:8] + more)
                + way_out
            )

    def check_writable(self) -> None:
        """Fails now, rather than after the first epoch."""
        probe = storage.join(self.folder, f".{'0' * 32}{storage.PARTIAL_SUFFIX}")
        with storage.write_atomically(probe) as file:
            file.write(b"distnn")
        storage.remove(probe)

    def save(self, snapshot: Snapshot, fingerprint: Fingerprint) -> None:
        """Writes a checkpoint, and only then deletes older ones."""
        if snapshot.position == self._saved:
            return
        name = f"step-{snapshot.position.step:012d}.safetensors"
        content = encode(snapshot, fingerprint)
        with storage.write_atomically(storage.join(self.folder, name)) as file:
            file.write(content)
        self._saved = snapshot.position
        self._damaged.discard(name)
        sound = [name for name in self._list(_CHECKPOINT) if name not in self._damaged]
        for stale in [*sound[: -self.keep], *self._damaged, *self._list(_LEFTOVER)]:
            storage.remove(storage.join(self.folder, stale))
        self._damaged.clear()

    def _list(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in storage.list_files(self.folder) if pattern.fullmatch(name)]
