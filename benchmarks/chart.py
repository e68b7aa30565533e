"""Draws the manual's chart from the output of `step --json`."""

import argparse
import json
from collections.abc import Iterator

from matplotlib.figure import Figure

NAMES = {
    "mlp": "MLP",
    "lenet5": "LeNet-5",
    "resnet20": "ResNet-20",
    "vgg": "VGG",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "lstm": "LSTM",
    "transformer": "Transformer",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=argparse.FileType(), help="a file of JSON lines, or - for standard input")
    parser.add_argument("--out", default="docs/step.png")


def run(args: argparse.Namespace) -> Iterator[dict]:
    ratios = {NAMES[row["model"]]: row["ratio"] for row in map(json.loads, args.results) if row.get("model") in NAMES}
    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2b6cb0"), fmt="%.2fx", padding=3)
    axes.axvline(1, color="#c05621", linestyle="--")
    axes.set_xlabel("Speed of a training step on one core (PyTorch's faster eager mode = 1)")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.out, dpi=110)
    yield {"wrote": args.out}
