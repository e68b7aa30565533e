"""Every exported loss against PyTorch. A new loss needs a line in CASES."""

from functools import partial

import numpy as np
import pytest
import torch

from distnn import nn
from distnn.autodiff import constant, parameter
from distnn.nn import functional as F
from distnn.nn.loss import as_loss

ROWS = 9
rng = np.random.default_rng(0)
OUTPUT, MAPS = rng.standard_normal((ROWS, 4), np.float32) * 2, rng.standard_normal((ROWS, 4, 2, 3), np.float32)
CLASSES, PIXELS = rng.integers(0, 4, ROWS), rng.integers(0, 4, (ROWS, 2, 3))
SOME_IGNORED = np.where(np.arange(ROWS) < 3, -100, CLASSES)
VALUES, COUNTS = rng.standard_normal((ROWS, 4), np.float32), rng.poisson(2, (ROWS, 4)).astype(np.float32)
CHANCES = (COUNTS / COUNTS.sum(1, keepdims=True)).astype(np.float32)
PER_CLASS = np.float32([0.5, 2, 0, 1.25])

# (loss, settings, output, labels)
CASES = [
    ("CrossEntropyLoss", {}, OUTPUT, CLASSES),
    ("CrossEntropyLoss", {}, OUTPUT * 100, SOME_IGNORED),
    ("CrossEntropyLoss", {"label_smoothing": 0.2}, OUTPUT, SOME_IGNORED),
    ("CrossEntropyLoss", {"weight": PER_CLASS}, OUTPUT, SOME_IGNORED),
    ("CrossEntropyLoss", {"weight": PER_CLASS, "label_smoothing": 0.2, "ignore_index": 1}, MAPS, PIXELS),
    ("CrossEntropyLoss", {"weight": PER_CLASS, "label_smoothing": 0.2}, OUTPUT, CHANCES),
    ("NLLLoss", {}, OUTPUT, SOME_IGNORED),
    ("NLLLoss", {"weight": PER_CLASS, "ignore_index": 0}, MAPS, PIXELS),
    ("MSELoss", {}, OUTPUT, VALUES),
    ("L1Loss", {}, OUTPUT, VALUES),
    ("HuberLoss", {}, OUTPUT, VALUES),
    ("HuberLoss", {"delta": 2.5}, OUTPUT, VALUES),
    ("BCEWithLogitsLoss", {}, OUTPUT * 40, CHANCES.round()),
    ("BCEWithLogitsLoss", {"weight": PER_CLASS[::-1].copy(), "pos_weight": PER_CLASS}, OUTPUT, CHANCES),
    ("KLDivLoss", {}, OUTPUT, CHANCES),
    ("KLDivLoss", {"reduction": "batchmean", "log_target": True}, OUTPUT, VALUES),
    ("PoissonNLLLoss", {}, OUTPUT, COUNTS),
    ("PoissonNLLLoss", {"log_input": False, "full": True, "eps": 0.01}, np.exp(OUTPUT), COUNTS),
]
every_case = pytest.mark.parametrize(("name", "settings", "output", "labels"), CASES, ids=[case[0] for case in CASES])
pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")


def torch_loss(name, settings):
    return getattr(torch.nn, name)(**{k: torch.tensor(v) if np.ndim(v) else v for k, v in settings.items()})


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy()
    assert np.shape(ours) == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_every_loss_has_a_case():
    found = {name for name in nn.__all__ if nn.Loss in getattr(getattr(nn, name), "__mro__", ())[1:]}
    assert found == {case[0] for case in CASES}


@every_case
@pytest.mark.parametrize("reduction", [None, "sum", "none"])
def test_values_and_gradients_match_pytorch(name, settings, output, labels, reduction):
    settings = {**settings, "reduction": reduction} if reduction else settings
    field, tensor = parameter(output), torch.tensor(output, requires_grad=True)
    ours, theirs = (
        getattr(nn, name)(**settings)(field, labels),
        torch_loss(name, settings)(tensor, torch.tensor(labels)),
    )
    ours.sum().activate_sgd()
    theirs.sum().backward()
    assert ours.forward.dtype == field.backward.dtype == np.float32
    assert_close(ours.forward, theirs)
    assert_close(field.backward, tensor.grad)


