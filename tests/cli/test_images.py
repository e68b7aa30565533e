"""The commands on image folders, IDX and CIFAR-10 files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from distnn import data
from distnn.cli.images import as_inputs, read_images
from distnn.cli.read import find_source
from tests.data.images.files import write_cifar

SAMPLE = Path(__file__).parents[2] / "examples" / "fashion-mnist"


def test_records_arrive_as_the_loaders_pixels(spark, tmp_path):
    write_cifar(tmp_path)
    _, (images, labels) = data.load_cifar10(tmp_path)
    frame = read_images(spark, find_source(str(tmp_path), None), training=False)
    rows = as_inputs(frame, (3, 32, 32)).collect()
    assert [row.label for row in rows] == list(labels)
    np.testing.assert_array_equal([row.features for row in rows], images.reshape(len(images), -1))
    file = as_inputs(frame, None).first().features
    np.testing.assert_array_equal(data.DecodeImage()([file])[0], images[0])
    np.testing.assert_array_equal(as_inputs(frame, (1, 8, 8)).first().features, data.DecodeImage(8, 1)([file]).ravel())


@pytest.mark.slow
def test_a_model_from_idx_files_scores_a_folder_of_the_same_images(distnn):
    distnn("train", SAMPLE, "--out", "model", "--epochs", 3)
    assert json.loads(distnn("evaluate", "model", SAMPLE, "--json"))["accuracy"] > 0.55
    Path("new").mkdir()
    for index, image in enumerate(data.load_mnist(SAMPLE)[1][0][:5]):
        Image.fromarray(np.rint(image[0] * 255).astype(np.uint8)).save(f"new/{index}.png")
    distnn("predict", "model", SAMPLE, "--out", "records.csv")
    distnn("predict", "model", "new", "--out", "files.csv")
    assert list(pd.read_csv("files.csv").confidence) == list(pd.read_csv("records.csv").confidence[:5])


@pytest.mark.slow
def test_an_image_folder(distnn):
    for colour in "red", "blue":
        Path("photos", colour).mkdir(parents=True)
        for side in range(20, 28):
            Image.new("RGB", (side, 30), colour).save(f"photos/{colour}/{side}.jpg")
    options = "--image-size", 8, "--epochs", 30, "--augment", "--validation", "photos"
    assert "into 'blue', 'red'" in distnn("train", "photos", "--out", "model", *options)
    distnn("predict", "model", "photos", "--out", "scored.csv")
    scored = pd.read_csv("scored.csv")
    assert len(scored) == 16 and list(scored.prediction) == list(scored.label)
    Path("photos/red/broken.jpg").write_text("no image")
    assert "broken.jpg" in distnn("evaluate", "model", "photos", fails=True)
