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

    def __init__(self, total_steps: int, epochs: int, batch_size: int, shown: bool | None) -> None:
        self._shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if shown is None else shown
        self._total_steps, self._epochs, self._batch_size = total_steps, epochs, batch_size
        self._bar: tqdm | None = None

    def show(self, position: Position) -> None:
        if not self._shown or not position.loss_weight or (self._bar is not None and position.step <= self._bar.n):
            return
        title = f"epoch {position.epoch + 1}/{self._epochs}"
        facts = [f"loss {position.loss_sum / position.loss_weight:.4f}"]
        if self._bar is None:  # Made after the first step, so that start-up is no part of the rate.
            layout = "{desc} {percentage:3.0f}%|{bar}|{postfix}"
            self._bar = tqdm(
                None, title, self._total_steps, initial=position.step, bar_format=layout, dynamic_ncols=True
            )
            self._first_step, self._first_time = position.step, time.perf_counter()
        else:
            steps_per_s = (position.step - self._first_step) / (time.perf_counter() - self._first_time)
            left = tqdm.format_interval((self._total_steps - position.step) / steps_per_s)
            facts += [f"{steps_per_s * self._batch_size:,.0f} samples/s", f"{left} left"]
        self._bar.n = position.step
        self._bar.set_description_str(title, refresh=False)
        self._bar.set_postfix_str(", ".join(facts))

    def end_epoch(self, record: Record) -> None:
        if self._shown:
            tqdm.write(f"epoch {record['epoch']}/{self._epochs}: {describe(record)}", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
