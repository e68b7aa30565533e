"""Learning rates that change during a fit. Pass one as an optimizer's `lr`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from distnn.arguments import check_choice, check_range
from distnn.kernels.memory import Array


@dataclass
class Schedule:
    """A constant rate, and the base of the other schedules, which override `rate`.

    Times are counted in `unit`s: "epoch" or "step". Over the first `warmup` of them the rate is scaled by a factor
    that rises linearly to 1, step by step.
    """

    lr: float
    _: KW_ONLY
    warmup: float = 0
    unit: str = "epoch"

    def __post_init__(self) -> None:
        check_range(self, "lr", self.lr)
        check_range(self, "warmup", self.warmup)
        check_choice(f"{type(self).__name__}'s unit", self.unit, "epoch", "step")

    def __call__(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        """Returns the rate for the update that follows `step` finished ones."""
        steps_per_unit = steps_per_epoch if self.unit == "epoch" else 1
        ramp = min(1.0, (step + 1) / (self.warmup * steps_per_unit)) if self.warmup else 1.0
        return ramp * self.rate(step / steps_per_unit, total_steps / steps_per_unit)

    def rate(self, time: float, end: float) -> float:
        """Returns the rate at `time`, without warm-up, in a fit that runs from 0 to `end`."""
        return self.lr

    def _progress(self, time: float, end: float) -> float:
        """Returns a share that rises from 0 at the end of the warm-up to 1 at `end`."""
        return 0.0 if time <= self.warmup else 1.0 if time >= end else (time - self.warmup) / (end - self.warmup)


@dataclass
class StepLR(Schedule):
    """Multiplies the rate by `gamma` after every `step_size` units."""

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "step_size", self.step_size, positive=True)
        check_range(self, "gamma", self.gamma)

    def rate(self, time: float, end: float) -> float:
        return self.lr * self.gamma ** (time // self.step_size)


@dataclass
class MultiStepLR(Schedule):
    """Multiplies the rate by `gamma` at each of `milestones`, which count finished units."""

    milestones: Sequence[int]
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.milestones = tuple(self.milestones)
        for milestone in self.milestones:
            check_range(self, "milestones", milestone)
        check_range(self, "gamma", self.gamma)

    def rate(self, time: float, end: float) -> float:
        return self.lr * self.gamma ** sum(time >= milestone for milestone in self.milestones)


@dataclass
class ExponentialLR(Schedule):
    """Multiplies the rate by `gamma` after every unit."""

    gamma: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "gamma", self.gamma)

    def rate(self, time: float, end: float) -> float:
        return self.lr * self.gamma ** math.floor(time)


@dataclass
class PolynomialLR(Schedule):
    """Decays as `lr * (1 - progress) ** power`, from the warm-up's end to `total_iters` or else the fit's end."""

    total_iters: float | None = None
    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "power", self.power)
        if self.total_iters is not None:
            check_range(self, "total_iters", self.total_iters, positive=True)

    def rate(self, time: float, end: float) -> float:
        return self.lr * (1 - self._progress(time, self.total_iters or end)) ** self.power


@dataclass
class CosineAnnealingLR(Schedule):
    """Decays along half a cosine to `eta_min`, from the warm-up's end to `T_max` or else the fit's end."""

    T_max: float | None = None
    eta_min: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "eta_min", self.eta_min)
        if self.T_max is not None:
            check_range(self, "T_max", self.T_max, positive=True)

    def rate(self, time: float, end: float) -> float:
        height = (1 + math.cos(math.pi * self._progress(time, self.T_max or end))) / 2
        return self.eta_min + (self.lr - self.eta_min) * height


@dataclass
class ReduceLROnPlateau(Schedule):
    """Multiplies the rate by `factor` when `monitor` has not improved for more than `patience` epochs.

    `monitor` is a key of the epoch's record. The default is "val_loss", or "loss" in a fit without validation.
    The best score and the counts are part of the optimizer's state, so a resumed fit keeps them.
    """

    mode: str = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: str = "rel"
    cooldown: int = 0
    min_lr: float = 0.0
    monitor: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(f"{type(self).__name__}'s mode", self.mode, "min", "max")
        check_choice(f"{type(self).__name__}'s threshold_mode", self.threshold_mode, "rel", "abs")
        check_range(self, "factor", self.factor, below=1, positive=True)
        for name in ("patience", "threshold", "cooldown", "min_lr"):
            check_range(self, name, getattr(self, name))

    def initial_state(self) -> Array:
        """Returns the factor on `lr`, the best (lowest) score, the epochs since it, and the cooldown left."""
        return np.array([1, np.inf, 0, 0], np.float64)

    def observe(self, record: Mapping[str, Any], state: Array) -> None:
        key = self.monitor or ("val_loss" if "val_loss" in record else "loss")
        if key not in record:
            raise ValueError(f"ReduceLROnPlateau monitors {key!r}, but an epoch records only {sorted(record)}.")
        score = record[key] if self.mode == "min" else -record[key]
        scale, best, bad_epochs, cooldown = state.tolist()
        margin = self.threshold * (abs(best) if self.threshold_mode == "rel" and math.isfinite(best) else 1)
        best, bad_epochs = (score, 0) if score < best - margin else (best, bad_epochs + 1)
        if cooldown > 0:
            cooldown, bad_epochs = cooldown - 1, 0
        if bad_epochs > self.patience:
            if self.lr * scale > self.min_lr:
                scale = max(scale * self.factor, self.min_lr / self.lr)
            cooldown, bad_epochs = self.cooldown, 0
        state[:] = scale, best, bad_epochs, cooldown
