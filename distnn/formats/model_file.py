"""Saves and loads model files, which hold a network's weights and a description of its layers."""

from typing import Any

from distnn import storage
from distnn.formats.description import describe, describe_transforms, rebuild, restore_transforms
from distnn.formats.envelope import Format, loading
from distnn.nn.module import Module
from distnn.pytorch.module import TorchModule

FORMAT = Format(
    "model file",
    version=2,
    description_key="distnn.model",
    checksum_key="distnn.checksum",
    hint="For plain weights, build the model and call distnn.interop.load_weights(model, path); a checkpoint is "
    "resumed with checkpoint_dir",
    max_header_bytes=32 << 20,
)

_WEIGHTS_ONLY: Any = "torch"  # What a TorchModule's file has in place of the list of objects.


def save(model: Module, path: storage.Location) -> None:
    """Writes the network, its weights and the `transform` that it was trained with to a path or URI, atomically."""
    if not isinstance(model, Module):
        raise TypeError(f"save takes a Module and then a path, but its first argument is a {type(model).__name__}.")
    storage.write_bytes(path, to_bytes(model))


def to_bytes(model: Module) -> bytes:
    objects, arrays = (_WEIGHTS_ONLY, model.state_dict()) if isinstance(model, TorchModule) else describe(model)
    return FORMAT.to_bytes({"objects": objects, "transforms": describe_transforms(model)}, arrays)


def load(path: storage.Location, *, module: Any = None) -> Module:
    """Returns the model that `save` wrote, in the mode that it was in.

    Your own `Module` classes must be imported or defined first: loading imports nothing and unpickles nothing.
    A `TorchModule`'s file holds only weights, which go into the `torch.nn.Module` that you give as `module`.
    """
    with storage.open_file(path) as file, loading(path):
        if module is None:
            return from_file(file)
        description, arrays = FORMAT.read(file)
    model = module if isinstance(module, TorchModule) else TorchModule(module)
    model.load_state_dict(arrays)
    with loading(path):  # In the file of a distnn Sequential, the first layer holds the transforms.
        return restore_transforms(model, {"": next(iter(description.get("transforms", {}).values()), [])})


def from_file(file: Any) -> Module:
    """Returns the model in a seekable file. Call it inside `envelope.loading`, which names the file in errors."""
    description, arrays = FORMAT.read(file)
    if description["objects"] == _WEIGHTS_ONLY:
        raise ValueError("it holds a TorchModule's weights. Build the network, and pass it as module=")
    return restore_transforms(rebuild(description["objects"], arrays), description.get("transforms", {}))
