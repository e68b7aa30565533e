"""The op that runs one direction of one recurrent layer over all time steps, and one step of its cell."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, ShapeError, as_field, optional_field
from distnn.autodiff.fused import fused_field, jacobians_of
from distnn.autodiff.fusion import settle
from distnn.autodiff.ops.arithmetic import values_of, where
from distnn.autodiff.ops.dense import linear
from distnn.autodiff.ops.shaping import stack
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import in_order
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.ops.recurrence import Recurrence

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
STATES = {"lstm": 2, "gru": 1, "tanh": 1, "relu": 1}


@traced
def recurrent(
    cell: str,
    x: Operand,
    state: Sequence[Operand] | None,
    weight_ih: DifferentiableField,
    weight_hh: DifferentiableField,
    bias_ih: DifferentiableField | None,
    bias_hh: DifferentiableField | None,
    lengths: Operand | None,
    reverse: bool,
) -> tuple[DifferentiableField, ...]:
    """Returns the outputs (T, N, units) for `x` (T, N, features), then each part of the final state, (N, units).

    `state` is (h, c) for an "lstm" and (h,) for a "gru" or a plain "tanh" or "relu" cell, and defaults to zeros. A row
    ends after its entry in `lengths`: its later outputs are zeros, its final state is taken there, and `reverse` starts
    from there.
    """
    x, units, parts = as_field(x), weight_hh.shape[-1], STATES[cell]
    (steps, rows, features), width = x.shape, GATES[cell] * units
    start = as_field(np.zeros((parts, rows, units), FLOAT)) if state is None else stack(list(state))
    inputs = {"input": x, "state": start, "weight_ih": weight_ih, "weight_hh": weight_hh}
    inputs |= {"bias_ih": optional_field(bias_ih), "bias_hh": optional_field(bias_hh)}  # type: ignore[dict-item]
    shapes = x.shape, (parts, rows, units), (width, features), (width, units), (width,), (width,)
    for (name, field), shape in zip(inputs.items(), shapes):
        if field is not None and field.shape != shape:
            raise ShapeError(f"Expected {name} to have shape {shape}, but it has {field.shape}.")
    ends = _checked_lengths(lengths, steps, rows)

    def composed(*fields: Any) -> DifferentiableField:
        return _unrolled(cell, *fields, ends=ends, reverse=reverse)

    values, first, *weights = values_of(x, start, weight_ih, weight_hh, floats=True)
    if values.dtype != FLOAT or not values.size:
        result = composed(*inputs.values())
    else:
        biases = np.array([np.zeros(width) if bias is None else bias.forward for bias in (bias_ih, bias_hh)], FLOAT)
        run = Recurrence(list(GATES).index(cell), values, first, (weights[0], weights[1]), biases, ends, reverse)

        adjoints = partial(run.adjoints, wants_input=x.needs_gradient)
        result = fused_field(run.result, inputs, jacobians_of(composed, inputs), adjoints)
    # The gradient is put in this order first, as NumPy is slow to transpose it into place.
    port = GradientPort(result[:steps], lambda t: t, lambda g: in_order(g, (0, 1, 2)))
    return DifferentiableField(port.field.forward, input=port), *(result[steps + part] for part in range(parts))


def cell_step(
    cell: str, x: Operand, state: Sequence[Operand], weight_ih: Operand, weight_hh: Operand, *biases: Operand | None
) -> tuple[DifferentiableField, ...]:
    """Returns the state after one step, for `x` of shape (N, features)."""
    hidden = as_field(state[0])
    from_input, from_state = linear(x, weight_ih, biases[0]), linear(hidden, weight_hh, biases[1])
    if cell == "gru":
        (reset, keep, given), (reset_by, keep_by, recalled) = from_input.chunk(3, -1), from_state.chunk(3, -1)
        candidate = (given + (reset + reset_by).sigmoid() * recalled).tanh()
        return (candidate + (keep + keep_by).sigmoid() * (hidden - candidate),)
    if cell != "lstm":
        return (getattr(from_input + from_state, cell)(),)
    write, keep, candidate, read = (from_input + from_state).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    settle(memory)
    return read.sigmoid() * memory.tanh(), memory


def _checked_lengths(lengths: Operand | None, steps: int, rows: int) -> Array:
    if lengths is None:
        return np.full(rows, steps, np.int64)
    values = np.asarray(lengths)
    if values.shape not in ((rows,), (rows, 1)):
        raise ShapeError(f"Expected a length for each of {rows} rows, but got lengths of shape {values.shape}.")
    if (wrong := values[(values < 0) | (values > steps) | (values != np.floor(values))]).size:
        raise ValueError(f"Got the length {wrong[0]}, but lengths are whole numbers from 0 to the {steps} time steps.")
    return values.astype(np.int64).ravel()


def _unrolled(cell: str, x: Any, start: Any, *weights: Any, ends: Array, reverse: bool) -> DifferentiableField:
    """Computes the same in simple ops, as the reference. It stacks the outputs and then the final state."""
    state, outputs = start.unbind(), {}
    for time in reversed(range(len(x))) if reverse else range(len(x)):
        new = cell_step(cell, x[time], state, *weights)
        is_running = (time < ends)[:, None]
        state = [where(is_running, after, before) for after, before in zip(new, state)]
        outputs[time] = where(is_running, new[0], 0.0)
    return stack([*(outputs[time] for time in range(len(x))), *state])
