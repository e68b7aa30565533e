"""Describes a run in words that an error can show, so that a checkpoint is resumed only by the same run.

A fingerprint has three parts: the settings and rows, the user's code, and the arrays that training leaves unchanged. An
entry of the last two is compared only if both runs have it, since an older checkpoint or another Python may lack it.
Checkpoints store the entries, so their names and values must not change.
"""

import contextlib
import datetime
import dis
import enum
import functools
import numbers
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from distnn import storage
from distnn.autodiff.field import DifferentiableField
from distnn.data.summary import Summary
from distnn.nn.flat import split_flat
from distnn.nn.module import Module
from distnn.storage import hide_credentials
from distnn.train.checkpoint import Fingerprint
from distnn.train.config import Recipe
from distnn.train.state import Snapshot, checksum

_CODE = "code: "  # The prefixes of the entries for code and for untrained arrays.
_FIXED = "untrained: "

_PLAIN = (
    type(None),
    numbers.Number,
    np.generic,
    str,
    bytes,
    range,
    slice,
    enum.Enum,
    PurePath,
    datetime.date,
    re.Pattern,
)
_WRAPPERS = (
    MethodType,
    BuiltinMethodType,
    functools.partial,
    functools.cached_property,
    property,
    staticmethod,
    classmethod,
)
_WRAPPED = ("__func__", "__self__", "fget", "func", "args", "keywords")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ENTRY_POINTS = ("__call__", "__getitem__", "forward", "backward")
_LIBRARIES = {"distnn", "pyspark", "py4j", *sys.stdlib_module_names}
_PYTHON = "Python {}.{}".format(*sys.version_info)  # Each version compiles to different instructions.
_MAX_DEPTH = 60
_MAX_NAMED_ITEMS = 100
_MAX_ARRAY_BYTES = 1 << 28  # A larger array, which may be a mapped file, is sampled at evenly spaced rows.


def fingerprint(
    model: Module, recipe: Recipe, replicas: int, training: Summary, validation: Summary | None
) -> Fingerprint:
    """Describes the settings, the rows and the model's structure.

    It leaves out the weights, what is frozen, the epochs, metrics and callbacks, and settings that change no result.
    """
    entries = {
        "training rows": _rows(training),
        "validation rows": _rows(validation) if validation else "none",
        "replicas": str(replicas),
    }
    settings = ("loss", "optimizer", "batch_size", "seed", "transform", "augment", "clip_grad_norm", "clip_grad_value")
    entries |= {name: repr(getattr(recipe, name)) for name in settings}
    for path, module in model.named_modules():
        entries[f"layer '{path}'" if path else "model"] = (
            f"{type(module).__name__}({module.extra_repr()}{_other_attributes(module)})"
        )
    entries |= shapes(model)
    return {name: hide_credentials(_ADDRESS.sub("", text)) for name, text in entries.items()}


def shapes(model: Module) -> Fingerprint:
    """Returns the entries that the layout of a snapshot's arrays depends on."""
    entries = {f"parameter '{name}'": f"shape {parameter.shape}" for name, parameter in model.named_parameters()}
    order = [(name, parameter.order) for name, parameter in model.named_parameters()]
    return entries | {
        "buffers": str([array.shape for array in model.extra_parameters()]),
        "order of the weights in memory": checksum([], repr(order))[:8],
    }


def recipe_code(model: Module, recipe: Recipe) -> Fingerprint:
    """Describes the user's code in the model and the recipe."""
    parts = {name: getattr(recipe, name) for name in ("loss", "transform", "augment", "optimizer")}
    return _describe_code(model, **parts, schedule=recipe.optimizer.lr)


def run_folder(parent: storage.Location, model: Module, settings: Any, rows: Any, transforms: list[Any]) -> str:
    """Returns a folder in `parent` that is named after the model, initial weights, code, settings and rows."""
    steps = [getattr(step, "__qualname__", step) for step in transforms]
    weights = checksum([parameter.forward for parameter in model.parameters()])
    name = xxh3_64_hexdigest(re.sub(r" at 0x\w+", "", repr((settings, steps, rows, model, weights))).encode())
    if not storage.is_folder(storage.join(parent, name)):  # Version 0.1 left the code out of the name.
        name += "-" + checksum([], repr(_describe_code(model, transform=transforms)))[:12]
    return storage.join(parent, name)


def fixed_arrays(model: Module) -> Fingerprint:
    """Describes a new run's frozen parameters and its buffers."""
    frozen = [(name, each.forward) for name, each in model.named_parameters() if not each.gradient_consumer]
    return {_FIXED + name: _digest(array) for name, array in (*frozen, *model._named_extra_parameters())}


def inherited_arrays(saved: Fingerprint) -> Fingerprint:
    """Returns the `fixed_arrays` that a run began with, which its later checkpoints keep."""
    return {name: text for name, text in saved.items() if name.startswith(_FIXED)}


