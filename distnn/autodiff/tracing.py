"""Lets an exporter see the ops that a network calls, with their arguments."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

Op = TypeVar("Op", bound=Callable[..., Any])
Tracer = Callable[[Callable[..., Any], tuple, dict[str, Any]], Any]


class _Tracing(threading.local):
    tracer: Tracer | None = None


_tracing = _Tracing()


def traced(op: Op) -> Op:
    """Marks an op that reads its inputs' values, so that exporters see it. One that only calls ops needs no mark.

    Its result must depend only on its arguments. An exporter knows it by name, and does not see the ops that it calls.
    """

    @functools.wraps(op)
    def call(*args: Any, **options: Any) -> Any:
        tracer = _tracing.tracer
        if tracer is None:
            return op(*args, **options)
        with tracing(None):
            return tracer(op, args, options)

    return cast(Op, call)


@contextmanager
def tracing(tracer: Tracer | None) -> Iterator[None]:
    """Turns each call of a marked op on this thread into `tracer(op, args, options)`."""
    before, _tracing.tracer = _tracing.tracer, tracer
    try:
        yield
    finally:
        _tracing.tracer = before
