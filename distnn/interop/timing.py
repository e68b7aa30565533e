"""Call a function once, and log at INFO how long it took. Nothing is logged if it raises."""

import logging
from collections.abc import Callable
from time import get_clock_info, perf_counter
from typing import TypeVar

T = TypeVar("T")

_TICK_S = get_clock_info("perf_counter").resolution

logger = logging.getLogger("distnn")


def timing(name: str, f: Callable[[], T]) -> T:
    """Returns `f()`, and logs its wall time."""
    result, seconds = _timed(f)
    logger.info("%s", _duration(name, seconds))
    return result


def throughputing(name: str, batch: int, f: Callable[[], T]) -> T:
    """Returns `f()`, which handles `batch` records, and logs its wall time and the records per second."""
    result, seconds = _timed(f)
    logger.info("%s, %.1f records/s", _duration(name, seconds), batch / seconds)
    return result


def throughputing_with_loss(name: str, batch: int, f: Callable[[], T]) -> T:
    """As `throughputing`, and logs the result as the loss."""
    result, seconds = _timed(f)
    logger.info("%s, %.1f records/s, loss %s", _duration(name, seconds), batch / seconds, result)
    return result


def _timed(f: Callable[[], T]) -> tuple[T, float]:
    start = perf_counter()
    result = f()
    return result, max(perf_counter() - start, _TICK_S)


def _duration(name: str, seconds: float) -> str:
    return "{} took {} s {} ms".format(name, *divmod(round(seconds * 1000), 1000))
