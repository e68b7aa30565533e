"""Checks on the driver, before any task starts, for mistakes that would fail late or train the wrong thing silently.

Most of them run a few example rows through a spare replica. That also shows what a fit must know about the model: which
padding it ignores, whether it gives logits, and whether its loss couples the rows of a batch.
"""

import contextlib
import copy
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distnn.autodiff.field import DifferentiableField, ShapeError, consumers, no_gradient, strict_gradients
from distnn.callbacks import Callback, EarlyStopping
from distnn.data.batch import MiniBatch, Transform, apply_transforms
from distnn.data.columns import LABEL_PADDING, Column
from distnn.data.summary import DISTINCT_ROWS, Summary, lengths_of
from distnn.data.transforms import RandomCrop, RandomHorizontalFlip
from distnn.data.values import take
from distnn.kernels.memory import Array
from distnn.metrics import Metric
from distnn.metrics.classes import ClassMetric
from distnn.nn.loss import Loss, are_probabilities
from distnn.nn.module import Module, changed_in_forward
from distnn.nn.predicting import names_of_outputs
from distnn.nn.random import drawing_from
from distnn.pytorch import REENTRANT_FIX
from distnn.pytorch.converted import ConvertedLayer
from distnn.pytorch.module import TorchModule
from distnn.train.config import Recipe
from distnn.train.replica import Blueprint, first_output, output_arrays, output_fields
from distnn.train.run import record_names
from distnn.train.state import checksum

_OUTPUT = "the model's output"
_PADDED_ROWS = 3  # How many of the most padded examples are tried.


class DryRun:
    """A spare replica, and a data set's example rows to try it on.

    Calls with the same `draw` use the same random numbers, so their results differ only because of their batches.
    """

    def __init__(
        self, blueprint: Blueprint, weights: Array, recipe: Recipe, summary: Summary, augment: Sequence[Transform] = ()
    ) -> None:
        self.recipe, self.summary, self.augment = recipe, summary, augment
        self.rows = np.arange(len(summary.first_rows))
        self.replica = blueprint.make_replica(weights, recipe.loss)
        self.model = self.replica.model
        self.output_names: tuple[str, ...] = ()
        self.layers: list[Any] = []  # Includes PyTorch's layers.
        for layer in self.model.modules():
            self.layers += [layer, *layer.module.modules()] if isinstance(layer, TorchModule) else [layer]
            if isinstance(layer, TorchModule):
                layer.autocast = None  # Its rounding would look like a mistake in the model.
        for parameter in self.model.parameters():
            # Zeros that training will change, such as a norm's bias, would hide what the model does later.
            if parameter.gradient_consumer and not (parameter.forward.flat[:1].any() or parameter.forward.any()):
                parameter.forward = _filled_like(parameter.forward, 0.0, 0.2)

    def batch(self, rows: ArrayLike) -> MiniBatch:
        """Returns some of the examples as a fit stacks them, before any transform."""
        return self.summary.batch(self.summary.first_rows, np.asarray(rows), self.recipe.padding)

    def transformed(self, batch: MiniBatch, draw: int = 0) -> MiniBatch:
        rng = np.random.default_rng((self.recipe.seed, draw))
        return apply_transforms(batch, self.recipe.transform, self.augment, rng)

    def inputs(self, rows: ArrayLike) -> MiniBatch:
        """Returns some of the examples as the model gets them."""
        return self.transformed(self.batch(rows))

    def output(self, batch: MiniBatch, draw: int = 0) -> Any:
        with no_gradient(), drawing_from(self.recipe.seed, draw):
            return self.replica.infer(batch)

    def loss(self, output: Any, batch: MiniBatch, draw: int = 0) -> float:
        """Returns the loss, summed over the rows."""
        with no_gradient(), drawing_from(self.recipe.seed, draw):
            total, _ = self.recipe.loss.total(output, *batch.labels, weights=batch.weights)
        return total.forward.item()


def check_settings(blueprint: Blueprint, recipe: Recipe, callbacks: Sequence[Callback], validated: bool) -> None:
    """Checks what needs no data: that there is something to train, and that monitored scores will exist."""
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


