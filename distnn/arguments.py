"""Checks of the arguments that users pass. Each error names the argument and its value."""

import math
from numbers import Integral, Real


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Returns `value` as an int, after checking that it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, but it is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but it is {value}.")
    return int(value)


def check_range(owner: object, name: str, value: object, below: float = math.inf, positive: bool = False) -> None:
    """Checks that a setting of `owner` is a number in [0, below), or in (0, below) if `positive`."""
    setting = f"{type(owner).__name__}'s {name}"
    if not isinstance(value, Real):
        raise TypeError(f"{setting} must be a number, but got {value!r}.")
    if not 0 <= float(value) < below or (positive and value == 0):
        upper = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{setting} must be {'above' if positive else 'at least'} 0 and {upper}, but got {value}.")


def check_choice(name: str, value: object, *choices: str | None) -> None:
    """Checks that `value` is one of two or more `choices`."""
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, but got {value!r}.")
