"""Small problems, and a layer that makes things go wrong at a chosen step."""

import os
import signal
import time
from collections import deque
from pathlib import Path

import numpy as np

import distnn.nn.random
from distnn import Trainer, nn, optim
from distnn.callbacks import Callback
from distnn.nn.random import manual_seed

CLASSES = 3


def rows(count=96, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(CLASSES, size=count)
    return (rng.normal(size=(count, 6)) + y[:, None] * np.linspace(-1, 1, 6)).astype(np.float32), y


def network(*extra):
    """With batch norm and dropout, which both differ from replica to replica."""
    manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, CLASSES), *extra)


def jitter(batch, rng):
    return batch + rng.normal(0, 0.1, batch.shape).astype(np.float32)


def make(kind=Trainer, model=None, **options):
    """A trainer whose every part has state or draws random numbers."""
    settings = {"batch_size": 16, "replicas": 2, "metrics": ["accuracy"], "augment": [jitter], **options}
    optimizer = settings.pop("optimizer", None) or optim.Adam(lr=optim.StepLR(0.02, 2, gamma=0.5))
    return kind(model or network(), settings.pop("loss", nn.CrossEntropyLoss()), optimizer, **settings)


def trained(data, epochs, validation=None, **options):
    """`Trainer`'s undisturbed answer."""
    trainer = make(**options)
    trainer.fit(data, epochs, validation)
    return trainer


def bits(model):
    return {name: array.tobytes() for name, array in model.state_dict().items()}


def scores(history):
    """The records without their times."""
    return [{k: v for k, v in record.items() if k != "seconds" and k[-2:] != "_s"} for record in history.epochs]


def assert_same_run(trainer, expected):
    assert bits(trainer.model) == bits(expected.model)
    assert scores(trainer.history) == scores(expected.history)


class Epochs(Callback):
    """Notes each epoch, and calls `actions[epoch]()` at its end."""

    def __init__(self, actions=None):
        self.seen, self.actions = [], actions or {}

    def on_epoch_end(self, record):
        self.seen.append(record["epoch"])
        self.actions.get(record["epoch"], lambda: None)()


class Fault(nn.Module):
    """Passes its input on. On `replica`, calls `action()` at step `step` (from 1; None: each; "validation": there).

    With a `marker` path it does so once, whichever process gets there, and the file proves that it did.
    """

    def __init__(self, action=None, step=None, replica=0, marker=None):
        super().__init__()
        self._plan = deque([action, step, replica, marker])  # A checkpoint does not look inside one.

    def forward(self, x):
        action, step, replica, marker = self._plan
        key = getattr(distnn.nn.random._scope.innermost, "_key", ())
        if action is None or len(key) < 3 or key[2] != replica:
            return x
        if step not in ((None, key[1] + 1) if self.training else ("validation",)):
            return x
        if marker:
            if Path(marker).exists():
                return x
            Path(marker).write_text(str(os.getpid()))
        factor = action()
        return x if factor is None else x * factor


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(600)


def interrupt():
    raise KeyboardInterrupt


def complain():
    raise ValueError("this layer is broken")


def overflow():
    return float("nan")
