"""One time step of an LSTM or a GRU after its products, and that step's adjoint. Lanes run along the hidden units.

`gates` has a row for each sequence, with its gates side by side in PyTorch's order. `state` is (parts, rows, units):
the hidden state, then an LSTM's cell state. A row whose length is not above `time` keeps its state, and outputs zeros.
"""

from typing import Any

from distnn.kernels.jit import inline
from distnn.kernels.memory import Array
from distnn.kernels.smooth import sigmoid, tanh
from distnn.kernels.vectors import LANES, advance, fma, load_first, pointer, splat, store_first


@inline
def _row(array: Array, row: int) -> Any:
    """Rows are counted through all axes but the last."""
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
def _rest(before: Array, after: Array, output: Array, row: int) -> None:
    parts, rows, units = before.shape
    _clear(_row(output, row), units)
    for at in range(row, parts * rows, rows):
        for unit in range(0, units, LANES):
            _put(_row(after, at), 0, unit, units, _get(_row(before, at), 0, unit, units))


@inline
def lstm_step(
    gates: Array, biases: Array, before: Array, after: Array, output: Array, lengths: Array, time: int
) -> None:
    """`gates` holds the sum of the input's product and the state's. The gates' values replace it."""
    _, rows, units = before.shape
    input_bias, hidden_bias = _row(biases, 0), _row(biases, 1)
    for row in range(rows):
        if time >= lengths[row]:
            _rest(before, after, output, row)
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
def lstm_step_adjoint(saved: Any, by_output: Array, by_state: Array, changes: Any, lengths: Array, time: int) -> None:
    """Fills the gradients of both products, and their sums over the rows.

    `by_state` goes back by one step, but for what passes through the state's product.
    """
    (gates, _, before, after), (by_gates, _, sums), one = saved, changes, splat(1.0)
    _, rows, units = before.shape
    for row in range(rows):
        gate, out, total = _row(gates, row), _row(by_gates, row), _row(sums, 0)
        if time >= lengths[row]:
            _clear(out, 4 * units)
            continue
        by_hidden, by_cell = _row(by_state, row), _row(by_state, rows + row)
        for unit in range(0, units, LANES):
            write, keep = _get(gate, 0, unit, units), _get(gate, 1, unit, units)
            candidate, read = _get(gate, 2, unit, units), _get(gate, 3, unit, units)
            squashed = tanh(_get(_row(after, rows + row), 0, unit, units))
            hidden = _get(by_hidden, 0, unit, units) + _get(_row(by_output, row), 0, unit, units)
            cell = fma(hidden * read, one - squashed * squashed, _get(by_cell, 0, unit, units))
            earlier = _get(_row(before, rows + row), 0, unit, units)
            _put_and_add(out, total, 0, unit, units, cell * candidate * write * (one - write))
            _put_and_add(out, total, 1, unit, units, cell * earlier * keep * (one - keep))
            _put_and_add(out, total, 2, unit, units, cell * write * (one - candidate * candidate))
            _put_and_add(out, total, 3, unit, units, hidden * squashed * read * (one - read))
            _put(by_cell, 0, unit, units, cell * keep)
            _put(by_hidden, 0, unit, units, splat(0.0))


@inline
def gru_step(
    gates: Array, mixed: Array, biases: Array, before: Array, after: Array, output: Array, lengths: Array, time: int
) -> None:
    """As `lstm_step`, with the state's product apart in `mixed`. The adjoint needs the candidate's part of that."""
    _, rows, units = before.shape
    input_bias, hidden_bias = _row(biases, 0), _row(biases, 1)
    for row in range(rows):
        if time >= lengths[row]:
            _rest(before, after, output, row)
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
def gru_step_adjoint(saved: Any, by_output: Array, by_state: Array, changes: Any, lengths: Array, time: int) -> None:
    """As `lstm_step_adjoint`."""
    (gates, mixed, before, _), (by_gates, by_mixed, sums), one = saved, changes, splat(1.0)
    _, rows, units = before.shape
    for row in range(rows):
        gate, out, mix_out = _row(gates, row), _row(by_gates, row), _row(by_mixed, row)
        if time >= lengths[row]:
            _clear(out, 3 * units)
            _clear(mix_out, 3 * units)
            continue
        for unit in range(0, units, LANES):
            reset, keep, candidate = _get(gate, 0, unit, units), _get(gate, 1, unit, units), _get(gate, 2, unit, units)
            hidden = _get(_row(by_state, row), 0, unit, units) + _get(_row(by_output, row), 0, unit, units)
            by_candidate = hidden * (one - keep) * (one - candidate * candidate)
            by_reset = by_candidate * _get(_row(mixed, row), 2, unit, units) * reset * (one - reset)
            by_keep = hidden * (_get(_row(before, row), 0, unit, units) - candidate) * keep * (one - keep)
            for side in range(2):
                target, total = mix_out if side else out, _row(sums, side)
                _put_and_add(target, total, 0, unit, units, by_reset)
                _put_and_add(target, total, 1, unit, units, by_keep)
                _put_and_add(target, total, 2, unit, units, by_candidate * reset if side else by_candidate)
            _put(_row(by_state, row), 0, unit, units, hidden * keep)
