import json
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import distnn
from distnn import models, nn, util
from distnn.autodiff import constant, parameter
from distnn.formats import model_file
from distnn.formats.description import describe
from distnn.nn import functional as F
from distnn.nn.flat import compact
from tests.data.images.files import mutations


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Linear(3, 3)
        self.blocks = [shared, {"again": shared, 7: (nn.Linear(3, 3).freeze(),)}]
        self.head = nn.Linear(3, 3)
        self.head.weight = shared.weight
        self.scale = parameter(2.0)
        self.shift = nn.Constant([1.0, 2.0, 3.0], name="shift")
        self.mask = constant([1.0, 0.0, 1.0])
        self.activation = F.relu
        self.register_buffer("seen", np.array([2**60 + 1]))

    def forward(self, x):
        x = self.blocks[1]["again"](self.activation(self.blocks[0](x)))
        return self.head(self.blocks[1][7][0](x)) * self.scale * self.mask + self.shift()


class Holder(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value


def inputs(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(model, path):
    distnn.save(model, path)
    return distnn.load(path)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: models.mlp([5, 4, 3]), (2, 5)),
        (models.lenet5, (2, 1, 28, 28)),
        (lambda: models.cifar_resnet(depth=8), (2, 3, 32, 32)),
        (Custom, (2, 3)),
    ],
)
def test_a_loaded_model_gives_the_same_bits_and_trains(make, shape, path):
    model, x = make(), inputs(*shape)
    compact(model)
    model(x)  # Moves batch norm's statistics.
    loaded = reloaded(model, path.as_uri())
    assert type(loaded) is type(model) and repr(loaded) == repr(model)
    np.testing.assert_equal(loaded.state_dict(), model.state_dict())
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
    for each in model, loaded:
        each(x).sum().activate_sgd()
    np.testing.assert_equal([p.grad for p in loaded.parameters()], [p.grad for p in model.parameters()])
    loaded.load_state_dict(model.state_dict())  # Its arrays can be written to.


def test_ties_sharing_freezing_and_mode_survive(path):
    model = reloaded(Custom().eval(), path)
    assert model.blocks[0] is model.blocks[1]["again"] and model.head.weight is model.blocks[0].weight
    frozen = model.blocks[1][7][0]
    assert frozen.frozen and not frozen.weight.gradient_consumer and model.head.bias.gradient_consumer
    assert not any(module.training for module in model.modules())
    assert list(util.get_and_clear_consts(model)) == ["shift"]


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**80, -0.0, 0.1, float("inf"), float("nan"), "é\0\ud800", (1, (2,), [])],
        {"object": 0, (1, 2): {"tuple": []}, None: {3, 4}, 1.5: frozenset("a")},
        [slice(1, None), range(2, 9, 3), np.float32(0.1), np.int64(3), np.bool_(True), np.dtype("float32")],
        [np.arange(6).reshape(2, 3).T, np.array(1.5), np.zeros((0, 2), np.float16), np.array([True])],
    ],
)
def test_attributes_keep_their_types_and_values(value, path):
    assert repr(reloaded(Holder(value), path).value) == repr(value)


def test_equal_models_give_equal_files():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    assert len({model_file.to_bytes(model) for _ in range(30)}) == 1


def test_pytorch_reads_a_tied_weight(path):
    ours, theirs = (lib.Sequential(lib.Linear(2, 2), lib.Linear(2, 2)) for lib in (nn, torch.nn))
    for model in ours, theirs:
        model[1].weight = model[0].weight
    distnn.save(ours, path)
    safetensors.torch.load_model(theirs, path)
    np.testing.assert_array_equal(theirs[1].weight.detach(), ours[1].weight.forward)


def test_a_big_endian_array_keeps_its_values(path):
    assert reloaded(Holder(np.array([1, 2], ">i4")), path).value.tolist() == [1, 2]


def test_arrays_whose_names_collide_stay_apart(path):
    model = Holder({1: np.zeros(1), "1": np.ones(1), "a": {"b": parameter([2])}, "a.b": parameter([3])})
    model.__dict__["__metadata__"] = np.ones(2)
    assert repr(vars(reloaded(model, path))) == repr(vars(model))


def test_pytorch_reads_the_weights(path):
    model = nn.Sequential(nn.Conv2d(2, 3, (2, 3)), nn.BatchNorm2d(3))
    twin = torch.nn.Sequential(torch.nn.Conv2d(2, 3, (2, 3)), torch.nn.BatchNorm2d(3)).eval()
    compact(model)
    distnn.save(model, path)
    twin.load_state_dict(safetensors.torch.load_file(path))
    x = inputs(2, 2, 4, 4)
    np.testing.assert_allclose(twin(torch.from_numpy(x)).detach(), model.predict(x), atol=1e-5)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ([threading.Lock()], r"'value.value.0', a lock.*__getstate__"),
        ({"f": lambda x: x}, r"'value.value.f', a function"),
        (np.array(["text"]), "an array of <U4"),
        (parameter([1.0]) * 2, "a DifferentiableField"),
    ],
)
def test_what_cannot_be_described_is_named_and_the_old_file_stays(value, problem, path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=problem):
        distnn.save(Holder(Holder(value)), path)
    assert path.read_bytes() == b"old"


def test_other_models_that_cannot_be_saved(path):
    skeleton, loop = nn.Linear(2, 2), Holder(None)
    util.get_and_clear_weight_bias(skeleton)
    loop.value = [loop]
    for model, problem in (skeleton, "'weight': its weights were cleared"), (loop, "refers back"), (path, "a Module"):
        with pytest.raises((TypeError, ValueError), match=problem):
            distnn.save(model, path)


