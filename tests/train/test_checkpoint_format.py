import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from distnn.callbacks import EarlyStopping
from distnn.formats.envelope import DamagedError
from distnn.train import checkpoint
from distnn.train.checkpoint import decode, encode
from tests.train.helpers import rows, trained

# Written by version 1: one epoch of the fit in `test_a_version_1_file_resumes`. Never write it again.
FIXTURE = Path(__file__).parent / "fixtures" / "step-000000000006.safetensors"


def test_a_version_1_file_resumes(tmp_path):
    shutil.copy(FIXTURE, tmp_path)
    resumed = trained(rows(), 2, checkpoint_dir=tmp_path, callbacks=[EarlyStopping("loss")])
    assert resumed.history.epochs[0] == decode(FIXTURE.read_bytes())[0].records[0]
    for name, array in trained(rows(), 2).model.state_dict().items():
        if name not in ("0.bias", "1.running_mean"):  # Before batch norm, a bias has only rounding errors to follow.
            np.testing.assert_allclose(resumed.model.state_dict()[name], array, atol=1e-4)  # It may be another CPU's.


def test_a_later_version_asks_for_an_upgrade_and_is_not_skipped(tmp_path, monkeypatch):
    saved = decode(FIXTURE.read_bytes())
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", replace(checkpoint.FORMAT, version=2))
        (tmp_path / FIXTURE.name).write_bytes(encode(*saved))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        trained(rows(), 2, checkpoint_dir=tmp_path)


def test_no_change_to_a_file_goes_unnoticed():
    content, rng = FIXTURE.read_bytes(), np.random.default_rng(0)
    spoiled = [content[:cut] for cut in rng.integers(len(content), size=100)]
    spoiled += [rng.bytes(size) for size in range(40)]
    spoiled += [(2**63).to_bytes(8, "little") + content[8:], content + b"\0", safetensors.numpy.save({"a": np.ones(2)})]
    for place in rng.integers(len(content), size=1000):
        changed = bytearray(content)
        changed[place] ^= 1 << rng.integers(8)
        spoiled.append(bytes(changed))
    for each in spoiled:
        with pytest.raises(DamagedError):
            decode(each)
