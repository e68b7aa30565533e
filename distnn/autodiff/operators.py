"""Gives fields their operators and methods, such as `x + y` and `x.sum()`. Each one calls an op of `autodiff.ops`."""

import math
from collections.abc import Callable, Mapping
from functools import partialmethod
from typing import TYPE_CHECKING, Any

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
    __floordiv__, __rfloordiv__ = _op("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _op("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _op("pow"), _reflected("pow")
    __neg__, __abs__, __getitem__ = _op("negative"), _op("abs"), _op("index")

    # PyTorch's other names for some ops. `add_methods` adds them all under their own.
    view, clip, neg = _op("reshape"), _op("clamp"), _op("negative")
    sub, mul, div = _op("subtract"), _op("multiply"), _op("divide")
    mm = bmm = _op("matmul")

    __lt__, __le__, __gt__, __ge__ = (
        _logical(np.less),
        _logical(np.less_equal),
        _logical(np.greater),
        _logical(np.greater_equal),
    )
    __and__, __or__, __invert__ = _logical(np.bitwise_and), _logical(np.bitwise_or), _logical(np.invert)
    __xor__ = _logical(np.bitwise_xor)
    lt, le, gt, ge = __lt__, __le__, __gt__, __ge__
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

    @property
    def mT(self: Any) -> Any:
        return self.transpose(-2, -1)

    def t(self: Any) -> Any:
        return self.T

    def contiguous(self: Any) -> Any:
        """Returns this field, as every op takes any memory order. So does `clone`, as no op changes a field."""
        return self

    clone = contiguous

    def view_as(self: Any, other: Any) -> Any:
        return self.reshape(other.shape)

    def expand_as(self: Any, other: Any) -> Any:
        return self.expand(other.shape)

    def type_as(self: Any, other: Any) -> Any:
        return self.to(other.dtype)

    float = partialmethod(_op("to"), np.float32)
    long = partialmethod(_op("to"), np.int64)
    reshape_as = view_as

    def dim(self: Any) -> int:
        return self.ndim

    def numel(self: Any) -> int:
        return math.prod(self.shape)

    def size(self: Any, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def add_methods(ops: Mapping[str, Callable[..., Any]], not_methods: set[str]) -> None:
    """Fills `OPS`, and makes each op a method of the field that it takes first."""
    OPS.update(ops)
    for name in ops.keys() - not_methods:
        setattr(Operators, name, ops[name])
