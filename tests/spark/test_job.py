import json
import urllib.request

from distnn.spark import SparkTrainer
from distnn.spark import job as status
from tests.train.helpers import make, rows


def descriptions(context):
    """The jobs' descriptions, oldest first, from the API behind the Spark UI."""
    context._jsc.sc().listenerBus().waitUntilEmpty()
    directly = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with directly.open(f"{context.uiWebUrl}/api/v1/applications/{context.applicationId}/jobs", timeout=60) as reply:
        return [job.get("description", "") for job in reversed(json.load(reply))]


def test_the_spark_ui_lists_each_epoch_and_its_loss(start_spark, monkeypatch):
    context = start_spark("local[2]", {"spark.ui.enabled": "true", "spark.ui.port": "0"}).sparkContext
    context.setJobDescription("mine")
    trainer = make(SparkTrainer, progress=False)

    monkeypatch.setattr(status, "MIN_GAP_S", 0)
    history = trainer.fit(rows(), 3)
    lines = [text for text in descriptions(context) if text.startswith("distnn: epoch") and ", step" not in text]
    for line, record in zip(lines, history.epochs, strict=True):
        assert line.startswith(f"distnn: epoch {record['epoch']}/3: loss {record['loss']:.4f}")

    monkeypatch.setattr(status, "MIN_GAP_S", 3600)
    trainer.fit(rows(), 20)
    assert [text.split(":")[1] for text in descriptions(context) if "/20" in text] == [" epoch 4/20", " epoch 20/20"]
    assert context.getLocalProperty("spark.job.description") == "mine"
    context.setJobDescription(None)
