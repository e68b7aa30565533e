"""Sending a model to the executors: its skeleton, its constants and its weights, each apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cloudpickle
from pyspark import Broadcast, SparkContext

from distnn.interop.pickles import deserialize
from distnn.train.replica import Blueprint


@dataclass(frozen=True)
class ModelBroadcast:
    """A worker keeps a broadcast's value from task to task, so nothing that `value` gives may be written to."""

    code: Broadcast
    arrays: Broadcast

    @classmethod
    def send(cls, context: SparkContext, blueprint: Blueprint, settings: Any, weights: Any) -> ModelBroadcast:
        """`settings` may hold the user's functions and classes. `weights` is the flat array, or a snapshot."""
        try:
            # A broadcast pickles by reference, which loses what `__main__` or a notebook defines.
            code = cloudpickle.dumps((blueprint.skeleton, settings))
        except Exception as error:  # pyspark, py4j and PyTorch each refuse with an error of their own.
            raise TypeError(
                f"The model, loss, optimizer, metrics and transforms go to the executors, but one cannot be pickled: "
                f"{error}. They must not refer to the Spark session, a DataFrame, a lock or an open file."
            ) from error
        return cls(context.broadcast(code), context.broadcast((blueprint.consts, weights)))

    def value(self) -> tuple[Blueprint, Any, Any]:
        skeleton, settings = deserialize(self.code.value)
        consts, weights = self.arrays.value
        return Blueprint(skeleton, consts), settings, weights

    def destroy(self) -> None:
        self.code.destroy()
        self.arrays.destroy()
