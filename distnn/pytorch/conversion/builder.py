"""Collects the calls of a graph. PyTorch's symbolic sizes become calls too, on the numbers that they follow from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from distnn.pytorch.conversion.example import Refusal

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_TYPES = "bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"
_WITH_EFFECTS = "assign", "require"
# The op for each of the functions in PyTorch's size expressions.
_FORMULAS = {
    name: f"number.{op}"
    for op, names in {
        "add": "Add",
        "mul": "Mul",
        "floordiv": "FloorDiv CleanDiv",
        "truediv": "IntTrueDiv FloatTrueDiv",
        "mod": "Mod PythonMod",
        "pow": "Pow FloatPow PowByNatural",
        "min": "Min",
        "max": "Max",
        "abs": "Abs",
        "float": "ToFloat",
        "round": "RoundToInt",
        "floor": "floor FloorToInt",
        "ceil": "ceiling CeilToInt",
        "trunc": "TruncToInt",
        "sqrt": "OpaqueUnaryFn_sqrt",
        "eq": "Equality",
        "ne": "Unequality",
        "lt": "StrictLessThan",
        "le": "LessThan",
        "gt": "StrictGreaterThan",
        "ge": "GreaterThan",
        "and_": "And",
        "or_": "Or",
        "not_": "Not",
    }.items()
    for name in names.split()
}


@dataclass(eq=False)
class Call:
    op: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    count: int | None


@dataclass(frozen=True)
class Value:
    """An input of the graph, or a result of a call. `meta` is a tensor with its shape and type, if those are known."""

    call: Call | None
    place: int
    meta: Any = None

    shape = property(lambda self: self.meta.shape)
    ndim = property(lambda self: self.meta.ndim)
    dtype = property(lambda self: self.meta.dtype)

    def with_meta(self, meta: Any) -> Value:
        return Value(self.call, self.place, meta)


class Builder:
    """Call it as `builder(op, *arguments)` to add a call, and get its result. `symbols` says how to get each size."""

    def __init__(self, inputs: int) -> None:
        self.inputs = [Value(None, place) for place in range(inputs)]
        self.symbols: dict[sympy.Symbol, Callable[[], Any]] = {}
        self._calls: list[Call] = []
        self._known: dict[Any, Any] = {}

    def __call__(self, op: str, *arguments: Any, count: int | None = None, **options: Any) -> Any:
        call = Call(op, self.argument(arguments), {name: self.argument(each) for name, each in options.items()}, count)
        self._calls.append(call)
        return Value(call, 0) if count is None else [Value(call, place) for place in range(count)]

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def argument(self, given: Any) -> Any:
        """Replaces PyTorch's sizes and types in an argument."""
        if isinstance(given, list | tuple):
            return (list if isinstance(given, list) else tuple)(map(self.argument, given))
        if isinstance(given, slice):
            return slice(*self.argument([given.start, given.stop, given.step]))
        if isinstance(given, torch.dtype):
            return type_name(given)
        if isinstance(given, SYMBOLIC):
            return self.formula(given.node.expr)
        return self.formula(given) if isinstance(given, sympy.Basic) else given

    def formula(self, expression: Any) -> Any:
        if expression.is_Number or expression in (sympy.true, sympy.false):
            return (bool if expression.is_Boolean else int if expression.is_Integer else float)(expression)
        return self.once(expression, lambda: self._computed(expression))

    def _computed(self, expression: Any) -> Any:
        if expression in self.symbols:
            return self.symbols[expression]()
        if (op := _FORMULAS.get(type(expression).__name__)) is None:
            raise Refusal(f"it computes the size {expression}, which distnn cannot")
        first, *others = expression.args
        return functools.reduce(functools.partial(self, op), others, first) if others else self(op, first)

    def finished(self, outputs: Any) -> list[Any]:
        """Returns the calls that `outputs` need or that have effects, and the outputs, as `Graph` takes them."""
        needed: set[Call | None] = set()
        _encoded(outputs, lambda value: needed.add(value.call))
        for call in reversed(self._calls):
            if call in needed or call.op in _WITH_EFFECTS:
                needed.add(call)
                _encoded([call.arguments, call.options], lambda value: needed.add(value.call))
        firsts: dict[Call | None, int] = {None: 0}
        calls, total = [], len(self.inputs)

        def reference(value: Value) -> dict[str, int]:
            return {"value": firsts[value.call] + value.place}

        for call in filter(needed.__contains__, self._calls):
            options = {name: _encoded(each, reference) for name, each in call.options.items()}
            calls.append([call.op, _encoded(list(call.arguments), reference), options, call.count])
            firsts[call], total = total, total + (1 if call.count is None else call.count)
        return [calls, _encoded(outputs, reference)]


def type_name(dtype: torch.dtype) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in _TYPES:
        raise Refusal(f"it computes in {name}, and distnn in float32. Call module.float(), and leave out autocast")
    return name


def _encoded(argument: Any, reference: Callable[[Value], Any]) -> Any:
    if isinstance(argument, Value):
        return reference(argument)
    if isinstance(argument, list):
        return [_encoded(each, reference) for each in argument]
    if isinstance(argument, tuple):
        return {"tuple": _encoded(list(argument), reference)}
    if isinstance(argument, slice):
        return {"slice": _encoded([argument.start, argument.stop, argument.step], reference)}
    if isinstance(argument, dict):
        return {"dict": {str(name): _encoded(each, reference) for name, each in argument.items()}}
    if argument is None or isinstance(argument, int | float | str):
        return argument
    raise Refusal(f"it passes or returns a {type(argument).__name__}, which a graph cannot hold")
