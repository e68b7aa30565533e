"""A language model of characters: train it on a text file, and let it write.

scripts/submit examples/char_model.py tinyshakespeare.txt
"""

import argparse
import atexit
import logging
from pathlib import Path

import numpy as np
import pandas as pd

from distnn import nn, optim

CONTEXT, BATCH_SIZE, LEARNING_RATE, CLIP_NORM = 64, 32, 3e-3, 1.0


class CharLSTM(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.embedding = nn.Embedding(characters, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, characters)

    def forward(self, ids):
        states, _ = self.lstm(self.embedding(ids))
        return self.head(states).transpose(1, 2)  # The loss wants (rows, classes, positions).


class CharTransformer(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.embedding, self.position = nn.Embedding(characters, 128), nn.Embedding(CONTEXT, 128)
        layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2, norm=nn.LayerNorm(128))
        self.head = nn.Linear(128, characters)

    def forward(self, ids):
        x = self.embedding(ids) + self.position(np.arange(ids.shape[1]))
        return self.head(self.encoder(x, is_causal=True)).transpose(1, 2)


MODELS = {"lstm": CharLSTM, "transformer": CharTransformer}


def read_text(path):
    """The alphabet, then (x, y) for training and for the last tenth. Each label is the character that comes next."""
    codes = np.frombuffer(Path(path).read_text(encoding="utf-8").encode("utf-32-le"), "<u4")
    alphabet, ids = np.unique(codes, return_inverse=True)
    rows = (len(ids) - 1) // CONTEXT
    if rows < 2:
        raise SystemExit(f"{path} has {len(ids)} characters, but training takes over {2 * CONTEXT}.")
    x, y = (ids[shift : shift + rows * CONTEXT].reshape(rows, CONTEXT) for shift in (0, 1))
    split = rows * 9 // 10
    return "".join(map(chr, alphabet)), (x[:split], y[:split]), (x[split:], y[split:])


def write(model, ids, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        logits = model.predict([ids[-CONTEXT:]])[0, :, -1]
        ids = [*ids, np.argmax(logits + rng.gumbel(size=len(logits)))]  # A draw from the softmax.
    return ids


def main():
    from pyspark.sql import SparkSession

    from distnn.spark import SparkTrainer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", help="a UTF-8 text file")
    parser.add_argument("--model", choices=MODELS, default="lstm")
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()
    alphabet, *parts = read_text(args.text)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("distnn").setLevel(logging.INFO)  # A line for each epoch.
    spark = SparkSession.builder.config("spark.sql.execution.arrow.pyspark.enabled", "true").getOrCreate()
    atexit.register(spark.stop)
    schema = "features array<long>, label array<long>"
    train, test = (
        spark.createDataFrame(pd.DataFrame({"features": list(x), "label": list(y)}), schema) for x, y in parts
    )

    model = MODELS[args.model](len(alphabet))
    options = {"batch_size": BATCH_SIZE, "clip_grad_norm": CLIP_NORM, "metrics": ["accuracy"]}
    trainer = SparkTrainer(model, nn.CrossEntropyLoss(), optim.Adam(LEARNING_RATE), **options)
    last = trainer.fit(train, epochs=args.epochs, validation=test).epochs[-1]
    print("".join(alphabet[i] for i in write(model, parts[1][0][0], 300)))
    print(f"Test loss: {last['val_loss']:.4f} nats a character. Test accuracy: {last['val_accuracy']:.2%}")


if __name__ == "__main__":
    main()