def try_rows(blueprint: Blueprint, weights: Array, recipe: Recipe, summary: Summary) -> DryRun:
    """Runs the data set's examples through a spare replica, and checks the labels of all rows against its output.

    Continue with the result's `recipe`, which has the padding and the metrics that suit the model.
    """
    dry_run = DryRun(blueprint, weights, recipe, summary)
    with no_gradient():
        _check_and_compute_loss(dry_run)
    return dry_run


def try_training_rows(blueprint: Blueprint, weights: Array, recipe: Recipe, summary: Summary) -> DryRun:
    """Does what `try_rows` does, and checks that the gradient reaches the replica's parameters and no others."""
    if not _is_stock(blueprint.skeleton):
        _check_training_mode(DryRun(blueprint, weights, recipe, summary, recipe.augment))
    dry_run = DryRun(blueprint, weights, recipe, summary, recipe.augment)
    reached = set(map(id, consumers(_check_and_compute_loss(dry_run))))
    if reached - set(map(id, dry_run.model.parameters())):
        raise ValueError(
            "The loss depends on a parameter that would never be trained. Replicas are copies of the model, and a loss "
            "or a lambda that refers to the original does not see them. Use the parameter in a method of the model and "
            "return what the loss needs; for a penalty use weight_decay; or to keep it fixed, freeze() or detach() it."
        )
    if not reached:
        raise ValueError("The loss depends on no parameter that can be trained. Is all that `forward` uses frozen?")
    return dry_run


def _check_and_compute_loss(dry_run: DryRun) -> DifferentiableField:
    """Runs the checks of `try_rows`, updates the dry run's recipe, and returns the loss of two rows."""
    recipe, summary = dry_run.recipe, dry_run.summary
    _check_padded_labels(recipe, summary)
    batch = dry_run.inputs(dry_run.rows[:2])
    with drawing_from(recipe.seed), strict_gradients():
        output = dry_run.replica.infer(batch)
    values = first_output(output)
    _check_batch_first(dry_run)
    for column in summary.labels[:1]:
        if column.kind != "encoded":
            _check_labels(recipe.loss, column, values.shape)
        _check_labels_stay_in_place(dry_run.augment, column, batch.labels[0], batch.features[0])
    dry_run.recipe = replace(recipe, padding=_find_padding(dry_run))
    with drawing_from(recipe.seed), strict_gradients():
        total, _ = recipe.loss.total(output, *batch.labels, weights=batch.weights)
    for metric in recipe.metrics:
        try:
            metric.observe(output_arrays(output), batch.labels, batch.weights)
        except ShapeError as error:
            hint = " To measure other outputs than the first, write metrics={0: ..., 1: ...}." * (
                len(output_fields(output)) > 1
            )
            raise ShapeError(f"{error}{hint}") from None
    dry_run.output_names = names_of_outputs(output)
    dry_run.recipe = replace(dry_run.recipe, metrics=_configure_metrics(dry_run, output_arrays(output)))
    return total


def _check_training_mode(dry_run: DryRun) -> None:
    """Refuses a `forward` that changes weights. They are made large, so that a clamp shows at once."""
    batch, named = dry_run.inputs(dry_run.rows[:2]), dry_run.model.named_parameters()
    named = [(name, parameter) for name, parameter in named if not parameter.sparse]
    for _, parameter in named:
        parameter.forward = _filled_like(parameter.forward, -10, 10)
    before = [checksum([parameter.forward]) for _, parameter in named]
    # These weights may cause an error. Any other error comes again in the next dry run, or in the first step.
    with warnings.catch_warnings(record=True) as warned, contextlib.suppress(Exception), drawing_from(0):
        warnings.simplefilter("always")
        dry_run.model(*batch.features)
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
    # The rows have the labels' own shape, by which a loss tells class indices from probabilities.
    labels = np.multiply.outer(column.extremes, np.ones(column.shape, column.extremes.dtype))
    loss.check_labels(labels, output_shape, column.name)


