"""Code that users bring from NumPy and PyTorch either works or is refused. It never trains the wrong thing."""

import numpy as np
import pytest
import scipy.sparse
import torch

from distnn import Trainer, autodiff, callbacks, nn, optim
from distnn.interop import TorchModule
from tests.train.helpers import bits, make, network, rows, trained


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(6, 3), function

    def forward(self, x):
        return self.function(self, x)


def test_a_loss_or_lambda_that_holds_the_original_parameters_is_refused():
    model = nn.Linear(6, 3)
    penalised = make(model=model, loss=lambda output, y: nn.CrossEntropyLoss()(output, y) + (model.weight**2).sum())
    for trainer in penalised, make(model=Through(lambda self, x: self.layer(x) + model(x))):
        with pytest.raises(ValueError, match="never be trained"):
            trainer.fit(rows())
    model.freeze()
    make(model=Through(lambda self, x: self.layer(x) + model(x))).fit(rows())


def test_a_gradient_that_numpy_or_detach_would_cut_is_refused():
    with pytest.raises(TypeError, match="NumPy function was given a field"):
        make(model=Through(lambda self, x: np.clip(np.asarray(self.layer(x)), -5, 5))).fit(rows())
    with pytest.raises(ValueError, match="no parameter that can be trained"):
        make(model=Through(lambda self, x: self.layer(x).detach())).fit(rows())


def test_early_stopping_forgets_a_best_score_on_other_rows():
    (x, y), trainer = rows(), make(callbacks=[callbacks.EarlyStopping(patience=2)])
    trainer.fit((x, y), 4, (x, y))
    before = trainer.evaluate((x, 2 - y))["loss"]
    trainer.fit((x, 2 - y), 8, (x, 2 - y))
    assert trainer.evaluate((x, 2 - y))["loss"] < before


def test_requires_grad_and_data_work_and_a_parameter_cannot_be_overwritten():
    model = network()
    model[0].weight.data, model[0].weight.requires_grad = np.full((8, 6), 0.5), False
    trained(rows(), 1, model=model)
    np.testing.assert_array_equal(model.state_dict()["0.weight"], np.full((8, 6), 0.5))
    with pytest.raises(TypeError, match=r"assign to weight\.data"):
        model[0].weight = np.zeros((8, 6))
    with pytest.raises(TypeError, match="flag named 'frozen'"):
        model.frozen = nn.ReLU()


def test_a_layer_can_override_train():
    class AlwaysEvaluating(nn.BatchNorm1d):
        def train(self, mode=True):
            super().train(False)

    model = trained(rows(), 1, model=network(AlwaysEvaluating(3))).model
    np.testing.assert_array_equal(model[5].running_mean, 0)


def test_buffers_may_be_infinite_or_be_assigned_fields():
    def masked(self, x):
        self.mean = x.mean(0).detach()
        return self.layer(x) + self.mask.clip(-1e4)

    model = Through(masked)
    model.register_buffer("mask", [0, 0, -np.inf])
    model.register_buffer("mean", np.zeros(6))
    trained(rows(), 1, model=model)
    assert model.mask[2] == -np.inf and model.mean.any()


def test_a_module_that_holds_its_parent_is_named():
    model = network()
    model[0].parent = model
    with pytest.raises(ValueError, match=r"'0\.parent' refers back"):
        model.parameters()


def test_predict_takes_what_fit_takes():
    model = Through(lambda self, x: {"logits": self.layer(x.flatten(1) - 1)})
    x = np.random.default_rng(0).integers(0, 2, (5, 6))
    (expected,) = model.predict(x.astype(np.float32))
    for given in x.astype(np.uint8), x.astype(bool), scipy.sparse.csr_matrix(x):
        np.testing.assert_array_equal(model.predict(given)[0], expected)
    trainer = Trainer(nn.Conv1d(2, 1, 3), nn.MSELoss(), optim.SGD(0.1))
    np.testing.assert_array_equal(trainer.predict(x, input_shape=(2, 3)), trainer.model.predict(x.reshape(5, 2, 3)))


@pytest.mark.parametrize(("first", "second"), [([1], [100]), (autodiff.relu, autodiff.tanh)])
def test_a_checkpoint_notices_other_lists_and_functions(tmp_path, first, second):
    def fit(setting):
        model = network()
        model.setting = setting
        return bits(trained(rows(), 1, model=model, checkpoint_dir=tmp_path).model)

    assert fit(first) == fit(first)
    with pytest.raises(ValueError, match="setting="):
        fit(second)


def test_a_parameter_stops_counting_in_the_total_derivative_once_frozen():
    first, second = autodiff.parameter([1.0]), autodiff.parameter([1.0])
    assert (first + second).total_derivative() == 2
    second.requires_grad = False
    assert (first + second).total_derivative() == 1


def test_a_squeezed_output_survives_a_batch_of_one_row():
    (x, y), model = rows(33), Through(lambda self, x: self.layer(x)[:, :1].squeeze())
    trainer = trained((x, y), 1, (x[:1], y[:1]), model=model, loss=nn.MSELoss(), metrics=["mae"])
    assert trainer.history.epochs[0]["val_mae"] == pytest.approx(abs(model.predict(x[:1])[0] - y[0]))


@pytest.mark.parametrize("library", [nn, torch.nn])
@pytest.mark.parametrize("kind", ["GRU", "TransformerEncoderLayer"])
def test_a_sequence_layer_that_would_mix_the_rows_is_refused(library, kind):
    class TimeFirst(library.Module):
        def __init__(self, transposes):
            super().__init__()
            self.layer, self.transposes = getattr(library, kind)(3, 3), transposes

        def forward(self, x):
            steps = x.reshape(-1, 2, 3)
            output = self.layer(steps.transpose(0, 1) if self.transposes else steps)
            return (output[0] if kind == "GRU" else output).mean(0 if self.transposes else 1)

    wrap = TorchModule if library is torch.nn else lambda model: model
    assert make(model=wrap(TimeFirst(transposes=True))).fit(rows()).epochs
    with pytest.raises(ValueError, match="batch_first=True"):
        make(model=wrap(TimeFirst(transposes=False))).fit(rows())
