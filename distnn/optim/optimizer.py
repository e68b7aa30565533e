"""The contract of an optimizer: hyperparameters, and a rule for one span of the flat parameters."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from distnn.arguments import check_range
from distnn.optim.schedules import Schedule
from distnn.optim.updater import Span, Updater


@dataclass
class Optimizer:
    """Holds hyperparameters only. A subclass is a dataclass that names its `slots` and writes `update`.

    `lr` is a number or a schedule. `groups` overrides settings by parameter name, as in
    `{"*.bias": {"weight_decay": 0}, "head": {"lr": 0.1}}`. A key is a parameter's or a module's name, with shell
    wildcards. Where several keys match, later ones win.
    """

    lr: float | Schedule = 1e-3
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, kw_only=True)

    per_parameter: ClassVar[bool] = False  # True for a rule that takes norms: each span is then one parameter

    def __post_init__(self) -> None:
        if not isinstance(self.lr, Schedule):
            if callable(self.lr) or (hasattr(self.lr, "__iter__") and not isinstance(self.lr, str)):
                raise TypeError(
                    f"{type(self).__name__}'s lr must be a number or an optim.Schedule, but got a "
                    f"{type(self.lr).__name__}. Optimizers take hyperparameters only: the trainer gives them the model."
                )
            check_range(self, "lr", self.lr)
        self.groups = self.groups or {}
        if not isinstance(self.groups, Mapping) or not all(isinstance(x, Mapping) for x in self.groups.values()):
            raise TypeError(f"groups must look like {{'*.bias': {{'weight_decay': 0}}}}, but got {self.groups!r}.")
        self.check()
        for settings in self.groups.values():
            self._with(settings)

    @property
    def slots(self) -> Sequence[str]:
        """The names of the numbers that the rule keeps for each weight. They start at zero."""
        return ()

    def check(self) -> None:
        """Raises an error for a hyperparameter that is out of range."""

    def update(self, span: Span, lr: float) -> None:
        """Takes one step on `span`, usually through `span.apply(rule, *coefficients)`."""
        raise NotImplementedError(f"{type(self).__name__} must define update(span, lr).")

    def bind(
        self,
        segments: Sequence[tuple[str, int]],
        clip_grad_norm: float | None = None,
        clip_grad_value: float | None = None,
        tables: int = 0,
    ) -> Updater:
        """Fresh state for a flat buffer of these (name, size) parameters, of which the last `tables` are sparse."""
        names = [name for name, _ in segments]
        for pattern in self.groups:
            if not any(_matches(name, pattern) for name in names):
                shown = ", ".join(names if len(names) <= 12 else [*names[:6], "...", *names[-6:]])
                raise ValueError(f"The optimizer's group {pattern!r} matches no parameter. The model has: {shown}.")
        variants: dict[tuple[str, ...], Optimizer] = {}
        members = []
        for name in names:
            patterns = tuple(pattern for pattern in self.groups if _matches(name, pattern))
            if patterns not in variants:
                variants[patterns] = self._with({k: v for p in patterns for k, v in self.groups[p].items()})
            members.append(variants[patterns])
        return Updater(self.lr, members, [size for _, size in segments], clip_grad_norm, clip_grad_value, tables)

    def _with(self, settings: Mapping[str, Any]) -> "Optimizer":
        known = sorted(set(vars(self)) - {"groups"})
        if unknown := sorted(set(settings) - set(known)):
            raise ValueError(f"A group sets {unknown}, but {type(self).__name__}'s settings are {known}.")
        variant = copy.copy(self)
        vars(variant).update(settings, groups={})
        variant.__post_init__()
        return variant


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
