import shutil
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from distnn.callbacks import TensorBoard
from tests.train.helpers import Epochs, make, rows, trained


def shown(folder):
    """The charts, as TensorBoard reads them."""
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def curve(history, name):
    return [(record["epoch"], np.float32(record[name])) for record in history.epochs]


@pytest.mark.parametrize("as_uri", [False, True])
def test_each_epoch_can_be_read_as_soon_as_it_ends(tmp_path, as_uri):
    folder, early = tmp_path / "my runs" / "a", {}
    watcher = Epochs({2: lambda: early.update(shown(folder))})
    board = TensorBoard(folder.as_uri() if as_uri else folder)
    history = trained(rows(), 3, rows(30, seed=1), callbacks=[board, watcher]).history
    charts = shown(folder)
    assert len(charts) == len(history.epochs[0]) - 1
    names = {"train/loss": "loss", "train/lr": "lr", "validation/accuracy": "val_accuracy", "speed/seconds": "seconds"}
    for tag, name in names.items():
        assert charts[tag] == curve(history, name) and early[tag] == charts[tag][:2]


def test_a_resumed_run_shows_each_epoch_once(tmp_path):
    def fit(epochs, checkpoints):
        return trained(rows(), epochs, callbacks=[TensorBoard(tmp_path / "log")], checkpoint_dir=tmp_path / checkpoints)

    fit(2, "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    fit(4, "a")  # As if it had crashed before these epochs were saved.
    history = fit(5, "b").history
    assert shown(tmp_path / "log")["train/loss"] == curve(history, "loss")
    fit(5, "b")  # With nothing left to train, nothing is hidden.
    assert shown(tmp_path / "log")["train/loss"] == curve(history, "loss")


def test_a_folder_that_cannot_be_written_fails_before_training(tmp_path):
    (tmp_path / "file").touch()
    epochs = Epochs()
    with pytest.raises(OSError, match="file"):
        make(callbacks=[epochs, TensorBoard(tmp_path / "file" / "log")]).fit(rows())
    assert not epochs.seen


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match=r"needs tensorboardX.*\[tensorboard\]"):
        TensorBoard("log")
