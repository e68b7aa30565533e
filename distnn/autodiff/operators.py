"""A field's operators and methods, each a spelling of an op in `distnn.autodiff`."""

from collections.abc import Callable
from typing import Any

import distnn.autodiff


def _op(name: str) -> Callable[..., Any]:
    # Looked up when called, as the ops are defined in terms of fields.
    return lambda field, *args, **options: getattr(distnn.autodiff, name)(field, *args, **options)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda field, left: getattr(distnn.autodiff, name)(left, field)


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
    sum, mean = _op("sum"), _op("mean")
    reshape = view = _op("reshape")
    flatten, transpose, permute = _op("flatten"), _op("transpose"), _op("permute")
    squeeze, unsqueeze = _op("squeeze"), _op("unsqueeze")
