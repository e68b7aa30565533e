import json
import os
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import distnn
from benchmarks.torch_models import TORCH_MODELS
from distnn import Trainer, data, models, nn, optim
from distnn.autodiff import field
from distnn.interop import TorchModule, load_weights
from tests.data.images.files import encode
from tests.test_examples import SAMPLE, accuracy, submit
from tests.train.helpers import bits

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def network(layers=nn, outputs=3):
    return layers.Sequential(layers.Linear(4, 6), layers.BatchNorm1d(6), layers.ReLU(), layers.Linear(6, outputs))


@pytest.fixture
def theirs():
    model = network(torch.nn)
    model(torch.from_numpy(X))  # Moves the running statistics.
    return model.eval()


@pytest.fixture
def file(theirs, tmp_path):
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def assert_same_outputs(ours, theirs):
    np.testing.assert_allclose(ours.predict(X), theirs(torch.from_numpy(X)).detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_every_float_type_loads_exactly(theirs, tmp_path, dtype):
    safetensors.torch.save_file(theirs.to(dtype).state_dict(), tmp_path / "weights")
    ours, expected = load_weights(network(), tmp_path / "weights"), theirs.float().state_dict()
    assert bits(ours) == {name: expected[name].numpy().tobytes() for name in ours.state_dict()}
    assert_same_outputs(ours, theirs)


def test_a_file_or_a_folder_by_path_or_uri(theirs, file):
    for path in str(file), file.as_uri(), file.parent, file.parent.as_uri():
        assert_same_outputs(load_weights(network(), path), theirs)
    (file.parent / "other.safetensors").touch()
    with pytest.raises(ValueError, match=r"other.safetensors, weights.safetensors.*one of them"):
        load_weights(network(), file.parent)
    (file.parent / "model.safetensors").symlink_to(file)  # As in Hugging Face's cache.
    assert_same_outputs(load_weights(network(), file.parent), theirs)


def test_a_folder_of_shards(theirs, tmp_path):
    import huggingface_hub

    huggingface_hub.save_torch_state_dict(theirs.state_dict(), tmp_path, max_shard_size=100)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_outputs(load_weights(network(), tmp_path), theirs)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"0.bias": "../elsewhere"}}))
    with pytest.raises(ValueError, match="files beside it"):
        load_weights(network(), tmp_path)


def test_a_whole_file_beside_shards_is_an_error_that_names_both(theirs, tmp_path):
    import huggingface_hub

    huggingface_hub.save_torch_state_dict(theirs.state_dict(), tmp_path, max_shard_size=100)
    safetensors.numpy.save_file(network().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"in model\.safetensors and in model\.safetensors\.index\.json"):
        load_weights(network(), tmp_path)
    assert_same_outputs(load_weights(network(), tmp_path / "model.safetensors.index.json"), theirs)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"in model\.safetensors and in model-0"):
        load_weights(network(), tmp_path)


@pytest.mark.parametrize("skip", [[], ["*.weight_scale"]])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_quantized_integers_are_not_taken_for_weights(tmp_path, dtype, skip):
    arrays = network().state_dict() | {"0.weight": np.full((6, 4), 127, dtype), "0.weight_scale": np.ones(6)}
    safetensors.numpy.save_file(arrays, tmp_path / "weights")
    with pytest.raises(ValueError, match=rf"'0\.weight' holds {dtype.__name__}\. Quantized"):
        load_weights(network(), tmp_path / "weights", skip)


def test_our_own_model_file(tmp_path):
    distnn.save(saved := network(), tmp_path / "model")
    assert bits(load_weights(network(), tmp_path / "model")) == bits(saved)


@pytest.mark.parametrize("skip", ["3", ["3."], ("3.weight", "3.bias"), ["3.*"]])
def test_a_skipped_head_keeps_its_weights(theirs, file, skip):
    ours = network(outputs=2)
    head = bits(ours[3])
    assert_same_outputs(load_weights(ours, file, skip)[:3], theirs[:3])
    assert bits(ours[3]) == head


def test_skip_takes_whole_names_and_refuses_a_typo(file):
    with pytest.raises(ValueError, match=r"skip has '3\.w', 'head', but neither"):
        load_weights(network(), file, ["3.w", "3", "head"])
    load_weights(network()[:3], file, "3")  # A layer that only the file has.


def test_a_mismatch_lists_every_name_and_changes_nothing(file):
    ours = nn.Sequential(nn.Linear(4, 6), nn.Identity(), nn.Linear(6, 6, bias=False), nn.Linear(6, 2, bias=False))
    before = bits(ours)
    with pytest.raises(ValueError) as caught:
        load_weights(ours, file)
    assert str(caught.value).splitlines()[1:4] == [
        "  missing: 2.weight",
        "  surplus: 1.bias, 1.running_mean, 1.running_var, 1.weight, 3.bias",
        "  misshapen: 3.weight is (3, 6) but the model's is (2, 6)",
    ]
    assert str(file) in str(caught.value) and bits(ours) == before


def test_a_tied_weight_needs_only_one_of_its_names(tmp_path):
    ours = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    ours[1].weight = ours[0].weight
    safetensors.numpy.save_file({"1.weight": X[:4]}, tmp_path / "one")
    assert (load_weights(ours, tmp_path / "one")[0].weight.data == X[:4]).all()
    safetensors.numpy.save_file({"0.weight": X[1:], "1.weight": X[:4]}, tmp_path / "both")
    with pytest.raises(ValueError, match=r"ties 0\.weight and 1\.weight"):
        load_weights(ours, tmp_path / "both")
    assert (load_weights(ours, tmp_path / "both", "1")[1].weight.data == X[1:]).all()


