"""Works out for which sizes of its inputs an exported graph holds."""

from functools import partial
from typing import Any

import sympy
import torch

from distnn.pytorch.conversion.builder import Builder
from distnn.pytorch.conversion.example import Refusal


class Sizes:
    """`shapes` has each input's sizes, with None where one varies. `conditions` has export's assumptions about those.

    Each is a graph from all the sizes to a truth value, by its text. An earlier one may keep a later from dividing by
    0. Export also assumes that a size which varies is 2 or more, so the conditions take smaller ones as 2, and a
    comparison with PyTorch decides whether those are allowed.
    """

    def __init__(self, metas: list[Any], names: list[str]) -> None:
        environment = metas[0].fake_mode.shape_env
        axes = [[_expression(size) for size in each.shape] for each in metas]
        self.shapes = [[int(size) if size.is_Integer else None for size in each] for each in axes]
        labels = [f"{name}.shape[{axis}]" for name, each in zip(names, axes) for axis in range(len(each))]
        sizes = [size for each in axes for size in each]
        self._count = len(sizes)
        self._first = first = {size: place for place, size in reversed([*enumerate(sizes)]) if size.is_Symbol}
        named = {size: sympy.Symbol(labels[place], integer=True, positive=True) for size, place in first.items()}

        self.conditions: dict[str, Any] = {}
        for place, size in enumerate(sizes):
            if not size.free_symbols <= first.keys():
                raise Refusal(f"{labels[place]} must be {size}, which follows from no other size")
            if not size.is_Integer and first.get(size) != place:
                g = self._builder(least=0)
                is_equal = g("number.eq", g.inputs[place], size)
                self.conditions[f"{labels[place]} == {size.xreplace(named)}"] = g.finished(is_equal)
        assumed = []
        for size in sorted(first, key=first.__getitem__):
            bounds = environment.var_to_range[size]
            assumed += [size >= bounds.lower] if bounds.lower > 2 else []
            assumed += [size <= bounds.upper] if bounds.upper.is_Integer else []
        assumed += [guard.expr for guard in environment.guards]
        assumed += [each.expr for some in environment.deferred_runtime_asserts.values() for each in some]
        for condition in map(environment.replace, assumed):
            if condition is not sympy.true and condition.free_symbols <= first.keys():
                g = self._builder(least=0 if _compares_sizes(condition) else 2)
                self.conditions[_text(condition.xreplace(named))] = g.finished(g.formula(condition))

    def _builder(self, least: int) -> Builder:
        g = Builder(self._count)
        g.symbols = {size: partial(g, "number.max", g.inputs[place], least) for size, place in self._first.items()}
        return g


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _compares_sizes(condition: Any) -> bool:
    """Returns whether a condition compares two sizes, as `a <= b` does, and so holds for small ones too."""
    gap = condition.lhs - condition.rhs if condition.is_Relational else sympy.Integer(0)
    return len(sizes := list(gap.free_symbols)) == 2 and (gap + sizes[0] - sizes[1]) * (gap - sizes[0] + sizes[1]) == 0


def _text(condition: Any) -> str:
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)
