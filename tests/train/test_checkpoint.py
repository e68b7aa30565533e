import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import distnn.train.trainer
from distnn import nn, optim, storage
from distnn.callbacks import EarlyStopping
from distnn.formats.envelope import DamagedError
from distnn.train import checkpoint
from distnn.train.checkpoint import decode, encode
from tests.train.helpers import (
    Epochs,
    Fault,
    assert_same_run,
    bits,
    complain,
    interrupt,
    make,
    network,
    overflow,
    rows,
    trained,
)

# Written by version 1: one epoch of the fit in `test_a_version_1_file_resumes`. Never write it again.
FIXTURE = Path(__file__).parent / "fixtures" / "step-000000000006.safetensors"


def steps_in(folder):
    return [int(name[5:17]) for name in storage.list_files(folder) if name.startswith("step-")]


def newest(folder):
    return max(folder.glob("step-*"))


def test_37_steps_a_restart_and_63_give_the_bits_of_100(tmp_path):
    data, held_out, steps = rows(160), rows(20, seed=1), []
    options = {"optimizer": optim.Adam(lr=optim.CosineAnnealingLR(0.02, warmup=1))}
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 37, **options}
    with pytest.raises(FloatingPointError):  # The one failure after which no later checkpoint is written.
        trained(data, 10, held_out, model=network(Fault(overflow, 45)), **saving)
    assert steps_in(tmp_path) == [37]
    resumed = trained(data, 10, held_out, model=network(Fault(lambda: steps.append(1))), **saving)
    assert len(steps) == 63
    assert_same_run(resumed, trained(data, 10, held_out, **options))
    assert steps_in(tmp_path) == [74, 100]


def test_each_epoch_is_saved_and_only_our_own_old_files_are_pruned(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / f".{'a' * 32}.partial").write_text("what a killed writer left")
    trained(rows(), 5, checkpoint_dir=tmp_path, keep_checkpoints=3)
    assert steps_in(tmp_path) == [18, 24, 30]
    assert len(os.listdir(tmp_path)) == 4 and (tmp_path / "notes.txt").exists()


def test_a_finished_run_is_loaded_and_can_be_extended_on_another_machine(tmp_path, monkeypatch, caplog):
    options = {"replicas": None, "batch_size": 64, "checkpoint_dir": tmp_path}
    monkeypatch.setattr(distnn.train.trainer, "machine_cores", lambda: 2)
    first = trained(rows(), 2, **options)
    monkeypatch.setattr(distnn.train.trainer, "machine_cores", lambda: 1)
    assert_same_run(trained(rows(), 2, **options), first)
    assert "Nothing is left to train" in caplog.text
    assert_same_run(trained(rows(), 4, **options), trained(rows(), 4, batch_size=64, replicas=2))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": rows(seed=5)}, "training rows: 96 rows with"),
        ({"validation": rows(9)}, "validation rows: none there, 9 rows"),
        ({"model": network(nn.Tanh())}, r"layer '5': absent there, Tanh\(\) here"),
        ({"model": nn.Sequential(nn.Linear(6, 3))}, "layer '0'"),
        ({"batch_size": 8}, "batch_size: 16 there, 8 here"),
        ({"replicas": 3}, "replicas: 2 there, 3 here"),
        ({"optimizer": optim.SGD(lr=0.1)}, "optimizer: Adam.* there, SGD"),
        ({"augment": []}, r"augment: \[<function jitter>\] there"),
        ({"seed": 1}, "seed: 0 there, 1 here"),
    ],
)
def test_another_runs_folder_is_refused_and_left_alone(tmp_path, change, named):
    trained(rows(), 1, checkpoint_dir=tmp_path)
    content = newest(tmp_path).read_bytes()
    with pytest.raises(ValueError, match=named) as error:
        trained(**{"data": rows(), "epochs": 2, "checkpoint_dir": tmp_path, **change})
    assert str(tmp_path) in str(error.value)
    assert newest(tmp_path).read_bytes() == content


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-9] + b"\xa5" + b[-8:]])
def test_a_torn_checkpoint_falls_back_to_the_one_before(tmp_path, caplog, damage):
    trained(rows(), 2, checkpoint_dir=tmp_path)
    torn = newest(tmp_path)
    torn.write_bytes(damage(torn.read_bytes()))
    epochs = Epochs()
    assert_same_run(trained(rows(), 3, checkpoint_dir=tmp_path, callbacks=[epochs]), trained(rows(), 3))
    assert epochs.seen == [2, 3] and f"damaged checkpoint '{torn}'" in caplog.text
    assert steps_in(tmp_path) == [12, 18]


