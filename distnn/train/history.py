"""The history that `fit` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distnn.extras import require

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

Record = dict[str, Any]

_PANELS_ACROSS = 3


@dataclass
class History:
    """The records of a run's epochs, and its restarts.

    `epochs` has a record for each epoch so far, including those of earlier fits and of a checkpoint. `restarts` counts
    how often this fit was relaunched, and `restart_causes` says why. `replicas` is the value to pass to repeat the run.
    """

    epochs: list[Record] = field(default_factory=list)
    restart_causes: list[str] = field(default_factory=list)
    replicas: int = 1

    @property
    def restarts(self) -> int:
        return len(self.restart_causes)

    def to_pandas(self) -> pandas.DataFrame:
        """Returns a row for each epoch and a column for each key of the records. Missing values are NaN."""
        import pandas

        return pandas.DataFrame(self.epochs, columns=None if self.epochs else ["epoch", "loss"])

    def plot(self, *names: str) -> Figure:
        """Plots each name, such as "loss", "accuracy" or "lr", by epoch. The default is the loss and each metric."""
        pyplot = require("matplotlib.pyplot", "plot", "history.plot")
        if not self.epochs:
            raise ValueError("There is nothing to plot: no epoch has ended.")
        table = self.to_pandas().set_index("epoch")
        names = names or tuple(dict.fromkeys(["loss", *(key[4:] for key in table if key.startswith("val_"))]))
        for name in names:
            if name not in table and f"val_{name}" not in table:
                raise ValueError(f"The history has no {name!r}. It has {', '.join(table)}.")
        down, across = math.ceil(len(names) / _PANELS_ACROSS), min(len(names), _PANELS_ACROSS)
        figure = pyplot.figure(figsize=(4.5 * across, 3.4 * down), layout="constrained")
        for place, name in enumerate(names, 1):
            panel = figure.add_subplot(down, across, place, xlabel="epoch")
            for key, color in (name, "C0"), (f"val_{name}", "C1"):
                if key in table:
                    panel.plot(table[key].dropna(), marker=".", color=color, label=key)
            panel.set_title(name, parse_math=False)
            panel.locator_params("x", integer=True, min_n_ticks=1)
            panel.grid(alpha=0.3)
            panel.legend()
        return figure
