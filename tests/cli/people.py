"""A small table of people, and the options of a quick fit on it."""

import numpy as np
import pandas as pd

QUICK = "--epochs", 20, "--hidden", 16, "--replicas", 1, "--lr", 0.02


def people(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"{number:04}" for number in range(rows)],
            "net.pay": rng.uniform(500, 3000, rows).round(2),
            "home town": rng.choice(["Bern", "Zürich"], rows),
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, rows), "D"),
        }
    )
    frame["score"] = (frame["net.pay"] + 1000 * (frame["home town"] == "Bern") + rng.normal(0, 200, rows)).round(1)
    return frame.assign(income=np.where(frame.score > 2200, "high", "low"))


TRAIN, TEST = people(300, 0), people(80, 1)