def _check_batch_first(dry_run: DryRun) -> None:
    """Refuses a PyTorch sequence layer that takes the batch axis for time, as those do by default."""
    time_first = [layer for layer in dry_run.layers if not getattr(layer, "batch_first", True)]
    if time_first and _model_mixes_rows(dry_run):
        raise ValueError(
            f"A row's output depends on the other rows of its batch, as the {_kind(time_first[0])} reads "
            "axis 0 as time. Give it batch_first=True."
        )


def couples_rows(dry_run: DryRun) -> bool:
    """Returns whether splitting a batch among replicas would change its loss, as with in-batch negatives."""
    if _is_stock(dry_run.recipe.loss) and (_is_stock(dry_run.model) or not _model_mixes_rows(dry_run)):
        return False
    rows = np.resize(dry_run.rows, DISTINCT_ROWS)
    batch = _take_rows(dry_run.inputs(rows), np.tile(np.arange(len(rows)), 2))
    if batch.labels and batch.labels[0].ndim == 1:  # Ensures pairs of equal and of different labels.
        others = np.repeat(dry_run.summary.labels[0].extremes[[0, -1]], len(rows) // 2)
        labels = np.concatenate([batch.labels[0][: len(rows)], others.astype(batch.labels[0].dtype)])
        with contextlib.suppress(ValueError, RuntimeError, IndexError):  # A label may have to suit its own row.
            return _is_coupled(dry_run, replace(batch, labels=(labels, *batch.labels[1:])))
    return _is_coupled(dry_run, batch)


def _is_coupled(dry_run: DryRun, batch: MiniBatch) -> bool:
    a, b, c, d = np.split(np.arange(len(batch)), 4)

    def loss(*parts: np.ndarray, draw: int = 0) -> float:
        part = _take_rows(batch, np.concatenate(parts))
        return dry_run.loss(dry_run.output(part, draw), part, draw)

    # A sum over rows is the same however the quarters are paired, even if each place in a batch has its own noise.
    first = loss(a, c)
    if not _agree(first + loss(b, d), loss(a, d) + loss(b, c), 1e-5):
        return True
    # Two copies of a batch have twice its loss, unless that is a sum which was taken for a mean.
    is_random = not _agree(first, loss(a, c, draw=1))
    return not _agree(2 * first, loss(a, c, a, c), 0.6 if is_random else 1e-3)


def _model_mixes_rows(dry_run: DryRun) -> bool:
    batch = dry_run.inputs(np.resize(dry_run.rows, 4))

    def output(*rows: int) -> np.ndarray:
        return first_output(dry_run.output(_take_rows(batch, rows)))

    among_others, among_copies = output(0, 1, 2, 3), output(1, 1, 1, 1)
    if len(among_others) != 4 or _agree(among_others[1], among_copies[1]):
        return False
    return len(output(1, 1)) == 2  # Otherwise axis 0 is not the batch axis, and had four entries by chance.


def _configure_metrics(dry_run: DryRun, outputs: list[Array]) -> list[Metric]:
    """Returns the recipe's metrics, told whether the model gives logits. `outputs` are those of some rows."""

    @functools.cache
    def gives_logits(place: int) -> bool:
        return not (are_distributions(outputs[place]) or _ends_in_sigmoid(dry_run)) and _loss_takes_logits(
            dry_run, place
        )

    metrics = [copy.copy(metric) if isinstance(metric, ClassMetric) else metric for metric in dry_run.recipe.metrics]
    for metric in metrics:
        if isinstance(metric, ClassMetric):
            metric._takes_logits = gives_logits(metric._place)
    return metrics


def are_distributions(values: Array) -> bool:
    """Returns whether outputs of shape (N, classes, ...) look like those of a softmax."""
    return values.shape[1:2] > (1,) and bool(values.min() >= 0) and np.allclose(values.sum(1), 1)


def _ends_in_sigmoid(dry_run: DryRun) -> bool:
    last = dry_run.layers[0]
    while _kind(last) in ("Sequential", "TorchModule"):
        last = last.module if _kind(last) == "TorchModule" else last[-1]
    return _kind(last) == "Sigmoid"


def _kind(layer: Any) -> str:
    """Returns the name of a layer's class, whether it is ours, PyTorch's, or converted from PyTorch's."""
    return layer.kind if isinstance(layer, ConvertedLayer) else type(layer).__name__


def _loss_takes_logits(dry_run: DryRun, place: int) -> bool:
    """Returns whether the loss reads the output at `place` as logits.

    Such a loss keeps falling as a wrong class's score goes below 0, and then levels off. A probability ends at 0.
    """
    batch = dry_run.inputs([0, 0])
    output = dry_run.output(batch)
    field, shape = output_fields(output)[place], output_arrays(output)[place].shape
    has_classes = shape[1:2] > (1,)

    def loss(label: int, wrong: float) -> float:
        scores, labels = np.full(shape, wrong, np.float32), np.full_like(batch.labels[place], label)
        if has_classes:
            scores[:, label] = 0.9
            if are_probabilities(labels.shape, shape):
                labels[...], labels[:, label] = 0, 1
        field.forward = scores
        if hasattr(field, "tensor"):
            field.tensor = field.tensor.new_tensor(scores)
        try:
            with np.errstate(all="ignore"):
                return dry_run.loss(
                    output,
                    replace(batch, labels=(*batch.labels[:place], labels, *batch.labels[place + 1 :]), weights=None),
                )
        except Exception:  # For example, PyTorch's BCELoss refuses a negative probability.
            return np.nan

    for label in range(1 + has_classes):  # The loss may ignore one class.
        high, zero, low, far, farther = (loss(label, wrong) for wrong in (0.25, 1e-6, -0.25, -30, -60))
        if zero - low > abs(high - zero) / 10 and far - farther < (zero - low) / 10:
            return True
    return False


def _check_padded_labels(recipe: Recipe, summary: Summary) -> None:
    """Refuses a stock loss or metric that would count padded labels. `_find_padding` tries the user's own."""
    for column in summary.labels[:1]:
        for reader in (recipe.loss, *recipe.metrics) if column.is_padded else ():
            if _is_stock(reader) and getattr(reader, "ignore_index", None) != LABEL_PADDING:
                raise ValueError(
                    f"{column.name} holds rows of {column.shortest} to {column.shape[0]} labels, so batches are padded "
                    f"with {LABEL_PADDING}, which {reader!r} would count. Keep the default ignore_index, or for "
                    f"numbers write your own that skips the labels equal to {LABEL_PADDING}."
                )


def _find_padding(dry_run: DryRun) -> tuple[int, ...]:
    """Returns for each feature the padding that changes no result: 0 or a `padding_idx`. Raises if there is none."""
    summary = dry_run.summary
    columns = [*enumerate(summary.features), *zip(summary.label_places, summary.labels)]
    lengths = {each.name: lengths_of(each, summary.first_rows, place) for place, each in columns if each.is_ragged}
    if not lengths:
        return ()
    table = np.array(list(lengths.values())).clip(1)
    missing = (table.max(1, keepdims=True) - table).sum(0)
    short = [row for row in np.argsort(-missing, kind="stable")[:_PADDED_ROWS].tolist() if missing[row]]
    alone = {
        row: _unpadded_results(dry_run, row, lengths)
        for row in (dry_run.rows.tolist() if _has_several_labels(summary) else short)
    }
    if not short:
        return dry_run.recipe.padding

    def changes(padding: tuple[int, ...]) -> Iterator[tuple[int, str]]:
        whole = summary.batch(summary.first_rows, dry_run.rows, padding)
        for row in (row for row in short if alone[row]):
            name = _difference(alone[row], _results(dry_run, _take_rows(whole, [row, row])))
            # Random numbers that are drawn for each position differ in a longer batch, and prove nothing.
            if name and not _difference(alone[row], _results(dry_run, dry_run.batch([row, row]), draw=1)):
                yield row, name

    first, *others = [dry_run.recipe.padding] if dry_run.recipe.padding else _padding_candidates(dry_run)
    if not (change := next(changes(first), None)):
        return first
    for padding in others:
        try:
            if not any(changes(padding)):
                return padding
        except (IndexError, ValueError):  # The id belongs to another embedding table.
            continue
    fix = (
        "Make the model ignore it, with a mask such as ids != 0 or a recurrent layer's lengths=, or pad all rows to "
        "one length yourself, for `predict` too"
        if change[1] == _OUTPUT
        else f"Leave out the padded positions, whose labels are {LABEL_PADDING}"
    )
    raise ValueError(
        f"{summary.first_origins[change[0]]} is padded to the length of its batch, and that changes {change[1]}. {fix}."
    )


def _has_several_labels(summary: Summary) -> bool:
    return any(column.shape[:1] > (1,) for column in summary.labels)


def _padding_candidates(dry_run: DryRun) -> list[tuple[int, ...]]:
    indices = {getattr(layer, "padding_idx", None) for layer in dry_run.layers}
    values = sorted({0, *(index for index in indices if isinstance(index, int) and index > 0)})
    return list(itertools.product(*(values if column.is_ragged else [0] for column in dry_run.summary.features)))


def _unpadded_results(dry_run: DryRun, row: int, lengths: dict[str, np.ndarray]) -> dict[str, Any]:
    """Returns an unpadded row's results. The row is doubled, as `squeeze` would drop the axis of a single row."""
    try:
        dry_run.output(dry_run.inputs([row, row]))
    except (ValueError, RuntimeError, IndexError):  # Too short for a kernel, say, which `predict` will report.
        return {}
    try:
        return _results(dry_run, dry_run.batch([row, row]))
    except (ValueError, RuntimeError, IndexError) as error:
        if len({each[row] for each in lengths.values()}) == 1 or not _has_several_labels(dry_run.summary):
            raise
        found = " and ".join(f"{each[row]} in {name[0].lower()}{name[1:]}" for name, each in lengths.items())
        raise ValueError(
            f"{dry_run.summary.first_origins[row]} has the lengths {found}, so its labels do not fit the model's "
            f"output. Correct or drop such rows. For two copies of it, the loss says: {error}"
        ) from None


def _results(dry_run: DryRun, batch: MiniBatch, draw: int = 0) -> dict[str, Any]:
    batch = dry_run.transformed(batch, draw)
    output = dry_run.output(batch, draw)
    values = first_output(output)
    results = {_OUTPUT: values[:1], "the loss": dry_run.loss(output, batch, draw)}
    for metric in itertools.filterfalse(_is_stock, dry_run.recipe.metrics):
        results[f"the metric {metric.name!r}"] = metric.value(
            metric.observe(output_arrays(output), batch.labels, batch.weights)
        )
    return results


def _difference(alone: dict[str, Any], padded: dict[str, Any]) -> str | None:
    padded[_OUTPUT] = padded[_OUTPUT][tuple(map(slice, alone[_OUTPUT].shape))]
    return next((name for name in alone if not _agree(alone[name], padded[name], 1e-3)), None)


def _is_stock(part: object) -> bool:
    """Returns whether a layer, loss or metric runs none of the user's code."""
    if isinstance(part, Module):
        return all(_is_ours(layer) and not isinstance(layer, TorchModule | ConvertedLayer) for layer in part.modules())
    return getattr(part, "is_stock", _is_ours(part))


def _is_ours(part: object) -> bool:
    return type(part).__module__.startswith("distnn.")


def _take_rows(batch: MiniBatch, rows: ArrayLike) -> MiniBatch:
    """Returns some rows of `batch`, with the padding that they have there."""

    def taken(values: Any) -> Any:
        return None if values is None else take(values, np.asarray(rows))

    return MiniBatch(tuple(map(taken, batch.features)), tuple(map(taken, batch.labels)), taken(batch.weights))


def _filled_like(array: Array, low: float, high: float) -> Array:
    """Returns an array of arbitrary numbers, which are the same in every run."""
    filled = np.empty_like(array)
    filled[...] = np.resize(np.random.default_rng(0).uniform(low, high, 1009).astype(array.dtype), array.shape)
    return filled


def _agree(first: ArrayLike, second: ArrayLike, tolerance: float = 1e-4) -> bool:
    """Returns whether two arrays are equal except for rounding."""
    a, b = np.asarray(first, np.float64), np.asarray(second, np.float64)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0.1)
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
