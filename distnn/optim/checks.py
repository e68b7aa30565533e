"""Range checks that optimizers and schedules share."""

import math
from numbers import Real


def check_range(owner: object, name: str, value: object, below: float = math.inf, positive: bool = False) -> None:
    """Requires a number in [0, below), or in (0, below) if `positive`."""
    setting = f"{type(owner).__name__}'s {name}"
    if not isinstance(value, Real):
        raise TypeError(f"{setting} must be a number, but got {value!r}.")
    if not 0 <= float(value) < below or (positive and value == 0):
        upper = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{setting} must be {'above' if positive else 'at least'} 0 and {upper}, but got {value}.")


def check_choice(owner: object, name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{type(owner).__name__}'s {name} must be one of {list(choices)}, but got {value!r}.")
