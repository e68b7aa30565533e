import io
import os

import numpy as np
import pytest
import scipy.sparse
from PIL import Image
from pyspark.errors import PythonException
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from distnn import Trainer, data, nn, optim
from distnn.nn.random import manual_seed
from distnn.spark import predict as scoring
from distnn.spark.predict import predict

X = np.random.default_rng(0).normal(size=(40, 12)).astype(np.float32)


class Lookup(nn.Module):
    def forward(self, ids, x):
        return x * (np.asarray(ids) % 4).astype(np.float32)[:, None]


class CountsLoads(nn.Module):
    """Its output is its process, and which load of the model it is there."""

    def __setstate__(self, state):
        vars(self).update(state, token=int.from_bytes(os.urandom(2), "big"))

    def forward(self, x):
        return x * 0 + np.array([os.getpid(), self.token], np.float32)


@pytest.fixture
def model():
    manual_seed(0)
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Dropout(0.5), nn.Flatten(), nn.Linear(12, 3)
    model = nn.Sequential(*layers)
    model.extra_parameters()[0][:] = 0.25
    return model


def frame(spark):
    return spark.createDataFrame(list(enumerate(X.tolist())), "id int, features array<float>")


def assert_scores(df, expected):
    rows = sorted(df.select("id", "prediction").collect())
    np.testing.assert_allclose([row.prediction for row in rows], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("whole_rows", [False, True])
def test_every_column_is_kept_and_each_score_stays_on_its_row(spark, model, monkeypatch, whole_rows):
    if whole_rows:
        monkeypatch.delattr(scoring.F, "arrow_udf", raising=False)
    vectors = [Vectors.sparse(12, range(12), x) if i % 2 else Vectors.dense(x) for i, x in enumerate(X)]
    df = spark.createDataFrame([(i, v, {"k": i}, None if i % 2 else "s") for i, v in enumerate(vectors)])
    df = df.toDF("id", "the.features", "odd `name`", "note").orderBy(F.rand()).repartition(3)
    scored = predict(df, model, "the.features", (1, 3, 4))
    assert scored.schema.fields[:-1] == df.schema.fields and scored.dtypes[-1] == ("prediction", "array<float>")
    assert sorted(scored.drop("prediction").collect()) == sorted(df.collect())
    assert_scores(scored, model.predict(X.reshape(-1, 1, 3, 4)))


def test_it_is_lazy_and_keeps_the_weights_of_the_call(spark, model):
    context, df, expected = spark.sparkContext, frame(spark), model.predict(X.reshape(-1, 1, 3, 4))
    context.setLocalProperty("spark.jobGroup.id", "lazy")
    scored = predict(df, model, input_shape=(1, 3, 4))
    context.setLocalProperty("spark.jobGroup.id", None)
    assert not context.statusTracker().getJobIdsForGroup("lazy") and model.training
    model.parameters()[0].forward[...] = 0
    assert_scores(scored, expected)


def test_a_stream(spark, model, tmp_path):
    frame(spark).write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema(frame(spark).schema).parquet(str(tmp_path / "in"))
    writer = predict(stream, model, input_shape=(1, 3, 4)).writeStream.trigger(availableNow=True)
    assert writer.start(str(tmp_path / "out"), checkpointLocation=str(tmp_path / "state")).awaitTermination(120)
    assert_scores(spark.read.parquet(str(tmp_path / "out")), model.predict(X.reshape(-1, 1, 3, 4)))


def test_null_features_score_null_and_large_ids_beside_them_stay_exact(spark):
    df = frame(spark).withColumn("user", F.when(F.col("id") % 3 > 0, F.col("id") + F.lit(2**60)))
    scored = sorted(predict(df, Lookup(), ["user", "features"]).collect())
    assert [row.prediction for row in scored] == [(x * (i % 4)).tolist() if i % 3 else None for i, x in enumerate(X)]
    assert predict(df.where("id = 0"), Lookup(), ["user", "features"]).first().prediction is None


def test_a_million_wide_vector(spark):
    model = nn.Linear(10**6, 1)
    df = spark.createDataFrame([(i, Vectors.sparse(10**6, [i * 7], [2.0])) for i in range(3000)], ["id", "features"])
    x = scipy.sparse.csr_array((np.full(3000, 2.0), (range(3000), np.arange(3000) * 7)), shape=(3000, 10**6))
    assert_scores(predict(df, model), x @ model.state_dict()["weight"].T + model.state_dict()["bias"])


def test_images_are_decoded_and_a_corrupt_one_is_named(spark):
    def png(shade):
        Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    cells = [(0, "a.png", png(51)), (1, "b.png", png(102)), (2, "c.png", b"junk")]
    df = spark.createDataFrame(cells, "id int, path string, features binary")
    decode = [data.DecodeImage(channels=1)]
    assert_scores(predict(df.where("id < 2"), nn.Identity(), transform=decode), [[0.2] * 4, [0.4] * 4])
    with pytest.raises(PythonException, match=r"c\.png: the image"):
        predict(df, nn.Identity(), transform=decode).collect()


def test_a_worker_loads_the_model_once(spark):
    df = spark.range(0, 12, 1, 12).select(F.array("id", "id").cast("array<float>").alias("features"))
    loads = {tuple(row.prediction) for row in predict(df, CountsLoads()).collect()}
    assert len(loads) == len({process for process, _ in loads}) < 12


def test_faults_that_need_no_job(spark, model):
    with pytest.raises(ValueError, match="no column 'x'"):
        predict(frame(spark), model, "x")
    with pytest.raises(ValueError, match="already has a column 'prediction'"):
        predict(frame(spark).withColumn("Prediction", F.lit(0)), model)


def test_several_outputs_have_their_own_metrics_and_give_a_struct(spark):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.kind, self.size = nn.Linear(3, 1), nn.Linear(3, 2)

        def forward(self, x):
            return {"size": self.size(x), "kind": self.kind(x)}

    def loss(output, size, kind):
        return nn.MSELoss()(output["size"], size) + nn.BCEWithLogitsLoss()(output["kind"], kind)

    x, model = np.random.default_rng(0).standard_normal((50, 3), np.float32), TwoHeads()
    rows = x, (x[:, 1:], (x[:, 0] > 0).astype(np.float32))
    trainer = Trainer(model, loss, optim.Adam(0.02), metrics={0: "mae", 1: ["accuracy"]}, replicas=1)
    trainer.fit(rows, epochs=3)
    (size, kind), scores = model.predict(x), trainer.evaluate(rows)
    assert scores["mae"] == pytest.approx(np.abs(size - x[:, 1:]).mean())
    assert scores["accuracy_1"] == np.mean((kind[:, 0] > 0) == (x[:, 0] > 0))
    frame = spark.createDataFrame([(x[0].tolist(),), (None,)], "features array<float>")
    first, null = predict(frame, model).collect()
    assert (first.prediction.asDict(), null.prediction) == ({"size": size[0].tolist(), "kind": kind[0].tolist()}, None)