def test_other_files_are_refused_with_the_cause(theirs, file, tmp_path):
    torch.save(theirs.state_dict(), tmp_path / "pickle")
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
    safetensors.torch.save_file({"0.bias": torch.zeros(6, dtype=torch.float8_e4m3fn)}, tmp_path / "narrow")
    for name, cause in {"pickle": "pickles", "cut": "truncated", "narrow": "'0.bias' has the type F8_E4M3"}.items():
        with pytest.raises(ValueError, match=cause):
            load_weights(network(), tmp_path / name)
    with pytest.raises(TypeError, match="Wrap it in a TorchModule"):
        load_weights(theirs, file)


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "models").mkdir()
    for path in "models", "models/resnet", "resnet", "./a/b", "a/b.safetensors", "a/b/c", tmp_path / "a":
        with pytest.raises(FileNotFoundError):
            load_weights(network(), path)
    with pytest.raises(ImportError, match=r"Hugging Face name.*\[hub\]"):
        load_weights(network(), "owner/name")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands for a repository on the Hub, and the folder that its files are downloaded to."""
    import huggingface_hub

    repository, snapshot = tmp_path / "repository", tmp_path / "c0ffee"
    repository.mkdir()

    def snapshot_download(name, revision, allow_patterns):
        assert (name, revision) == ("owner/name", snapshot.name if snapshot.exists() else "v1")
        for file in huggingface_hub.utils.filter_repo_objects(os.listdir(repository), allow_patterns=allow_patterns):
            snapshot.mkdir(exist_ok=True)
            shutil.copy(repository / file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return repository, snapshot


@pytest.mark.parametrize("max_shard_size", [100, "1GB"])
def test_only_the_weights_are_downloaded(theirs, hub, max_shard_size):
    import huggingface_hub

    repository, snapshot = hub
    huggingface_hub.save_torch_state_dict(theirs.state_dict(), repository, max_shard_size=max_shard_size)
    needed = sorted(os.listdir(repository))
    for other in "pytorch_model.bin", "model.fp16.safetensors", "README.md":
        (repository / other).touch()
    assert_same_outputs(load_weights(network(), "owner/name@v1"), theirs)
    assert sorted(os.listdir(snapshot)) == needed


def test_a_repository_without_safetensors_is_named(hub):
    (hub[0] / "pytorch_model.bin").touch()
    with pytest.raises(FileNotFoundError, match=r"'owner/name' .* Hub gave no model\.safetensors"):
        load_weights(network(), "owner/name@v1")


def test_a_frozen_backbone_costs_no_backward_pass(monkeypatch):
    visited, pass_on = [], field._pass_on
    monkeypatch.setattr(field, "_pass_on", lambda node, *rest: (visited.append(node.shape), pass_on(node, *rest)))
    model = models.resnet18(num_classes=3).freeze()
    model.fc.unfreeze()
    before, rows = bits(model), (np.random.default_rng(0).random((4, 3, 32, 32), np.float32), np.arange(4) % 3)
    Trainer(model, nn.CrossEntropyLoss(), optim.AdamW(lr=0.01), replicas=1).fit(rows)
    assert sorted(visited) == [(), (3,), (3, 512), (4, 3)]  # The loss, the head's parameters and the logits.
    assert [name for name, now in bits(model).items() if now != before[name]] == ["fc.weight", "fc.bias"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_resnet_from_the_hub_gives_pytorchs_logits(name):
    import huggingface_hub

    theirs = TORCH_MODELS[name]().eval()
    file = huggingface_hub.hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")
    theirs.load_state_dict(safetensors.torch.load_file(file))
    ours = load_weights(getattr(models, name)(), f"timm/{name}.a1_in1k")
    _, (x, _) = data.load_mnist(SAMPLE)
    images = (np.kron(x[:2], np.ones((1, 3, 8, 8), np.float32)) - 0.45) / 0.225
    with torch.no_grad():
        np.testing.assert_allclose(ours.predict(images), theirs(torch.from_numpy(images)), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_the_example_learns_from_a_few_images(tmp_path):
    _, (x, y) = data.load_mnist(SAMPLE)
    for label, name in {1: "trouser", 8: "bag", 9: "boot"}.items():
        for index, image in enumerate(x[y == label][:60, 0]):
            file = tmp_path / ("train" if index < 40 else "test") / name / f"{index}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(encode((255 * image).astype(np.uint8), "PNG"))
    output = submit(tmp_path, "finetune_resnet.py", ".", "--size", "64", "--out", "model")
    assert accuracy(output) > 90 and "distnn: epoch 5/5: loss" in output
    pretrained = load_weights(models.resnet18(), "timm/resnet18.a1_in1k")
    assert bits(distnn.load(tmp_path / "model").layer4) == bits(pretrained.layer4)


def test_a_torch_module_takes_them_too(theirs, file):
    wrapped = load_weights(TorchModule(network(torch.nn, outputs=2)), file, skip="3")
    assert_same_outputs(TorchModule(wrapped.module[:3]), theirs[:3])
    assert wrapped.module[1].num_batches_tracked == 1


def test_a_torch_module_takes_our_file_which_counts_no_batches(theirs, file, tmp_path):
    distnn.save(load_weights(network(nn), file), tmp_path / "ours")
    assert_same_outputs(load_weights(TorchModule(network(torch.nn)), tmp_path / "ours"), theirs)


def test_a_torch_modules_tied_weights_need_one_name(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(theirs := tied(), tmp_path / "tied")
    assert_same_outputs(load_weights(TorchModule(tied()), tmp_path / "tied"), theirs)
