"""From an estimator's Params and a DataFrame to a fitted stage."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from distnn import nn
from distnn.callbacks import EarlyStopping
from distnn.data.arrow import features_of
from distnn.data.columns import DataError, plain_errors
from distnn.models.tabular import TabularNetwork
from distnn.nn.random import drawing_from
from distnn.pytorch.module import TorchModule
from distnn.spark.columns import find_field
from distnn.spark.ml import rows as stage_rows
from distnn.spark.ml.schema import indexed_count, label_type, split_validation, table_roles
from distnn.spark.shipping import is_connect
from distnn.spark.trainer import SparkTrainer
from distnn.tabular import defaults
from distnn.tabular.encoder import Encoder, PlainColumns
from distnn.tabular.encodings import moments
from distnn.tabular.model import FittedStage
from distnn.tabular.statistics import Survey, TableRoles
from distnn.tabular.targets import Classes, Quantity, Target
from distnn.train import fingerprint
from distnn.train.config import as_list
from distnn.train.history import History
from distnn.train.preflight import are_distributions

_FOR_BUILT_NETWORKS = ("hiddenLayers", "dropout", "categoricalCols", "maxCategories")
_FOR_OWN_NETWORKS = ("inputShape", "transforms", "augment")
_SET_BY_PARAMS = {"batch_size", "replicas", "seed", "transform", "augment", "checkpoint_dir"}


def fit_stage(
    stage: Any, df: DataFrame, classifies: bool, validation: DataFrame | None = None, seen_labels_only: bool = False
) -> tuple[FittedStage, History]:
    _check_settings(stage, df)
    roles, output_cols = table_roles(df, stage, classifies), stage._output_cols()
    if validation is not None:
        return _fit(stage, df, validation, roles, output_cols, seen_labels_only)
    with split_validation(df, roles, stage.getValidationIndicatorCol()) as (training, validation):
        return _fit(stage, training, validation, roles, output_cols, seen_labels_only)


def _fit(
    stage: Any,
    training: DataFrame,
    validation: DataFrame | None,
    roles: TableRoles,
    output_cols: dict[str, str],
    seen_labels_only: bool,
) -> tuple[FittedStage, History]:
    classifies = roles.label_kind == "category"
    with plain_errors():
        found = stage_rows.survey(training, roles, "training")
        if (reread := found.with_text_read(roles)) != roles:
            roles, found = reread, stage_rows.survey(training, reread, "training")
        everything = found
        if validation is not None:
            everything = found.merge(stage_rows.survey(validation, roles, "validation"))
        target = (
            _classes(training, roles, everything, seen_labels_only) if classifies else _quantity(stage, roles, found)
        )
        if stage.getModel() is None:
            network, encoder = _built_network(stage, training, roles, found, target)
        else:
            network, encoder, target = _own_network(stage, roles, found, target, everything)
        loss = _class_loss(stage, target, found) if isinstance(target, Classes) else nn.MSELoss()
    if isinstance(network, TorchModule) and network.loss is not None:
        if "classWeight" in stage._changed():
            raise ValueError(
                "The TorchModule has a loss of its own, which classWeight cannot change. Drop one of them."
            )
        loss = network.loss

    batch_size = stage.getBatchSize() or defaults.batch_size(found.rows)
    epochs = stage.getEpochs() or defaults.epochs(found.rows, found.copies, batch_size)
    decay = stage.getWeightDecay()
    decay = defaults.weight_decay(network, found.copies) if decay is None else decay
    options = {"metrics": _metrics(target), **(stage.getTrainerOptions() or {})}
    if validation is not None:
        options["callbacks"] = [*as_list(options.get("callbacks")), EarlyStopping(patience=stage.getPatience())]
    trainer = SparkTrainer(
        network,
        loss,
        defaults.optimizer(network, stage.getLearningRate(), decay, epochs),
        batch_size=batch_size,
        replicas=stage.getReplicas(),
        seed=stage.getSeed(),
        transform=stage.getTransforms(),
        augment=stage.getAugment(),
        checkpoint_dir=stage.getCheckpointDir() and _run_folder(stage, network, roles, training, validation),
        **options,
    )
    held_out = None if validation is None else stage_rows.encoded(validation, roles, encoder, target)
    history = trainer.fit(stage_rows.encoded(training, roles, encoder, target), epochs, held_out)
    settings = output_cols, roles.handle_invalid
    return FittedStage(network.eval(), list(roles.features), history.epochs, encoder, target, *settings), history


def _check_settings(stage: Any, df: DataFrame) -> None:
    name = type(stage).__name__
    if not hasattr(type(df), "sparkSession"):
        raise TypeError(f"{name}.fit takes a Spark DataFrame, not a {type(df).__name__}. Use spark.createDataFrame.")
    if is_connect(df.sparkSession):
        raise RuntimeError(
            f"{name}.fit needs RDDs, which Spark Connect does not have. Fit in a classic session, for example through "
            "spark-submit. A saved model loads and transforms over Spark Connect."
        )
    if df.isStreaming:
        raise ValueError("The training data is a stream, which has no end. Write it to a table first.")
    given = stage._changed()
    if stage.getModel() is None and (unused := given.intersection(_FOR_OWN_NETWORKS)):
        raise ValueError(f"{min(unused)} applies to a network of your own. Pass one as model=, or leave it out.")
    if stage.getCategoricalCols() == [stage.getLabelCol()]:
        given.discard("categoricalCols")
    if stage.getModel() is not None and (unused := given.intersection(_FOR_BUILT_NETWORKS)):
        raise ValueError(f"{min(unused)} shapes the network that is built from the columns. With model=, leave it out.")
    if "patience" in given and not stage.getValidationIndicatorCol():
        raise ValueError("patience needs validation rows. Mark some in a boolean column, as validationIndicatorCol.")
    if unknown := set(stage.getTrainerOptions() or {}) - set(SparkTrainer.__init__.__kwdefaults__ or {}):
        raise ValueError(f"trainerOptions sets {min(unknown)!r}, which is not one of SparkTrainer's options.")
    if doubled := _SET_BY_PARAMS.intersection(stage.getTrainerOptions() or {}):
        raise ValueError(f"trainerOptions sets {min(doubled)!r}, which has a Param of its own. Set that instead.")


def _classes(df: DataFrame, roles: TableRoles, found: Survey, seen_labels_only: bool) -> Classes:
    field = find_field(df, roles.label, "labelCol")
    least_count = None if seen_labels_only else indexed_count(field)
    classes = Classes.of(roles.label, found.sketches[roles.label].counts, label_type(field), least_count)
    if classes.outputs < 2:
        raise DataError(f"Column '{roles.label}' holds only the label {classes.values[0]!r}. A classifier needs two.")
    if roles.label not in roles.codes:
        classes.check_spellings()
    return classes


def _quantity(stage: Any, roles: TableRoles, found: Survey) -> Quantity:
    """A user's network gives the label as it is."""
    return Quantity(roles.label, *(moments(found.sketches[roles.label]) if stage.getModel() is None else ()))


