"""Writes each epoch's record for TensorBoard."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

from distnn import storage
from distnn.callbacks.callback import Callback
from distnn.extras import require


class TensorBoard(Callback):
    """Writes each value of an epoch's record as a scalar, with the epoch as its step, to a folder or URI.

    A folder holds one run: a fit hides what was written there for the epochs that it trains again.
    """

    def __init__(self, log_dir: storage.Location) -> None:
        _library()
        self.log_dir = storage.absolute(log_dir)

    def on_fit_begin(self) -> None:
        self._file: str | None = None
        self._write(b"")  # A folder that cannot be written fails before training.
        self._has_epochs = False

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        epoch = record["epoch"]
        # The library's writer is flushed only by closing it, and has clients of its own for object stores.
        with tempfile.TemporaryDirectory() as folder:
            with _library().SummaryWriter(folder, purge_step=None if self._has_epochs else epoch) as writer:
                for name, value in record.items():
                    if name != "epoch" and math.isfinite(value):  # The library warns of each that is not.
                        writer.add_scalar(_tag(name), value, epoch)
            self._write(b"".join(file.read_bytes() for file in Path(folder).iterdir()))
        self._has_epochs = True

    def _write(self, events: bytes) -> None:
        if self._file and not storage.is_uri(self._file):
            with open(self._file, "ab") as own:
                own.write(events)
            return
        # An object store cannot append. TensorBoard reads a folder's files in the order of their names.
        self._file = storage.join(self.log_dir, f"events.out.tfevents.{time.time_ns()}.distnn")
        storage.write_bytes(self._file, events)


def _library() -> Any:
    return require("tensorboardX", "tensorboard", "callbacks.TensorBoard")


def _tag(name: str) -> str:
    """Returns a value's tag. TensorBoard groups charts by what comes before the slash."""
    if name.startswith("val_"):
        return f"validation/{name.removeprefix('val_')}"
    return f"train/{name}" if name in ("loss", "lr") else f"speed/{name}"
