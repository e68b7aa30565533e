"""Logging a model to MLflow, and loading it back as a pyfunc. Logged models refer to this module by its name."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.resources
import inspect
import logging
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from distnn.extras import require
from distnn.interop import model_file, stage_format
from distnn.interop.names import STOCK_TRANSFORMS
from distnn.interop.stage import FittedStage
from distnn.interop.torch_module import TorchModule
from distnn.nn.module import Module

logger = logging.getLogger("distnn")

_NETWORK = "network.safetensors"
_NEEDED = (
    "cloudpickle",
    "cryptography",
    "numba",
    "numpy",
    "pandas",
    "pyarrow",
    "safetensors",
    "threadpoolctl",
    "tqdm",
    "xxhash",
)


def log_mlflow_model(model: Any, name: str = "model", *, input_example: Any = None, **options: Any) -> Any:
    """Logs a `Module` or a fitted ML stage to the active run, and returns MLflow's `ModelInfo`.

    The model carries a copy of distnn, and `mlflow.pyfunc` loads it without Spark. `input_example` gives it a
    signature. `options` go to `mlflow.pyfunc.log_model`; list the files of your own `Module` classes in `code_paths`.
    """
    mlflow = require("mlflow", "mlflow", "log_mlflow_model")
    model = model if isinstance(model, Module) else getattr(model, "stage", model)
    if not isinstance(model, Module | FittedStage):
        raise TypeError(f"log_mlflow_model takes a Module or one fitted stage, not a {type(model).__name__}.")
    network = model.network if isinstance(model, FittedStage) else model
    if isinstance(network, TorchModule):
        raise TypeError("A TorchModule's network is PyTorch code. Log its `module` with mlflow.pytorch.log_model.")
    if others := [step for step in network.predict_transform if type(step) not in STOCK_TRANSFORMS.values()]:
        raise TypeError(
            f"The model was trained with the transform {others[0]!r}, which is code, so a logged model would lack it. "
            "Make it a layer, or set the network's predict_transform to [] and apply the transforms yourself."
        )
    homes = {type(layer).__module__ for layer in network.modules()}
    imports = sorted(home for home in homes if home.partition(".")[0] not in ("distnn", "__main__"))
    if scripted := sorted(
        {type(layer).__name__ for layer in network.modules() if type(layer).__module__ == "__main__"}
    ):
        logger.warning(
            "The logged model needs %s, which this script or notebook defines, so no other process can load it. "
            "Define your layers in a file that you import, and list it in code_paths.",
            ", ".join(scripted),
        )
    if input_example is not None and "signature" not in options:
        options["signature"] = mlflow.models.infer_signature(input_example, _Served(model).predict(input_example))
    # None is MLflow's own default for each of these.
    if options.get("conda_env") is None and options.get("pip_requirements") is None:
        extra = options.pop("extra_pip_requirements", None) or []
        options["pip_requirements"] = [*_requirements(model), *([f"-r {extra}"] if isinstance(extra, str) else extra)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.path.join(scratch, "model")
        if isinstance(model, FittedStage):
            stage_format.save_stage(model, folder)
        else:
            model_file.save(model, os.path.join(folder, _NETWORK))
        package = _copy_sources(importlib.resources.files("distnn"), os.path.join(scratch, "distnn"))
        return mlflow.pyfunc.log_model(
            name=name,
            loader_module=__name__,
            data_path=folder,
            code_paths=[package, *(options.pop("code_paths", None) or [])],
            model_config={"imports": imports},
            input_example=input_example,
            **options,
        )


def _load_pyfunc(folder: str, model_config: Mapping[str, Any]) -> _Served:
    for home in model_config["imports"]:
        importlib.import_module(home)
    network = os.path.join(folder, _NETWORK)
    return _Served(model_file.load(network) if os.path.exists(network) else stage_format.load_stage(folder))


class _Served:
    def __init__(self, model: Module | FittedStage) -> None:
        self._model = model

    def get_raw_model(self) -> Module | FittedStage:
        return self._model

    def predict(self, model_input: Any) -> Any:
        """A stage takes a frame. A network takes an array, a frame, or a dict with an array for each input."""
        if isinstance(self._model, FittedStage):
            import pandas as pd

            return self._model.predict(pd.DataFrame(model_input))
        inputs = _in_order(model_input, self._model) if isinstance(model_input, Mapping) else [model_input]
        outputs = self._model.predict(*map(_as_array, inputs))
        return {str(place): each for place, each in enumerate(outputs)} if isinstance(outputs, tuple) else outputs


def _in_order(inputs: Mapping[str, Any], network: Module) -> list[Any]:
    """By name if they are named as `forward`'s arguments, since a JSON client may reorder keys. Otherwise in turn."""
    names = list(inspect.signature(network.forward).parameters)[: len(inputs)]
    return [inputs[name] for name in (names if set(names) == set(inputs) else inputs)]


def _as_array(rows: Any) -> Any:
    """A frame's columns are a row's numbers, unless it has one column of arrays."""
    if not hasattr(rows, "iloc"):
        return rows
    cells = rows.to_numpy()
    if cells.dtype != object:
        return cells
    if isinstance(cells[0, 0], bytes):
        return cells[:, 0]
    return np.array((cells[:, 0] if cells.shape[1:] == (1,) and np.ndim(cells[0, 0]) else cells).tolist())


def _requirements(model: Module | FittedStage) -> list[str]:
    """distnn's own but pyspark, at the versions in use."""
    steps = getattr(model._encoder, "transforms", ()) if isinstance(model, FittedStage) else model.predict_transform
    decodes = "DecodeImage" in repr(steps)
    return [f"{name}=={importlib.metadata.version(name)}" for name in (*_NEEDED, *["Pillow"] * decodes)]


def _copy_sources(package: Any, folder: str) -> str:
    """The package may be in a zip, as under spark-submit."""
    os.mkdir(folder)
    for entry in package.iterdir():
        if entry.is_dir() and entry.name != "__pycache__":
            _copy_sources(entry, os.path.join(folder, entry.name))
        elif entry.name.endswith(".py"):
            with open(os.path.join(folder, entry.name), "wb") as file:
                file.write(entry.read_bytes())
    return folder
