"""Finds and reads plain safetensors weights: a file, a model's folder, or a model on the Hugging Face Hub."""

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
from distnn.kernels.memory import Array

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<revision>[\w./-]+))?")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".onnx", ".h5")
_DTYPES = {"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


def weight_files(path: storage.Location) -> list[storage.Location]:
    if storage.is_folder(path):
        return _in_folder(path)
    if storage.is_file(path):
        return [path]
    # What looks like a mistyped path is no model's name: someone else may own that.
    name = _HUB_NAME.fullmatch(path) if isinstance(path, str) and not path.endswith(_FILE_SUFFIXES) else None
    if name and not os.path.exists(name["owner"]):
        return _from_hub(name["name"], name["revision"])
    hint = f" (it is not taken for a Hugging Face name, as '{name['owner']}' is here)" if name else ""
    raise FileNotFoundError(errno.ENOENT, f"No such file or folder{hint}", storage.without_credentials(path))


def read_arrays(file: storage.Location, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Array]]:
    shown = storage.without_credentials(file)
    with storage.open_file(file) as reader:
        if reader.read(9)[8:] != b"{":
            raise ValueError(
                f"'{shown}' is not a safetensors file. PyTorch's .pt, .pth and .bin files are pickles, which distnn "
                "does not read. Convert one with safetensors.torch.save_file(torch.load(path), new_path)."
            )
        reader.seek(0)
        try:
            tensors = safetensors.deserialize(reader.read())
        except safetensors.SafetensorError as error:
            raise ValueError(f"'{shown}' is damaged or truncated ({error}).") from None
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
    if _INDEX in names and _WHOLE not in names:
        return [storage.join(folder, name) for name in _shards(storage.join(folder, _INDEX))]
    found = [_WHOLE] if _WHOLE in names else [name for name in names if name.endswith(".safetensors")]
    shown = storage.without_credentials(folder)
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
            return [download(_WHOLE)]
        except hub.errors.EntryNotFoundError:
            return [download(shard) for shard in _shards(download(_INDEX))]
    except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        raise FileNotFoundError(
            f"'{name}' is no file or folder, and the Hugging Face Hub gave no {_WHOLE} for it: {error}"
        ) from error


def _shards(index: storage.Location) -> list[str]:
    try:
        names = sorted(set(json.loads(storage.read_bytes(index))["weight_map"].values()))
        if all(name == os.path.basename(name) for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise ValueError(f"'{storage.without_credentials(index)}' needs a weight_map that names files beside it.")
