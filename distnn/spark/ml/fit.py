"""Fits a stage to a DataFrame, as an estimator's Params say."""

from __future__ import annotations

import copy
import inspect
from typing import Any

from pyspark.sql import DataFrame

from distnn import nn
from distnn.callbacks import EarlyStopping
from distnn.data.arrow import features_of
from distnn.data.columns import DataError, plain_errors
from distnn.metrics import resolve_metrics
from distnn.models.ensemble import TabularEnsemble
from distnn.pytorch.module import TorchModule
from distnn.spark.columns import find_field
from distnn.spark.engine import MAX_RESTARTS, TIMEOUT_S, Engine
from distnn.spark.ml.params import (
    ClassifierParams,
    CommonParams,
    EstimatorParams,
    RegressorParams,
    TrainerParams,
    changed_params,
    deciding,
    label_names,
    output_cols,
    quantity,
    training_settings,
)
from distnn.spark.ml.rows import (
    StageRows,
    encoded_rows,
    frequent_values,
    gather_statistics,
    predicted_rates,
    reading,
    rows_checksum,
)
from distnn.spark.ml.schema import indexed_count, label_type, split_validation, table_roles
from distnn.spark.trainer import SparkTrainer, check_limits, engine_of
from distnn.tabular import defaults
from distnn.tabular.base_rates import BaseRates
from distnn.tabular.encodings import CategoryOptions
from distnn.tabular.explain import Explainer, why_unexplained
from distnn.tabular.fit import TableRoles, build_network, fit_encoder
from distnn.tabular.model import EXPLAINING, Encoder, FittedStage, PlainColumns, Processing
from distnn.tabular.objectives import calibrated, calibration_metrics, metrics_of
from distnn.tabular.retrain import Retraining
from distnn.tabular.statistics import ColumnStatistics
from distnn.tabular.targets import Classes, Single, Target, class_weights, joined, name_results
from distnn.train import fingerprint
from distnn.train.config import as_list
from distnn.train.course import Course
from distnn.train.history import History, Record
from distnn.train.preflight import are_distributions
from distnn.train.trainer import training_summary, without_hints

_FOR_BUILT_NETWORKS = ("preset", "hiddenLayers", "dropout", "categoricalCols", "textCols", "maxCategories")
_FOR_OWN_NETWORKS = ("inputShape", "transforms", "augment")
# The name of a run's folder has always included these, though they do not apply to a user's network.
_AS_IN_FOLDERS = {"hiddenLayers": (128, 64), "dropout": 0.1, "categoricalCols": [], "maxCategories": 10_000}
# It has these, which version 0.1 had, even at their defaults. A later Param counts only if it is changed.
_FIRST_PARAMS = {"featuresCol", "labelCol", "weightCol", "validationIndicatorCol", "patience", "handleInvalid", "seed"}
_FIRST_PARAMS |= {"inputShape", "epochs", "batchSize", "learningRate", "weightDecay", "replicas", "classWeight"}
_FIRST_PARAMS |= {"predictionCol", "rawPredictionCol", "probabilityCol", "predictedLabelCol", "indexedLabelCol"}
_NOT_IN_FOLDERS = {"model", "initialModel", "transforms", "augment"}  # These are described apart.
_NOT_IN_FOLDERS |= {"trainerOptions", "checkpointDir", "threshold", "thresholds"}
_SET_BY_PARAMS = {"batch_size", "replicas", "seed", "transform", "augment", "checkpoint_dir"}


def fit_stage(
    stage: EstimatorParams, df: DataFrame, validation: DataFrame | None, seen_labels_only: bool
) -> tuple[FittedStage, History]:
    """Chooses the target, the encoder and the network from the rows' statistics, and then trains the network."""
    _check_settings(stage)
    engine = engine_for(stage, df)
    roles, columns = table_roles(df, stage), output_cols(stage)
    model: Any
    encoder: Encoder
    if retraining := stage.getInitialModel() and Retraining(stage.getInitialModel()):
        roles = retraining.roles(roles, training_settings(stage))
    with (
        split_validation(df, roles, stage.getValidationIndicatorCol(), validation) as frames,
        reading(engine, frames, roles) as (training, checking),
    ):
        with plain_errors():
            roles, statistics, overall = survey(roles, training, checking)
            if retraining:
                target = retraining.target(overall, quantity(stage, "") if isinstance(stage, RegressorParams) else None)
                options = category_options(stage, training, roles, statistics)
                model, encoder = retraining.extend(statistics, options, stage.getSeed())
            elif stage.getModel() is None:
                target = _target(stage, df, roles, statistics, overall, seen_labels_only)
                encoder = fit_encoder(roles, statistics, category_options(stage, training, roles, statistics))
                model = build_network(encoder, statistics, target, training_settings(stage))
            else:
                target = _target(stage, df, roles, statistics, overall, seen_labels_only)
                model, encoder, target = _own_network(stage, roles, overall, target)
            target = deciding(stage, target)
            if "contributions" in columns and (reason := why_unexplained(target)):
                raise DataError(f"contributionsCol is set. {reason}")
            loss = _loss(stage, model, target, statistics)
        folder = stage.getCheckpointDir() and _run_folder(stage, model, roles, training, checking)
        trainer, epochs = _trainer(stage, model, loss, target, statistics, folder, checking is not None)
        held_out = None if checking is None else encoded_rows(checking, roles, encoder, target)
        history = trainer.fit(encoded_rows(training, roles, encoder, target), epochs, held_out)
        if isinstance(model, TabularEnsemble) and isinstance(stage, ClassifierParams) and not stage.getClassWeight():
            rates = BaseRates(roles, encoder, target, statistics)
            if rates.has_rare_class:
                rates.match(model, predicted_rates(training, rates, model.eval()))
    network = model.network if retraining else model
    target = calibrated(target, _kept_record(history, checking is not None))
    explainer = Explainer.of(network, encoder.encodings, target, training_summary(trainer))
    processing = Processing(encoder, target, name_results(target, columns), roles.handle_invalid, explainer)
    return FittedStage(network.eval(), list(roles.features), history.epochs, processing), history


