"""Shows how far a fit has come: a bar where someone is watching, and plain lines in a log."""

import logging
import sys
import time
import warnings
from collections.abc import Callable
from typing import TextIO

from tqdm import TqdmWarning, tqdm

from distnn.train.history import Record
from distnn.train.recipe import Plan
from distnn.train.snapshot import Position

logger = logging.getLogger("distnn")

LINE_GAP_S = 30.0  # Within an epoch.


class Progress:
    """One bar over a fit's steps, and a line for each epoch. Without the bar, a long epoch gets lines as it goes.

    `shown=None` draws the bar in a terminal or a notebook only. `listener` gets every line, shown or not.
    """

    def __init__(self, plan: Plan, shown: bool | None) -> None:
        self.listener: Callable[[str], None] = lambda line: None
        self._plan = plan
        self._in_notebook = "ipykernel" in sys.modules
        self._has_bar = (sys.stderr.isatty() or self._in_notebook) if shown is None else shown
        self._is_silent = shown is not None and not shown
        self._bar: tqdm | None = None
        self._step = 0
        self._first: tuple[int, float] | None = None
        self._line_at = time.perf_counter()

    def show(self, position: Position) -> None:
        if not position.loss_weight or position.step <= self._step:  # A relaunch goes over some steps again.
            return
        plan, now, self._step = self._plan, time.perf_counter(), position.step
        facts = f"loss {_number(position.loss_sum / position.loss_weight)}"
        if self._first is None:  # Start-up is no part of the rate.
            self._first = position.step, now
        else:
            steps_per_s = (position.step - self._first[0]) / (now - self._first[1])
            left = tqdm.format_interval((plan.total_steps - position.step) / steps_per_s)
            facts += f", {steps_per_s * plan.recipe.batch_size:,.0f} samples/s, {left} left"
        title = f"epoch {position.epoch + 1}/{plan.epochs}"
        if self._has_bar:
            self._draw(title, facts)
        if now - self._line_at >= LINE_GAP_S and position.step_in_epoch < plan.steps_per_epoch:
            line = f"{title}, step {position.step_in_epoch}/{plan.steps_per_epoch}: {facts}"
            self._line_at = now
            self.listener(line)
            if not self._has_bar:
                self._say(line)

    def end_epoch(self, record: Record) -> None:
        scores = [f"{name} {_number(value)}" for name, value in record.items() if name == "loss" or name[:4] == "val_"]
        facts = ", ".join([*scores, f"{record['samples_per_s']:,.0f} samples/s"])
        line, self._line_at = f"epoch {record['epoch']}/{self._plan.epochs}: {facts}", time.perf_counter()
        self.listener(line)
        self._say(line)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _say(self, line: str) -> None:
        """Once: through the logger if the user listens to it, and directly if not."""
        if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
            with tqdm.external_write_mode():
                logger.info(line)
        elif self._has_bar:
            tqdm.write(line, file=self._stream)
        elif not self._is_silent:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), "distnn:", line, file=sys.stderr, flush=True)

    @property
    def _stream(self) -> TextIO:
        return sys.stdout if self._in_notebook else sys.stderr  # A notebook paints stderr red.

    def _draw(self, title: str, facts: str) -> None:
        if self._bar is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TqdmWarning)  # A notebook without ipywidgets gets the text bar.
                from tqdm.auto import tqdm as bar

            layout = "{desc} {percentage:3.0f}%|{bar}|{postfix}"
            self._bar = bar(
                desc=title,
                total=self._plan.total_steps,
                initial=self._step,
                file=self._stream,
                bar_format=layout,
                dynamic_ncols=True,
            )
        self._bar.n = self._step
        self._bar.set_description_str(title, refresh=False)
        self._bar.set_postfix_str(facts)


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
