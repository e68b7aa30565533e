"""Fuses ops by putting them off. In a `fusing` block, an op may return a field whose value is computed on first use.

By then the ops that follow it are known, and a rule can run several as one: `chains` joins element-wise ops and sums,
and the rules here end a layer with the residual and the ReLU that follow it. The rules look only at the ops, so they
serve every module alike.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from distnn.autodiff.field import DifferentiableField, recording
from distnn.kernels.memory import FLOAT

Compute = Callable[..., DifferentiableField]


class _Scope(threading.local):
    deferred: list[weakref.ref[Deferred]] | None = None


_scope = _Scope()


@contextmanager
def fusing() -> Iterator[None]:
    """Lets ops be put off for the block. Fields that outlive it are computed at its end, before any weight changes."""
    outer, _scope.deferred = _scope.deferred, []
    try:
        yield
        while _scope.deferred:
            settle(_scope.deferred.pop()())
    finally:
        _scope.deferred = outer


def is_fusing() -> bool:
    return _scope.deferred is not None


class Deferred(DifferentiableField):
    """A float32 field that calls `compute` when its value or its ports are first read. `compute` is None after that.

    `compute` must hold the arrays that it needs, since their fields may be released in the meantime.
    """

    def __init__(self, shape: tuple[int, ...], compute: Compute, needs_gradient: bool) -> None:
        self._shape, self._records = shape, recording.enabled
        self.compute: Compute | None = compute
        self._leads_to_consumer = needs_gradient and self._records
        _scope.deferred.append(weakref.ref(self))  # type: ignore[union-attr]

    shape = property(lambda self: self._shape)
    dtype = property(lambda self: FLOAT)

    def __len__(self) -> int:
        return self._shape[0] if self._shape else super().__len__()

    def __getattr__(self, name: str) -> Any:
        if name not in ("forward", "inputs") or self.compute is None:
            raise AttributeError(f"A field has no attribute {name!r}.")
        before, recording.enabled = recording.enabled, self._records
        try:
            self.take(self.compute())
        finally:
            recording.enabled = before
        return vars(self)[name]

    def take(self, result: DifferentiableField) -> None:
        self.forward, self.inputs, self.compute = result.forward, result.inputs, None

    def is_open(self) -> bool:
        """Returns whether the next op may still fuse with this one."""
        return self.compute is not None and self._records == recording.enabled


def settle(value: Any) -> None:
    """Computes a deferred field now, so that no later op fuses with it. It ignores anything else."""
    if isinstance(value, Deferred):
        _ = value.forward


class Product(Deferred):
    """The result of a dense layer or a convolution. `compute(relu=True)` ends it with a ReLU."""


class Convolved(Product):
    """The result of a convolution. In inference, `compute` takes a `scale` and a `shift` to fold into its weights."""


class Normalized(Deferred):
    """The result of batch norm. `compute` takes a `residual` to add, and a `ceiling` to end in a ReLU with."""

    has_residual = False


class Rectified(Deferred):
    """The ReLU of a `Product`. While the model holds the product it may use it again, so the two are then not fused.

    Both ways give the same bits, so it does not matter when Python frees the product.
    """

    def __init__(self, x: Product, unfused: Compute) -> None:
        self._product: Any = x.compute
        self._source, self._unfused = weakref.ref(x), unfused
        product: Any = x.compute
        held = self._source
        super().__init__(x.shape, lambda: product(relu=True) if held() is None else unfused(held()), x.needs_gradient)

    def take(self, result: DifferentiableField) -> None:
        super().take(result)
        del self._product

    def skipped(self) -> DifferentiableField:
        """Returns the product, for max pooling to rectify once it has left a fraction of the values."""
        source = self._source()
        source = self._product() if source is None else source
        self._source, self.compute = weakref.ref(source), partial(self._unfused, source)
        return source


def deferred(
    kind: type[Deferred], shape: tuple[int, ...], compute: Compute, operands: Iterable[DifferentiableField | None]
) -> DifferentiableField:
    """Returns the field that `compute` makes from `operands`, or in a `fusing` block one of `kind` in its place."""
    if _scope.deferred is None:
        return compute()
    needs_gradient = False
    for operand in operands:
        if operand is not None:
            if operand.dtype != FLOAT:
                return compute()
            needs_gradient |= operand.needs_gradient
    return kind(shape, compute, needs_gradient)


def is_open(x: Any, kind: type[Deferred]) -> bool:
    return isinstance(x, kind) and x.is_open()


def with_relu(x: Any, unfused: Callable[[Any], Any], ceiling: float = math.inf) -> DifferentiableField:
    """Returns `x` limited to [0, ceiling], as part of the op that gives `x` if that can do it, or else by `unfused`."""
    if is_open(x, Normalized):
        return Deferred(x.shape, partial(x.compute, ceiling=ceiling), x.needs_gradient)
    return Rectified(x, unfused) if is_open(x, Product) and ceiling == math.inf else unfused(x)


def with_residual(left: Any, right: Any) -> DifferentiableField | None:
    """Returns `left + right` as part of the batch norm that gives one of them, or None if there is none."""
    for x, other in (left, right), (right, left):
        if is_open(x, Normalized) and not x.has_residual and isinstance(other, DifferentiableField):
            if other is x or other.shape != x.shape or other.dtype != FLOAT:
                return None
            compute = partial(x.compute, residual=(other, other.forward))
            result = Normalized(x.shape, compute, x.needs_gradient or other.needs_gradient)
            result.has_residual = True
            return result
    return None