def _built_network(stage: Any, df: DataFrame, roles: TableRoles, found: Survey, target: Target) -> tuple[Any, Encoder]:
    frequent = stage_rows.frequent_values(df, roles, found, stage.getMaxCategories())
    encoder, ramp_means = found.encoder(roles, stage.getMaxCategories(), frequent)
    if not (encoder.number_count or encoder.id_counts or encoder.wide_sizes):
        raise DataError(f"The features {encoder.names} are empty, or the same in every row. There is nothing to learn.")
    inputs = encoder.number_count, ramp_means, encoder.id_counts, encoder.wide_sizes
    with drawing_from(stage.getSeed()):
        return TabularNetwork(*inputs, stage.getHiddenLayers(), stage.getDropout(), target.outputs), encoder


def _own_network(
    stage: Any, roles: TableRoles, found: Survey, target: Target, everything: Survey
) -> tuple[Any, Encoder, Target]:
    """A copy of the user's, tried on one row. If labels are numbers, they index its outputs."""
    network, names = copy.deepcopy(stage.getModel()), list(roles.features)
    transforms = as_list(network.predict_transform if stage.getTransforms() is None else stage.getTransforms())
    try:
        inspect.signature(network.forward).bind(*names)
    except TypeError:
        if not transforms:
            raise DataError(
                f"Each of the {len(names)} feature columns is one input of the model, but its forward takes "
                f"{inspect.signature(network.forward)}. To pass them as one, join them with VectorAssembler."
            ) from None
    encoder = PlainColumns(features_of(names, stage.getInputShape()), transforms)
    values = encoder.with_origin(roles.origin).predict(network, found.example)
    if isinstance(target, Classes) and are_distributions(values):
        raise DataError("The model returns probabilities, but a classifier takes logits. Drop its last softmax.")
    outputs = values.shape[1]
    if isinstance(target, Classes) and target.numeric and outputs > 1:
        labels = map(int, everything.sketches[roles.label].counts)
        if strays := [label for label in labels if not 0 <= label < outputs]:
            raise DataError(
                f"Column '{roles.label}' holds {max(strays)}, but the model has {outputs} outputs, so labels run from "
                f"0 to {outputs - 1}. Renumber them, or cast them to string."
            )
        target = Classes(target.name, list(map(type(target.values[0]), range(outputs))))
    if outputs != target.outputs:
        raise DataError(f"Column '{roles.label}' needs a model with {target.outputs} outputs, but it has {outputs}.")
    return network, encoder, target


def _class_loss(stage: Any, classes: Classes, found: Survey) -> nn.Loss:
    weights, texts = stage.getClassWeight(), classes.texts.to_pylist()
    if weights == "balanced":
        sums = found.class_weights or found.sketches[classes.name].counts
        share = sum(sums.values()) / len(sums)
        weights = [float(share / sums[text]) if sums[text] else 1.0 for text in texts]
    elif isinstance(weights, dict):
        if strays := sorted(weights.keys() - texts):
            raise DataError(f"classWeight has the label {strays[0]!r}, but the labels are {classes.values!r:.200}.")
        weights = [weights.get(text, 1.0) for text in texts]
    elif weights is not None and len(weights) != len(texts):
        raise DataError(f"classWeight has {len(weights)} weights, but the labels are {classes.values!r:.200}.")
    return nn.CrossEntropyLoss(None if weights is None else np.array(weights))


def _metrics(target: Target) -> list[str]:
    """R² alone means the same for a rescaled label."""
    return ["r2"] if isinstance(target, Quantity) else ["accuracy", "auc"] if target.outputs == 2 else ["accuracy"]


def _run_folder(stage: Any, network: nn.Module, roles: TableRoles, *frames: DataFrame | None) -> str:
    """Each set of Params and rows has its own, as a CrossValidator fits many with one `checkpointDir`."""
    aside = ("model", "trainerOptions", "checkpointDir", "transforms", "augment")
    facts = sorted(
        (param.name, repr(value)) for param, value in stage.extractParamMap().items() if param.name not in aside
    )
    rows = [stage_rows.checksum(df, roles) for df in frames if df is not None]
    transforms = as_list(stage.getTransforms()) + as_list(stage.getAugment())
    return fingerprint.run_folder(stage.getCheckpointDir(), network, facts, rows, transforms)