def changed_settings(saved: Fingerprint, current: Fingerprint) -> list[str]:
    names = [name for name in saved | current if not name.startswith((_CODE, _FIXED))]
    return _differences(saved, current, names)


def changed_code(saved: Fingerprint, current: Fingerprint) -> list[str]:
    return _differences(saved, current, [name for name in current if name in saved])


def changed_arrays(saved: Fingerprint, snapshot: Snapshot, model: Module) -> Iterator[str]:
    """Names the untrained arrays that differ between the model and the checkpoint that would overwrite them."""
    arrays = zip(model.named_parameters(), split_flat(snapshot.weights, model), snapshot.optimizer_state["updates"])
    for (name, parameter), stored, updates in arrays:
        is_frozen, first = not parameter.gradient_consumer, saved.get(_FIXED + name)
        is_given = (is_frozen and not updates) or (first and (is_frozen or not updates))
        if is_given and _digest(parameter.forward) not in (first, _digest(stored)):
            yield f"frozen parameter '{name}': other values"
    for (name, buffer), (stored, *_) in zip(model._named_extra_parameters(), snapshot.extras):
        if saved.get(_FIXED + name) == _digest(stored) != _digest(buffer) and not _look_like_random_draws(
            stored, buffer
        ):
            yield f"buffer '{name}': other values"


