"""What makes two fits the same run, in words that an error can show."""

import re
from types import FunctionType

from distnn.data.summary import Summary
from distnn.nn.module import Module
from distnn.train.checkpoint_format import Fingerprint
from distnn.train.recipe import Recipe
from distnn.train.snapshot import checksum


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
            f"{type(module).__name__}({module.extra_repr()}{_other_settings(module)})"
        )
    facts |= shapes(model)
    return {name: re.sub(r" at 0x[0-9a-fA-F]+", "", fact) for name, fact in facts.items()}


def shapes(model: Module) -> Fingerprint:
    """The part that a snapshot's arrays depend on."""
    facts = {f"parameter '{name}'": f"shape {parameter.shape}" for name, parameter in model.named_parameters()}
    order = [(name, parameter.order) for name, parameter in model.named_parameters()]
    return facts | {
        "buffers": str([array.shape for array in model.extra_parameters()]),
        "order of the weights in memory": checksum([], repr(order))[:8],
    }


def _other_settings(module: Module) -> str:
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
