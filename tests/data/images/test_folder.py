import os

import pytest

from distnn.data.images.folder import list_image_folder


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_folder_as_people_keep_it(tmp_path, caplog):
    images = ["big cats/2019/a.JPG", "big cats/_DSC1.jpeg", "cafe\u0301/é [1].Png"]
    strays = [".DS_Store", "big cats/Thumbs.db", "big cats/._a.JPG", "__MACOSX/x/a.jpg", ".ipynb_checkpoints/a.png"]
    touch(tmp_path, *images, *strays, "big cats/_DSC1.NEF")
    folder = list_image_folder(tmp_path)
    assert [os.path.relpath(location, tmp_path) for location in folder.locations] == images
    assert (folder.labels, folder.classes) == ([0, 0, 1], ["big cats", "caf\u00e9"])
    assert "Left out 1 files" in caplog.text and "_DSC1.NEF" in caplog.text


def test_given_classes_fix_the_labels(tmp_path):
    touch(tmp_path, "dog/a.png", "test/a.png")
    assert list_image_folder(tmp_path, ["test", "cat", "dog"]).labels == [2, 0]


def test_a_split_follows_the_training_folder_beside_it(tmp_path):
    touch(tmp_path, *(f"{name}/a.png" for name in ("train/blue", "train/green", "train/red", "val/amber", "val/red")))
    for folder in tmp_path / "val", f"{tmp_path.as_uri()}/val/":
        assert list_image_folder(folder)[1:3] == ([3, 2], ["blue", "green", "red", "amber"])


def test_images_without_subfolders_have_no_labels(tmp_path):
    touch(tmp_path, "a.png")
    assert list_image_folder(tmp_path)[:3] == ([str(tmp_path / "a.png")], [], [])


@pytest.mark.parametrize(
    ("names", "classes", "problem"),
    [
        (["notes.txt"], None, "holds no images"),
        (["a.png", "cat/b.png"], None, "'a.png' lies in"),
        (["train/cat/a.png", "test/cat/a.png"], None, "look like splits"),
        (["cat/a.png", "dog/b.HEIC"], None, "formats that are not read, such as 'dog/b.HEIC'"),
        (["cat/a.png"], ["dog"], r"\['cat'\], which are not in classes"),
        (["cat/a.png"], ["cat", "cat"], "repeat"),
    ],
)
def test_mistakes_are_explained(tmp_path, names, classes, problem):
    touch(tmp_path, *names)
    with pytest.raises(ValueError, match=problem):
        list_image_folder(tmp_path, classes)
