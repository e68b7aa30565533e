"""Runs chains of element-wise ops, and a sum at their end, in one pass over memory each way.

An op is a `Formula`. A chain of them compiles to one program for its value and one for its gradients, which recomputes
what is in between. A single op is a chain of one, so fusing changes no bit of a value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distnn.autodiff.field import DifferentiableField, Operand, ShapeError, constant, recording
from distnn.autodiff.fused import fused_field
from distnn.autodiff.fusion import Deferred, is_fusing, is_open
from distnn.kernels.elementwise import Shape, kept_shape, order_like, run
from distnn.kernels.instructions import COPY, Expression, Program
from distnn.kernels.memory import FLOAT, Array

_MAX_OPS = 24  # Longer chains have more values alive than the first-level cache holds.
_PORT_NAMES = {1: ("input",), 2: ("left", "right")}


class Formula(NamedTuple):
    """An op as expressions: `value(*operands)`, and `adjoints(gradient, value, *operands)` with one for each operand.

    An operand that no gradient can reach has None, or is left out at the end.
    """

    value: Callable[..., Expression]
    adjoints: Callable[..., Sequence[Expression | None]]


# A chain's ops, each with the numbers of its operands. Leaves count down from -1, and the ops' results up from 0.
_Steps = tuple[tuple[Formula, tuple[int, ...]], ...]


class _Term:
    """A node of a chain: an op on other terms, or a leaf, which has an array and may have a field."""

    __slots__ = ("array", "field", "formula", "is_fused", "operands", "ops")

    def __init__(
        self, formula: Formula | None, operands: Sequence[_Term], field: Any = None, array: Any = None
    ) -> None:
        self.formula, self.operands, self.field, self.array = formula, operands, field, array
        self.ops: int = 1 + sum([operand.ops for operand in operands]) if formula else 0
        self.is_fused = False


class _Chain(Deferred):
    term: _Term

    def take(self, result: DifferentiableField) -> None:
        super().take(result)
        self.term.__init__(None, (), self, self.forward)  # type: ignore[misc]  # Longer chains now start from here.
        del self.term


def apply(formula: Formula, *operands: Operand) -> DifferentiableField:
    """Applies an element-wise op in float32, or in float64 if a field has that type."""
    given: list[Any] = [x if isinstance(x, DifferentiableField) else numbers_of(x) for x in operands]
    shape, dtype, needs_gradient = given[0].shape, FLOAT, False
    for x in given:
        if x.shape != shape and x.shape:
            shape = broadcast_shape(shape, x.shape)
        if isinstance(x, DifferentiableField):
            dtype, needs_gradient = x.dtype if x.dtype == np.float64 else dtype, needs_gradient or x.needs_gradient
    defers = dtype == FLOAT and is_fusing()
    term = _Term(formula, [_term_of(x, shape, dtype, defers) for x in given])
    if not defers:
        return _evaluated(term, shape, shape)
    chain = _Chain(shape, functools.partial(_evaluated, term, shape, shape), needs_gradient)
    chain.term = term
    return chain


def summed(x: Any, axes: tuple[int, ...]) -> DifferentiableField | None:
    """Returns the sums along `axes`, which stay, in the pass that computes `x`. It returns None if `x` is no chain."""
    if not is_open(x, _Chain) or x.term.is_fused or len(axes) == x.ndim:
        return None
    return _evaluated(x.term, x.shape, kept_shape(x.shape, axes))


@functools.lru_cache(4096)
def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"Shapes {' and '.join(map(str, shapes))} do not broadcast together.") from None


def unrepeated(array: Array) -> Array:
    """Returns the array that was broadcast to give this one."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def numbers_of(value: Any) -> Array:
    array = np.asarray(value)
    return array if array.dtype.kind == "f" else constant(array).forward


def _term_of(x: Any, shape: Shape, dtype: np.dtype, defers: bool) -> _Term:
    """Joins a chain unless that would repeat its work: for each broadcast copy, or in every later pass."""
    if not isinstance(x, DifferentiableField):
        return _Term(
            None, (), None, np.array(x, dtype) if defers else np.asarray(x, dtype)
        )  # The caller may change it.
    if defers and is_open(x, _Chain) and x.shape == shape and not x.term.is_fused and x.term.ops < _MAX_OPS:
        return x.term
    array = x.forward
    if array.dtype.kind != "f":
        return _Term(None, (), None, unrepeated(array).astype(dtype))
    return _Term(None, (), x, np.asarray(array, dtype))


