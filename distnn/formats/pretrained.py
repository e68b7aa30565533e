"""Loads pretrained safetensors weights into a model, from a file, a model's folder or the Hugging Face Hub."""

import errno
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np
import safetensors

from distnn import storage
from distnn.extras import require
from distnn.formats.envelope import loading, read_safetensors, truncated
from distnn.kernels.memory import Array
from distnn.nn.module import Module

M = TypeVar("M", bound=Module)

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<revision>[\w./-]+))?")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".onnx", ".h5")
_DTYPES = {"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


def load_weights(model: M, path: storage.Location, skip: str | Iterable[str] = ()) -> M:
    """Copies safetensors weights into `model` by their `state_dict` names, all or nothing, and returns the model.

    `path` is a file or a model's folder, by path or URI, or a Hugging Face name such as "timm/resnet18.a1_in1k", to
    which "@revision" may be added. `skip` names weights or whole layers, with `*` as a wildcard, that are ignored in
    the file and stay as they are in the model.
    """
    if not isinstance(model, Module):
        kind = f"{type(model).__module__}.{type(model).__name__}".removeprefix("builtins.")
        hint = " Wrap it in a TorchModule." if hasattr(model, "state_dict") else ""
        raise TypeError(f"load_weights takes a distnn Module and then a path, but got a {kind}.{hint}")
    patterns, shown = [skip] if isinstance(skip, str) else list(skip), storage.without_credentials(path)
    tensors = dict(tensor for file in _find_files(path) for tensor in _read_tensors(file))
    state = dict(model._state())
    matches = {pattern: _matching(pattern, [*tensors, *state]) for pattern in patterns}
    skipped = set().union(*matches.values())
    if unused := [pattern for pattern, names in matches.items() if not names]:
        raise ValueError(f"skip has {', '.join(map(repr, unused))}, but neither the model nor '{shown}' does.")
    given = {name: _array(name, tensors.pop(name)) for name in sorted(tensors.keys() - skipped)}
    _fill_tied_names(given, model)
    _check_not_quantized(given, model, shown)
    # Our files and older ones of PyTorch's lack batch norm's count, which a TorchModule has.
    kept = {name: array for name, array in state.items() if name in skipped or name.endswith("num_batches_tracked")}
    try:
        model.load_state_dict(kept | given)
    except ValueError as error:
        hint = "To leave out a layer, such as a new head, name it in skip=[...]."
        raise ValueError(f"Cannot load '{shown}'. {error}\n{hint}") from None
    return model


def _matching(pattern: str, names: list[str]) -> set[str]:
    """Returns the names that `pattern` matches, or whose layer it matches."""
    return {name for name in names if fnmatchcase(f"{name}.", f"{pattern.removesuffix('.')}.*")}


def _check_not_quantized(given: dict[str, Array], model: Module, shown: str) -> None:
    """Refuses integers for a float parameter. A buffer, such as a mask, may be given as integers."""
    for name, parameter in model.named_parameters():
        if parameter.forward.dtype.kind == "f" and name in given and given[name].dtype.kind in "iu":
            raise ValueError(
                f"Cannot load '{shown}', as '{name}' holds {given[name].dtype}. Quantized integers are not a float "
                "layer's weights. Load the float version of the model, or multiply them by their scales first."
            )


def _fill_tied_names(given: dict[str, Array], model: Module) -> None:
    """Gives a tied weight's array to all of its names, since a safetensors file usually keeps only one."""
    ties = defaultdict(list)
    for name, array in model._state():
        ties[array.ctypes.data, array.shape, array.strides].append(name)
    for names in ties.values():
        if len(names) > 1 and (found := [name for name in names if name in given]):
            if not all(np.array_equal(given[name], given[found[0]], equal_nan=True) for name in found[1:]):
                raise ValueError(f"The model ties {' and '.join(found)}, but their weights differ. Skip all but one.")
            given.update(dict.fromkeys(names, given[found[0]]))


def _find_files(path: storage.Location) -> list[storage.Location]:
    if storage.is_folder(path):
        return _in_folder(path)
    if storage.is_file(path):
        return _shards(path) if storage.split(path)[1].endswith(".safetensors.index.json") else [path]
    # A mistyped path must not be looked up on the Hub, where a stranger may own that name.
    name = _HUB_NAME.fullmatch(path) if isinstance(path, str) and not path.endswith(_FILE_SUFFIXES) else None
    if name and not os.path.exists(name["owner"]):
        return _from_hub(name["name"], name["revision"])
    hint = f" (it is not taken for a Hugging Face name, as '{name['owner']}' is here)" if name else ""
    raise FileNotFoundError(errno.ENOENT, f"No such file or folder{hint}", storage.without_credentials(path))


def _read_tensors(file: storage.Location) -> list[tuple[str, dict[str, Any]]]:
    """Returns the raw tensors by name. `safetensors.numpy` would fail on bfloat16, even in a skipped tensor."""
    with storage.open_file(file) as reader, loading(file):
        if reader.read(9)[8:] != b"{":
            raise ValueError(
                "it is not a safetensors file. PyTorch's .pt, .pth and .bin files are pickles, which distnn does not "
                "read. Convert one with safetensors.torch.save_file(torch.load(path), new_path)"
            )
        try:
            return safetensors.deserialize(read_safetensors(reader))
        except safetensors.SafetensorError as error:
            raise truncated(error) from None


def _array(name: str, tensor: dict[str, Any]) -> Array:
    if tensor["dtype"] == "BF16":  # The upper half of a float32.
        values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    elif tensor["dtype"] in _DTYPES:
        values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
    else:
        raise ValueError(f"'{name}' has the type {tensor['dtype']}, which distnn does not read. Save it as float32.")
    return values.reshape(tensor["shape"])


def _in_folder(folder: storage.Location) -> list[storage.Location]:
    names = storage.list_files(folder)
    shown = storage.without_credentials(folder)
    if _WHOLE in names and (shards := [name for name in names if name == _INDEX or _SHARD.fullmatch(name)]):
        raise ValueError(
            f"'{shown}' holds two sets of weights, in {_WHOLE} and in {shards[-1]}. Give the path of the whole file or "
            "of the shards' index, or remove the older set."
        )
    if _INDEX in names:
        return _shards(storage.join(folder, _INDEX))
    found = [_WHOLE] if _WHOLE in names else [name for name in names if name.endswith(".safetensors")]
    if not found:
        raise FileNotFoundError(errno.ENOENT, "No .safetensors file is in the folder", shown)
    if len(found) > 1:
        raise ValueError(f"'{shown}' holds {', '.join(found)}, and no {_INDEX}. Give the path of one of them.")
    return [storage.join(folder, found[0])]


def _from_hub(name: str, revision: str | None) -> list[storage.Location]:
    """Downloads the model's one file, or its index and then the shards that the index names."""
    hub = require("huggingface_hub", "hub", f"'{name}' is no file or folder. As a Hugging Face name, it")
    problem = f"'{name}' is no file or folder, and the Hugging Face Hub gave no {_WHOLE} for it"
    try:
        folder = hub.snapshot_download(name, revision=revision, allow_patterns=[_WHOLE, _INDEX])
        if not {_WHOLE, _INDEX} & set(storage.list_files(folder)):
            raise FileNotFoundError(f"{problem}.")
        files = _in_folder(folder)
        if missing := [glob.escape(os.path.basename(file)) for file in files if not os.path.exists(file)]:
            commit = os.path.basename(folder)  # The branch may have moved on since the index was read.
            hub.snapshot_download(name, revision=commit, allow_patterns=missing)
        return files
    except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        raise FileNotFoundError(f"{problem}: {error}") from error


def _shards(index: storage.Location) -> list[storage.Location]:
    try:
        names = sorted(set(json.loads(storage.read_bytes(index))["weight_map"].values()))
        if all(name == os.path.basename(name) for name in names):
            return [storage.join(storage.split(index)[0], name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise ValueError(f"'{storage.without_credentials(index)}' needs a weight_map that names files beside it.")