def test_getstate_leaves_an_attribute_out(path):
    class Locked(Holder):
        def __getstate__(self):
            return {**vars(self), "value": None}

        def __setstate__(self, state):
            vars(self).update(state, value="restored")

    assert reloaded(Locked(threading.Lock()), path).value == "restored"


def test_a_class_from_a_script_is_found_once_it_is_imported(path):
    script = path.with_name("saved_by_script.py")
    script.write_text(
        "import distnn, sys\n"
        "class FromScript(distnn.nn.Module): pass\n"
        "if __name__ == '__main__': distnn.save(FromScript(), sys.argv[1])"
    )
    subprocess.run([sys.executable, script, path], check=True)
    with pytest.raises(ValueError, match=r"FromScript from '__main__'.*Import or define it"):
        distnn.load(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        assert __import__(script.stem).FromScript is type(distnn.load(path))


def write_description(path, objects, arrays=None, version=1):
    path.write_bytes(model_file.FORMAT.to_bytes({"version": version, "objects": objects}, arrays or {}))


@pytest.mark.parametrize("name", ["builtins:dict", "subprocess:Popen", "tabnanny:NannyNag", "distnn.nn:Newer"])
def test_only_imported_modules_are_made(name, path):
    write_description(path, [{"kind": "instance", "class": name, "attributes": {}}])
    with pytest.raises(ValueError, match="not an imported Module"):
        distnn.load(path)
    assert "tabnanny" not in sys.modules


def test_files_of_other_kinds_are_explained(path):
    for content, problem in [
        (b"", "not a model file"),
        (pickle.dumps(nn.ReLU()), "not a model file"),
        (safetensors.numpy.save({"weight": np.ones(2)}), "load_weights"),
        (model_file.FORMAT.to_bytes({"version": 3}, {}), r"version 3.*Upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"model.safetensors.*{problem}"):
            distnn.load(path)


def test_a_description_that_would_take_for_ever_to_walk_is_refused(path):
    objects, _ = describe(Holder(None))
    for index in range(60):
        objects.append({**objects[0], "attributes": {**objects[0]["attributes"], "value": [{"object": index}] * 2}})
    write_description(path, objects)
    with pytest.raises(ValueError, match="attribute values"):
        distnn.load(path)


def test_any_damage_to_the_bytes_is_noticed(path):
    distnn.save(Custom(), path)
    content = path.read_bytes()
    tracemalloc.start()
    try:
        for damaged in [*mutations(content, 100, head=16), *mutations(content, 300, head=len(content))]:
            if damaged != content:
                path.write_bytes(damaged)
                with pytest.raises(ValueError, match=r"Cannot load '.*model.safetensors', as "):
                    distnn.load(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_a_fuzzed_description_with_a_sound_checksum_gives_a_model_or_a_clear_error(path):
    objects, arrays = describe(Holder([Custom(), np.int8(1), slice(2), {1}]))
    junk = [None, -1, 10**30, 1e300, "", "scale", [], {}, [[]], {"object": 0}, {"object": 99}, {"set": [[]]}]
    rng, refused = np.random.default_rng(0), 0
    for _ in range(500):
        damaged = json.loads(json.dumps(objects))
        options = list(places(damaged))
        node, key = options[rng.integers(len(options))]
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = junk[rng.integers(len(junk))]
        write_description(path, damaged, arrays)
        try:
            distnn.load(path).state_dict()
        except ValueError as error:
            assert str(error).startswith("Cannot load")
            refused += 1
    assert 100 < refused < 500


def test_regularizers_and_shared_scratch_memory_survive(path):
    penalised = nn.SpatialConvolution(1, 2, 2, 1, w_regularizer=nn.Regularizer(l1=0.5, l2=0.25))
    first, second = reloaded(nn.share_convolution(nn.Sequential(penalised, nn.Conv2d(2, 1, 1))), path)
    assert first.w_regularizer == nn.Regularizer(l1=0.5, l2=0.25) and first._scratch is second._scratch


def test_a_version_1_file_still_gives_its_outputs():
    """The file holds one small network of each stock kind, so this fails if a layer's saved attributes change."""
    folder = Path(__file__).parent
    cases = json.loads((folder / "version-1.json").read_text())
    networks = distnn.load(folder / "version-1.safetensors")
    for network, case in zip(networks, cases, strict=True):
        x = np.array(case["input"])
        np.testing.assert_allclose(network.predict(x), case["output"], rtol=1e-4, atol=1e-5)
        network.train()(x).sum().activate_sgd()
        assert [name for name, p in network.named_parameters() if p.grad is None] == case["frozen"]


APPENDED = """
import resource, sys
from distnn import interop, load, nn
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
for read in load, lambda path: interop.load_weights(nn.Linear(2, 2), path):
    try:
        read(sys.argv[1])
    except ValueError as error:
        print(error)
"""


def test_a_file_with_gigabytes_appended_is_refused_unread(tmp_path):
    distnn.save(nn.Linear(2, 2), path := tmp_path / "model")
    os.truncate(path, 20 << 30)
    result = subprocess.run([sys.executable, "-c", APPENDED, path], capture_output=True, text=True)
    assert [f"'{path}'" in line and "21,474,836,480 bytes" in line for line in result.stdout.splitlines()] == [True] * 2
    path.write_bytes((40 << 20).to_bytes(8, "little") + b"{")
    with pytest.raises(ValueError, match="the limit is 33,554,432"):
        distnn.load(path)