def _check_settings(stage: EstimatorParams) -> None:
    given = changed_params(stage)
    if {"model", "initialModel"} <= given:
        raise ValueError("model and initialModel both give the network to start from. Set one.")
    if stage.getModel() is None and (unused := given.intersection(_FOR_OWN_NETWORKS)):
        raise ValueError(f"{min(unused)} applies to a network of your own. Pass one as model=, or leave it out.")
    if {*stage.getCategoricalCols()} <= {*label_names(stage)}:
        given.discard("categoricalCols")
    if stage.getModel() is not None and (unused := given.intersection(_FOR_BUILT_NETWORKS)):
        raise ValueError(f"{min(unused)} shapes the network that is built from the columns. With model=, leave it out.")
    if stage.getModel() is not None and (asked := output_cols(stage).keys() & EXPLAINING):
        raise ValueError(f"{min(asked)}Col needs a network that is built from the columns. With model=, leave it out.")
    if "patience" in given and not stage.getValidationIndicatorCol():
        raise ValueError("patience needs validation rows. Mark some in a boolean column, as validationIndicatorCol.")


def engine_for(stage: TrainerParams, df: DataFrame) -> Engine:
    """Checks that an estimator can train on `df` with its `trainerOptions`, and returns the engine for that."""
    name = type(stage).__name__
    if not hasattr(type(df), "sparkSession"):
        raise TypeError(f"{name}.fit takes a Spark DataFrame, not a {type(df).__name__}. Use spark.createDataFrame.")
    if df.isStreaming:
        raise ValueError("The training data is a stream, which has no end. Write it to a table first.")
    if unknown := set(stage.getTrainerOptions() or {}) - set(SparkTrainer.__init__.__kwdefaults__ or {}):
        raise ValueError(f"trainerOptions sets {min(unknown)!r}, which is not one of SparkTrainer's options.")
    if doubled := _SET_BY_PARAMS.intersection(stage.getTrainerOptions() or {}):
        raise ValueError(f"trainerOptions sets {min(doubled)!r}, which has a Param of its own. Set that instead.")
    options = stage.getTrainerOptions() or {}
    limits = check_limits(options.get("timeout", TIMEOUT_S), options.get("max_restarts", MAX_RESTARTS))
    return engine_of(df.sparkSession, *limits, options.get("progress"))


def survey(
    roles: TableRoles, training: StageRows, checking: StageRows | None
) -> tuple[TableRoles, ColumnStatistics, ColumnStatistics]:
    """Returns the roles with their final encodings, the statistics of the training rows, and those of all rows."""
    statistics = gather_statistics(training, roles, "training")
    while (parsed := roles.with_values(statistics)) != roles:
        roles, statistics = parsed, gather_statistics(training, parsed, "training")
    if checking is None:
        return roles, statistics, statistics
    return roles, statistics, statistics.merge(gather_statistics(checking, roles, "validation"))


def _target(
    stage: EstimatorParams,
    df: DataFrame,
    roles: TableRoles,
    training: ColumnStatistics,
    overall: ColumnStatistics,
    seen_labels_only: bool,
) -> Target:
    """`overall` also covers the validation rows."""

    def single(label: str) -> Single:
        if not isinstance(stage, RegressorParams):
            return _classes(df, label, roles, overall, seen_labels_only)
        target = quantity(stage, label)
        target.check(overall.sketches[label])
        # A user's network predicts the label unscaled.
        return target.scaled(training.sketches[label]) if stage.getModel() is None else target

    return joined(map(single, roles.labels))


