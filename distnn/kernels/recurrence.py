"""One direction of one recurrent layer over all time steps, forward and backward.

Only the state's product waits for the step before. The input's, and both weights' gradients, are one product each.
"""

import functools

import numpy as np

from distnn.kernels import cells, tiles
from distnn.kernels.dense import multiply, thread
from distnn.kernels.layout import in_order, memory_of
from distnn.kernels.memory import FLOAT, Array, empty
from distnn.kernels.product import Groups, Part, Product, table
from distnn.kernels.vectors import LANES

_PANEL = 4 * LANES


class Recurrence:
    """Runs `x` (T, N, features) from `state` (parts, N, units), which has two parts for an LSTM and one for a GRU.

    `result` is (T + parts, N, units): the outputs, then the final state. `biases` has the input's and the state's.
    """

    def __init__(
        self, x: Array, state: Array, weights: tuple[Array, Array], biases: Array, lengths: Array, reverse: bool
    ) -> None:
        (steps, rows, features), (parts, _, units) = x.shape, state.shape
        self._weights, self._lengths, self._is_lstm = weights, lengths, parts == 2
        self._times = range(steps)[::-1] if reverse else range(steps)
        self._x = memory_of(x, (0, 1, 2)).reshape(steps * rows, features)
        self._gates = multiply(self._x, weights[0].T).reshape(steps, rows, -1)
        # An LSTM's adjoint does not read the state's product, so one buffer serves all steps.
        self._mixed = [empty(self._gates.shape[1:])] * steps if self._is_lstm else list(empty(self._gates.shape))
        states = empty((steps + 1, parts, rows, units))
        self._before, self._after = (states[1:], states[:-1]) if reverse else (states[:-1], states[1:])
        self._before[self._times[0]] = state
        self.result = empty((steps + parts, rows, units))

        mix, step = _RepeatedProduct(rows, weights[1].T), cells.lstm_step if self._is_lstm else cells.gru_step
        for time in self._times:
            before, mixed = self._before[time], self._mixed[time]
            mix(before, mixed)
            step(self._gates[time], mixed, biases, before, self._after[time], self.result[time], lengths, time)
        self.result[steps:] = self._after[self._times[-1]]

    def adjoints(self, gradient: Array, wants_input: bool) -> list[Array | None]:
        """The gradients of `x`, the state, both weights and both biases."""
        (steps, rows, width), (input_weight, hidden_weight) = self._gates.shape, self._weights
        gradient = memory_of(gradient, (0, 1, 2)).reshape(gradient.shape)
        by_state, by_gates, sums = gradient[steps:].copy(), empty(self._gates.shape), np.zeros((steps, 2, width), FLOAT)
        by_mixed = by_gates if self._is_lstm else empty(by_gates.shape)

        unmix = _RepeatedProduct(rows, hidden_weight)
        step = cells.lstm_step_adjoint if self._is_lstm else cells.gru_step_adjoint
        for time in reversed(self._times):
            saved = self._gates[time], self._mixed[time], self._before[time], self._after[time]
            step(saved, gradient[time], by_state, (by_gates[time], by_mixed[time], sums[time]), self._lengths, time)
            unmix(by_mixed[time], by_state, add=True)

        by_gates, by_mixed, by_biases = by_gates.reshape(-1, width), by_mixed.reshape(-1, width), sums.sum(0)
        hidden = memory_of(self._before[:, 0], (0, 1, 2)).reshape(steps * rows, -1)
        return [
            multiply(by_gates, input_weight).reshape(steps, rows, -1) if wants_input else None,
            by_state,
            # Transposed, so that the wide operand is read along its rows.
            in_order(multiply(self._x.T, by_gates).T, (0, 1)),
            in_order(multiply(hidden.T, by_mixed).T, (0, 1)),
            by_biases[0],
            by_biases[0 if self._is_lstm else 1],
        ]


class _RepeatedProduct:
    """Multiplies many matrices of `rows` rows by `b`, which is laid out once in the order in which it is read."""

    def __init__(self, rows: int, b: Array) -> None:
        depth, columns = b.shape
        b, panels = memory_of(b, (0, 1)).reshape(b.shape), empty((-(-columns // _PANEL), depth, _PANEL))
        for panel, left in zip(panels, range(0, columns, _PANEL)):
            panel[:, : columns - left] = b[:, left : left + _PANEL]
        self._panels, self._product, self._room = panels.ravel(), _product(rows, depth, columns), thread.room

    def __call__(self, a: Array, c: Array, add: bool = False) -> None:
        self._product(a.ravel(), self._panels, c.ravel(), self._room, add=add)


@functools.lru_cache(512)
def _product(rows: int, depth: int, columns: int) -> Product:
    in_panels = table((range(-(-columns // _PANEL)), depth * _PANEL, _PANEL), (range(_PANEL), 1, 1))[:, :columns]
    part = Part(table((range(rows), depth, columns)), table((range(depth), 1, _PANEL)), in_panels)
    return Product(tiles.LANES_ALONG_COLUMNS, [part], Groups())
