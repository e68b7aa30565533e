"""Runs one direction of one recurrent layer over all time steps, forward and backward.

Only the product with the state has to wait for the step before. The product with the input, and the gradients of both
weights, each take one matrix product for a span of steps.

Within a step, SIMD lanes run along the hidden units. `gates` has a row for each sequence, with its gates side by side
in PyTorch's order. A state is (parts, rows, units): the hidden state, then an LSTM's cell state. A sequence that has
ended keeps its state, and outputs zeros. A name that starts with `d_` is a gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.kernels.instructions import sigmoid, tanh
from distnn.kernels.jit import inline, kernel
from distnn.kernels.layout import in_order, memory_of
from distnn.kernels.memory import FLOAT, Array, empty
from distnn.kernels.panels import in_panels, multiply_matrices, multiply_panels
from distnn.kernels.vectors import LANES, advance, at_least, fma, load_first, pointer, splat, store_first, where_greater

LSTM, GRU, TANH, RELU = range(4)
_SPAN_ROWS = 512  # The time steps are taken in spans of this many rows in all, whose gates stay in cache.


class Recurrence:
    """Runs `x` (T, N, features) from `state` (parts, N, units), which has two parts for an LSTM and else one.

    `result` is (T + parts, N, units): the outputs, then the final state. `biases` has the input's and the state's.
    """

    def __init__(
        self,
        cell: int,
        x: Array,
        state: Array,
        weights: tuple[Array, Array],
        biases: Array,
        lengths: Array,
        reverse: bool,
    ) -> None:
        (steps, rows, _), (parts, _, units), width = x.shape, state.shape, len(weights[0])
        self._weights, self._cell, self._x = weights, cell, _matrix(x).reshape(x.shape)
        self._lengths, self._direction = lengths, -1 if reverse else 1
        span = max(1, _SPAN_ROWS // rows)
        self._spans = [slice(first, min(first + span, steps)) for first in range(0, steps, span)][:: self._direction]
        gates, states = empty((steps, rows, width)), empty((steps + 1, parts, rows, units))
        mixed = empty(gates.shape) if cell == GRU else gates
        before, after = (states[1:], states[:-1]) if reverse else (states[:-1], states[1:])
        self._saved, self.result = (gates, mixed, before, after), empty((steps + parts, rows, units))

        before[-1 if reverse else 0] = state
        input_weight, hidden_weight = (in_panels(weight.T) for weight in weights)
        for times in self._spans:
            multiply_matrices(_matrix(self._x[times]), input_weight, _matrix(gates[times]), False)
            _forward(cell)(self._during(times), hidden_weight, biases, self.result[times], *self._order(times))
        self.result[steps:] = after[0 if reverse else -1]

    def adjoints(self, gradient: Array, wants_input: bool) -> list[Array | None]:
        """Returns the gradients of `x`, the state, both weights and both biases."""
        (gates, _, before, _), is_gru = self._saved, self._cell == GRU
        (steps, _, width), gradient = gates.shape, _matrix(gradient).reshape(gradient.shape)
        d_state, sums = gradient[steps:].copy(), np.zeros((steps, 2, width), FLOAT)
        d_input = empty(self._x.shape) if wants_input else None
        input_weight, hidden_weight = map(in_panels, self._weights)
        d_weights = [empty(weight.T.shape) for weight in self._weights]  # Transposed, so that one packing serves both.
        for number, times in enumerate(self._spans[::-1]):
            d_gates = empty(gates[times].shape)
            d_mixed = empty(d_gates.shape) if is_gru else d_gates
            changes, order = (d_gates, d_mixed, sums[times]), self._order(times)
            _backward(self._cell)(self._during(times), hidden_weight, gradient[times], d_state, changes, *order)
            if d_input is not None:
                multiply_matrices(_matrix(d_gates), input_weight, _matrix(d_input[times]), False)
            panels = in_panels(_matrix(d_gates))
            multiply_matrices(_matrix(_matrix(self._x[times]).T), panels, d_weights[0], number > 0)
            panels = in_panels(_matrix(d_mixed)) if is_gru else panels
            multiply_matrices(_matrix(_matrix(before[times, 0]).T), panels, d_weights[1], number > 0)
        d_biases = sums.sum(0)
        return [d_input, d_state, *(in_order(each.T, (0, 1)) for each in d_weights), d_biases[0], d_biases[int(is_gru)]]

    def _during(self, times: slice) -> tuple[Array, ...]:
        return tuple(each[times] for each in self._saved)

    def _order(self, times: slice) -> tuple[Array, Array]:
        """Returns a span's time steps in their order, and the rows' lengths, both counted from its start."""
        return np.arange(times.stop - times.start)[:: self._direction].copy(), self._lengths - times.start


def _matrix(array: Array) -> Array:
    return memory_of(array, tuple(range(array.ndim))).reshape(-1, array.shape[-1])


@functools.cache
def _forward(cell: int) -> Callable[..., None]:
    @kernel
    def run(saved: Any, weight: Array, biases: Array, outputs: Array, times: Array, lengths: Array) -> None:
        gates, mixed, before, after = saved
        for time in times:
            multiply_panels(before[time, 0], weight, mixed[time], cell != GRU)
            if cell == LSTM:
                lstm_step(gates[time], biases, before[time], after[time], outputs[time], lengths, time)
            elif cell == GRU:
                gru_step(gates[time], mixed[time], biases, before[time], after[time], outputs[time], lengths, time)
            else:
                plain_step(cell, gates[time], biases, before[time], after[time], outputs[time], lengths, time)

    return run


@functools.cache
def _backward(cell: int) -> Callable[..., None]:
    @kernel
    def run(
        saved: Any, weight: Array, d_outputs: Array, d_state: Array, changes: Any, times: Array, lengths: Array
    ) -> None:
        (gates, mixed, before, after), (d_gates, d_mixed, sums) = saved, changes
        for time in times[::-1]:
            now = gates[time], mixed[time], before[time], after[time]
            results = d_gates[time], d_mixed[time], sums[time]
            if cell == LSTM:
                lstm_step_adjoint(now, d_outputs[time], d_state, results, lengths, time)
            elif cell == GRU:
                gru_step_adjoint(now, d_outputs[time], d_state, results, lengths, time)
            else:
                plain_step_adjoint(cell, after[time], d_outputs[time], d_state, results, lengths, time)
            multiply_panels(d_mixed[time], weight, d_state[0], True)

    return run


@inline
def _row(array: Array, row: int) -> Any:
    """Returns a pointer to a row. Rows are counted through all axes but the last."""
    return advance(pointer(array), row * array.shape[-1])


@inline
def _get(row: Any, part: int, unit: int, units: int) -> Any:
    return load_first(row, part * units + unit, units - unit)


@inline
def _put(row: Any, part: int, unit: int, units: int, value: Any) -> None:
    store_first(row, part * units + unit, value, units - unit)


@inline
def _put_and_add(row: Any, sums: Any, part: int, unit: int, units: int, value: Any) -> None:
    _put(row, part, unit, units, value)
    _put(sums, part, unit, units, _get(sums, part, unit, units) + value)


@inline
def _clear(row: Any, size: int) -> None:
    for i in range(0, size, LANES):
        store_first(row, i, splat(0.0), size - i)


@inline
def _keep_state(before: Array, after: Array, output: Array, row: int) -> None:
    parts, rows, units = before.shape
    _clear(_row(output, row), units)
    for at in range(row, parts * rows, rows):
        for unit in range(0, units, LANES):
            _put(_row(after, at), 0, unit, units, _get(_row(before, at), 0, unit, units))


@inline
def lstm_step(
    gates: Array, biases: Array, before: Array, after: Array, output: Array, lengths: Array, time: int
) -> None:
    """Finishes one time step. `gates` holds the sum of both products, and is overwritten with the gates' values."""
    _, rows, units = before.shape
    input_bias, hidden_bias = _row(biases, 0), _row(biases, 1)
    for row in range(rows):
        if time >= lengths[row]:
            _keep_state(before, after, output, row)
            continue
        gate = _row(gates, row)
        for part in range(4):
            for unit in range(0, units, LANES):
                bias = _get(input_bias, part, unit, units) + _get(hidden_bias, part, unit, units)
                total = _get(gate, part, unit, units) + bias
                _put(gate, part, unit, units, tanh(total) if part == 2 else sigmoid(total))
        for unit in range(0, units, LANES):
            written = _get(gate, 0, unit, units) * _get(gate, 2, unit, units)
            cell = fma(_get(gate, 1, unit, units), _get(_row(before, rows + row), 0, unit, units), written)
            hidden = _get(gate, 3, unit, units) * tanh(cell)
            _put(_row(after, rows + row), 0, unit, units, cell)
            _put(_row(after, row), 0, unit, units, hidden)
            _put(_row(output, row), 0, unit, units, hidden)


