"""Update rules, and the loops that run them over flat parameters.

A rule is `rule(w, g, state, *coefficients) -> new w`, and may assign to `state[0]`, `state[1]` and so on. It is written
once. Given arrays it is the NumPy reference; given single numbers it is the body of a fused, vectorised loop.
So a rule has no branch, which would stop vectorising, and no Python literal, which would widen float32 in numba.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable
from numba.np.unsafe.ndarray import to_fixed_tuple

from distnn.kernels.jit import kernel
from distnn.kernels.memory import Array

Rule = Callable[..., Any]
Values = Any  # a float32, or an array of them

ZERO = np.float32(0)
SMALLEST_NORMAL = np.finfo(np.float32).tiny
PARTIAL_SUMS = 256  # A norm has this many partial sums on every CPU, which fixes its rounding.

_INLINED: Any = {"error_model": "numpy", "forceinline": True}
_SHARED: list[Rule] = []


def shared(function: Rule) -> Rule:
    """Lets kernels call `function`, and leaves it a plain function for NumPy."""
    _SHARED.append(function)
    return register_jitable(**_INLINED)(function)


@shared
def flush(x: Values) -> Values:
    """Zeroes subnormal numbers. A dead unit's momentum and weights would decay into them and slow every step."""
    return x * (np.abs(x) >= SMALLEST_NORMAL)


@shared
def blend(average: Values, x: Values, rate: float) -> Values:
    """Updates a moving average. `rate` is 1 - beta, as float32 holds 0.001 far more exactly than it holds 0.999."""
    return flush(average + rate * (x - average))


@shared
def scaled(gradient_sum: Values, scale: float, limit: float) -> Values:
    return np.minimum(np.maximum(gradient_sum * scale, -limit), limit)


@shared
def weight(w: Values, g: Values, state: Array) -> Values:
    return w


@shared
def gradient(w: Values, g: Values, state: Array) -> Values:
    return g


@shared
def descent(w: Values, g: Values, state: Array, lr: float, decay: float) -> Values:
    return w - lr * (g + decay * w)


@shared
def momentum(w: Values, g: Values, state: Array, lr: float, decay: float, mu: float, gain: float) -> Values:
    state[0] = velocity = flush(mu * state[0] + gain * (g + decay * w))
    return w - lr * velocity


@shared
def nesterov(w: Values, g: Values, state: Array, lr: float, decay: float, mu: float, gain: float) -> Values:
    g = gain * (g + decay * w)
    state[0] = velocity = flush(mu * state[0] + g)
    return w - lr * (g + mu * velocity)


@shared
def adam(
    w: Values, g: Values, state: Array, lr: float, decay: float, keep: float, rate1: float, rate2: float, eps: float
) -> Values:
    g = g + decay * w
    state[0] = mean = blend(state[0], g, rate1)
    state[1] = square = blend(state[1], g * g, rate2)
    return keep * w - lr * mean / (np.sqrt(square) + eps)


@shared
def amsgrad(
    w: Values, g: Values, state: Array, lr: float, decay: float, keep: float, rate1: float, rate2: float, eps: float
) -> Values:
    g = g + decay * w
    state[0] = mean = blend(state[0], g, rate1)
    state[1] = square = blend(state[1], g * g, rate2)
    state[2] = peak = np.maximum(state[2], square)
    return keep * w - lr * mean / (np.sqrt(peak) + eps)


@shared
def adamax(w: Values, g: Values, state: Array, lr: float, decay: float, rate: float, beta: float, eps: float) -> Values:
    g = g + decay * w
    state[0] = mean = blend(state[0], g, rate)
    state[1] = peak = np.maximum(beta * state[1], np.abs(g) + eps)
    return w - lr * mean / peak


@shared
def adagrad(w: Values, g: Values, state: Array, lr: float, decay: float, initial: float, eps: float) -> Values:
    g = g + decay * w
    state[0] = total = state[0] + g * g
    return w - lr * g / (np.sqrt(initial + total) + eps)


@shared
def adadelta(w: Values, g: Values, state: Array, lr: float, decay: float, rate: float, eps: float) -> Values:
    g = g + decay * w
    state[0] = square = blend(state[0], g * g, rate)
    delta = g * np.sqrt((state[1] + eps) / (square + eps))
    state[1] = blend(state[1], delta * delta, rate)
    return w - lr * delta


@shared
def rmsprop(w: Values, g: Values, state: Array, lr: float, decay: float, rate: float, eps: float, mu: float) -> Values:
    g = g + decay * w
    state[0] = square = blend(state[0], g * g, rate)
    state[1] = velocity = flush(mu * state[1] + g / (np.sqrt(square) + eps))
    return w - lr * velocity


@shared
def centered(w: Values, g: Values, state: Array, lr: float, decay: float, rate: float, eps: float, mu: float) -> Values:
    g = g + decay * w
    state[0] = square = blend(state[0], g * g, rate)
    state[2] = mean = blend(state[2], g, rate)
    variance = np.maximum(square - mean * mean, ZERO)  # Rounding can make it negative for a steady gradient.
    state[1] = velocity = flush(mu * state[1] + g / (np.sqrt(variance) + eps))
    return w - lr * velocity


