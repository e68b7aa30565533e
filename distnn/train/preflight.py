"""Mistakes that a few rows show on the driver, before any task starts."""

from collections.abc import Iterable, Sequence

import numpy as np

from distnn.autodiff.backward import consumers
from distnn.autodiff.field import DifferentiableField, no_gradient, strict_gradients
from distnn.callbacks import Callback, EarlyStopping
from distnn.data.batch import MiniBatch, Transform, apply_transforms
from distnn.data.columns import Column
from distnn.data.summary import Summary
from distnn.interop.torch_module import TorchModule
from distnn.kernels.memory import Array
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.nn.random import drawing_from
from distnn.train.padding import check_padded_labels
from distnn.train.recipe import Recipe
from distnn.train.replica import Blueprint, ModuleReplica, first_output
from distnn.train.run import record_names


def try_rows(blueprint: Blueprint, weights: Array, recipe: Recipe, summary: Summary) -> None:
    """Runs the data set's first rows through a spare replica, and checks the labels of all rows against its output."""
    with no_gradient():
        _first_loss(blueprint.make_replica(weights, recipe.loss), recipe, summary, ())


def try_training_rows(blueprint: Blueprint, weights: Array, recipe: Recipe, summary: Summary) -> None:
    """The same, and checks that the loss's gradient would reach the replica's parameters, and no others."""
    replica = blueprint.make_replica(weights, recipe.loss)
    reached = set(map(id, consumers(_first_loss(replica, recipe, summary, recipe.augment))))
    if reached - set(map(id, replica.model.parameters())):
        raise ValueError(
            "The loss depends on a parameter that would never be trained. Replicas are copies of the model, and a loss "
            "or a lambda that refers to the original does not see them. Use the parameter in a method of the model and "
            "return what the loss needs; for a penalty use weight_decay; or to keep it fixed, freeze() or detach() it."
        )
    if not reached:
        raise ValueError("The loss depends on no parameter that can be trained. Is all that `forward` uses frozen?")


def _first_loss(
    replica: ModuleReplica, recipe: Recipe, summary: Summary, augment: Sequence[Transform]
) -> DifferentiableField:
    check_padded_labels(recipe, summary)
    batch = apply_transforms(summary.example, recipe.transform, augment, np.random.default_rng(recipe.seed))
    with drawing_from(recipe.seed):
        with strict_gradients():
            output = replica.infer(batch)
        values = first_output(output)
        _check_rows_stay_apart(replica, batch, values)
        for column in summary.labels[:1]:
            if column.kind != "encoded":
                _check_labels(recipe.loss, column, values.shape)
        with strict_gradients():
            total, _ = recipe.loss.total(output, *batch.labels, weights=batch.weights)
    for metric in recipe.metrics:
        metric.observe(values, batch.labels, batch.weights)
    return total


def _check_rows_stay_apart(replica: ModuleReplica, batch: MiniBatch, values: Array) -> None:
    """PyTorch's sequence layers take axis 0 for time by default, which is right only if `forward` transposes."""
    layers = [inner for layer in replica.model.modules() for inner in _unwrapped(layer)]
    time_first = [layer for layer in layers if not getattr(layer, "batch_first", True)]
    if time_first and len(values) == len(batch) == 2 and all(isinstance(each, np.ndarray) for each in batch.features):
        second_twice = MiniBatch(tuple(each[[1, 1]] for each in batch.features))
        with no_gradient():
            apart = first_output(replica.infer(second_twice))
        if not np.allclose(apart[1], values[1], rtol=1e-4, atol=1e-5, equal_nan=True):
            raise ValueError(
                f"A row's output depends on the other rows of its batch, as the {type(time_first[0]).__name__} reads "
                "axis 0 as time. Give it batch_first=True."
            )


def _unwrapped(layer: Module) -> Iterable[object]:
    return layer.module.modules() if isinstance(layer, TorchModule) else [layer]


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
