import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from distnn import optim

CASES = {
    "StepLR": {"step_size": 3, "gamma": 0.5},
    "MultiStepLR": {"milestones": [2, 7, 7]},
    "ExponentialLR": {"gamma": 0.9},
    "PolynomialLR": {"total_iters": 8, "power": 2.0},
    "CosineAnnealingLR": {"T_max": 12, "eta_min": 0.01},
}


def torch_rates(name, settings, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = getattr(lr_scheduler, name)(optimizer, **settings)
    for argument in arguments:
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step(*argument)


def take_step(updater, step=0):
    weights = np.zeros(2, np.float32)
    return updater.step(weights, np.ones(2, np.float32), 1.0, np.ones(2, bool), step, 10, 1), -weights


def test_every_schedule_has_a_case():
    found = {name for name in optim.__all__ if optim.Schedule in getattr(optim, name).__mro__[1:]}
    assert found == {*CASES, "ReduceLROnPlateau"}


@pytest.mark.parametrize("name", CASES)
def test_rates_match_pytorch_by_epoch_and_by_step(name):
    expected = pytest.approx(list(torch_rates(name, CASES[name], [()] * 12)))
    by_epoch, by_step = (getattr(optim, name)(0.1, **CASES[name], unit=unit) for unit in ("epoch", "step"))
    assert [by_epoch(epoch * 7, 84, 7) for epoch in range(12)] == expected
    assert [by_step(step, 84, 7) for step in range(12)] == expected


@pytest.mark.parametrize("name", ["StepLR", "MultiStepLR", "ExponentialLR"])
def test_stepwise_rates_hold_through_an_epoch(name):
    schedule = getattr(optim, name)(0.1, **CASES[name])
    assert all(schedule(step, 84, 7) == schedule(step - step % 7, 84, 7) for step in range(84))


def test_cosine_spans_the_fit_by_default():
    expected = list(torch_rates("CosineAnnealingLR", {"T_max": 21}, [()] * 21))
    assert [optim.CosineAnnealingLR(0.1)(step, 21, 7) for step in range(21)] == pytest.approx(expected)


@pytest.mark.parametrize("name", CASES)
def test_every_schedule_warms_up(name):
    schedule = getattr(optim, name)(0.1, **CASES[name], warmup=1)
    assert [schedule(step, 48, 4) for step in range(4)] == pytest.approx([0.025, 0.05, 0.075, 0.1])


def test_decay_starts_when_the_warm_up_ends():
    schedule = optim.PolynomialLR(1.0, warmup=2, unit="step")
    assert [schedule(step, 6, 3) for step in range(8)] == [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    assert optim.CosineAnnealingLR(1.0, warmup=4)(1, 2, 1) == 0.5  # a fit that ends within its warm-up


def test_a_group_has_its_own_schedule():
    optimizer = optim.SGD(optim.ExponentialLR(1.0, 0.5), groups={"b": {"lr": optim.StepLR(3.0, 2)}})
    rate, moves = take_step(optimizer.bind([("a", 1), ("b", 1)]), step=2)
    assert rate == 0.25
    assert moves == pytest.approx([0.25, 0.3])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"patience": 1, "factor": 0.5, "cooldown": 2, "min_lr": 0.003},
        {"patience": 0, "mode": "max", "threshold": 0.3, "factor": 0.8},
        {"patience": 2, "threshold_mode": "abs", "threshold": 0.2, "factor": 0.5},
    ],
)
def test_plateau_matches_pytorch_through_restarts(settings):
    scores = np.random.default_rng(0).uniform(1, 2, 40).tolist()
    optimizer, rates, saved = optim.SGD(optim.ReduceLROnPlateau(0.1, **settings)), [], {}
    for score in scores:
        updater = optimizer.bind([("a", 1), ("b", 1)])
        for key, array in saved.items():
            updater.state[key][...] = array
        rates.append(take_step(updater)[0])
        updater.end_epoch({"loss": 0.0, "val_loss": score})
        saved = updater.state
    assert rates == pytest.approx(list(torch_rates("ReduceLROnPlateau", settings, zip(scores))))
    assert rates[-1] < rates[0]


def test_plateau_follows_the_training_loss_without_validation():
    updater = optim.SGD(optim.ReduceLROnPlateau(1.0, patience=0)).bind([("a", 1), ("b", 1)])
    for loss in (1.0, 2.0):
        updater.end_epoch({"loss": loss})
    assert take_step(updater)[0] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.StepLR(0.1, 0), "step_size must be above 0"),
        (lambda: optim.StepLR(optim.SGD(), 1), "lr must be a number"),
        (lambda: optim.Schedule(0.1, unit="batch"), "unit must be 'epoch' or 'step'"),
        (lambda: optim.CosineAnnealingLR(0.1, warmup=-1), "warmup must be at least 0"),
        (lambda: optim.ReduceLROnPlateau(0.1, factor=1), "below 1"),
        (
            lambda: optim.SGD(optim.ReduceLROnPlateau(0.1, monitor="val_auc")).bind([]).end_epoch({"loss": 1}),
            r"monitors 'val_auc'.*\['loss'\]",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
