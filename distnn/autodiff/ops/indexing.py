"""Ops that select elements or look up rows of a table. An element that is selected twice gets both gradients."""

from typing import Any

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, Parameter, Pieces, ShapeError, as_field
from distnn.autodiff.ops.shaping import along, axis_of
from distnn.autodiff.tracing import traced
from distnn.kernels.elementwise import blank_like, broadcast_axes, copy_into
from distnn.kernels.layout import in_order
from distnn.kernels.memory import FLOAT, Array, arranged, axis_order
from distnn.kernels.rows import Rows, add_rows

_EXACT_IN_FLOAT32 = 2**24
_FEW_SELECTED = 8


@traced
def index(x: Operand, /, key: Any) -> DifferentiableField:
    """Returns `x[key]`, for any key that NumPy takes. Integer and boolean fields may be part of the key."""
    x = as_field(x)
    parts, blank = _parts(key), blank_like(x.forward)

    def scatter(gradient: Array) -> Any:
        if not any(isinstance(part, (np.ndarray, list, tuple, range)) for part in parts):
            return Pieces(blank, parts, gradient)
        whole = blank()
        whole.fill(0)
        return _add_at(whole, parts, gradient)

    return DifferentiableField(np.asarray(x.forward[parts]), input=GradientPort(x, lambda t: t[parts], scatter))


@traced
def index_put(x: Operand, /, key: Any, values: Operand, accumulate: bool = False) -> DifferentiableField:
    """Returns a copy of `x` after `x[key] = values`. With `accumulate` it adds them, a repeated position each time."""
    x, values, parts = as_field(x), as_field(values), _parts(key)
    blank, shape = blank_like(x.forward), values.shape

    def put(base: Any, given: Any) -> Array:
        y = copy_into(blank(), np.asarray(base))
        if accumulate:
            return _add_at(y, parts, np.broadcast_to(given, y[parts].shape))
        y[parts] = given
        return y

    def picked(gradient: Array) -> Array:
        chosen = np.asarray(gradient[parts])
        return chosen.sum(broadcast_axes(shape[max(len(shape) - chosen.ndim, 0) :], chosen.shape)).reshape(shape)

    def others(change: Array) -> Array:
        return change if accumulate else put(change, 0)

    ports = {"input": GradientPort(x, others, others), "values": GradientPort(values, lambda t: put(0, t), picked)}
    return DifferentiableField(put(x.forward, values.forward), **(ports if x.dtype.kind == "f" else {}))


def scatter(x: Operand, /, dim: int, index: Operand, src: Operand) -> DifferentiableField:
    """Writes `src` where `gather` would read."""
    return index_put(x, *_scattering(as_field(x), dim, as_field(index), as_field(src)))


def scatter_add(x: Operand, /, dim: int, index: Operand, src: Operand) -> DifferentiableField:
    return index_put(x, *_scattering(as_field(x), dim, as_field(index), as_field(src)), accumulate=True)


def index_select(x: Operand, /, dim: int, index: Operand) -> DifferentiableField:
    return along(x, dim, as_field(index).flatten())


def one_hot(ids: Operand, /, num_classes: int) -> DifferentiableField:
    return (as_field(ids).unsqueeze(-1) == np.arange(num_classes)).to(np.int64)


def tril(x: Operand, /, diagonal: int = 0) -> DifferentiableField:
    """Zeroes each matrix above its `diagonal`."""
    x = as_field(x)
    return x.masked_fill(_diagonals(x) > diagonal, 0)


def triu(x: Operand, /, diagonal: int = 0) -> DifferentiableField:
    x = as_field(x)
    return x.masked_fill(_diagonals(x) < diagonal, 0)


def _diagonals(x: DifferentiableField) -> DifferentiableField:
    return as_field(np.arange(x.shape[-1])) - np.arange(x.shape[-2])[:, None]


def _scattering(
    x: DifferentiableField, dim: int, index: DifferentiableField, src: DifferentiableField
) -> tuple[Any, Any]:
    key: list[Any] = list(np.indices(index.shape, sparse=True))
    key[axis_of(x.shape, dim)] = index
    return tuple(key), src[tuple(map(slice, index.shape))] if src.ndim else src


def _parts(key: Any) -> tuple:
    parts = key if isinstance(key, tuple) else (key,)
    return tuple([part.forward if isinstance(part, DifferentiableField) else part for part in parts])


def _add_at(whole: Array, parts: tuple, values: Array) -> Array:
    if whole.size > _FEW_SELECTED * values.size:
        np.add.at(whole, parts, values)
    else:  # On one axis, `add.at` is several times faster, which pays for numbering the elements.
        order = axis_order(whole)
        places = arranged(np.arange(whole.size), whole.shape, order)[parts]
        np.add.at(whole.transpose(order).ravel(), places.ravel(), values.ravel())
    return whole


