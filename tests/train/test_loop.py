import pytest

from distnn.train import loop


def test_snapshots_are_spaced_by_their_cost_but_not_by_one_hiccup(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(loop, "perf_counter", lambda: now[0])
    timer = loop.SnapshotTimer()

    def gap_after(cost_s):
        with timer.taking():
            now[0] += cost_s
        began = now[0]
        while not timer.is_due():
            now[0] += 0.25
        return now[0] - began

    assert [gap_after(cost_s) for cost_s in (0.25, 0.25, 30, 0.001)] == pytest.approx([12.5, 12.5, 25, 1], abs=0.25)
