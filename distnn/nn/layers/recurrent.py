"""Recurrent layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.arguments import check_choice, whole_number
from distnn.autodiff.field import DifferentiableField, Operand, ShapeError, as_field
from distnn.autodiff.ops.recurrent import GATES, STATES, cell_step, recurrent
from distnn.autodiff.ops.shaping import cat, stack
from distnn.kernels.memory import FLOAT
from distnn.nn.layers.dropout import checked_probability, dropout
from distnn.nn.layers.linear import uniform_parameter
from distnn.nn.module import Module

_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Recurrent(Module):
    _cell: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__()
        self.input_size = whole_number("input_size", input_size)
        self.hidden_size = whole_number("hidden_size", hidden_size)
        self.num_layers = whole_number("num_layers", num_layers)
        self.bias, self.batch_first, self.bidirectional = bool(bias), bool(batch_first), bool(bidirectional)
        self.dropout = checked_probability(dropout)
        width = GATES[self._cell] * self.hidden_size
        for layer in range(num_layers):
            features = len(self._directions()) * self.hidden_size if layer else self.input_size
            shapes = [(width, features), (width, self.hidden_size), (width,), (width,)][: 4 if bias else 2]
            for direction in self._directions():
                for name, shape in zip(_PARAMETERS, shapes):
                    setattr(self, f"{name}_l{layer}{direction}", uniform_parameter(shape, hidden_size))

    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def _run(self, input: Operand, state: Sequence[Operand] | None, lengths: Operand | None) -> tuple[Any, ...]:
        x = as_field(input)
        if x.ndim != 3 or x.shape[2] != self.input_size:
            axes = "N, T" if self.batch_first else "T, N"
            raise ShapeError(f"Expected an input of shape ({axes}, {self.input_size}), but got {x.shape}.")
        names = [f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in self._directions()]
        weights = [[getattr(self, kind + name, None) for kind in _PARAMETERS] for name in names]
        p = self.dropout * self.training
        return run_layers(self._cell, x, state, weights, p, self.bidirectional, self.batch_first, lengths)


def run_layers(
    cell: str,
    x: DifferentiableField,
    state: Sequence[Operand] | None,
    weights: Sequence[Sequence[Any]],
    p: float,
    bidirectional: bool,
    batch_first: bool,
    lengths: Operand | None = None,
) -> tuple[DifferentiableField, ...]:
    """Returns the outputs and each part of the final state. `weights` has four for each layer and direction."""
    x = x.transpose(0, 1) if batch_first else x
    starts = None if state is None else list(map(as_field, state))
    shape = (len(weights), x.shape[1], weights[0][1].shape[1])
    if wrong := [start.shape for start in starts or () if start.shape != shape]:
        raise ShapeError(f"Expected an initial state of shape {shape}, but got {wrong[0]}.")

    finals: list[Any] = []
    while len(finals) < len(weights):
        x, outputs = dropout(x, p, bool(finals)), []
        for reverse in (False, True)[: 1 + bidirectional]:
            start = None if starts is None else [each[len(finals)] for each in starts]
            output, *final = recurrent(cell, x, start, *weights[len(finals)], lengths=lengths, reverse=reverse)  # type: ignore[misc]
            outputs.append(output)
            finals.append(final)
        x = cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(stack, zip(*finals))


class LSTM(_Recurrent):
    """Runs long short-term memory over (T, N, input_size), or (N, T, input_size) with `batch_first`, which a fit needs.

    It returns `output, (h_n, c_n)`. With `lengths`, each row stops at its own end as in PyTorch's packed sequences:
    its later outputs are zeros, its final state is taken there, and the reverse direction starts there.
    """

    _cell = "lstm"

    def forward(
        self, input: Operand, hx: tuple[Operand, Operand] | None = None, *, lengths: Operand | None = None
    ) -> tuple[DifferentiableField, tuple[DifferentiableField, DifferentiableField]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError("An LSTM's initial state is a pair, (h_0, c_0). To give lengths, write lengths=...")
        output, hidden, cell = self._run(input, hx, lengths)
        return output, (hidden, cell)


class GRU(_Recurrent):
    """Runs gated recurrent units. It is used like `LSTM`, but its state is one field, so it returns `output, h_n`."""

    _cell = "gru"

    def forward(
        self, input: Operand, hx: Operand | None = None, *, lengths: Operand | None = None
    ) -> tuple[DifferentiableField, DifferentiableField]:
        output, hidden = self._run(input, None if hx is None else [hx], lengths)
        return output, hidden


class RNN(GRU):
    """Runs a plain recurrent network, whose `nonlinearity` is "tanh" or "relu". It is used like `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *others: Any,
        **options: Any,
    ) -> None:
        check_choice("nonlinearity", nonlinearity, "tanh", "relu")
        self._cell = self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, num_layers, *others, **options)


class _Cell(Module):
    _cell: str

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__()
        self.input_size = whole_number("input_size", input_size)
        self.hidden_size = whole_number("hidden_size", hidden_size)
        width = GATES[self._cell] * hidden_size
        for name, shape in zip(_PARAMETERS, [(width, input_size), (width, hidden_size), (width,), (width,)]):
            setattr(self, name, uniform_parameter(shape, hidden_size) if bias or len(shape) == 2 else None)

    def _step(self, x: Operand, state: Sequence[Operand] | None) -> tuple[DifferentiableField, ...]:
        start = state or [np.zeros((len(as_field(x)), self.hidden_size), FLOAT)] * STATES[self._cell]
        return cell_step(self._cell, x, start, *(getattr(self, name) for name in _PARAMETERS))


class LSTMCell(_Cell):
    """Takes one step of an `LSTM` on (N, input_size), from the state `(h, c)` or from zeros, and returns the next."""

    _cell = "lstm"

    def forward(self, input: Operand, hx: tuple[Operand, Operand] | None = None) -> tuple[DifferentiableField, ...]:
        return self._step(input, hx)


class GRUCell(_Cell):
    """Takes one step of a `GRU` on (N, input_size), from the state `h` or from zeros, and returns the next."""

    _cell = "gru"

    def forward(self, input: Operand, hx: Operand | None = None) -> DifferentiableField:
        return self._step(input, None if hx is None else [hx])[0]