def test_a_run_does_not_silently_start_again_if_all_are_damaged(tmp_path):
    trained(rows(), 1, checkpoint_dir=tmp_path)
    newest(tmp_path).write_bytes(b"torn")
    with pytest.raises(ValueError, match=r"Every checkpoint in .* is damaged"):
        trained(rows(), 2, checkpoint_dir=tmp_path)


def test_a_write_that_runs_out_of_room_is_an_error_that_loses_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill_disk = Epochs({3: lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))})
    trainer = make(checkpoint_dir=tmp_path, callbacks=[fill_disk])
    try:
        with pytest.raises(OSError, match=r"Cannot write .*step-0+18"):
            trainer.fit(rows(), 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_in(tmp_path) == [6, 12] and len(os.listdir(tmp_path)) == 2
    assert bits(trainer.model) == bits(trained(rows(), 3).model)
    assert_same_run(trained(rows(), 4, checkpoint_dir=tmp_path), trained(rows(), 4))


def test_a_folder_that_cannot_be_written_fails_before_any_step(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises((ValueError, OSError), match="file"):
            trained(rows(), 1, model=network(Fault(lambda: pytest.fail("It trained."))), checkpoint_dir=folder)


@pytest.mark.parametrize(("action", "kind"), [(interrupt, KeyboardInterrupt), (complain, ValueError)])
def test_an_interrupted_fit_writes_its_last_snapshot(tmp_path, action, kind):
    with pytest.raises(kind):
        trained(rows(), 3, model=network(Fault(action, 15)), checkpoint_dir=tmp_path, checkpoint_every=1000)
    assert steps_in(tmp_path)[-1] >= 12


@pytest.fixture
def bucket():
    """The URI of a folder on an S3 server on this machine's loopback."""
    from moto.server import ThreadedMotoServer
    from pyarrow import fs

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    options = f"scheme=http&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&region=us-east-1"
    system, _ = fs.FileSystem.from_uri(f"s3://key:secret@runs?{options}&allow_bucket_creation=true")
    system.create_dir("runs")
    yield f"s3://key:secret@runs/first?{options}"
    server.stop()


def test_a_run_resumes_from_s3_past_a_torn_checkpoint(bucket, caplog):
    trained(rows(), 3, checkpoint_dir=bucket)
    assert steps_in(bucket) == [12, 18]
    with storage.write_atomically(storage.join(bucket, storage.list_files(bucket)[-1])) as file:
        file.write(b"torn")
    epochs = Epochs()
    assert_same_run(trained(rows(), 4, checkpoint_dir=bucket, callbacks=[epochs]), trained(rows(), 4))
    assert epochs.seen == [3, 4] and len(storage.list_files(bucket)) == 2
    assert "damaged checkpoint" in caplog.text and "key:secret" not in caplog.text


@pytest.mark.slow
def test_the_same_program_goes_on_after_kill_9_at_any_moment(tmp_path):
    program = "import sys; from tests.train.helpers import *; "
    program += "trained(rows(), 300, checkpoint_dir=sys.argv[1], checkpoint_every=1)"
    rng = np.random.default_rng(0)
    for _ in range(4):
        reached = max(steps_in(tmp_path), default=0)
        with subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2]) as driver:
            while max(steps_in(tmp_path), default=0) <= reached and driver.poll() is None:
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.1))
            driver.kill()
        assert driver.returncode == -signal.SIGKILL
    assert_same_run(trained(rows(), 300, checkpoint_dir=tmp_path), trained(rows(), 300))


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
