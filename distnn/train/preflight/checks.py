"""Refuses settings, labels and code that would fail late, or silently train the wrong thing."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from distnn.autodiff.backward import consumers
from distnn.autodiff.field import DifferentiableField, no_gradient, strict_gradients
from distnn.callbacks import Callback, EarlyStopping
from distnn.data.columns import Column
from distnn.data.summary import Summary
from distnn.data.transforms import RandomCrop, RandomHorizontalFlip
from distnn.kernels.memory import Array
from distnn.nn.loss import Loss
from distnn.nn.module import changed_in_forward
from distnn.nn.random import drawing_from
from distnn.pytorch.module import REENTRANT_FIX
from distnn.train.config import Recipe
from distnn.train.preflight.coupling import check_batch_first
from distnn.train.preflight.logits import fitting_metrics
from distnn.train.preflight.padding import check_padded_labels, find_padding
from distnn.train.preflight.trial import Trial, filled_like, is_stock
from distnn.train.replica import Blueprint, first_output
from distnn.train.run import record_names
from distnn.train.state import checksum


def try_rows(blueprint: Blueprint, weights: Array, recipe: Recipe, summary: Summary) -> Trial:
    """Runs the data set's examples through a spare replica, and checks the labels of all rows against its output.

    The trial's `recipe` is the one to go on with: it has the padding and the metrics that suit the model.
    """
    trial = Trial(blueprint, weights, recipe, summary)
    with no_gradient():
        _first_loss(trial)
    return trial


def try_training_rows(blueprint: Blueprint, weights: Array, recipe: Recipe, summary: Summary) -> Trial:
    """The same, and checks that the loss's gradient would reach the replica's parameters, and no others."""
    if not is_stock(blueprint.skeleton):
        _check_training_mode(Trial(blueprint, weights, recipe, summary, recipe.augment))
    trial = Trial(blueprint, weights, recipe, summary, recipe.augment)
    reached = set(map(id, consumers(_first_loss(trial))))
    if reached - set(map(id, trial.model.parameters())):
        raise ValueError(
            "The loss depends on a parameter that would never be trained. Replicas are copies of the model, and a loss "
            "or a lambda that refers to the original does not see them. Use the parameter in a method of the model and "
            "return what the loss needs; for a penalty use weight_decay; or to keep it fixed, freeze() or detach() it."
        )
    if not reached:
        raise ValueError("The loss depends on no parameter that can be trained. Is all that `forward` uses frozen?")
    return trial


def _first_loss(trial: Trial) -> DifferentiableField:
    recipe, summary = trial.recipe, trial.summary
    check_padded_labels(recipe, summary)
    batch = trial.transformed(trial.batch(trial.rows[:2]))
    with drawing_from(recipe.seed), strict_gradients():
        output = trial.replica.infer(batch)
    values = first_output(output)
    check_batch_first(trial)
    for column in summary.labels[:1]:
        if column.kind != "encoded":
            _check_labels(recipe.loss, column, values.shape)
        _check_labels_stay_in_place(trial.augment, column, batch.labels[0], batch.features[0])
    trial.recipe = replace(recipe, padding=find_padding(trial))
    with drawing_from(recipe.seed), strict_gradients():
        total, _ = recipe.loss.total(output, *batch.labels, weights=batch.weights)
    for metric in recipe.metrics:
        metric.observe(values, batch.labels, batch.weights)
    trial.recipe = replace(trial.recipe, metrics=fitting_metrics(trial, values))
    return total


def _check_training_mode(trial: Trial) -> None:
    """Its weights are large, so that a bound which `forward` puts on them shows now, and not after many steps."""
    batch, named = trial.transformed(trial.batch(trial.rows[:2])), trial.model.named_parameters()
    named = [(name, parameter) for name, parameter in named if not parameter.sparse]
    for _, parameter in named:
        parameter.forward = filled_like(parameter.forward, -10, 10)
    before = [checksum([parameter.forward]) for _, parameter in named]
    # An error may be these weights' doing. One that is not comes again in the next trial, or in the first step.
    with warnings.catch_warnings(record=True) as warned, contextlib.suppress(Exception), drawing_from(0):
        warnings.simplefilter("always")
        trial.model(*batch.features)
    for (name, parameter), digest in zip(named, before):
        if checksum([parameter.forward]) != digest:
            raise changed_in_forward(name)
    if any("None of the inputs have requires_grad" in str(each.message) for each in warned):
        raise ValueError(REENTRANT_FIX)


def _check_labels_stay_in_place(augment: Sequence[object], column: Column, labels: Array, images: Array) -> None:
    moving = [step for step in augment if isinstance(step, RandomCrop | RandomHorizontalFlip)]
    if moving and labels.ndim > 2 and labels.shape[-2:] == images.shape[-2:]:
        raise ValueError(
            f"{column.name} has a label for each pixel, but {moving[0]!r} moves only the images, so the two would no "
            "longer match. Crop or flip both before the fit, and leave it out of `augment`."
        )


def _check_labels(loss: Loss, column: Column, output_shape: tuple[int, ...]) -> None:
    # Rows of the labels' own shape, by which a loss tells class indices from probabilities.
    labels = np.multiply.outer(column.extremes, np.ones(column.shape, column.extremes.dtype))
    loss.check_labels(labels, output_shape, column.name)


def check_settings(blueprint: Blueprint, recipe: Recipe, callbacks: Sequence[Callback], validated: bool) -> None:
    if not any(parameter.gradient_consumer for parameter in blueprint.skeleton.parameters()):
        raise ValueError("The model has nothing to train: it has no parameters, or all of them are frozen.")
    names = record_names(recipe, validated)
    recipe.updater(blueprint).end_epoch(dict.fromkeys(names, 0.0))
    for callback in callbacks:
        if isinstance(callback, EarlyStopping) and callback.monitor not in names:
            raise ValueError(
                f"EarlyStopping monitors {callback.monitor!r}, but an epoch's record has only {', '.join(names)}. "
                "Names that start with 'val_' need fit(validation=...), and a metric needs metrics=[...]."
            )