@every_case
def test_training_on_uneven_parts_matches_one_pytorch_process(name, settings, output, labels):
    loss, oracle = getattr(nn, name)(**settings), torch_loss(name, settings)
    loss.check_labels(labels, output.shape, "label")
    scale, tensor = parameter(np.ones(output.shape[1:])), torch.ones(output.shape[1:], requires_grad=True)
    optimizer = torch.optim.SGD([tensor], 0.001)
    for _ in range(3):
        scale.zero_grad()
        parts = [loss.total(scale * output[rows], labels[rows]) for rows in np.split(np.arange(ROWS), [0, 3, 4])]
        for total, _ in parts:
            total.activate_sgd()
        weight = sum(weight for _, weight in parts)
        scale.forward -= 0.001 * scale.grad / weight
        optimizer.zero_grad()
        expected = oracle(tensor * torch.tensor(output), torch.tensor(labels))
        expected.backward()
        optimizer.step()
        assert_close(sum(total.item() for total, _ in parts) / weight, expected)
    assert_close(scale.forward, tensor)


@every_case
def test_a_rows_weight_acts_like_copies_of_it(name, settings, output, labels):
    copies = np.array([1, 0, 3, 2, 1, 0, 1, 4, 1])
    field, tensor = parameter(output), torch.tensor(output, requires_grad=True)
    total, weight = getattr(nn, name)(**settings).total(field, labels, weights=copies * 0.5)
    rows = np.arange(ROWS).repeat(copies)
    expected = torch_loss(name, settings)(tensor[rows], torch.tensor(labels[rows]))
    total.activate_sgd()
    expected.backward()
    assert_close(total.item() / weight, expected)
    assert_close(field.backward / weight, tensor.grad)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.NLLLoss()])