def _classes(df: DataFrame, label: str, roles: TableRoles, statistics: ColumnStatistics, seen_only: bool) -> Classes:
    field = find_field(df, label, "labelCol")
    least_count = None if seen_only else indexed_count(field)
    classes = Classes.of(label, statistics.sketches[label].counts, label_type(field), least_count)
    if classes.outputs < 2:
        raise DataError(f"Column '{label}' holds only the label {classes.values[0]!r}. A classifier needs two.")
    if label not in roles.categorical:
        classes.check_spellings()
    return classes


def category_options(
    stage: CommonParams, rows: StageRows, roles: TableRoles, statistics: ColumnStatistics
) -> CategoryOptions:
    most = stage.getMaxCategories()
    return roles.category_options(most, frequent_values(rows, roles, statistics, most))


def _own_network(
    stage: EstimatorParams, roles: TableRoles, statistics: ColumnStatistics, target: Target
) -> tuple[nn.Module, Encoder, Target]:
    """Copies the user's network and tries it on one row. Labels that are numbers index its outputs."""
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
    values = encoder.with_origin(roles.origin).predict(network, statistics.example)
    if isinstance(target, Classes) and are_distributions(values):
        raise DataError("The model returns probabilities, but a classifier takes logits. Drop its last softmax.")
    outputs = values.shape[1]
    if isinstance(target, Classes) and target.numeric and outputs > 1:
        target = target.numbered(outputs, statistics.sketches[target.name].counts)
    if outputs != target.outputs:
        subject = f"Column '{roles.labels[0]}' needs" if len(roles.labels) == 1 else f"The labels {roles.labels} need"
        raise DataError(f"{subject} a model with {target.outputs} outputs, but it has {outputs}.")
    return network, encoder, target


def _loss(stage: EstimatorParams, network: nn.Module, target: Target, statistics: ColumnStatistics) -> nn.Loss:
    weights = class_weights(target, stage.getClassWeight(), statistics) if isinstance(stage, ClassifierParams) else None
    if not (isinstance(network, TorchModule) and network.loss is not None):
        return defaults.loss(network, target, weights)
    if given := changed_params(stage) & {"classWeight", "loss"}:
        raise ValueError(f"The TorchModule has a loss of its own, which {min(given)} cannot change. Drop one of them.")
    return network.loss


def _trainer(
    stage: EstimatorParams,
    network: nn.Module,
    loss: nn.Loss,
    target: Target,
    statistics: ColumnStatistics,
    checkpoint_dir: str | None,
    validates: bool,
) -> tuple[SparkTrainer, int | Course]:
    """Returns the trainer and the length of its fit."""
    sizes = statistics.rows, statistics.copies
    batch_size, length, optimizer = defaults.training(training_settings(stage), network, *sizes, validates)
    options = {"metrics": metrics_of(target), "exchange": "auto", **(stage.getTrainerOptions() or {})}
    options["metrics"] = [*resolve_metrics(options["metrics"]), *calibration_metrics(target)]
    if validates:
        options["callbacks"] = [*as_list(options.get("callbacks")), EarlyStopping(patience=stage.getPatience())]
    options |= {"batch_size": batch_size, "replicas": stage.getReplicas(), "seed": stage.getSeed()}
    options |= {"transform": stage.getTransforms(), "augment": stage.getAugment(), "checkpoint_dir": checkpoint_dir}
    chosen = {"batch_size": stage.getBatchSize(), "replicas": stage.getReplicas(), "transform": stage.getModel()}
    trainer = SparkTrainer(network, loss, optimizer, **options)
    return without_hints(trainer, [name for name, value in chosen.items() if value is None]), length


def _kept_record(history: History, validates: bool) -> Record:
    """Returns the record of the epoch whose weights the fit has ended with."""
    return min(history.epochs, key=lambda record: record["val_loss"]) if validates else history.epochs[-1]


def _run_folder(stage: EstimatorParams, network: nn.Module, roles: TableRoles, *frames: StageRows | None) -> str:
    """Returns the checkpoint folder for these Params and rows. A CrossValidator fits many with one `checkpointDir`."""
    # Listing the label there only waives a check of its spellings.
    stage = stage.copy(
        {stage.categoricalCols: [name for name in stage.getCategoricalCols() if name not in roles.labels]}
    )
    counted = (_FIRST_PARAMS | changed_params(stage)) - _NOT_IN_FOLDERS
    values = {param.name: value for param, value in stage.extractParamMap().items() if param.name in counted}
    if stage.getModel() is not None:
        values = {name: value for name, value in values.items() if name not in _FOR_BUILT_NETWORKS}
        values |= {name: stage._value(name) or first for name, first in _AS_IN_FOLDERS.items()}
        values["learningRate"] = stage.getLearningRate() or defaults.OWN_LEARNING_RATE
    facts = sorted((name, repr(value)) for name, value in values.items())
    rows = [rows_checksum(each.run, each.df, roles.names) for each in frames if each is not None]
    transforms = as_list(stage.getTransforms()) + as_list(stage.getAugment())
    return fingerprint.run_folder(stage.getCheckpointDir(), network, facts, rows, transforms)
