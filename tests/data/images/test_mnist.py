import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from distnn.data import load_mnist
from distnn.data.images.mnist import read_idx
from tests.data.images.files import idx_bytes, mutations, random_bytes

USUAL = ["train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"]
ARRAYS = [random_bytes(5, 4, 3), np.arange(5), random_bytes(2, 4, 3, seed=1), np.array([9, 0])]


def write_mnist(folder, rename=str, pack=bytes):
    for name, array in zip(USUAL, ARRAYS):
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx_bytes(array)))


def assert_loads(folder):
    (x, y), (x_test, y_test) = load_mnist(folder)
    assert (x.dtype, y.dtype) == (np.float32, np.int64)
    np.testing.assert_array_equal(x, ARRAYS[0][:, None].astype(np.float32) / 255)
    np.testing.assert_array_equal(x_test, ARRAYS[2][:, None].astype(np.float32) / 255)
    assert (y.tolist(), y_test.tolist()) == ([0, 1, 2, 3, 4], [9, 0])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "rename",
    [
        str,
        str.upper,
        lambda name: name + ".gz",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"FashionMNIST/raw/{name}",
        lambda name: f"{name}/{name}",
        lambda name: "emnist-digits-" + name.replace("t10k", "test"),
    ],
)
def test_the_names_that_people_have(tmp_path, rename, pack):
    write_mnist(tmp_path, rename, pack)
    assert_loads(tmp_path)


def test_packed_and_unpacked_copies_and_macos_sidecars_together(tmp_path):
    write_mnist(tmp_path)
    write_mnist(tmp_path, lambda name: name + ".gz", gzip.compress)
    write_mnist(tmp_path, lambda name: "._" + name, lambda _: b"junk")
    assert_loads(tmp_path.as_uri())


def test_two_data_sets_are_not_guessed_between(tmp_path):
    write_mnist(tmp_path / "MNIST")
    write_mnist(tmp_path / "FashionMNIST")
    with pytest.raises(ValueError, match="several data sets"):
        load_mnist(tmp_path)


def test_missing_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load_mnist(tmp_path / "none")
    write_mnist(tmp_path)
    (tmp_path / USUAL[3]).unlink()
    with pytest.raises(FileNotFoundError, match=USUAL[3]):
        load_mnist(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "problem"),
    [
        (0, b"", "not an IDX file"),
        (0, b"<!DOCTYPE html>", "not an IDX file"),
        (0, idx_bytes(ARRAYS[0])[:10], "within its header"),
        (0, idx_bytes(ARRAYS[0])[:-1], "needs 60 bytes, but it has 59"),
        (0, idx_bytes(ARRAYS[0]) + b"\0", "more than the 60 bytes"),
        (0, gzip.compress(idx_bytes(ARRAYS[0]), mtime=0)[:-4], "truncated gzip"),
        (0, idx_bytes(ARRAYS[1]), "images are bytes of shape"),
        (1, idx_bytes(ARRAYS[0]), "labels are integers"),
        (1, idx_bytes(ARRAYS[3]), "holds 2 labels"),
    ],
)
def test_a_bad_file_is_named(tmp_path, file, content, problem):
    write_mnist(tmp_path)
    (tmp_path / USUAL[file]).write_bytes(content)
    with pytest.raises(ValueError, match=f"{USUAL[file]}.*{problem}"):
        load_mnist(tmp_path)


def test_wider_types_are_big_endian(tmp_path):
    (tmp_path / "ints").write_bytes(struct.pack(">4BI2i", 0, 0, 0x0C, 1, 2, 258, -1))
    assert read_idx(tmp_path / "ints").tolist() == [258, -1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_fuzzed_files_give_an_array_or_a_clear_error_in_little_memory(tmp_path, pack):
    path, plain, refused = tmp_path / "fuzzed", idx_bytes(ARRAYS[0]), 0
    claims_a_gigabyte = struct.pack(">4B3I", 0, 0, 8, 3, 1024, 1024, 1024)
    cases = [*map(pack, mutations(plain, 150, head=16)), *mutations(pack(plain), 150), pack(claims_a_gigabyte)]
    tracemalloc.start()
    try:
        for content in cases:
            path.write_bytes(content)
            try:
                assert read_idx(path).nbytes <= len(plain)
            except ValueError as error:
                assert str(path) in str(error)
                refused += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused > 150 and peak < 20e6
