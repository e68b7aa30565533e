import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from distnn import models, nn
from distnn.interop import TorchModule, log_mlflow_model
from tests.formats import test_saved_transforms as saved
from tests.tabular.tables import fit_locally
from tests.tabular.test_model import customers

mlflow = pytest.importorskip("mlflow")

LAYER = """
from distnn import nn

class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x
"""

SERVE = """
import json, sys
import mlflow, numpy as np, pandas as pd
from mlflow.pyfunc.scoring_server import invocations

stage, network = (mlflow.pyfunc.load_model(path) for path in sys.argv[1:3])
reply = invocations(sys.argv[3], "application/json", stage, stage.metadata.get_input_schema())
print(json.dumps([json.loads(reply.response)["predictions"], network.predict(np.ones((2, 3), np.float32)).tolist()]))
assert sys.modules["distnn"].__file__.startswith(sys.argv[1])
"""


@pytest.fixture(scope="module", autouse=True)
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))  # Loading a model adds its code.
        patch.chdir(folder)
        mlflow.set_tracking_uri(f"sqlite:///{folder}/runs.db")
        with mlflow.start_run():
            yield
        mlflow.set_tracking_uri(None)


@pytest.mark.slow
def test_a_new_process_serves_a_stage_and_a_users_layer_from_the_logged_code(tmp_path, monkeypatch):
    (tmp_path / "my_layers.py").write_text(LAYER)
    monkeypatch.syspath_prepend(tmp_path)
    network = nn.Sequential(nn.Linear(3, 2), __import__("my_layers").Doubling())
    frame = customers().drop(columns="usage")
    stage, rows = fit_locally(frame), frame.drop(columns="label")[:5]
    logged = [
        log_mlflow_model(stage, "stage", input_example=rows),
        log_mlflow_model(network, "network", code_paths=[str(tmp_path / "my_layers.py")]),
    ]
    paths = [mlflow.artifacts.download_artifacts(info.model_uri) for info in logged]
    request = json.dumps({"dataframe_records": rows.astype({"joined": str}).to_dict("records")})
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        [sys.executable, "-c", SERVE, *paths, request], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    records, outputs = json.loads(result.stdout.splitlines()[-1])
    expected = stage.predict(rows)
    assert [record["predictedLabel"] for record in records] == list(expected.predictedLabel)
    np.testing.assert_allclose([record["probability"] for record in records], np.stack(expected.probability))
    np.testing.assert_array_equal(outputs, network.predict(np.ones((2, 3), np.float32)))


def test_a_network_takes_arrays_frames_and_dicts():
    network, x = models.mlp([3, 4, 2]), np.random.default_rng(0).random((5, 3))
    info = log_mlflow_model(network, extra_pip_requirements=["six"])
    served = mlflow.pyfunc.load_model(info.model_uri)
    for rows in x, x.tolist(), pd.DataFrame(x), pd.DataFrame({"features": list(x)}), {"x": x}:
        np.testing.assert_array_equal(served.predict(rows), network.predict(x))
    with open(mlflow.pyfunc.get_model_dependencies(info.model_uri)) as file:
        needs = {line.partition("=")[0] for line in file.read().split()}
    assert {"lazy_loader", "numba", "six"} <= needs and not {"pyspark", "distnn"} & needs


def test_a_network_is_logged_with_its_transform_or_not_at_all():
    for (model, expected), given in (saved.fitted(), saved.X), (saved.fitted_to_files(), pd.DataFrame(saved.FILES)):
        saved.assert_close(mlflow.pyfunc.load_model(log_mlflow_model(model).model_uri).predict(given), expected)
    with pytest.raises(TypeError, match=r"standardize.*predict_transform"):
        log_mlflow_model(saved.fitted(transform=[saved.standardize])[0])


def test_inputs_that_are_named_as_forwards_arguments_may_come_in_any_order(tmp_path):
    (tmp_path / "needs.txt").write_text("six\n")
    network, users, items = models.ncf(9, 9, 4, [4]), np.array([1, 2]), np.array([7, 8])
    info = log_mlflow_model(network, code_paths=None, extra_pip_requirements=str(tmp_path / "needs.txt"))
    served = mlflow.pyfunc.load_model(info.model_uri)
    for inputs in {"items": items, "users": users}, {"b": users, "a": items}:
        np.testing.assert_array_equal(served.predict(inputs), network.predict(users, items))
    with open(mlflow.pyfunc.get_model_dependencies(info.model_uri)) as file:
        assert "six" in file.read().split()


@pytest.mark.parametrize(
    ("home", "name", "fix"),
    [
        ("__main__", "Mine", "top level of a file"),
        ("os", "f.<locals>.Mine", "top level"),
        ("my", "Mine", "List its file"),
    ],
)
def test_a_layer_that_no_other_process_could_import_is_refused(home, name, fix):
    with pytest.raises(ValueError, match=f"No other process .* Mine is .*{fix}"):
        log_mlflow_model(type("Mine", (nn.ReLU,), {"__module__": home, "__qualname__": name})())


def logged_with(folder, monkeypatch, **files):
    """A model whose layer is from the file `name.py`, logged as by another process."""
    folder.mkdir()
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(folder)
        layer = __import__(home := next(iter(files))).Doubling()
        info = log_mlflow_model(layer, code_paths=[str(folder / f"{name}.py") for name in files])
    del sys.modules[home]
    return info.model_uri


LATE = LAYER.replace("2 * x", "__import__('factor').FACTOR * x")


@pytest.mark.parametrize(
    ("first", "second", "clash"),
    [
        ({"twin": LAYER}, {"twin": LAYER.replace("2 *", "3 *")}, "twin.py"),
        ({"one": LATE, "factor": "FACTOR = 2"}, {"other": LATE, "factor": "FACTOR = 3"}, "factor.py"),
    ],
    ids=["imported", "not yet imported"],
)
def test_a_model_never_runs_another_models_file_of_the_same_name(tmp_path, monkeypatch, first, second, clash):
    monkeypatch.setattr(sys, "path", list(sys.path))
    uris = [logged_with(tmp_path / name, monkeypatch, **files) for name, files in (("a", first), ("b", second))]
    served = mlflow.pyfunc.load_model(uris[0])
    with pytest.raises(ImportError, match=f"'{clash}' differs"):
        mlflow.pyfunc.load_model(uris[1])
    for model in served, mlflow.pyfunc.load_model(uris[0]):
        assert model.predict(np.ones((1, 1))).tolist() == [[2]]


def test_a_model_runs_on_a_later_distnn_but_not_on_an_earlier_one(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    uri = log_mlflow_model(nn.ReLU()).model_uri
    for name in [name for name in sys.modules if name.startswith("needs_distnn")]:
        del sys.modules[name]
    monkeypatch.setattr("distnn.version.__version__", "0.0.9")
    with pytest.raises(ImportError, match=r"already imported 0\.0\.9"):
        mlflow.pyfunc.load_model(uri)
    monkeypatch.setattr("distnn.version.__version__", "10.0")
    assert mlflow.pyfunc.load_model(uri).predict(np.ones((1, 1))).tolist() == [[1]]


def test_what_cannot_be_logged_says_what_can():
    with pytest.raises(TypeError, match=r"mlflow\.pytorch"):
        log_mlflow_model(TorchModule(torch.nn.Linear(1, 1)))
    with pytest.raises(TypeError, match="a Module or one fitted stage, not a str"):
        log_mlflow_model("model")