@inline
def lstm_step_adjoint(saved: Any, d_output: Array, d_state: Array, changes: Any, lengths: Array, time: int) -> None:
    """Fills the gradients of both products, and their sums over the rows.

    It moves `d_state` back by one step, except for the part that passes through the state's product.
    """
    (gates, _, before, after), (d_gates, _, sums), one = saved, changes, splat(1.0)
    _, rows, units = before.shape
    for row in range(rows):
        gate, out, total = _row(gates, row), _row(d_gates, row), _row(sums, 0)
        if time >= lengths[row]:
            _clear(out, 4 * units)
            continue
        d_hidden, d_cell = _row(d_state, row), _row(d_state, rows + row)
        for unit in range(0, units, LANES):
            input_gate, forget_gate = _get(gate, 0, unit, units), _get(gate, 1, unit, units)
            candidate, output_gate = _get(gate, 2, unit, units), _get(gate, 3, unit, units)
            squashed = tanh(_get(_row(after, rows + row), 0, unit, units))
            hidden = _get(d_hidden, 0, unit, units) + _get(_row(d_output, row), 0, unit, units)
            cell = fma(hidden * output_gate, one - squashed * squashed, _get(d_cell, 0, unit, units))
            earlier = _get(_row(before, rows + row), 0, unit, units)
            _put_and_add(out, total, 0, unit, units, cell * candidate * input_gate * (one - input_gate))
            _put_and_add(out, total, 1, unit, units, cell * earlier * forget_gate * (one - forget_gate))
            _put_and_add(out, total, 2, unit, units, cell * input_gate * (one - candidate * candidate))
            _put_and_add(out, total, 3, unit, units, hidden * squashed * output_gate * (one - output_gate))
            _put(d_cell, 0, unit, units, cell * forget_gate)
            _put(d_hidden, 0, unit, units, splat(0.0))


