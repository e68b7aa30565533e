"""The progress bar."""

import sys
import time

from tqdm.auto import tqdm

from distnn.train.history import Record
from distnn.train.snapshot import Position

REFRESH_S = 0.25


def describe(record: Record) -> str:
    """An epoch's record in one line."""
    scores = [f"{name} {value:.4f}" for name, value in record.items() if name == "loss" or name.startswith("val_")]
    return ", ".join([*scores, f"{record['samples_per_s']:,.0f} samples/s"])


class ProgressBar:
    """One bar over a fit's steps, with loss, samples/s and time left, and a line above it for each epoch.

    `shown=None` shows it in a terminal or a notebook, but not in a log file.
    """

    def __init__(self, start: Position, total_steps: int, epochs: int, batch_size: int, shown: bool | None) -> None:
        if shown is None and "ipykernel" in sys.modules:
            shown = True
        self._epochs = epochs
        self._batch_size = batch_size
        self._first: tuple[int, float] | None = None
        self._bar = tqdm(
            desc=f"epoch {start.epoch + 1}/{epochs}",
            initial=start.step,
            total=total_steps,
            disable=None if shown is None else not shown,
            bar_format="{desc} {percentage:3.0f}%|{bar}|{postfix}",
            dynamic_ncols=True,
        )

    def show(self, position: Position) -> None:
        if self._bar.disable or position.step <= self._bar.n or not position.loss_weight:
            return
        now = time.monotonic()
        first_step, first_time = self._first = self._first or (position.step, now)  # Start-up is not part of the rate.
        facts = [f"loss {position.loss_sum / position.loss_weight:.4f}"]
        if position.step > first_step:
            steps_per_s = (position.step - first_step) / (now - first_time)
            left = tqdm.format_interval((self._bar.total - position.step) / steps_per_s)
            facts += [f"{steps_per_s * self._batch_size:,.0f} samples/s", f"{left} left"]
        self._bar.n = position.step
        self._bar.set_description_str(f"epoch {position.epoch + 1}/{self._epochs}", refresh=False)
        self._bar.set_postfix_str(", ".join(facts))

    def end_epoch(self, record: Record) -> None:
        if not self._bar.disable:
            self._bar.write(f"epoch {record['epoch']}/{self._epochs}: {describe(record)}", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
