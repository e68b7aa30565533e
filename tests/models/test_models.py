import numpy as np
import pytest
import torch

from benchmarks.torch_models import TORCH_MODELS
from benchmarks.workloads import MODELS
from distnn import manual_seed, models, nn

PARAMETERS = {
    "mlp": 235_146,
    "lenet5": 61_706,
    "resnet20": 269_722,
    "vgg": 14_986_698,
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
}


def relative_error(actual, expected):
    expected = expected.detach().numpy()
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", MODELS)
def test_stock_models_match_pytorch(name):
    manual_seed(0)
    model, oracle = MODELS[name].build(), TORCH_MODELS[name]().double()
    assert f"{PARAMETERS[name]:,} parameters" in repr(model).splitlines()[0]
    oracle.load_state_dict({key: torch.tensor(array) for key, array in model.state_dict().items()})
    rng = np.random.default_rng(0)
    x, y = rng.random((6, *(min(side, 64) for side in MODELS[name].input_shape))), rng.integers(0, 10, 6)

    logits, expected = model(x), oracle(torch.tensor(x))
    nn.CrossEntropyLoss()(logits, y).activate_sgd()
    torch.nn.functional.cross_entropy(expected, torch.tensor(y)).backward()
    assert relative_error(logits.forward, expected) < 5e-4
    # Loose, as rounding flips a few ReLUs in a deep network. The layers are each tested tightly.
    gradient = np.concatenate([parameter.grad.ravel() for parameter in model.parameters()])
    assert relative_error(gradient, torch.cat([parameter.grad.ravel() for parameter in oracle.parameters()])) < 5e-2

    assert relative_error(model.predict(x), oracle.eval()(torch.tensor(x))) < 1e-4


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"6n \+ 2.*not 21"):
        models.cifar_resnet(21)
    with pytest.raises(ValueError, match=r"at least the numbers of inputs and outputs"):
        models.mlp([784])


def test_a_shape_error_names_the_layers_path_and_both_shapes():
    model = models.cifar_resnet(8)
    model.layer2[0].conv1 = nn.Conv2d(8, 32, 3)
    with pytest.raises(ValueError, match=r"'layer2\.0\.conv1' \(Conv2d\).*\(N, 8, H, W\).*\(2, 16, 32, 32\)"):
        model.predict(np.zeros((2, 3, 32, 32)))
    with pytest.raises(ValueError, match=r"'conv1'.*\(2, 32, 32, 3\).*channels first"):
        model(np.zeros((2, 32, 32, 3)))