@inline
def gru_step(
    gates: Array, mixed: Array, biases: Array, before: Array, after: Array, output: Array, lengths: Array, time: int
) -> None:
    """Works like `lstm_step`, but the state's product is in `mixed`, whose candidate part the adjoint needs."""
    _, rows, units = before.shape
    input_bias, hidden_bias = _row(biases, 0), _row(biases, 1)
    for row in range(rows):
        if time >= lengths[row]:
            _keep_state(before, after, output, row)
            continue
        gate, mix = _row(gates, row), _row(mixed, row)
        for part in range(2):
            for unit in range(0, units, LANES):
                total = _get(gate, part, unit, units) + _get(input_bias, part, unit, units)
                total = total + (_get(mix, part, unit, units) + _get(hidden_bias, part, unit, units))
                _put(gate, part, unit, units, sigmoid(total))
        for unit in range(0, units, LANES):
            recalled = _get(mix, 2, unit, units) + _get(hidden_bias, 2, unit, units)
            given = _get(gate, 2, unit, units) + _get(input_bias, 2, unit, units)
            candidate = tanh(fma(_get(gate, 0, unit, units), recalled, given))
            hidden = fma(_get(gate, 1, unit, units), _get(_row(before, row), 0, unit, units) - candidate, candidate)
            _put(mix, 2, unit, units, recalled)
            _put(gate, 2, unit, units, candidate)
            _put(_row(after, row), 0, unit, units, hidden)
            _put(_row(output, row), 0, unit, units, hidden)