def _flattened(root: _Term) -> tuple[_Steps, list[_Term]]:
    """Returns a chain's steps and its leaves. Several ops that read one field share a leaf."""
    if root.ops == 1:
        return ((root.formula, (-1, -2, -3)[: len(root.operands)]),), list(root.operands)  # type: ignore[return-value]
    steps: list[Any] = []
    leaves: list[_Term] = []
    numbers: dict[int, int] = {}
    _visit(root, steps, leaves, numbers)
    return tuple(steps), leaves


def _visit(term: _Term, steps: list[Any], leaves: list[_Term], numbers: dict[int, int]) -> int:
    key = id(term if term.field is None else term.field)
    if key not in numbers:
        if term.formula is None:
            leaves.append(term)
            numbers[key] = -len(leaves)
        else:
            operands = tuple([_visit(operand, steps, leaves, numbers) for operand in term.operands])
            numbers[key], term.is_fused = len(steps), True
            steps.append((term.formula, operands))
    return numbers[key]


def _evaluated(root: _Term, shape: Shape, kept: Shape) -> DifferentiableField:
    (steps, leaves), root.is_fused = _flattened(root), True
    arrays = [leaf.array for leaf in leaves]
    (y,) = run(_value_program(steps, len(arrays)), arrays, shape, (kept,))
    if not recording.enabled:
        return DifferentiableField(y)
    places = [place for place, leaf in enumerate(leaves) if leaf.field is not None]
    fields, dtype = [leaves[place].field for place in places], y.dtype
    order = order_like(shape, y.strides) if kept == shape else None

    def through(change: Array, wanted: tuple[int, ...], shapes: tuple[Shape, ...]) -> list[Array]:
        change = np.asarray(change, dtype)
        passed = tuple([each == shape == change.shape for each in shapes])
        program, sources = _gradient_program(steps, len(arrays), wanted, passed)
        if program is None:
            return [change] * len(wanted)
        shapes = tuple([each for each, source in zip(shapes, sources) if source >= 0])
        results = [*run(program, [*arrays, change], shape, shapes, order), change]
        return [results[source] for source in sources]

    def jacobian(place: int, tangent: Array) -> Array:
        (change,) = through(tangent, (place,), (shape,))  # Element by element, a Jacobian is its own adjoint.
        return change.sum(tuple(axis for axis, size in enumerate(kept) if size != shape[axis]), keepdims=True)

    def adjoints(gradient: Array) -> list[Array | None]:
        wanted = {place: field.shape for place, field in zip(places, fields) if field.needs_gradient}
        padded = tuple([(1,) * (len(shape) - len(each)) + each for each in wanted.values()])
        results = dict(zip(wanted, through(gradient, tuple(wanted), padded)))
        return [results[place].reshape(wanted[place]) if place in wanted else None for place in places]

    inputs = dict(zip(_PORT_NAMES.get(len(fields)) or map(str, places), fields))
    return fused_field(y, inputs, [functools.partial(jacobian, place) for place in places], adjoints)


def _expressions(steps: _Steps, leaves: int) -> tuple[list[Expression], dict[int, Expression]]:
    inputs = [Expression() for _ in range(leaves)]
    values = {-1 - place: each for place, each in enumerate(inputs)}
    for number, (formula, operands) in enumerate(steps):
        values[number] = formula.value(*(values[operand] for operand in operands))
    return inputs, values


@functools.lru_cache(4096)
def _value_program(steps: _Steps, leaves: int) -> Program:
    inputs, values = _expressions(steps, leaves)
    return Program(inputs, [values[len(steps) - 1]])


@functools.lru_cache(4096)
def _gradient_program(
    steps: _Steps, leaves: int, wanted: tuple[int, ...], may_pass: tuple[bool, ...]
) -> tuple[Program | None, list[int]]:
    """Returns a program from the leaves and the gradient, and which of its outputs each wanted leaf gets.

    A leaf that gets the gradient itself, as a term of a sum does, has -1 in place of an output if `may_pass` allows.
    """
    (inputs, values), gradient = _expressions(steps, leaves), Expression()
    gradients = {len(steps) - 1: gradient}
    for number, (formula, operands) in reversed(list(enumerate(steps))):
        if number in gradients:
            shares = formula.adjoints(gradients[number], values[number], *(values[each] for each in operands))
            for operand, share in zip(operands, shares):
                if share is not None:
                    gradients[operand] = gradients[operand] + share if operand in gradients else share
    outputs: list[Expression] = []
    sources = []
    for place, passes in zip(wanted, may_pass):
        share = gradients.get(-1 - place) or Expression(COPY, 0.0)
        sources.append(-1 if share is gradient and passes else len(outputs))
        outputs += [share] * (sources[-1] >= 0)
    return Program([*inputs, gradient], outputs) if outputs else None, sources