def _look_like_random_draws(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether both look like independent draws from one distribution, as an unseeded program makes."""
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


def _other_attributes(module: Module) -> str:
    """Describes public functions, lists and dicts, which `extra_repr` leaves out. Layers have their own entries."""
    settings = {name: value for name, value in vars(module).items() if name[0] != "_"}
    return "".join(f", {name}={text}" for name, value in settings.items() if (text := _described(value)))


def _described(value: object) -> str:
    if isinstance(value, FunctionType):
        return value.__qualname__
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [object]
    return repr(value) if all(isinstance(item, int | float | str | tuple | None) for item in items) else ""


def _rows(summary: Summary) -> str:
    return f"{summary.rows:,} rows with the checksum {summary.key_sum % 2**64:016x}"


def _describe_code(model: Module, **others: Any) -> dict[str, str]:
    """Returns a number or a digest for each thing that the user's code reads, by a path such as `loss.quantile`.

    That covers its instructions, constants, attributes and globals, but not the model's weights and buffers. Of an
    installed library, only the settings of callable objects and the arrays of other objects are read.
    """
    own = [*(parameter.forward for parameter in model.parameters()), *model.extra_parameters()]
    names, count = set(_ENTRY_POINTS), 0
    while count < len(names):  # Code that is read later may name attributes of objects that were read earlier.
        count, reader = len(names), _CodeReader(names, {array.ctypes.data for array in own})
        for path, value in (*others.items(), ("model", model)):
            reader.read(path, value, 0)
    return {_CODE + hide_credentials(path): _entry(values) for path, values in reader.found.items()}


class _CodeReader:
    """Walks objects, following only the `names` that code mentions: `args.quantile`, say, but not `args.epochs`."""

    def __init__(self, names: set[str], own_addresses: set[int]) -> None:
        self.found: defaultdict[str, list[Any]] = defaultdict(list)
        self._names, self._own_addresses = names, own_addresses
        self._seen: dict[int, Any] = {}  # Keeps the objects alive, so that their ids are not reused.

    def read(self, path: str, value: Any, depth: int, names_parts: bool = True) -> None:
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = SimpleNamespace(**value._asdict())
        if _is_plain(value):
            self.found[path].append(value)
        elif (array := _array_of(value)) is not None:
            if array.ctypes.data not in self._own_addresses:
                self.found[path].append(array)
        elif id(value) not in self._seen and depth < _MAX_DEPTH:
            self._seen[id(value)] = value
            self.found[path].append(_kind_of(value))
            parts = list(self._parts(value))
            names_parts &= not isinstance(value, dict | list | tuple) or len(parts) <= _MAX_NAMED_ITEMS
            for suffix, part in parts:
                self.read(path + suffix if names_parts else path, part, depth + 1, names_parts)

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            keys = [key for key in value if key in self._names] if len(value) <= _MAX_NAMED_ITEMS else []
            yield from sorted(((f"[{_text(key)}]", value[key]) for key in keys or value), key=lambda item: item[0])
        elif isinstance(value, list | tuple):
            yield from ((f"[{place}]", item) for place, item in enumerate(value))
        elif isinstance(value, _WRAPPERS):
            yield from _dotted((name, getattr(value, name)) for name in _WRAPPED if hasattr(value, name))
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, ModuleType):
            yield from _dotted(self._mentioned(vars(value)) if _is_users(value.__name__) else ())
        elif isinstance(value, type):
            yield from _dotted(self._members(value, "__init__", "__post_init__"))
        else:
            yield from _dotted([*self._attributes(value), *self._members(type(value))])

    def _function_parts(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield f".{name}", None if name == "__class__" else cell.cell_contents
        if _is_users(function.__globals__.get("__name__", "")):
            steps = list(_instructions(code))
            self._names.update(argument for _, argument in steps if isinstance(argument, str))
            yield f" in {_PYTHON}", [f"{step} {_text(argument)}" for step, argument in steps]
            yield from _dotted(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]))
            yield from _dotted((function.__kwdefaults__ or {}).items())
            loaded = dict.fromkeys(argument for step, argument in steps if step == "LOAD_GLOBAL")
            yield from _dotted((name, function.__globals__[name]) for name in loaded if name in function.__globals__)

    def _members(self, kind: type, *wanted: str) -> Iterator[tuple[str, Any]]:
        """Yields the members of the user's classes that their code mentions, or that override a library's."""
        libraries = [base for base in kind.__mro__ if not _is_users(base.__module__)]
        for base in (base for base in kind.__mro__ if base not in libraries):
            for name, member in vars(base).items():
                overrides = not name.startswith("__") and any(name in vars(each) for each in libraries)
                if name in wanted or name in self._names or (overrides and name != "extra_repr"):
                    yield name, member

    def _attributes(self, value: Any) -> Iterable[tuple[str, Any]]:
        home = type(value).__module__
        attributes = dict(getattr(value, "__dict__", {}))
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module):
            for held in "_modules", "_parameters", "_buffers":
                attributes.update(attributes.pop(held).items())
        for flag in ("training", "frozen") if callable(value) else ():
            attributes.pop(flag, None)
        public = {name: each for name, each in attributes.items() if name[0] != "_" or name == "__wrapped__"}
        if _is_users(home) or isinstance(value, Namespace | SimpleNamespace):
            attributes |= {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
            return ((public if callable(value) else {}) | dict(self._mentioned(attributes))).items()
        if home in ("pyspark.core.broadcast", "pyspark.broadcast"):
            return [("value", value.value)]
        if not callable(value):
            return [(name, each) for name, each in public.items() if isinstance(each, np.ndarray)]
        # `fingerprint` already has the plain settings of distnn's own objects, except those that may change.
        return [item for item in public.items() if not (home.startswith("distnn.") and isinstance(item[1], _PLAIN))]

    def _mentioned(self, attributes: dict[str, Any]) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in attributes.items() if name in self._names]


def _dotted(parts: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    return ((f".{name}", part) for name, part in parts)


@functools.cache
def _is_users(module: str) -> bool:
    package = module.partition(".")[0]
    files = str([getattr(sys.modules.get(name), "__file__", "") for name in (module, package)])
    return module == "__main__" or not (package in _LIBRARIES or "site-packages" in files or "dist-packages" in files)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yields a function's bytecode, which holds no comments, docstrings or line numbers."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        else:
            yield step.opname, step.argval


def _is_plain(value: Any) -> bool:
    """Returns whether `_text` describes it. A short dict is not plain, so that only the mentioned keys count."""
    if isinstance(value, dict):
        return len(value) > _MAX_NAMED_ITEMS and _is_plain(list(value.values()))
    if isinstance(value, list | tuple):
        return all(issubclass(kind, _PLAIN) for kind in set(map(type, value)))
    return isinstance(value, (*_PLAIN, set, frozenset))


def _array_of(value: Any) -> np.ndarray | None:
    torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if pandas and isinstance(value, pandas.Series | pandas.DataFrame):
        return value.to_numpy()
    if isinstance(value, DifferentiableField):
        return np.asarray(value.forward)
    return value if isinstance(value, np.ndarray) else None


def _kind_of(value: Any) -> str:
    """Returns the name of a value's type or function, but nothing for distnn's classes, which may be renamed."""
    named = value if isinstance(value, type | FunctionType | BuiltinMethodType | ModuleType | np.ufunc) else type(value)
    return "" if named is type(value) and named.__module__.startswith("distnn.") else named.__name__


def _text(value: Any) -> str:
    """Returns a description that is the same in every process: sets are sorted, and addresses removed."""
    if isinstance(value, np.ndarray):
        rows = np.atleast_1d(value)[:: 1 + value.nbytes // _MAX_ARRAY_BYTES]
        return _text(rows.tolist()) if value.dtype == object else checksum([rows], f"{value.dtype} {value.shape}")
    if isinstance(value, set | frozenset | dict):
        return repr(sorted(map(_text, value.items() if isinstance(value, dict) else value)))
    return _ADDRESS.sub("", repr(value))


def _entry(values: list[Any]) -> str:
    """Returns a single number as it is, and a digest of anything else, since text may be a secret."""
    is_number = len(values) == 1 and isinstance(values[0], numbers.Number | None)
    return str(values[0]) if is_number else checksum([], "\n".join(map(_text, values)))[:12]