@inline
def gru_step_adjoint(saved: Any, d_output: Array, d_state: Array, changes: Any, lengths: Array, time: int) -> None:
    """Works like `lstm_step_adjoint`."""
    (gates, mixed, before, _), (d_gates, d_mixed, sums), one = saved, changes, splat(1.0)
    _, rows, units = before.shape
    for row in range(rows):
        gate, out, mix_out = _row(gates, row), _row(d_gates, row), _row(d_mixed, row)
        if time >= lengths[row]:
            _clear(out, 3 * units)
            _clear(mix_out, 3 * units)
            continue
        for unit in range(0, units, LANES):
            reset, keep, candidate = _get(gate, 0, unit, units), _get(gate, 1, unit, units), _get(gate, 2, unit, units)
            hidden = _get(_row(d_state, row), 0, unit, units) + _get(_row(d_output, row), 0, unit, units)
            d_candidate = hidden * (one - keep) * (one - candidate * candidate)
            d_reset = d_candidate * _get(_row(mixed, row), 2, unit, units) * reset * (one - reset)
            d_keep = hidden * (_get(_row(before, row), 0, unit, units) - candidate) * keep * (one - keep)
            for side in range(2):
                target, total = mix_out if side else out, _row(sums, side)
                _put_and_add(target, total, 0, unit, units, d_reset)
                _put_and_add(target, total, 1, unit, units, d_keep)
                _put_and_add(target, total, 2, unit, units, d_candidate * reset if side else d_candidate)
            _put(_row(d_state, row), 0, unit, units, hidden * keep)


@inline
def plain_step(
    cell: int, gates: Array, biases: Array, before: Array, after: Array, output: Array, lengths: Array, time: int
) -> None:
    """Works like `lstm_step`, for a cell that is one activation function."""
    _, rows, units = before.shape
    for row in range(rows):
        if time >= lengths[row]:
            _keep_state(before, after, output, row)
            continue
        for unit in range(0, units, LANES):
            bias = _get(_row(biases, 0), 0, unit, units) + _get(_row(biases, 1), 0, unit, units)
            total = _get(_row(gates, row), 0, unit, units) + bias
            hidden = tanh(total) if cell == TANH else at_least(total, splat(0.0))
            _put(_row(after, row), 0, unit, units, hidden)
            _put(_row(output, row), 0, unit, units, hidden)


@inline
def plain_step_adjoint(
    cell: int, after: Array, d_output: Array, d_state: Array, changes: Any, lengths: Array, time: int
) -> None:
    """Works like `lstm_step_adjoint`."""
    (d_gates, _, sums), (_, rows, units), zero = changes, after.shape, splat(0.0)
    for row in range(rows):
        if time >= lengths[row]:
            _clear(_row(d_gates, row), units)
            continue
        for unit in range(0, units, LANES):
            y = _get(_row(after, row), 0, unit, units)
            hidden = _get(_row(d_state, row), 0, unit, units) + _get(_row(d_output, row), 0, unit, units)
            total = hidden * (splat(1.0) - y * y) if cell == TANH else where_greater(y, zero, hidden, zero)
            _put_and_add(_row(d_gates, row), _row(sums, 0), 0, unit, units, total)
            _put(_row(d_state, row), 0, unit, units, zero)
