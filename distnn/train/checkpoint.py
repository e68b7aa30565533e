"""Writes a run's snapshots as checkpoint files, and keeps the newest of them in a folder."""

import dataclasses
import functools
import io
import json
import logging
import re
from typing import Any

import numpy as np

from distnn import storage
from distnn.formats.envelope import Arrays, DamagedError, Format, reporting_damage
from distnn.train.state import Position, Snapshot, checksum

Fingerprint = dict[str, str]

logger = logging.getLogger("distnn")

_CHECKPOINT = re.compile(r"step-\d{12}\.safetensors")
_LEFTOVER = re.compile(r"\.[0-9a-f]{32}" + re.escape(storage.PARTIAL_SUFFIX))


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A callback's state_dict may hold ndarrays and JSON values, but one holds {value!r}.")


def _checksum(text: str, arrays: Arrays) -> str:
    names = sorted(arrays)
    layout = json.dumps([(name, arrays[name].dtype.str, arrays[name].shape) for name in names])
    return checksum((arrays[name] for name in names), text + layout)


FORMAT = Format(
    "checkpoint",
    version=1,
    description_key="distnn.checkpoint",
    checksum_key="checksum",
    dumps=functools.partial(json.dumps, default=_plain_number),
    checksum=_checksum,
)


def encode(snapshot: Snapshot, fingerprint: Fingerprint) -> bytes:
    arrays = {"weights": snapshot.weights}
    arrays |= {f"optimizer/{name}": array for name, array in snapshot.optimizer_state.items()}
    arrays |= {f"extras/{index}": array for index, array in enumerate(snapshot.extras)}
    callback_values: dict[str, dict[str, Any]] = {}
    for callback, state in snapshot.callback_states.items():
        arrays |= {f"callbacks/{callback}/{k}": v for k, v in state.items() if isinstance(v, np.ndarray)}
        callback_values[callback] = {k: v for k, v in state.items() if not isinstance(v, np.ndarray)}
    description = {
        "fingerprint": fingerprint,
        "position": dataclasses.asdict(snapshot.position),
        "replicas": snapshot.replicas,
        "records": snapshot.records,
        "callbacks": callback_values,
        "seconds": snapshot.seconds,
    }
    return FORMAT.to_bytes(description, arrays)


@reporting_damage()
def decode(content: bytes) -> tuple[Snapshot, Fingerprint]:
    """Returns what `encode` was given. Raises `DamagedError`, or a plain ValueError for a file of a later version."""
    description, arrays = FORMAT.read(io.BytesIO(content))

    def under(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    extras = under("extras/")
    snapshot = Snapshot(
        Position(**description["position"]),
        description["replicas"],
        arrays["weights"],
        under("optimizer/"),
        [extras[str(index)] for index in range(len(extras))],
        description["records"],
        {name: values | under(f"callbacks/{name}/") for name, values in description["callbacks"].items()},
        description["seconds"],
    )
    return snapshot, dict(description["fingerprint"])


class Checkpoints:
    """Reads, writes and prunes `step-N.safetensors` in a folder that belongs to one run. Other files are left alone."""

    def __init__(self, folder: storage.Location, keep: int) -> None:
        self.folder = folder
        self.keep = keep
        self.name = storage.without_credentials(folder)
        self._saved: Position | None = None
        self._damaged: set[str] = set()

    def load_newest(self) -> tuple[Snapshot, Fingerprint] | None:
        """Returns the newest undamaged checkpoint, or None if the folder has no checkpoint at all."""
        if storage.is_file(self.folder):
            raise ValueError(f"checkpoint_dir must be a folder, but '{self.name}' is a file.")
        for name in reversed(self._list(_CHECKPOINT)):
            location = storage.join(self.folder, name)  # It shows no credentials.
            try:
                snapshot, fingerprint = decode(storage.read_bytes(location))
            except DamagedError as error:
                logger.warning("Skipping the damaged checkpoint '%s': %s.", location, error)
                self._damaged.add(name)
            except ValueError as error:
                raise ValueError(f"Cannot resume from '{location}': {error}.") from None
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
        """Raises if the folder cannot be written, so that a fit fails before its first epoch."""
        probe = storage.join(self.folder, f".{'0' * 32}{storage.PARTIAL_SUFFIX}")
        storage.write_bytes(probe, b"distnn")
        storage.remove(probe)

    def save(self, snapshot: Snapshot, fingerprint: Fingerprint) -> None:
        """Writes a checkpoint, and only then deletes older ones."""
        if snapshot.position == self._saved:
            return
        name = f"step-{snapshot.position.step:012d}.safetensors"
        storage.write_bytes(storage.join(self.folder, name), encode(snapshot, fingerprint))
        self._saved = snapshot.position
        self._damaged.discard(name)
        sound = [name for name in self._list(_CHECKPOINT) if name not in self._damaged]
        for stale in [*sound[: -self.keep], *self._damaged, *self._list(_LEFTOVER)]:
            storage.remove(storage.join(self.folder, stale))
        self._damaged.clear()

    def _list(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in storage.list_files(self.folder) if pattern.fullmatch(name)]
