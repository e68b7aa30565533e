"""Gives fields their operators and methods, such as `x + y` and `x.sum()`. Each one calls an op of `autodiff.ops`."""

from collections.abc import Callable
from typing import Any

import numpy as np

# The ops by name. They are written in terms of fields, so the package fills this table once it has imported them.
OPS: dict[str, Callable[..., Any]] = {}


def _op(name: str) -> Callable[..., Any]:
    return lambda field, *args, **options: OPS[name](field, *args, **options)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda field, left: OPS[name](left, field)


def _logical(function: np.ufunc) -> Callable[..., Any]:
    return lambda field, *others: OPS["logical"](function, field, *others)


def _holds_numbers(value: object) -> bool:
    return isinstance(value, Operators | int | float | np.generic | np.ndarray | list | tuple)


class Operators:
    # Makes `ndarray + field` call the field's operator.
    __array_ufunc__ = None

    __add__, __radd__ = _op("add"), _reflected("add")
    __sub__, __rsub__ = _op("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _op("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _op("divide"), _reflected("divide")
    __matmul__, __rmatmul__ = _op("matmul"), _reflected("matmul")
    __pow__ = pow = _op("pow")
    __neg__ = _op("negative")
    __abs__ = abs = _op("abs")
    __getitem__ = _op("index")

    exp, log, sqrt, clamp = _op("exp"), _op("log"), _op("sqrt"), _op("clamp")
    tanh, sigmoid, relu = _op("tanh"), _op("sigmoid"), _op("relu")
    softmax, log_softmax = _op("softmax"), _op("log_softmax")
    sum, mean, var = _op("sum"), _op("mean"), _op("var")
    amax, amin, logsumexp = _op("amax"), _op("amin"), _op("logsumexp")
    reshape = view = _op("reshape")
    flatten, transpose, permute = _op("flatten"), _op("transpose"), _op("permute")
    squeeze, unsqueeze = _op("squeeze"), _op("unsqueeze")
    unflatten, gather = _op("unflatten"), _op("gather")

    __lt__, __le__, __gt__, __ge__ = (
        _logical(np.less),
        _logical(np.less_equal),
        _logical(np.greater),
        _logical(np.greater_equal),
    )
    __and__, __or__, __invert__ = _logical(np.bitwise_and), _logical(np.bitwise_or), _logical(np.invert)
    eq, ne = _logical(np.equal), _logical(np.not_equal)

    def __eq__(self, other: object) -> Any:
        return self.eq(other) if _holds_numbers(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self.ne(other) if _holds_numbers(other) else NotImplemented

    __hash__ = object.__hash__

    def __bool__(self: Any) -> bool:
        return bool(self.forward)

    @property
    def T(self: Any) -> Any:
        return self.permute(tuple(reversed(range(self.ndim))))

    def size(self: Any, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]
