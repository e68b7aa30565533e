from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from distnn import autodiff, manual_seed, models, nn
from distnn.autodiff.field import write_gradients
from distnn.kernels.sparse import SparseRows


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = [nn.Linear(3, 3), nn.Linear(3, 3)]
        self.body[1].weight = self.body[0].weight
        self.heads = {"used": nn.Linear(3, 2), "unused": nn.Linear(3, 2)}

    def forward(self, x, extra):
        hidden = self.body[1](self.body[0](x + extra))
        return self.heads["used"](hidden), hidden


def rows(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_tied_weight_is_one_parameter_with_two_names():
    model = TwoHeads()
    assert [name for name, _ in model.named_parameters()][:3] == ["body.0.weight", "body.0.bias", "body.1.bias"]
    assert list(model.state_dict())[:4] == ["body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"]


def test_a_steps_gradients_overwrite_the_last_and_equal_an_activations():
    model, x = TwoHeads(), rows(5, 3)
    model(x, x)[0].sum().activate_sgd()
    expected = [np.zeros(p.shape) if p.grad is None else p.grad.copy() for p in model.parameters()]
    for parameter in model.parameters():
        parameter.grad = np.full(parameter.shape, np.nan, np.float32)
    assert write_gradients(model(x, x)[0].sum(), model.parameters()) == [True] * 5 + [False] * 2
    for parameter, gradient in zip(model.parameters(), expected):
        np.testing.assert_array_equal(parameter.grad, gradient)


def test_a_state_dict_that_does_not_fit_lists_every_fault_and_loads_nothing():
    model = models.mlp([3, 4, 2])
    before = model.state_dict()
    arrays = {"1.weight": np.zeros((4, 3)), "1.bias": np.zeros(5), "3.weight": np.zeros((2, 4)), "other": np.zeros(1)}
    with pytest.raises(ValueError, match=r"missing: 3\.bias\n.*surplus: other\n.*1\.bias is \(5,\) but .* \(4,\)"):
        model.load_state_dict(arrays)
    np.testing.assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("count", [0, 1, 150])
def test_predict_takes_and_gives_several_arrays_of_any_length(count):
    model, x = TwoHeads(), rows(count, 3)
    for predicted, output in zip(model.predict(x, 2 * x), model(x, 2 * x), strict=True):
        np.testing.assert_array_equal(predicted, output.forward)
    assert models.cifar_resnet(8).predict(rows(min(count, 2), 3, 8, 8)).shape == (min(count, 2), 10)


def test_predict_refuses_an_output_that_is_not_by_row():
    with pytest.raises(ValueError, match=r"5 rows gave shape \(1, 3\)"):
        nn.Constant(rows(1, 3)).predict(rows(5, 3))


def test_predict_evaluates_and_gives_each_layer_its_mode_back():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout().eval()), rows(5, 3)
    np.testing.assert_allclose(model.predict(x), x, rtol=1e-4)
    assert [layer.training for layer in model] == [True, False]


def test_threads_can_score_with_one_model():
    model, x = nn.share_convolution(models.cifar_resnet(8)).eval(), rows(8, 16, 3, 32, 32)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(model.predict, x)), [model.predict(batch) for batch in x])


def test_fused_layers_give_what_they_give_one_by_one():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU())
    x = rows(9, 3, 8, 8)
    for training in True, False:
        apart = autodiff.constant(x)
        for layer in model.train(training):
            apart = layer(apart)
        np.testing.assert_allclose(model(x).forward if training else model.predict(x), apart.forward, atol=1e-6)


def test_a_subclass_with_its_own_forward_is_not_fused():
    class Doubling(nn.ReLU):
        def forward(self, x):
            return x * 2

    model, x = nn.Sequential(nn.Linear(3, 3), Doubling()), rows(5, 3)
    np.testing.assert_array_equal(model(x).forward, 2 * model[0](x).forward)


def test_sparse_rows_train_a_dense_layer_as_dense_rows_do():
    sparse = SparseRows(np.array([0, 2, 2, 3]), np.array([1, 4, 0]), np.float32([2, 3, 5]), 5)
    results = []
    for x in sparse, sparse.toarray():
        manual_seed(0)
        model = models.mlp([5, 4, 2])
        model(x).sum().activate_sgd()
        results.append(np.concatenate([model.predict(x).ravel(), *(p.grad.ravel() for p in model.parameters())]))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_a_module_that_skips_its_base_constructor_is_told_so():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(1, 1)

    with pytest.raises(TypeError, match=r"Forgetful.__init__ must call super\(\)"):
        Forgetful().parameters()