@shared
def ftrl(w: Values, g: Values, state: Array, lr: float, l1: float, l2: float, beta: float, initial: float) -> Values:
    before = np.sqrt(initial + state[0])
    state[0] = state[0] + g * g
    after = np.sqrt(initial + state[0])
    # This is (after - before) / lr, without the cancellation.
    sigma = g * g / np.maximum(lr * (after + before), SMALLEST_NORMAL)
    state[1] = z = state[1] + g - sigma * w
    return (np.minimum(np.maximum(z, -l1), l1) - z) / np.maximum((beta + after) / lr + l2, SMALLEST_NORMAL)


@shared
def lamb_direction(w: Values, g: Values, state: Array, gain: float, decay: float, eps: float) -> Values:
    return gain * state[0] / (np.sqrt(state[1]) + eps) + decay * w


@shared
def lamb_moments(
    w: Values, g: Values, state: Array, rate1: float, rate2: float, gain: float, decay: float, eps: float
) -> Values:
    state[0] = blend(state[0], g, rate1)
    state[1] = blend(state[1], g * g, rate2)
    return lamb_direction(w, g, state, gain, decay, eps)


@shared
def lamb(w: Values, g: Values, state: Array, lr: float, gain: float, decay: float, eps: float) -> Values:
    return w - lr * lamb_direction(w, g, state, gain, decay, eps)


# Each loop takes (weights, gradient_sum, state, start, stop, numbers); `numbers` is scale, limit, *coefficients.


def reference_loops(rule: Rule) -> tuple[Callable[..., None], Callable[..., float]]:
    """Returns two NumPy functions. One stores a rule's values in `weights[start:stop]`, and one sums their squares."""

    def values(weights: Array, gradient_sum: Array, state: Array, start: int, stop: int, numbers: Array) -> Array:
        g = scaled(gradient_sum[start:stop], numbers[0], numbers[1])
        return rule(weights[start:stop], g, state[:, start:stop], *numbers[2:])

    def store(weights: Array, gradient_sum: Array, state: Array, start: int, stop: int, numbers: Array) -> None:
        weights[start:stop] = flush(values(weights, gradient_sum, state, start, stop, numbers))

    def sum_squares(*arguments: Any) -> float:
        return float(np.square(values(*arguments), dtype=np.float64).sum())

    return store, sum_squares


def _value(which: int, w: float, gradient_sum: float, state: Array, numbers: tuple) -> float:
    """Applies rule number `which`. Rules go by number, as a kernel can close over an integer but not a function."""
    raise NotImplementedError("Only kernels can call this.")


@overload(_value, jit_options=_INLINED, prefer_literal=True)
def _compile_value(which, w, gradient_sum, state, numbers):  # type: ignore[no-untyped-def]
    rule = _SHARED[which.literal_value]
    return lambda which, w, gradient_sum, state, numbers: rule(
        w, scaled(gradient_sum, numbers[0], numbers[1]), state, *numbers[2:]
    )


@cache
def fused_loops(rule: Rule) -> tuple[Callable[..., None], Callable[..., float]]:
    """Returns the two functions of `reference_loops`, each compiled to one pass over memory.

    A signed index, or `state[:, i]` for `state.T[i]`, would put a branch in the loop, which stops it vectorising.
    """
    which, count = _SHARED.index(rule), rule.__code__.co_argcount - 1

    @kernel
    def store(weights: Array, gradient_sum: Array, state: Array, start: int, stop: int, numbers: Array) -> None:
        fixed: Any = to_fixed_tuple(numbers, count)  # type: ignore[call-arg]
        for i in range(np.uint64(start), np.uint64(stop)):
            weights[i] = flush(_value(which, weights[i], gradient_sum[i], state.T[i], fixed))

    @kernel
    def sum_squares(weights: Array, gradient_sum: Array, state: Array, start: int, stop: int, numbers: Array) -> float:
        fixed: Any = to_fixed_tuple(numbers, count)  # type: ignore[call-arg]
        sums = np.zeros(PARTIAL_SUMS)
        for block in range(start, stop, PARTIAL_SUMS):
            for lane in range(np.uint64(min(PARTIAL_SUMS, stop - block))):
                i = np.uint64(block) + lane
                x = np.float64(_value(which, weights[i], gradient_sum[i], state.T[i], fixed))
                sums[lane] += x * x
        total = 0.0
        for lane in range(PARTIAL_SUMS):
            total += sums[lane]
        return total

    return store, sum_squares


def loops(rule: Rule) -> tuple[Callable[..., None], Callable[..., float]]:
    """Returns fused loops for the stock rules, and NumPy loops for a user's own, which numba may not compile."""
    return fused_loops(rule) if rule in _SHARED else reference_loops(rule)
