"""The six transforms of Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), as unrolled vector code.

Each is written for one dimension, and applied to a square's columns and then its rows. The points are 0, ±A, ±B and
infinity; these have half the rounding error of the usual ±1 and ±2.
"""

import inspect
from collections.abc import Callable
from typing import Any

from numba import types

from distnn.kernels.jit import intrinsic
from distnn.kernels.vectors import LANES, VECTOR, emit_at_least, emit_load, emit_store, vector

A, B = 0.75, 1.5
_PRODUCT, _SUM = A**2 * B**2, A**2 + B**2
_AT_0, _AT_A, _AT_B = 1 / _PRODUCT, 1 / (2 * A**2 * (A**2 - B**2)), 1 / (2 * B**2 * (B**2 - A**2))


class _Term:
    """A vector in the code being generated, so that a transform reads as arithmetic."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: "_Term") -> "_Term":
        return _Term(self.builder, self.builder.fadd(self.value, other.value, flags=["contract"]))

    def __sub__(self, other: "_Term") -> "_Term":
        return _Term(self.builder, self.builder.fsub(self.value, other.value, flags=["contract"]))

    def __rmul__(self, factor: float) -> "_Term":
        return _Term(self.builder, self.builder.fmul(VECTOR([factor] * LANES), self.value, flags=["contract"]))


_Rule = Callable[..., tuple[_Term, ...]]


def _image(d0: _Term, d1: _Term, d2: _Term, d3: _Term, d4: _Term, d5: _Term) -> tuple[_Term, ...]:
    even_a, odd_a, even_b, odd_b = d4 - B**2 * d2, d3 - B**2 * d1, d4 - A**2 * d2, d3 - A**2 * d1
    first, last = d4 - _SUM * d2 + _PRODUCT * d0, d5 - _SUM * d3 + _PRODUCT * d1
    return first, even_a + A * odd_a, even_a - A * odd_a, even_b + B * odd_b, even_b - B * odd_b, last


def _image_adjoint(m0: _Term, m1: _Term, m2: _Term, m3: _Term, m4: _Term, m5: _Term) -> tuple[_Term, ...]:
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return (
        _PRODUCT * m0,
        _PRODUCT * m5 - A * B**2 * odd_a - B * A**2 * odd_b,
        -_SUM * m0 - B**2 * even_a - A**2 * even_b,
        A * odd_a + B * odd_b - _SUM * m5,
        m0 + even_a + even_b,
        m5,
    )


def _weight(g0: _Term, g1: _Term, g2: _Term) -> tuple[_Term, ...]:
    even_a, even_b = _AT_A * (g0 + A**2 * g2), _AT_B * (g0 + B**2 * g2)
    odd_a, odd_b = _AT_A * A * g1, _AT_B * B * g1
    return _AT_0 * g0, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g2


def _weight_adjoint(m0: _Term, m1: _Term, m2: _Term, m3: _Term, m4: _Term, m5: _Term) -> tuple[_Term, ...]:
    even_a, even_b = m1 + m2, m3 + m4
    return (
        _AT_0 * m0 + _AT_A * even_a + _AT_B * even_b,
        _AT_A * A * (m1 - m2) + _AT_B * B * (m3 - m4),
        m5 + _AT_A * A**2 * even_a + _AT_B * B**2 * even_b,
    )


def _output(m0: _Term, m1: _Term, m2: _Term, m3: _Term, m4: _Term, m5: _Term) -> tuple[_Term, ...]:
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return m0 + even_a + even_b, A * odd_a + B * odd_b, A**2 * even_a + B**2 * even_b, m5 + A**3 * odd_a + B**3 * odd_b


def _output_adjoint(y0: _Term, y1: _Term, y2: _Term, y3: _Term) -> tuple[_Term, ...]:
    even_a, odd_a, even_b, odd_b = y0 + A**2 * y2, y1 + A**2 * y3, y0 + B**2 * y2, y1 + B**2 * y3
    return y0, even_a + A * odd_a, even_a - A * odd_a, even_b + B * odd_b, even_b - B * odd_b, y3


def _emit(builder: Any, rule: _Rule, read: Callable[[int], Any], write: Callable[[int, Any], None]) -> None:
    side = len(inspect.signature(rule).parameters)
    columns = [
        rule(*(_Term(builder, emit_load(builder, read(row * side + column))) for row in range(side)))
        for column in range(side)
    ]
    for row, terms in enumerate(zip(*columns)):
        for column, term in enumerate(rule(*terms)):
            write(row * len(columns[0]) + column, term.value)


def _in_table(builder: Any, table: Any, channel: Any) -> Callable[[int], Any]:
    return lambda index: builder.gep(builder.load(builder.gep(table, [channel.type(index)])), [channel])


def _in_planes(builder: Any, first: Any, pitch: Any) -> Callable[[int], Any]:
    return lambda index: builder.gep(first, [builder.mul(pitch, pitch.type(index))])


def _to_planes(rule: _Rule) -> Any:
    """From a square given as a table of pointers, at `channel`, to 36 planes that lie `pitch` apart."""

    @intrinsic
    def transform(_: Any, table: Any, channel: Any, planes: Any, pitch: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            target = _in_planes(builder, *args[2:])
            _emit(builder, rule, _in_table(builder, *args[:2]), lambda i, value: emit_store(builder, target(i), value))

        return types.void(table, types.intp, planes, types.intp), emit

    return transform


def _from_planes(rule: _Rule, finish: Callable[..., Any]) -> Any:
    """The other way. `finish(builder, address, value, bias, floor)` gives what is stored."""

    @intrinsic
    def transform(_: Any, planes: Any, pitch: Any, table: Any, channel: Any, bias: Any, floor: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            def write(index: int, value: Any) -> None:
                address = _in_table(builder, *args[2:4])(index)
                emit_store(builder, address, finish(builder, address, value, *args[4:]))

            _emit(builder, rule, _in_planes(builder, *args[:2]), write)

        return types.void(planes, types.intp, table, types.intp, vector, vector), emit

    return transform


def _biased(builder: Any, address: Any, value: Any, bias: Any, floor: Any) -> Any:
    return emit_at_least(builder, builder.fadd(value, bias), floor)


def _added(builder: Any, address: Any, value: Any, bias: Any, floor: Any) -> Any:
    return builder.fadd(value, emit_load(builder, address))


transform_image, add_image_gradient = _to_planes(_image), _from_planes(_image_adjoint, _added)
transform_weight, write_weight_gradient = _to_planes(_weight), _from_planes(_weight_adjoint, _biased)
transform_output_gradient, write_output = _to_planes(_output_adjoint), _from_planes(_output, _biased)
