"""A small fit that has every kind of state: moments, a schedule, batch statistics, dropout and augmentation."""

import hashlib
import os
import time
from pathlib import Path

import numpy as np

import distnn
from distnn import nn, optim
from distnn.spark.session import local_session

REPLICAS = 5  # No task count but 1 and 5 divides it, so tasks host uneven parts of the tree.
BATCH_SIZE = 80
STEPS_PER_EPOCH = 20


def fit(trainer_class, epochs, **settings):
    """The history, and a digest of the weights and of every epoch's scores."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((BATCH_SIZE * STEPS_PER_EPOCH + 293, 24), np.float32)
    labels = features[:, :4].argmax(1)
    distnn.manual_seed(0)
    # Wide enough that three peers take two rounds for a sum, and two take one.
    hidden = [nn.Linear(24, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 256), nn.Tanh()]
    model = nn.Sequential(*hidden, nn.Linear(256, 4))
    trainer = trainer_class(
        model,
        nn.CrossEntropyLoss(),
        optim.Adam(lr=optim.CosineAnnealingLR(1e-3)),
        batch_size=BATCH_SIZE,
        replicas=REPLICAS,
        metrics=["accuracy"],
        augment=[add_noise],
        progress=False,
        **settings,
    )
    history = trainer.fit((features[300:], labels[300:]), epochs=epochs, validation=(features[:300], labels[:300]))
    scores = [[record[name] for name in ("epoch", "loss", "val_loss", "val_accuracy")] for record in history.epochs]
    arrays = [np.array(scores), *model.state_dict().values()]
    return history, hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def add_noise(batch, rng):
    return batch + 0.1 * rng.standard_normal(batch.shape, np.float32)


def start_cluster(executors, master=None, config=None):
    """A session on one-core executor processes that can import this package, once all of them are there."""
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    config = {"spark.executor.memory": "512m", **(config or {})}
    spark = local_session(master=master or f"local-cluster[{executors},1,512]", config=config)
    await_executors(spark, executors)
    return spark


def await_executors(spark, count):
    deadline = time.monotonic() + 180
    while len(spark.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) <= count:  # The driver is listed too.
        if time.monotonic() > deadline:
            raise TimeoutError(f"Fewer than {count} executors have started.")
        time.sleep(0.2)
