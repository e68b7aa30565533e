"""The instructions of element-wise programs, each for a vector and in NumPy, and expressions that compile to them.

An instruction has up to three operands, called a, b and c. A slope instruction multiplies b by a derivative at a, which
is quicker to recompute than to store.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from distnn.kernels.jit import inline
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.vectors import (
    at_least,
    fma,
    low_bits_as_exponent,
    magnitude,
    splat,
    square_root,
    where_equal,
    where_greater,
)

COUNT = 27
COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, ABS, SQRT, MAXIMUM, CLAMP, SELECT, IF_GREATER, IF_EQUAL, LEAK = range(13)
EXP, EXPM1, SIGMOID, TANH, SILU, ERF, GELU, GELU_BY_TANH = range(13, 21)
TO_SLOPE = 6  # Add this to any of the last six, for its slope instruction.

_GAIN, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # (1 + tanh(u)) / 2 is the logistic function of 2u.
_DENSITY = 1 / math.sqrt(2 * math.pi)
_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves the nearest whole number in the low bits, biased as an exponent is.
_LOG_2_HIGH = 355 / 512  # Short, so that its multiples are exact.
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
_UNDERFLOW = 87.0


class Expression:
    """An instruction and its operands, which are expressions or numbers. Without operands, it is a program's input."""

    def __init__(self, instruction: int = COPY, *operands: Expression | float) -> None:
        self.instruction, self.operands = instruction, operands

    def __add__(self, other: Expression | float) -> Expression:
        return Expression(ADD, self, other)

    def __sub__(self, other: Expression | float) -> Expression:
        return Expression(SUBTRACT, self, other)

    def __mul__(self, other: Expression | float) -> Expression:
        return Expression(MULTIPLY, self, other)

    def __truediv__(self, other: Expression | float) -> Expression:
        return Expression(DIVIDE, self, other)

    def __neg__(self) -> Expression:
        return self * -1.0


class Program:
    """Computes `outputs` from `inputs`. Each of its `steps` is (instruction, target, a, b, c), by register number.

    The registers are the inputs, the `numbers`, the outputs, and then temporary ones, which are reused.
    """

    def __init__(self, inputs: Sequence[Expression], outputs: Sequence[Expression]) -> None:
        outputs = [
            Expression(COPY, each) if each in inputs or each in outputs[:i] else each for i, each in enumerate(outputs)
        ]
        needed: dict[Any, None] = {}
        for output in outputs:
            _operands_first(output, needed)
        numbers = [each for each in needed if not isinstance(each, Expression)]
        computed = [each for each in needed if isinstance(each, Expression) and each.operands]
        last_use = {operand: each for each in computed for operand in each.operands}
        registers: dict[Any, int] = {each: i for i, each in enumerate([*inputs, *numbers, *outputs])}
        self.is_read = [each in needed for each in inputs]
        self.numbers = [np.array(number, FLOAT) for number in numbers]
        self.inputs, self.arrays, self.registers = len(inputs) + len(numbers), len(registers), len(registers)
        steps, free = [], []
        for each in computed:
            ended = {registers[operand] for operand in each.operands if last_use[operand] is each}
            free += sorted(register for register in ended if register >= self.arrays)
            if each not in registers:
                registers[each] = free.pop() if free else self.registers
                self.registers = max(self.registers, registers[each] + 1)
            steps.append([each.instruction, *map(registers.__getitem__, [each, *(each.operands * 3)[:3]])])
        self.steps = np.array(steps, np.int64)

    def in_numpy(self, inputs: Sequence[Array]) -> list[Array]:
        """Returns the outputs by the plain definitions, which serve other types than float32."""
        values: list[Any] = [*inputs, *map(float, self.numbers)] + [None] * (self.registers - self.inputs)
        with np.errstate(all="ignore"):
            for instruction, target, *operands in self.steps.tolist():
                values[target] = _IN_NUMPY[instruction](*(values[operand] for operand in operands))
        return values[self.inputs : self.arrays]


def _operands_first(expression: Expression | float, ordered: dict[Any, None]) -> None:
    if expression not in ordered:
        for operand in getattr(expression, "operands", ()):
            _operands_first(operand, ordered)
        ordered[expression] = None


@inline
def execute(instruction: int, a: Any, b: Any, c: Any) -> Any:
    """Runs an instruction on vectors. It must be a constant, so that only its own branch is compiled."""
    zero = splat(0.0)
    if instruction == COPY:
        return a
    if instruction == ADD:
        return a + b
    if instruction == SUBTRACT:
        return a - b
    if instruction == MULTIPLY:
        return a * b
    if instruction == DIVIDE:
        return a / b
    if instruction == ABS:
        return magnitude(a)
    if instruction == SQRT:
        return square_root(a)
    if instruction == MAXIMUM:
        return where_equal(b, b, at_least(a, b), b)
    if instruction == CLAMP:
        return where_greater(at_least(a, b), c, c, at_least(a, b))
    if instruction == SELECT:
        return where_equal(a, zero, c, b)
    if instruction == IF_GREATER:
        return where_greater(a, b, c, zero)
    if instruction == IF_EQUAL:
        return where_equal(a, b, c, zero)
    if instruction == LEAK:
        return where_greater(a, zero, c, c * b)
    if instruction <= EXPM1:
        return _exp_plus(a, splat(0.0 if instruction == EXP else -1.0))
    is_slope = instruction > GELU_BY_TANH
    value, slope = _value_and_slope(instruction - TO_SLOPE * is_slope, a)
    return slope * b if is_slope else value


