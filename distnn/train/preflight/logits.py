"""Finds out whether a model gives logits or probabilities, which the class metrics must know."""

import copy
from dataclasses import replace

import numpy as np

from distnn.kernels.memory import Array
from distnn.metrics import Metric
from distnn.metrics.classes import ClassMetric
from distnn.nn.class_losses import are_probabilities
from distnn.train.preflight.trial import Trial
from distnn.train.replica import first_field, first_output


def fitting_metrics(trial: Trial, values: Array) -> list[Metric]:
    """The recipe's metrics, told how to read `values`, which are some of the model's outputs."""
    metrics = trial.recipe.metrics
    if not any(isinstance(metric, ClassMetric) for metric in metrics):
        return metrics
    takes_logits = not (are_distributions(values) or _ends_in_sigmoid(trial)) and _loss_takes_logits(trial)
    metrics = [copy.copy(metric) if isinstance(metric, ClassMetric) else metric for metric in metrics]
    for metric in metrics:
        if isinstance(metric, ClassMetric):
            metric._takes_logits = takes_logits
    return metrics


def are_distributions(values: Array) -> bool:
    """Whether outputs of shape (N, classes, ...) look like those of a softmax."""
    return values.shape[1:2] > (1,) and bool(values.min() >= 0) and np.allclose(values.sum(1), 1)


def _ends_in_sigmoid(trial: Trial) -> bool:
    last = trial.layers[0]
    while type(last).__name__ in ("Sequential", "TorchModule"):  # Ours or PyTorch's.
        last = last.module if type(last).__name__ == "TorchModule" else last[-1]
    return type(last).__name__ == "Sigmoid"


def _loss_takes_logits(trial: Trial) -> bool:
    """As a wrong class's logit falls below 0, the loss falls too, and then levels off. A probability ends at 0."""
    batch = trial.transformed(trial.batch([0, 0]))
    output = trial.output(batch)
    field, shape = first_field(output), first_output(output).shape
    has_classes = shape[1:2] > (1,)

    def loss(label: int, wrong: float) -> float:
        scores, labels = np.full(shape, wrong, np.float32), np.full_like(batch.labels[0], label)
        if has_classes:
            scores[:, label] = 0.9
            if are_probabilities(labels.shape, shape):
                labels[...], labels[:, label] = 0, 1
        field.forward = scores
        if hasattr(field, "tensor"):
            field.tensor = field.tensor.new_tensor(scores)
        try:
            with np.errstate(all="ignore"):
                return trial.loss(output, replace(batch, labels=(labels, *batch.labels[1:]), weights=None))
        except Exception:  # As PyTorch's BCELoss refuses a negative probability.
            return np.nan

    for label in range(1 + has_classes):  # The loss may ignore one class.
        high, zero, low, far, farther = (loss(label, wrong) for wrong in (0.25, 1e-6, -0.25, -30, -60))
        if zero - low > abs(high - zero) / 10 and far - farther < (zero - low) / 10:
            return True
    return False
