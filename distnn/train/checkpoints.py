"""The folder that keeps a run's newest snapshots."""

import logging
import re

from distnn import storage
from distnn.train.checkpoint_format import DamagedCheckpoint, Fingerprint, decode, encode
from distnn.train.snapshot import Position, Snapshot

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
