import time

import pytest

import distnn.train.progress
from distnn import nn, optim
from distnn.train import loop as timing
from distnn.train.config import Plan, Recipe, Resources
from distnn.train.progress import find_hints
from tests.train.helpers import rows, trained


def hints(replicas=2, resources=(2, 2, 1, "driver"), batch_size=128, weight_bytes=1000, seconds=100, **shares):
    recipe = Recipe(nn.MSELoss(), optim.SGD(), batch_size, 0, [], [], [], None, None)
    record = {"epoch": 1, "seconds": seconds, **{f"{k}_s": seconds * shares.get(k, 0.02) for k in ("data", "exchange")}}
    return find_hints(record, Plan(recipe, replicas, 3, 10, 30, None), Resources(*resources), weight_bytes)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"exchange": 0.5, "weight_bytes": 40 << 20}, "exchange='peer'"),
        ({"exchange": 0.5, "weight_bytes": 40 << 20, "resources": (2, 2, 1, "peer")}, "batch_size=512"),
        ({"replicas": 16}, "replicas=2 would"),
        ({"replicas": 3}, "replicas=2 would"),
        ({"replicas": 1, "resources": (8, 1, 1, "driver")}, "Try replicas=4"),
        ({"data": 0.7}, "Making batches takes 70%"),
    ],
)
def test_a_clear_gain_is_named(case, expected):
    [text] = hints(**case).values()
    assert expected in text


@pytest.mark.parametrize("case", [{}, {"replicas": 4}, {"exchange": 0.2}, {"exchange": 0.9, "seconds": 1}])
def test_sound_settings_and_short_fits_get_none(case):
    assert hints(**case) == {}


def test_a_slow_transform_shows_as_data_time_and_is_named_once(monkeypatch, caplog):
    def slow(batch, rng):
        time.sleep(0.03)
        return batch

    monkeypatch.setattr(distnn.train.progress, "MIN_SECONDS_LEFT", 0)
    record = trained(rows(), 3, transform=[slow], replicas=1).history.epochs[-1]
    assert record["data_s"] >= 6 * 0.03
    assert caplog.text.count("Making batches") == 1


def test_snapshots_are_spaced_by_their_cost_but_not_by_one_hiccup(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    timer = timing.SnapshotTimer()

    def gap_after(cost_s):
        with timer.taking():
            now[0] += cost_s
        began = now[0]
        while not timer.is_due():
            now[0] += 0.25
        return now[0] - began

    assert [gap_after(cost_s) for cost_s in (0.25, 0.25, 30, 0.001)] == pytest.approx([12.5, 12.5, 25, 1], abs=0.25)
