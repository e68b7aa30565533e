"""One direction of one recurrent layer over all time steps, forward and backward.

Only the state's product waits for the step before. The input's, and both weights' gradients, are one product each.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.kernels.cells import gru_step, gru_step_adjoint, lstm_step, lstm_step_adjoint
from distnn.kernels.jit import kernel
from distnn.kernels.layout import in_order, memory_of
from distnn.kernels.memory import FLOAT, Array, empty
from distnn.kernels.panels import in_panels, multiply_matrices, multiply_panels

_DEPTH_BLOCK = 512  # Rows that are added to a weight's gradient at a time.


class Recurrence:
    """Runs `x` (T, N, features) from `state` (parts, N, units), which has two parts for an LSTM and one for a GRU.

    `result` is (T + parts, N, units): the outputs, then the final state. `biases` has the input's and the state's.
    """

    def __init__(
        self, x: Array, state: Array, weights: tuple[Array, Array], biases: Array, lengths: Array, reverse: bool
    ) -> None:
        (steps, rows, _), (parts, _, units), width = x.shape, state.shape, len(weights[0])
        self._weights, self._is_lstm, self._x = weights, parts == 2, _matrix(x)
        self._order = np.arange(steps)[:: -1 if reverse else 1].copy(), lengths
        gates, states = empty((steps, rows, width)), empty((steps + 1, parts, rows, units))
        mixed = gates if self._is_lstm else empty(gates.shape)
        before, after = (states[1:], states[:-1]) if reverse else (states[:-1], states[1:])
        self._saved, self.result = (gates, mixed, before, after), empty((steps + parts, rows, units))

        before[-1 if reverse else 0] = state
        multiply_matrices(self._x, in_panels(weights[0].T), _matrix(gates), False)
        _forward(self._is_lstm)(self._saved, in_panels(weights[1].T), biases, self.result, *self._order)
        self.result[steps:] = after[0 if reverse else -1]

    def adjoints(self, gradient: Array, wants_input: bool) -> list[Array | None]:
        """The gradients of `x`, the state, both weights and both biases."""
        (gates, _, before, _), (input_weight, hidden_weight) = self._saved, self._weights
        (steps, rows, width), gradient = gates.shape, _matrix(gradient).reshape(gradient.shape)
        by_state, by_gates, sums = gradient[steps:].copy(), empty(gates.shape), np.zeros((steps, 2, width), FLOAT)
        by_mixed = by_gates if self._is_lstm else empty(gates.shape)
        changes = by_gates, by_mixed, sums
        _backward(self._is_lstm)(self._saved, in_panels(hidden_weight), gradient, by_state, changes, *self._order)

        by_input, hidden, by_biases = None, _matrix(before[:, 0]), sums.sum(0)
        if wants_input:
            by_input = empty((steps, rows, self._x.shape[1]))
            multiply_matrices(_matrix(by_gates), in_panels(input_weight), _matrix(by_input), False)
        if self._is_lstm:
            by_weights = _weight_gradients(by_gates, self._x, hidden)
        else:
            by_weights = _weight_gradients(by_gates, self._x) + _weight_gradients(by_mixed, hidden)
        return [by_input, by_state, *by_weights, by_biases[0], by_biases[0 if self._is_lstm else 1]]


def _matrix(array: Array) -> Array:
    return memory_of(array, tuple(range(array.ndim))).reshape(-1, array.shape[-1])


def _weight_gradients(gradient: Array, *inputs: Array) -> list[Array]:
    """`gradient.T @ x` for each input, computed transposed, so that the wide operand is laid out once for all."""
    gradient = _matrix(gradient)
    totals = [empty((x.shape[1], gradient.shape[1])) for x in inputs]
    for top in range(0, len(gradient), _DEPTH_BLOCK):
        panels = in_panels(gradient[top : top + _DEPTH_BLOCK])
        for x, total in zip(inputs, totals):
            multiply_matrices(_matrix(x[top : top + _DEPTH_BLOCK].T), panels, total, top > 0)
    return [in_order(total.T, (0, 1)) for total in totals]


@functools.cache
def _forward(is_lstm: int) -> Callable[..., None]:
    @kernel
    def run(saved: Any, weight: Array, biases: Array, outputs: Array, times: Array, lengths: Array) -> None:
        gates, mixed, before, after = saved
        for time in times:
            multiply_panels(before[time, 0], weight, mixed[time], bool(is_lstm))
            if is_lstm:
                lstm_step(gates[time], biases, before[time], after[time], outputs[time], lengths, time)
            else:
                gru_step(gates[time], mixed[time], biases, before[time], after[time], outputs[time], lengths, time)

    return run


@functools.cache
def _backward(is_lstm: int) -> Callable[..., None]:
    @kernel
    def run(
        saved: Any, weight: Array, by_outputs: Array, by_state: Array, changes: Any, times: Array, lengths: Array
    ) -> None:
        (gates, mixed, before, after), (by_gates, by_mixed, sums) = saved, changes
        for time in times[::-1]:
            now = gates[time], mixed[time], before[time], after[time]
            results = by_gates[time], by_mixed[time], sums[time]
            if is_lstm:
                lstm_step_adjoint(now, by_outputs[time], by_state, results, lengths, time)
            else:
                gru_step_adjoint(now, by_outputs[time], by_state, results, lengths, time)
            multiply_panels(by_mixed[time], weight, by_state[0], True)

    return run
