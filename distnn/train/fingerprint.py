"""What makes two fits the same run, in words that an error can show.

It has three parts: the settings and rows, the user's code, and the arrays that training leaves as they are. A fact of
the last two is compared only if both runs have it, since one may be missing for an older checkpoint or another Python.
"""

import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from distnn import storage
from distnn.data.summary import Summary
from distnn.nn.flat import split_flat
from distnn.nn.module import Module
from distnn.train.checkpoint_format import Fingerprint
from distnn.train.code_facts import PREFIX, code_facts
from distnn.train.recipe import Recipe
from distnn.train.snapshot import Snapshot, checksum

_FIXED = "untrained: "


def fingerprint(
    model: Module, recipe: Recipe, replicas: int, training: Summary, validation: Summary | None
) -> Fingerprint:
    """It leaves out the weights, what is frozen, the epochs, metrics and callbacks, and all that keeps the bits."""
    facts = {
        "training rows": _rows(training),
        "validation rows": _rows(validation) if validation else "none",
        "replicas": str(replicas),
    }
    settings = ("loss", "optimizer", "batch_size", "seed", "transform", "augment", "clip_grad_norm", "clip_grad_value")
    facts |= {name: repr(getattr(recipe, name)) for name in settings}
    for path, module in model.named_modules():
        facts[f"layer '{path}'" if path else "model"] = (
            f"{type(module).__name__}({module.extra_repr()}{_other_attributes(module)})"
        )
    facts |= shapes(model)
    return {name: storage.hide_credentials(re.sub(r" at 0x[0-9a-fA-F]+", "", fact)) for name, fact in facts.items()}


def recipe_code(model: Module, recipe: Recipe) -> Fingerprint:
    parts = {name: getattr(recipe, name) for name in ("loss", "transform", "augment", "optimizer")}
    return code_facts(model, **parts, schedule=recipe.optimizer.lr)


def run_folder(parent: storage.Location, model: Module, settings: Any, rows: Any, transforms: list[Any]) -> str:
    """A folder in `parent` that only the same model, initial weights, code, settings and rows are given again."""
    steps = [getattr(step, "__qualname__", step) for step in transforms]
    weights = checksum([parameter.forward for parameter in model.parameters()])
    name = xxh3_64_hexdigest(re.sub(r" at 0x\w+", "", repr((settings, steps, rows, model, weights))).encode())
    if not storage.is_folder(storage.join(parent, name)):  # Version 0.1 left the code out of the name.
        name += "-" + checksum([], repr(code_facts(model, transform=transforms)))[:12]
    return storage.join(parent, name)


def fixed_arrays(model: Module) -> Fingerprint:
    """A new run's frozen parameters and its buffers."""
    frozen = [(name, each.forward) for name, each in model.named_parameters() if not each.gradient_consumer]
    return {_FIXED + name: _digest(array) for name, array in (*frozen, *model._named_extra_parameters())}


def inherited_arrays(saved: Fingerprint) -> Fingerprint:
    return {name: fact for name, fact in saved.items() if name.startswith(_FIXED)}


def other_settings(saved: Fingerprint, current: Fingerprint) -> list[str]:
    names = [name for name in saved | current if not name.startswith((PREFIX, _FIXED))]
    return _differences(saved, current, names)


def other_code(saved: Fingerprint, current: Fingerprint) -> list[str]:
    return _differences(saved, current, [name for name in current if name in saved])


def other_arrays(saved: Fingerprint, snapshot: Snapshot, model: Module) -> Iterator[str]:
    """Those that resuming would replace with other values that the run was given, rather than ones that it learned."""
    arrays = zip(model.named_parameters(), split_flat(snapshot.weights, model), snapshot.optimizer_state["updates"])
    for (name, parameter), theirs, updates in arrays:
        is_frozen, first = not parameter.gradient_consumer, saved.get(_FIXED + name)
        is_given = (is_frozen and not updates) or (first and (is_frozen or not updates))
        if is_given and _digest(parameter.forward) not in (first, _digest(theirs)):
            yield f"frozen parameter '{name}': other values"
    for (name, buffer), (theirs, *_) in zip(model._named_extra_parameters(), snapshot.extras):
        if saved.get(_FIXED + name) == _digest(theirs) != _digest(buffer) and not _is_drawn_anew(theirs, buffer):
            yield f"buffer '{name}': other values"


def _is_drawn_anew(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether they look like independent draws from one distribution, as a program without a seed makes."""
    a, b = (np.ravel(each).astype(np.float64) for each in (first, second))
    if a.size < 16:
        return False
    with np.errstate(all="ignore"):
        gaps = np.corrcoef(a, b)[0, 1], (a.mean() - b.mean()) / (a.std() + b.std()), np.log(a.std() / b.std())
    return bool(np.abs(gaps).max() < min(0.9, 5 / a.size**0.5))


def _differences(saved: Fingerprint, current: Fingerprint, names: list[str]) -> list[str]:
    return [
        f"{name}: {saved.get(name, 'absent')} there, {current.get(name, 'absent')} here"
        for name in names
        if saved.get(name) != current.get(name)
    ]


def _digest(array: np.ndarray) -> str:
    return checksum([array])[:12]


def shapes(model: Module) -> Fingerprint:
    """The part that a snapshot's arrays depend on."""
    facts = {f"parameter '{name}'": f"shape {parameter.shape}" for name, parameter in model.named_parameters()}
    order = [(name, parameter.order) for name, parameter in model.named_parameters()]
    return facts | {
        "buffers": str([array.shape for array in model.extra_parameters()]),
        "order of the weights in memory": checksum([], repr(order))[:8],
    }


def _other_attributes(module: Module) -> str:
    """Public functions, lists and dicts, which `extra_repr` leaves out. Layers and parameters have their own facts."""
    settings = {name: value for name, value in vars(module).items() if name[0] != "_"}
    return "".join(f", {name}={text}" for name, value in settings.items() if (text := _described(value)))


def _described(value: object) -> str:
    if isinstance(value, FunctionType):
        return value.__qualname__
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [object]
    return repr(value) if all(isinstance(item, int | float | str | tuple | None) for item in items) else ""


def _rows(summary: Summary) -> str:
    return f"{summary.rows:,} rows with the checksum {summary.key_sum % 2**64:016x}"