def test_class_labels_may_be_whole_floats_or_a_column(loss):
    expected = loss(OUTPUT, CLASSES).item()
    assert loss(OUTPUT, CLASSES * 1.0).item() == loss(OUTPUT, CLASSES[:, None].astype(np.uint8)).item() == expected
    assert loss(OUTPUT, CLASSES > 1).item() == loss(OUTPUT, CLASSES // 2).item()
    assert np.isnan(loss(OUTPUT, np.full(ROWS, -100)).item())


def test_cross_entropy_takes_masked_logits_and_shows_nan():
    logits = parameter([[0, -np.inf, 0]])
    loss = nn.CrossEntropyLoss()(logits, np.array([2]))
    loss.activate_sgd()
    assert loss.item() == pytest.approx(np.log(2))
    assert logits.backward.tolist() == [[0.5, 0, -0.5]]
    for row in ([0, np.nan], [np.nan, 0], [np.inf, 0]):
        assert not np.isfinite(nn.CrossEntropyLoss()(np.array([row]), np.array([0])).item())


def test_labels_are_reshaped_and_never_broadcast():
    assert nn.MSELoss()(OUTPUT[:, :1], OUTPUT[:, 0]).item() == nn.MSELoss()(MAPS, MAPS.reshape(ROWS, -1)).item() == 0
    for labels in (OUTPUT[:, 0], OUTPUT[0], OUTPUT.T):
        with pytest.raises(ValueError, match=r"output has shape \(9, 4\), but the labels"):
            nn.MSELoss()(OUTPUT, labels)


def squared_error(output, labels, reduction="none"):
    return F.mse_loss(output, labels, reduction=reduction)


class SquaredError(nn.Loss):
    def forward(self, output, labels):
        return ((output - labels) ** 2).mean(1)


@pytest.mark.parametrize("own", [squared_error, partial(squared_error, reduction="mean"), SquaredError()])
def test_a_users_own_loss(own):
    parts = [as_loss(own).total(constant(OUTPUT[rows]), VALUES[rows]) for rows in (slice(2), slice(2, None))]
    mean = sum(total.item() for total, _ in parts) / sum(weight for _, weight in parts)
    assert mean == pytest.approx(np.mean((OUTPUT - VALUES) ** 2))
    assert "0x" not in repr(as_loss(own))


def test_a_subclass_of_a_stock_loss_keeps_its_own_formula():
    class Doubled(nn.CrossEntropyLoss):
        def forward(self, output, labels):
            return 2 * super().forward(output, labels)

    assert Doubled()(OUTPUT, CLASSES).item() == pytest.approx(2 * nn.CrossEntropyLoss()(OUTPUT, CLASSES).item())


def test_repr_tells_long_class_weights_apart():
    assert repr(nn.NLLLoss(np.ones(2000))) != repr(nn.NLLLoss(1 + np.eye(2000)[1000]))


@pytest.mark.parametrize(
    ("loss", "labels", "message"),
    [
        (nn.CrossEntropyLoss(), [1, 4], "Column 'y' holds 4, but the model has 4 outputs.*0 to 3.*1-based"),
        (nn.CrossEntropyLoss(), [-1, 1], "Column 'y' holds -1"),
        (nn.NLLLoss(), [0, 0.5], "Column 'y' holds 0.5.*whole"),
        (nn.NLLLoss(), [np.nan], "Column 'y' holds nan"),
        (nn.CrossEntropyLoss(), [[0, 0, 2, 0]], "Column 'y' holds 2.*from 0 to 1"),
        (nn.CrossEntropyLoss([1, 1]), [0], "2 class weights, but the model has 4"),
        (nn.BCEWithLogitsLoss(), [-1, 1], "Column 'y' holds -1.*from 0 to 1"),
        (nn.PoissonNLLLoss(), [-2, 1], "Column 'y' holds -2.*counts"),
        (nn.KLDivLoss(), [-2, 1], "Column 'y' holds -2.*log_target"),
        (nn.MSELoss("sum"), [0], "cannot use reduction='sum'"),
    ],
)
def test_bad_labels_are_named_before_training(loss, labels, message):
    with pytest.raises(ValueError, match=message):
        loss.check_labels(np.array(labels), (ROWS, 4), "Column 'y'")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.CrossEntropyLoss()(OUTPUT, CLASSES - 1), "holds -1"),
        (lambda: nn.CrossEntropyLoss()(OUTPUT, CLASSES + 0.5), "whole numbers"),
        (lambda: nn.CrossEntropyLoss()(OUTPUT[:, :1], CLASSES), "BCEWithLogitsLoss"),
        (lambda: nn.CrossEntropyLoss()(OUTPUT, CLASSES[:3]), r"labels of shape \(9,\), but got \(3,\)"),
        (lambda: nn.CrossEntropyLoss()(OUTPUT, CHANCES[:1]), r"\(1, 4\)"),
        (lambda: nn.CrossEntropyLoss().total(OUTPUT, CLASSES, weights=[1, 2]), "one per row"),
        (lambda: nn.CrossEntropyLoss()(OUTPUT), "one output and one label, but got 1 and 0"),
        (lambda: nn.MSELoss()((OUTPUT, OUTPUT), VALUES), "but got 2 and 1"),
        (lambda: nn.NLLLoss([1, -1]), "at least 0"),
        (lambda: nn.MSELoss("average"), "reduction must be"),
        (lambda: as_loss(nn.MSELoss), "an object such as"),
        (lambda: as_loss(lambda output: np.mean(output.forward)).total(OUTPUT), "must return a field"),
        (lambda: as_loss(lambda output: output.mean()).total(OUTPUT, weights=CLASSES), "a loss for each row"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
