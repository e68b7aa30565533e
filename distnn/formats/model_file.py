"""A model file: safetensors, with a versioned JSON description of the network and a checksum in its metadata."""

import json
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from distnn import storage
from distnn.formats.description import describe, describe_transforms, rebuild, restore_transforms
from distnn.formats.weight_files import read_safetensors
from distnn.nn.module import Module
from distnn.pytorch.module import TorchModule

VERSION = 2
MAX_HEADER_BYTES = 32 << 20

_DESCRIPTION = "distnn.model"
_CHECKSUM = "distnn.checksum"
_WEIGHTS_ALONE: Any = "torch"  # In place of the objects.


def save(model: Module, path: storage.Location) -> None:
    """Writes the network, its weights and the `transform` that it was trained with to a path or URI, atomically."""
    if not isinstance(model, Module):
        raise TypeError(f"save takes a Module and then a path, but its first argument is a {type(model).__name__}.")
    content = to_bytes(model)
    with storage.write_atomically(path) as file:
        file.write(content)


def to_bytes(model: Module) -> bytes:
    objects, arrays = (_WEIGHTS_ALONE, model.state_dict()) if isinstance(model, TorchModule) else describe(model)
    description = {"version": VERSION, "objects": objects, "transforms": describe_transforms(model)}
    content = pack(json.dumps(description, separators=(",", ":")), arrays)
    if (header_bytes := int.from_bytes(content[:8], "little")) > MAX_HEADER_BYTES:
        raise ValueError(
            f"The model's attributes take {header_bytes:,} bytes to describe, and the limit is {MAX_HEADER_BYTES:,}. "
            "Keep long lists of numbers as arrays."
        )
    return content


def load(path: storage.Location, *, module: Any = None) -> Module:
    """The model that `save` wrote, in the mode that it was in.

    Your own `Module` classes must be imported or defined first: loading imports nothing and unpickles nothing.
    A `TorchModule`'s file holds only weights, which go into the `torch.nn.Module` that you give as `module`.
    """
    with storage.open_file(path) as file:
        try:
            if module is None:
                return from_file(file)
            _, arrays, transforms = _unpack(file)
        except ValueError as error:
            raise ValueError(f"Cannot load '{storage.without_credentials(path)}', as {error}.") from error
    model = module if isinstance(module, TorchModule) else TorchModule(module)
    model.load_state_dict(arrays)
    # In the file of a distnn Sequential, the first layer holds them.
    return restore_transforms(model, {"": next(iter(transforms.values()), [])})


def from_file(file: Any) -> Module:
    """The text of a ValueError completes the sentence "It cannot be loaded, as ..."."""
    objects, arrays, transforms = _unpack(file)
    if objects == _WEIGHTS_ALONE:
        raise ValueError("it holds a TorchModule's weights. Build the network, and pass it as module=")
    return restore_transforms(rebuild(objects, arrays), transforms)


def pack(description: str, arrays: dict[str, np.ndarray]) -> bytes:
    """The metadata is put in here: safetensors would order it at random, and equal models should give equal files."""
    plain = safetensors.numpy.save(arrays)
    data_start = 8 + int.from_bytes(plain[:8], "little")
    metadata = {_DESCRIPTION: description, _CHECKSUM: _checksum(description, arrays)}
    header = json.dumps({"__metadata__": metadata, **json.loads(plain[8:data_start])}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # Keeps the arrays aligned.
    return b"".join((len(header).to_bytes(8, "little"), header, memoryview(plain)[data_start:]))


def _unpack(file: Any) -> tuple[Any, dict[str, np.ndarray], Any]:
    metadata = _metadata(file)
    if _DESCRIPTION not in metadata:
        raise ValueError(
            "distnn.save did not write it, so it describes no network. For plain weights, build the model and call "
            "distnn.interop.load_weights(model, path); a checkpoint is resumed with checkpoint_dir"
        )
    description = _json_object(metadata[_DESCRIPTION])
    if description.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"it has format version {description.get('version')!r:.20}, and this distnn reads up to {VERSION}. "
            "Upgrade distnn"
        )
    try:
        arrays = safetensors.numpy.load(read_safetensors(file))
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"it is damaged or truncated ({error})") from None
    if _checksum(metadata[_DESCRIPTION], arrays) != metadata.get(_CHECKSUM):
        raise ValueError("it is damaged (its checksum does not match)")
    return description.get("objects"), arrays, description.get("transforms", {})


def _metadata(file: Any) -> dict[str, Any]:
    """Reads the header alone, so that a large file of another kind is refused at once."""
    start = file.read(9)
    header_bytes = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or not header_bytes:
        raise ValueError(f"it is not a model file, which is safetensors: it starts with {start!r}")
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {header_bytes:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    metadata = _json_object(b"{" + file.read(header_bytes - 1)).get("__metadata__")
    return metadata if isinstance(metadata, dict) else {}


def _json_object(text: Any) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise ValueError("it is damaged or truncated (its header is not valid JSON)") from None


def _checksum(description: str, arrays: dict[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_128(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
