"""Fine-tunes a Hugging Face text model through TorchModule, on a Parquet table with the columns `text` and `label`.

scripts/submit examples/finetune_text.py REVIEWS
"""

import argparse
import atexit

import numpy as np
import torch
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from distnn import optim
from distnn.interop import TorchModule
from distnn.spark import SparkTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("table", help="its labels are whole numbers from 0")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--max-tokens", type=int, default=128)
parser.add_argument("--out", default="finetuned", help="a folder that `from_pretrained` can read")
args = parser.parse_args()

spark = SparkSession.builder.getOrCreate()
atexit.register(spark.stop)
rows = spark.read.parquet(args.table).select(F.encode("text", "UTF-8").alias("features"), "label")
held_out = F.pmod(F.xxhash64("features"), F.lit(5)) == 0

torch.manual_seed(0)  # For the new head.
network = AutoModelForSequenceClassification.from_pretrained(
    args.model, num_labels=rows.agg(F.max("label")).head()[0] + 1
)
tokenizer = AutoTokenizer.from_pretrained(args.model)


def tokenize(texts, rng):
    """Runs on the executors, and pads each batch only to its own longest text."""
    tokens = tokenizer([text.decode() for text in texts], padding=True, truncation=True, max_length=args.max_tokens)
    return np.array(tokens["input_ids"]), np.array(tokens["attention_mask"])


trainer = SparkTrainer(
    TorchModule(network),
    torch.nn.CrossEntropyLoss(),
    optim.AdamW(lr=1e-4),
    batch_size=32,
    transform=[tokenize],
    metrics=["accuracy"],
    clip_grad_norm=1.0,
)
history = trainer.fit(rows.where(~held_out), args.epochs, validation=rows.where(held_out))

print(f"Test accuracy: {history.epochs[-1]['val_accuracy']:.2%}")
network.save_pretrained(args.out)  # It was trained in place.
tokenizer.save_pretrained(args.out)