@inline
def _split_exp_minus(x: Any) -> Any:
    """Returns a power of two and a rest, where exp(-x) = power * (1 + rest), for |x| up to `_UNDERFLOW`."""
    rounded = fma(x, splat(-1 / math.log(2)), splat(_ROUNDER))
    n = rounded - splat(_ROUNDER)
    r = fma(n, splat(-_LOG_2_LOW), n * splat(-_LOG_2_HIGH) - x)
    series = fma(fma(fma(splat(1 / 5040), r, splat(1 / 720)), r, splat(1 / 120)), r, splat(1 / 24))
    series = fma(fma(series, r, splat(1 / 6)), r, splat(1 / 2))
    return low_bits_as_exponent(rounded), fma(series, r * r, r)


@inline
def exp_minus(x: Any) -> Any:
    """Returns exp(-x) for x of 0 or more, and zero where that would be subnormal."""
    power, rest = _split_exp_minus(x)
    return where_greater(x, splat(_UNDERFLOW), splat(0.0), fma(power, rest, power))


@inline
def _exp_plus(x: Any, shift: Any) -> Any:
    """Returns exp(x) + shift, without cancellation. Far from 0 it squares exp(x / 2), which rounds to 0 or infinity."""
    edge = splat(_UNDERFLOW)
    exponent = where_greater(magnitude(x), edge, at_least(x * splat(-0.5), splat(-_UNDERFLOW)), splat(0.0) - x)
    power, rest = _split_exp_minus(where_greater(exponent, edge, edge, exponent))
    root = fma(power, rest, power)
    return where_greater(magnitude(x), edge, root * root + shift, fma(power, rest, power + shift))


@inline
def sigmoid(x: Any) -> Any:
    tail = exp_minus(magnitude(x))
    return where_greater(x, splat(0.0), splat(1.0), tail) / (splat(1.0) + tail)


@inline
def tanh(x: Any) -> Any:
    twice = magnitude(x + x)
    power, rest = _split_exp_minus(where_greater(twice, splat(_UNDERFLOW), splat(_UNDERFLOW), twice))
    drop = fma(power, rest, power - splat(1.0))  # exp(-2|x|) - 1, without cancellation near 0
    return where_greater(x, splat(0.0), splat(0.0) - drop, drop) / (splat(2.0) + drop)


@inline
def _value_and_slope(function: int, x: Any) -> Any:
    one = splat(1.0)
    if function == TANH:
        y = tanh(x)
        return y, one - y * y
    if function == ERF or function == GELU:  # noqa: SIM109 (numba compiles this sooner)
        x = x * splat(math.sqrt(2)) if function == ERF else x
        # Formula 26.2.17 of Abramowitz and Stegun's handbook gives the normal tail to 7.5e-8.
        density = exp_minus(x * x * splat(0.5)) * splat(_DENSITY)
        t = one / fma(magnitude(x), splat(0.2316419), one)
        series = fma(fma(splat(1.330274429), t, splat(-1.821255978)), t, splat(1.781477937))
        tail = density * t * fma(fma(series, t, splat(-0.356563782)), t, splat(0.319381530))
        gate = where_greater(x, splat(0.0), one - tail, tail)
        if function == ERF:
            return gate + gate - one, density * splat(math.sqrt(8))
        return x * gate, fma(x, density, gate)
    if function == GELU_BY_TANH:
        gate = sigmoid(x * fma(x * x, splat(_GAIN * _CUBIC), splat(_GAIN)))
        return x * gate, fma(x * gate * (one - gate), fma(x * x, splat(3 * _GAIN * _CUBIC), splat(_GAIN)), gate)
    gate = sigmoid(x)
    if function == SILU:
        return x * gate, fma(x * gate, one - gate, gate)
    return gate, gate * (one - gate)


def _activation_in_numpy(instruction: int, x: Array, change: Array, _: Array) -> Array:
    is_slope = instruction > GELU_BY_TANH
    function = instruction - TO_SLOPE * is_slope
    if function == TANH:
        value = np.tanh(x)
        slope = 1 - value * value
    elif function == ERF:
        value, slope = np.vectorize(math.erf, otypes=[x.dtype])(x), np.exp(-x * x) * (2 / math.sqrt(math.pi))
    elif function == GELU:
        gate = np.vectorize(math.erfc, otypes=[x.dtype])(-x / math.sqrt(2)) / 2
        value, slope = x * gate, gate + x * np.exp(-x * x / 2) * _DENSITY
    else:
        gain, cubic = (_GAIN, _CUBIC) if function == GELU_BY_TANH else (1, 0)
        gate = np.exp(-np.logaddexp(0, -gain * x * (1 + cubic * x * x)))
        rise = gate * (1 - gate) * gain * (1 + 3 * cubic * x * x)
        value, slope = (gate, rise) if function == SIGMOID else (x * gate, gate + x * rise)
    return slope * change if is_slope else value


_IN_NUMPY: dict[int, Callable[..., Any]] = {
    COPY: lambda a, b, c: a,
    ADD: lambda a, b, c: a + b,
    SUBTRACT: lambda a, b, c: a - b,
    MULTIPLY: lambda a, b, c: a * b,
    DIVIDE: lambda a, b, c: a / b,
    ABS: lambda a, b, c: np.abs(a),
    SQRT: lambda a, b, c: np.sqrt(a),
    MAXIMUM: lambda a, b, c: np.maximum(a, b),
    CLAMP: np.clip,
    SELECT: np.where,
    IF_GREATER: lambda a, b, c: np.where(a > b, c, 0),
    IF_EQUAL: lambda a, b, c: np.where(a == b, c, 0),
    LEAK: lambda a, b, c: np.where(a > 0, c, c * b),
    EXP: lambda a, b, c: np.exp(a),
    EXPM1: lambda a, b, c: np.expm1(a),
    **{instruction: partial(_activation_in_numpy, instruction) for instruction in range(SIGMOID, COUNT)},
}
