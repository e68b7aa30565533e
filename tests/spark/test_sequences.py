"""Ragged array columns on Spark."""

import numpy as np

from distnn import manual_seed, nn, optim
from distnn.data import TensorSample
from distnn.spark import SparkTrainer
from tests.data.test_ragged import ANY, TAGS, TOKENS, Tagger, trainer

OPTIONS = {"batch_size": 10, "replicas": 3, "metrics": ["accuracy"]}
SCHEMA = "features array<int>, label array<int>"


def test_frames_and_rdds_train_and_score_to_the_bits_of_one_process(spark):
    local = trainer(**OPTIONS)
    local.fit((TOKENS, TAGS), epochs=2, input_shape=ANY)
    rows = [(tokens.tolist(), tags.tolist()) for tokens, tags in zip(TOKENS, TAGS)]
    frame = spark.createDataFrame(rows, SCHEMA).repartition(3)
    for data in spark.sparkContext.parallelize(list(map(TensorSample, TOKENS, TAGS)), 4), frame:
        manual_seed(0)
        remote = SparkTrainer(Tagger(), nn.CrossEntropyLoss(), optim.SGD(0.5), progress=False, **OPTIONS)
        remote.fit(data, epochs=2, input_shape=ANY)
        np.testing.assert_equal(remote.model.state_dict(), local.model.state_dict())
    assert remote.evaluate(frame, input_shape=ANY) == local.evaluate((TOKENS, TAGS), input_shape=ANY)

    with_null = spark.createDataFrame([*rows[:30], (None, None), *rows[30:]], SCHEMA)
    scored = remote.predict(with_null, input_shape=ANY).collect()
    assert scored.pop(30).prediction is None
    for row, tokens in zip(scored, TOKENS, strict=True):
        assert row.prediction == local.model.predict([tokens]).ravel().tolist()
