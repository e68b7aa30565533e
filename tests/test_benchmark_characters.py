"""The character benchmark's two sides are one model with one recipe."""

from argparse import Namespace
from pathlib import Path

import pytest

from benchmarks import characters, workloads


@pytest.mark.slow
def test_both_models_reach_pytorchs_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "keep_freed_memory", lambda: None)  # It would hold for the rest of the tests.
    (tmp_path / "text").write_bytes(Path(workloads.__file__).read_bytes() * 4)
    for result in characters.run(Namespace(text=tmp_path / "text", models=["lstm", "transformer"], epochs=1, seed=0)):
        assert float(result["distnn_test_loss"]) == pytest.approx(float(result["torch_test_loss"]), abs=0.002)
        assert float(result["distnn_test_loss"]) < 3.8
