"""A stage's fit without Spark: the same survey, encoder, network and recipe, through `Trainer`."""

import functools

import pyarrow as pa

from distnn import Trainer, nn
from distnn.data.arrow import is_vector
from distnn.interop import FittedStage
from distnn.models import TabularNetwork
from distnn.nn.random import drawing_from
from distnn.tabular import columns as cells
from distnn.tabular import defaults
from distnn.tabular.encodings import moments
from distnn.tabular.from_pandas import to_arrow
from distnn.tabular.statistics import Survey, TableRoles
from distnn.tabular.targets import Classes, Quantity


def kind_of(array):
    if is_vector(array.type) or cells.is_list(array.type):
        return "vector"
    if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
        return "time"
    return "category" if cells.is_text(array.type) else "number"


def roles_of(columns, classifies=True, codes=(), **settings):
    features = {
        name: "category" if name in codes else kind_of(columns[name])
        for name in columns
        if name not in ("label", settings.get("weight"))
    }
    return TableRoles(features, "label", "category" if classifies else "number", codes=frozenset(codes), **settings)


def survey(columns, roles, groups=None):
    """Of the rows in the given groups, one after another."""
    parts = [{name: array.take(rows) for name, array in columns.items()} for rows in groups] if groups else [columns]
    return functools.reduce(Survey.merge, (Survey.of(part, roles) for part in parts))


def encoder_of(columns, groups=None, max_categories=10_000, **settings):
    columns = {**columns, "label": pa.array([0] * len(next(iter(columns.values()))))}
    roles = roles_of(columns, **settings)
    roles = survey(columns, roles, groups).with_text_read(roles)
    return survey(columns, roles, groups).encoder(roles, max_categories, {})[0]


def fit_locally(frame, classifies=True, epochs=None, replicas=1, **settings):
    columns = {name: to_arrow(frame, name) for name in frame.columns}
    roles = roles_of(columns, classifies, **settings)
    roles = survey(columns, roles).with_text_read(roles)
    found, columns = survey(columns, roles), roles.usable(columns)
    encoder, ramp_means = found.encoder(roles, 10_000, {})
    labels, kind = found.sketches["label"], type(columns["label"][0].as_py())
    target = Classes.of("label", labels.counts, kind) if classifies else Quantity("label", *moments(labels))
    inputs = encoder.number_count, ramp_means, encoder.id_counts, encoder.wide_sizes
    with drawing_from(0):
        network = TabularNetwork(*inputs, defaults.HIDDEN_LAYERS, defaults.DROPOUT, target.outputs)
    batch_size = defaults.batch_size(found.rows)
    epochs = epochs or defaults.epochs(found.rows, found.copies, batch_size)
    optimizer = defaults.optimizer(network, defaults.LEARNING_RATE, defaults.weight_decay(network, found.rows), epochs)
    loss = nn.CrossEntropyLoss() if classifies else nn.MSELoss()
    trainer = Trainer(network, loss, optimizer, batch_size=batch_size, replicas=replicas, progress=False)
    history = trainer.fit((tuple(encoder.encode(columns)), target.encode(columns["label"])), epochs)
    results = ["rawPrediction", "probability", "prediction", "predictedLabel"] if classifies else ["prediction"]
    outputs = dict(zip(results, results))
    return FittedStage(network, encoder.names, history.epochs, encoder, target, outputs, roles.handle_invalid)
