"""The Params of the ML stages, with the checks of their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from numbers import Real
from typing import Any

import pyarrow as pa
from pyspark.ml.param import Param, Params, TypeConverters

from distnn import storage
from distnn.arguments import check_choice, whole_number
from distnn.data.columns import plain_errors
from distnn.data.readers import input_shapes
from distnn.nn.module import Module
from distnn.tabular.columns import as_text
from distnn.tabular.defaults import PRESETS, Settings
from distnn.tabular.model import EXPLAINING, FittedStage, naming_params
from distnn.tabular.targets import LOSSES, RESULTS, Classes, Quantity, Target, heads, with_each
from distnn.train.config import transform_list

Check = Callable[[str, Any], Any]


def _declare(name: str, check: Check, doc: str) -> tuple[Param, Callable[[Any], Any], Callable[[Any, Any], Any]]:
    """Returns a Param with its getter and its setter. None always stands for the default."""

    def get(self: Any) -> Any:
        return self._value(name)

    def set(self: Any, value: Any) -> Any:
        return self._set(**{name: value})

    get.__doc__ = set.__doc__ = doc
    return Param(Params._dummy(), name, doc, lambda value: None if value is None else check(name, value)), get, set


def _name(_: str, value: Any) -> str:
    return TypeConverters.toString(value)


def _names(name: str, value: Any) -> list[str]:
    return [value] if isinstance(value, str) else TypeConverters.toListString(value)


def _columns(name: str, value: Any) -> str | list[str]:
    names = value if isinstance(value, str) else TypeConverters.toListString(list(value))
    if not names or (isinstance(names, list) and len({*names}) < len(names)):
        raise ValueError(f"{name} must name one or more columns, each once, but it is {value!r}.")
    return names


def _whole(least: int) -> Check:
    return lambda name, value: whole_number(name, value, least)


def _below(limit: float) -> Check:
    return _number(f"in [0, {limit})", lambda value: 0 <= value < limit)


def _sizes(name: str, value: Any) -> list[int]:
    return [whole_number(f"Each of {name}", size, 1) for size in TypeConverters.toList(value)]


def _shape(_: str, value: Any) -> Any:
    several = isinstance(value, list | tuple) and any(each is None or isinstance(each, list | tuple) for each in value)
    with naming_params(), plain_errors():
        shapes = input_shapes(value, len(value) if several else 1)
    lists = [shape if shape is None else list(shape) for shape in shapes]  # explainParams fails on a tuple.
    return lists if several else lists[0]


def _one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        check_choice(name, value, *choices)
        return value

    return check


def _module(name: str, value: Any) -> Module:
    if not isinstance(value, Module):
        raise TypeError(f"{name} must be a distnn.nn.Module. Wrap one of PyTorch's in distnn.interop.TorchModule.")
    return value


def _fitted(name: str, value: Any) -> FittedStage:
    if not isinstance(stage := getattr(value, "stage", value), FittedStage):
        raise TypeError(
            f"{name} takes a model that a stage has fitted, not a {type(value).__name__}. "
            "Of a PipelineModel, pass that one of its stages."
        )
    return stage


def _class_weight(name: str, value: Any) -> Any:
    weight = _below(math.inf)
    if isinstance(value, Mapping):  # The keys become text, as they would in JSON.
        return {as_text(name, pa.array([key]))[0].as_py(): weight(name, each) for key, each in value.items()}
    if not isinstance(value, str):
        return [weight(name, each) for each in TypeConverters.toList(value)]
    if value != "balanced":
        raise ValueError(f"{name} must be 'balanced', a list or a dict, but it is {value!r}.")
    return value


def _number(wanted: str, is_valid: Callable[[float], bool]) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not (isinstance(value, Real) and is_valid(float(value))):
            raise ValueError(f"{name} must be a number {wanted}, but it is {value!r}.")
        return float(value)

    return check


def _thresholds(name: str, value: Any) -> list[float]:
    thresholds = [_below(math.inf)(f"Each of {name}", each) for each in TypeConverters.toList(value)]
    if len(thresholds) < 2 or thresholds.count(0) > 1:
        raise ValueError(f"{name} must have a number for each class, of which at most one is 0, but it is {value!r}.")
    return thresholds


def _by_label(check: Check) -> Check:
    """Also admits a dict with such a value for some of the label columns."""
    return lambda name, value: (
        {_name(name, label): check(name, each) for label, each in value.items()}
        if isinstance(value, Mapping)
        else check(name, value)
    )


def _probabilities(name: str, value: Any) -> list[float]:
    check = _number("between 0 and 1", lambda each: 0 < each < 1)
    probabilities = [check(f"Each of {name}", each) for each in TypeConverters.toList(value)]
    if any(first >= second for first, second in pairwise(probabilities)):
        raise ValueError(f"{name} must rise from each to the next, but it is {value!r}.")
    return probabilities


class CommonParams(Params):
    """The Params that every stage has."""

    predictionCol, getPredictionCol, setPredictionCol = _declare("predictionCol", _name, "where predictions go")
    categoricalCols, getCategoricalCols, setCategoricalCols = _declare(
        "categoricalCols", _names, "the columns to take as categories, as written, even if they hold numbers or dates"
    )
    textCols, getTextCols, setTextCols = _declare(
        "textCols", _names, "the columns to take as free text; strings of words that seldom repeat are found without it"
    )
    maxCategories, getMaxCategories, setMaxCategories = _declare(
        "maxCategories", _whole(1), "how many of a column's commonest values get an embedding; the others share one"
    )
    batchSize, getBatchSize, setBatchSize = _declare(
        "batchSize", _whole(1), "rows in a step, over all replicas; None chooses by the row count"
    )
    learningRate, getLearningRate, setLearningRate = _declare(
        "learningRate", _below(math.inf), "the peak rate, between a warm-up and a decay; None suits the network"
    )
    replicas, getReplicas, setReplicas = _declare(
        "replicas",
        _whole(1),
        "how many replicas share a batch; None chooses by the cluster. Set it for identical results on any cluster",
    )
    seed, getSeed, setSeed = _declare(
        "seed", _whole(0), "fixes the built network's initial weights, row order and dropout"
    )
    checkpointDir, getCheckpointDir, setCheckpointDir = _declare(
        "checkpointDir",
        lambda _, path: storage.without_credentials(path),
        "where each fit keeps a folder of checkpoints, to resume from",
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(predictionCol="prediction", categoricalCols=[], textCols=[], maxCategories=10_000, seed=0)
        self._setDefault(batchSize=None, learningRate=None, replicas=None)

    def _value(self, name: str) -> Any:
        value = self._paramMap.get(self.getParam(name))
        return self._defaultParamMap.get(self.getParam(name)) if value is None else value


class TrainerParams(CommonParams):
    """The Param that every estimator has, and no model."""

    trainerOptions, getTrainerOptions, setTrainerOptions = _declare(
        "trainerOptions",
        lambda _, options: dict(options),
        "more of SparkTrainer's arguments, such as port or callbacks",
    )


class StageParams(CommonParams):
    """The Params that a table's estimator and its model share."""

    featuresCol, getFeaturesCol, setFeaturesCol = _declare(
        "featuresCol", _columns, "a column's name, or a list of them"
    )
    labelCol, getLabelCol, setLabelCol = _declare("labelCol", _columns, "the column to predict, or a list of them")
    contributionsCol, getContributionsCol, setContributionsCol = _declare(
        "contributionsCol", _name, "where a map of each feature's contribution to the prediction or the log-odds goes"
    )
    embeddingCol, getEmbeddingCol, setEmbeddingCol = _declare(
        "embeddingCol", _name, "where the outputs of the built network's last hidden layer go"
    )
    weightCol, getWeightCol, setWeightCol = _declare("weightCol", _name, "a column with each row's weight in the loss")
    validationIndicatorCol, getValidationIndicatorCol, setValidationIndicatorCol = _declare(
        "validationIndicatorCol", _name, "a boolean column, true for the rows to validate on and not train on"
    )
    patience, getPatience, setPatience = _declare(
        "patience", _whole(1), "stop after this many epochs with no better validation loss, and keep the best weights"
    )
    handleInvalid, getHandleInvalid, setHandleInvalid = _declare(
        "handleInvalid",
        _one_of("keep", "skip", "error"),
        "for a row with a null, NaN or unseen category: 'keep', 'skip' or 'error'",
    )
    preset, getPreset, setPreset = _declare(
        "preset", _one_of(*PRESETS), "how much time the built network gets: 'fast', 'balanced' or 'best'"
    )
    hiddenLayers, getHiddenLayers, setHiddenLayers = _declare(
        "hiddenLayers", _sizes, "the built network's widths; None chooses by the preset"
    )
    dropout, getDropout, setDropout = _declare(
        "dropout", _below(1), "the rate after each hidden layer of the built network; None chooses by the rows"
    )
    inputShape, getInputShape, setInputShape = _declare("inputShape", _shape, "the shape in which `model` takes a row")
    epochs, getEpochs, setEpochs = _declare(
        "epochs", _whole(1), "passes over the rows; None finds the length on held-out rows"
    )
    weightDecay, getWeightDecay, setWeightDecay = _declare(
        "weightDecay", _below(math.inf), "the decoupled weight decay; None suits the network"
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(featuresCol="features", labelCol="label", patience=5, handleInvalid="keep")
        self._setDefault(preset="balanced", hiddenLayers=None, dropout=None, epochs=None, weightDecay=None)


class ClassifierParams(StageParams):
    classWeight, getClassWeight, setClassWeight = _declare(
        "classWeight", _class_weight, "'balanced', a dict from label to weight, or a list in the order of the labels"
    )
    rawPredictionCol, getRawPredictionCol, setRawPredictionCol = _declare("rawPredictionCol", _name, "where logits go")
    probabilityCol, getProbabilityCol, setProbabilityCol = _declare("probabilityCol", _name, "where probabilities go")
    predictedLabelCol, getPredictedLabelCol, setPredictedLabelCol = _declare(
        "predictedLabelCol", _name, "where the predicted label's own value goes"
    )
    indexedLabelCol, getIndexedLabelCol, setIndexedLabelCol = _declare(
        "indexedLabelCol",
        _name,
        "where the true label goes as the number that an evaluator needs, if the rows have one",
    )
    threshold, getThreshold, _ = _declare(
        "threshold",
        _by_label(_number("from 0 to 1", lambda value: 0 <= value <= 1)),
        "of two labels, the second is predicted where its probability is above this; or a dict by label column",
    )
    thresholds, getThresholds, _ = _declare(
        "thresholds",
        _by_label(_thresholds),
        "a number t for each label, and the one with the greatest probability / t is predicted; or a dict by column",
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(rawPredictionCol="rawPrediction", probabilityCol="probability")
        self._setDefault(predictedLabelCol="predictedLabel", threshold=0.5)

    def setThreshold(self, value: Any) -> Any:
        """Sets `threshold`, and clears `thresholds`."""
        return self._set(threshold=value, thresholds=None)

    def setThresholds(self, value: Any) -> Any:
        """Sets `thresholds`, and clears `threshold`."""
        return self._set(thresholds=value, threshold=None)


class RegressorParams(StageParams):
    loss, getLoss, setLoss = _declare("loss", _one_of(*LOSSES), f"what training minimises: {', '.join(LOSSES)}")
    variancePower, getVariancePower, setVariancePower = _declare(
        "variancePower",
        _number("of 1 or more", lambda value: 1 <= value < math.inf),
        "for loss='tweedie', the power of the mean to which the variance is proportional",
    )
    epsilon, getEpsilon, setEpsilon = _declare(
        "epsilon",
        _number("above 0", lambda value: 0 < value < math.inf),
        "for loss='huber', the error beyond which the loss is linear, in robust standard deviations of the label",
    )
    quantileProbabilities, getQuantileProbabilities, setQuantileProbabilities = _declare(
        "quantileProbabilities", _probabilities, "the rising probabilities of the label's quantiles to predict"
    )
    quantilesCol, getQuantilesCol, setQuantilesCol = _declare("quantilesCol", _name, "where those quantiles go")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(loss="squaredError", variancePower=1.5, epsilon=1.35)
        self._setDefault(quantileProbabilities=[], quantilesCol="quantiles")


class EstimatorParams(StageParams, TrainerParams):
    """The Params that hold objects. A fitted model lacks them, as it holds its own network and transforms."""

    model, getModel, setModel = _declare(
        "model",
        _module,
        "a network to train a copy of, given the columns as they are; None builds one from the columns",
    )
    initialModel, getInitialModel, setInitialModel = _declare(
        "initialModel", _fitted, "a fitted model to go on from, which is kept as its `stage`; None starts afresh"
    )
    transforms, getTransforms, setTransforms = _declare(
        "transforms", transform_list, "functions f(batch, rng) on `model`'s inputs, in training and in transform"
    )
    augment, getAugment, setAugment = _declare(
        "augment", transform_list, "functions like `transforms`, applied in training only"
    )


class RecommenderParams(CommonParams):
    userCol, getUserCol, setUserCol = _declare("userCol", _name, "the column of the users' ids, of any type")
    itemCol, getItemCol, setItemCol = _declare("itemCol", _name, "the column of the items' ids, of any type")
    ratingCol, getRatingCol, setRatingCol = _declare(
        "ratingCol", _name, "a column of ratings to predict; with None, each row is implicit feedback"
    )
    implicitPrefs, getImplicitPrefs, setImplicitPrefs = _declare(
        "implicitPrefs",
        lambda _, value: TypeConverters.toBoolean(value),
        "whether ratingCol is the strength of implicit feedback, such as a count of plays, and not a rating",
    )
    timeCol, getTimeCol, setTimeCol = _declare(
        "timeCol", _name, "a column of times or numbers that orders each user's events, to predict the next"
    )
    userFeaturesCols, getUserFeaturesCols, setUserFeaturesCols = _declare(
        "userFeaturesCols", _names, "the columns that describe the user"
    )
    itemFeaturesCols, getItemFeaturesCols, setItemFeaturesCols = _declare(
        "itemFeaturesCols", _names, "the columns that describe the item"
    )
    coldStartStrategy, getColdStartStrategy, setColdStartStrategy = _declare(
        "coldStartStrategy",
        _one_of("nan", "drop"),
        "what transform does with an unknown user or item that has no features: 'nan' or 'drop'",
    )
    rank, getRank, setRank = _declare(
        "rank",
        _whole(3),
        "how many factors a user or an item has; None chooses 64 or 128 by the log",
    )
    epochs, getEpochs, setEpochs = _declare(
        "epochs", _whole(1), "passes over the users; None chooses by the log's size"
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(userCol="user", itemCol="item", implicitPrefs=False, userFeaturesCols=[], itemFeaturesCols=[])
        self._setDefault(coldStartStrategy="nan", rank=None, epochs=None)


def changed_params(stage: CommonParams) -> set[str]:
    """Returns the names of the Params that are set to something other than their defaults."""
    given = stage._paramMap.items()
    return {param.name for param, value in given if value not in (None, [], stage._defaultParamMap.get(param))}


def training_settings(stage: StageParams) -> Settings:
    return Settings(
        stage.getPreset(),
        stage.getHiddenLayers(),
        stage.getEpochs(),
        stage.getBatchSize(),
        stage.getLearningRate(),
        stage.getWeightDecay(),
        stage.getDropout(),
        stage.getClassWeight() if isinstance(stage, ClassifierParams) else None,
        stage.getSeed(),
        isinstance(stage, RegressorParams) and bool(stage.getQuantileProbabilities()),
    )


def quantity(stage: RegressorParams, label: str) -> Quantity:
    """Returns a regressor's target, which has no scale yet."""
    given, loss = changed_params(stage), stage.getLoss()
    for name, own in ("variancePower", "tweedie"), ("epsilon", "huber"):
        if name in given and loss != own:
            raise ValueError(f"{name} applies to loss={own!r}, but the loss is {loss!r}. Change one, or leave it out.")
    if "quantilesCol" in given and stage.getQuantilesCol() and not stage.getQuantileProbabilities():
        raise ValueError("quantilesCol needs quantileProbabilities, such as [0.05, 0.95].")
    power = stage.getVariancePower() if loss == "tweedie" else 1.0
    return Quantity(label, 0.0, 1.0, loss, power, stage.getEpsilon(), stage.getQuantileProbabilities())


def deciding(stage: StageParams, target: Target) -> Target:
    """Returns the fitted target with the stage's thresholds. It refuses quantiles that were not fitted."""
    if isinstance(stage, ClassifierParams):
        labels = [head.target.name for head in heads(target)]
        single, lists = (_for_each(stage, name, labels) for name in ("threshold", "thresholds"))
        return with_each(target, lambda each: _with_thresholds(each, single.get(each.name), lists.get(each.name)))
    first = heads(target)[0].target
    if isinstance(first, Quantity) and (wanted := stage._value("quantileProbabilities")) != first.probabilities:
        raise ValueError(f"The model has learned the quantiles at {first.probabilities}. For {wanted}, fit again.")
    return target


def _for_each(stage: StageParams, param: str, labels: list[str]) -> dict[str, Any]:
    value = stage._value(param)
    if isinstance(value, dict) and (unknown := value.keys() - labels):
        raise ValueError(f"{param} has the key {min(unknown)!r}, but the label columns are {labels}.")
    return value if isinstance(value, dict) else dict.fromkeys(labels, value)


def _with_thresholds(classes: Classes, threshold: float | None, thresholds: list[float] | None) -> Classes:
    if threshold is None or threshold == 0.5:
        return classes.with_thresholds(thresholds)
    if thresholds and not (len(thresholds) == 2 and math.isclose(thresholds[1] / sum(thresholds), threshold)):
        raise ValueError(f"threshold is {threshold}, but thresholds is {thresholds}, which says otherwise. Set one.")
    return classes.with_thresholds([1 - threshold, threshold])


def label_names(stage: StageParams) -> list[str]:
    return _names("labelCol", stage.getLabelCol())


def feature_names(stage: StageParams) -> list[str]:
    return _names("featuresCol", stage.getFeaturesCol())


def output_cols(stage: StageParams) -> dict[str, str]:
    """Returns the column for each result that is wanted. An empty name leaves a result out."""
    results = [each for each in (*RESULTS, *EXPLAINING) if each != "quantiles" or training_settings(stage).calibrates]
    names = {result: stage._value(f"{result}Col") for result in results if stage.hasParam(f"{result}Col")}
    wanted = {result: name for result, name in names.items() if name}
    if len(set(map(str.lower, wanted.values()))) < len(wanted):
        raise ValueError(f"Each output column needs a name of its own, but they are {wanted}.")
    return wanted
