"""Finds and reads plain safetensors weights: a file, a model's folder, or a model on the Hugging Face Hub."""

import contextlib
import errno
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import safetensors

from distnn import storage
from distnn.extras import require
from distnn.formats.envelope import loading, read_safetensors, truncated
from distnn.kernels.memory import Array

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<revision>[\w./-]+))?")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".onnx", ".h5")
_DTYPES = {"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


def weight_files(path: storage.Location) -> list[storage.Location]:
    if storage.is_folder(path):
        return _in_folder(path)
    if storage.is_file(path):
        return _shards(path) if storage.split(path)[1].endswith(".safetensors.index.json") else [path]
    # What looks like a mistyped path is no model's name: someone else may own that.
    name = _HUB_NAME.fullmatch(path) if isinstance(path, str) and not path.endswith(_FILE_SUFFIXES) else None
    if name and not os.path.exists(name["owner"]):
        return _from_hub(name["name"], name["revision"])
    hint = f" (it is not taken for a Hugging Face name, as '{name['owner']}' is here)" if name else ""
    raise FileNotFoundError(errno.ENOENT, f"No such file or folder{hint}", storage.without_credentials(path))


def read_arrays(file: storage.Location, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Array]]:
    with storage.open_file(file) as reader, loading(file):
        if reader.read(9)[8:] != b"{":
            raise ValueError(
                "it is not a safetensors file. PyTorch's .pt, .pth and .bin files are pickles, which distnn does not "
                "read. Convert one with safetensors.torch.save_file(torch.load(path), new_path)"
            )
        try:
            tensors = safetensors.deserialize(read_safetensors(reader))
        except safetensors.SafetensorError as error:
            raise truncated(error) from None
    return ((name, _array(name, tensor)) for name, tensor in sorted(tensors) if is_wanted(name))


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
        raise _two_sets(shown, shards[-1])
    if _INDEX in names:
        return _shards(storage.join(folder, _INDEX))
    found = [_WHOLE] if _WHOLE in names else [name for name in names if name.endswith(".safetensors")]
    if not found:
        raise FileNotFoundError(errno.ENOENT, "No .safetensors file is in the folder", shown)
    if len(found) > 1:
        raise ValueError(f"'{shown}' holds {', '.join(found)}, and no {_INDEX}. Give the path of one of them.")
    return [storage.join(folder, found[0])]


def _from_hub(name: str, revision: str | None) -> list[storage.Location]:
    hub = require("huggingface_hub", "hub", f"'{name}' is no file or folder. As a Hugging Face name, it")

    def download(file: str) -> str:
        return hub.hf_hub_download(name, file, revision=revision)

    try:
        try:
            index = download(_INDEX)
        except hub.errors.EntryNotFoundError:
            return [download(_WHOLE)]
        with contextlib.suppress(hub.errors.EntryNotFoundError):
            raise _two_sets(os.path.dirname(download(_WHOLE)), _INDEX)
        return [download(os.path.basename(shard)) for shard in _shards(index)]
    except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        raise FileNotFoundError(
            f"'{name}' is no file or folder, and the Hugging Face Hub gave no {_WHOLE} for it: {error}"
        ) from error


def _two_sets(folder: str, other: str) -> ValueError:
    return ValueError(
        f"'{folder}' holds two sets of weights, in {_WHOLE} and in {other}. Give the path of the whole file or of the "
        "shards' index, or remove the older set."
    )


def _shards(index: storage.Location) -> list[storage.Location]:
    try:
        names = sorted(set(json.loads(storage.read_bytes(index))["weight_map"].values()))
        if all(name == os.path.basename(name) for name in names):
            return [storage.join(storage.split(index)[0], name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise ValueError(f"'{storage.without_credentials(index)}' needs a weight_map that names files beside it.")