@traced
def gather(x: Operand, /, dim: int, index: Operand) -> DifferentiableField:
    """Selects along one axis. For dim=1, `y[i, j] = x[i, index[i, j]]`."""
    x, positions = as_field(x), np.asarray(index)
    axis = axis_of(x.shape, dim)
    if positions.ndim != x.ndim or any(positions.shape[k] > x.shape[k] for k in range(x.ndim) if k != axis):
        raise ShapeError(f"Indices of shape {positions.shape} do not fit an input of shape {x.shape} along dim {dim}.")
    key: list[Array] = list(np.indices(positions.shape, sparse=True))
    key[axis] = checked_ids(positions, x.shape[axis])
    return x[tuple(key)]


class SparseParameter(Parameter):
    """An embedding table whose gradient in a training step is `touched`, which has only the rows looked up."""

    sparse = True
    touched: Rows

    def add_gradients(self, earlier: Any, later: Any) -> Any:
        return _as_rows(earlier) + _as_rows(later) if self._overwrite else super().add_gradients(earlier, later)

    def receive(self, gradient: Any) -> None:
        if not self._overwrite:
            return super().receive(gradient)
        self.touched, self._overwrite, self._buffer_is_free = _as_rows(gradient), False, False

    def zero_grad(self) -> None:
        super().zero_grad()
        if self._overwrite:
            self.touched = Rows.empty(0, self.shape[1])


def _as_rows(gradient: Array | Rows) -> Rows:
    """Turns a dense gradient into rows. It comes from another op, such as an output layer tied to the table."""
    if isinstance(gradient, Rows):
        return gradient
    values = np.array(np.asarray(gradient), FLOAT, order="C")
    return Rows(np.arange(len(values)), values)


@traced
def embedding(ids: Operand, /, weight: Operand, padding_idx: int | None = None) -> DifferentiableField:
    """Returns the rows of `weight` that have these ids. Row `padding_idx` is not learned."""
    table = as_field(weight)
    if table.ndim != 2:
        raise ShapeError(f"An embedding table has the shape (ids, features), but got {table.shape}.")
    padding = padding_row(padding_idx, len(table))
    rows, blank = checked_ids(np.asarray(ids), table.shape[0]), blank_like(table.forward)

    def jacobian(tangent: Array) -> Array:
        return tangent[rows] if padding is None else tangent[rows] * (rows != padding)[..., None]

    def adjoint(gradient: Array) -> Any:
        found, values = rows.ravel(), in_order(gradient, tuple(range(gradient.ndim))).reshape(rows.size, table.shape[1])
        if padding is not None:
            found, values = found[found != padding], values[found != padding]
        if isinstance(table, SparseParameter) and table._overwrite:
            return Rows.summed(found, values)
        whole = table.gradient_buffer()
        whole = blank() if whole is None else whole
        whole.fill(0)
        add_rows(whole, found, values)
        return whole

    return DifferentiableField(table.forward.take(rows, 0), weight=GradientPort(table, jacobian, adjoint))


@traced
def sum_by_bag(x: DifferentiableField, bags: Array, count: int) -> DifferentiableField:
    """Sums the rows of `x` into `count` bags. Row `i` goes into bag `bags[i]`."""

    def summed(rows: Array) -> Array:
        sums = np.zeros((count, rows.shape[1]), rows.dtype)
        add_rows(sums, bags, np.ascontiguousarray(rows))
        return sums

    return DifferentiableField(summed(x.forward), input=GradientPort(x, summed, lambda gradient: gradient[bags]))


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """Checks `padding_idx`, and returns it counted from the table's first row."""
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx={padding_idx} is not a row of a table with {rows} rows.")
    return None if padding_idx is None else padding_idx % rows


def checked_ids(values: Array, count: int) -> Array:
    if values.dtype.kind == "f":
        inexact = (values != np.floor(values)) | (np.abs(values) >= _EXACT_IN_FLOAT32)
        if inexact.any():
            raise ValueError(f"Got the id {values[inexact][0]}, which is not exactly whole. Store ids as integers.")
    ids = values.astype(np.int64, copy=False)
    if ids.size and ids.view(np.uint64).max() >= count:  # Read as unsigned, a negative id is too large.
        outside = values[(values < 0) | (values >= count)][0]
        raise ValueError(f"Got the id {outside}, but there are {count} entries, so ids run from 0 to {count - 1}.")
    return ids
