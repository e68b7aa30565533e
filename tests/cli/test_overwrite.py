"""What --out replaces, and what the command shows of a location."""

import shutil
import stat
from pathlib import Path

import pandas as pd
import pytest

from tests.data.images.files import encode, random_bytes

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
PREDICT = "predict", RELEASED / "command", RELEASED / "rows.csv", "--overwrite", "--out"
TRAIN = "train", "a.csv", "--label", "y", "--epochs", 1, "--replicas", 1, "--overwrite", "--out"


@pytest.fixture(autouse=True)
def table(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1.5,no\n2.5,yes\n" * 10)


def test_overwrite_deletes_no_file_that_distnn_did_not_write(distnn):
    shutil.copytree(RELEASED / "command", "model")
    distnn(*PREDICT, "scored")
    for name in ".env", "_notes.txt", "part-numbers.xlsx", "part-00000.csv", ".git/HEAD":
        for command, folder in (TRAIN, "model"), (PREDICT, "scored"):
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text("mine")
            assert f"such as '{name.removesuffix('HEAD')}'" in distnn(*command, folder, fails=True)
            Path(folder, name).unlink()
    Path("thesis").write_text("mine")
    assert all("is a file" in distnn(*command, "thesis", fails=True) for command in (TRAIN, PREDICT))


def test_overwrite_keeps_modes(distnn):
    shutil.copytree(RELEASED / "command", "model")
    Path("model").chmod(0o700)
    Path("scored.csv").touch(0o600)
    distnn(*TRAIN, "model")
    distnn(*PREDICT, "scored.csv")
    assert [stat.S_IMODE(Path(name).stat().st_mode) for name in ("model", "scored.csv")] == [0o700, 0o600]
    assert len(pd.read_csv("scored.csv")) == 80 and "'y'" in distnn("inspect", "model")


def test_a_locations_secret_is_in_no_output(distnn, tmp_path):
    for name in "cat", "dog":
        Path("photos", name).mkdir(parents=True)
        Path("photos", name, "a.png").write_bytes(encode(random_bytes(8, 8, 3)))
    Path("photos/notes.txt").touch()
    photos, model, out = (f"file://KEY:s3cret@{tmp_path}/{name}?sig=s3cret" for name in ("photos", "model", "scored"))
    options = "--network", "lenet5", "--epochs", 1, "--replicas", 1, "--checkpoint-dir", out.replace("scored", "runs")
    shown = distnn("train", photos, "--out", model, *options) + distnn("predict", model, photos, "--out", out)
    for mistake in ("train", photos, "--out", model), ("inspect", model, model), ("train", model, "--out", model):
        shown += distnn(*mistake, fails=True)
    paths = pd.read_parquet("scored").path
    assert "s3cret" not in shown and sorted(paths) == [
        f"file://{tmp_path}/photos/{name}/a.png" for name in ("cat", "dog")
    ]
    assert not any(
        b"s3cret" in bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in Path().rglob("*")
    )
