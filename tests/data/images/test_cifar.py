import numpy as np
import pytest

from distnn import data
from distnn.data import Cifar10DataLoader as Loader
from tests.data.images.files import mutations, write_cifar


@pytest.mark.parametrize("inner", [".", "cifar-10-batches-bin"])
def test_arrays_in_file_order(tmp_path, inner):
    images, labels = write_cifar(tmp_path / inner)
    (x, y), (x_test, y_test) = data.load_cifar10(tmp_path)
    assert (x.dtype, y.dtype, len(x)) == (np.float32, np.int64, 15)
    np.testing.assert_array_equal(np.concatenate([x, x_test]), images.astype(np.float32) / 255)
    np.testing.assert_array_equal(np.concatenate([y, y_test]), labels)


def test_a_pixel_from_file_to_record_to_batch(tmp_path):
    write_cifar(tmp_path)
    (tmp_path / "test_batch.bin").write_bytes(bytes([0] + [255] * 1024 + [128] * 1024 + [0] * 1024))
    [record] = Loader.load_test(tmp_path)
    assert record.data == bytes([0, 0, 0, 32] * 2 + [0, 128, 255] * 1024)
    assert record.label == 0 and isinstance(record.label, int)

    img = data.bytes_to_labeled_bgr_image(record, Loader.resize_w, Loader.resize_h)
    data.bgr_img_normalize(img, Loader.train_mean, Loader.train_std)
    for images in [img], Loader.load_test_data(tmp_path):
        batch = data.labeled_bgr_image_to_mini_batch(images).features[0]
        np.testing.assert_allclose(batch[0, :, 5, 9], [2.05884, 0.08133, -1.70700], atol=1e-5)
    [own] = Loader.load_test_data(tmp_path, Loader.test_mean, Loader.test_std)
    assert own.pixels[0, 0, 2] == pytest.approx(2.05060, abs=1e-5)


def test_records_hold_the_same_images_as_the_arrays(tmp_path):
    write_cifar(tmp_path)
    batch = data.labeled_bgr_image_to_mini_batch(
        list(map(data.bytes_to_labeled_bgr_image, Loader.load_train(tmp_path)))
    )
    (x, y), _ = data.load_cifar10(tmp_path)
    np.testing.assert_array_equal(batch.features[0], x)
    np.testing.assert_array_equal(batch.labels[0], y)


def test_training_data_is_normalised_flipped_and_cropped(tmp_path):
    images, labels = write_cifar(tmp_path)
    normalised = (images.transpose(0, 2, 3, 1) / 255 - Loader.train_mean) / Loader.train_std
    padded = np.pad(normalised[..., ::-1], ((0, 0), (4, 4), (4, 4), (0, 0)))
    draws = []
    for img, source, label in zip(Loader.load_train_data(tmp_path), padded, labels):
        [draw] = [
            (step, top, left)
            for step in (1, -1)
            for top, left in np.ndindex(9, 9)
            if abs(source[:, ::step][top : top + 32, left : left + 32] - img.pixels).max() < 1e-5
        ]
        draws.append(draw)
        assert img.label == label
    assert len(draws) == 15 and len(set(draws)) > 10 and {step for step, _, _ in draws} == {1, -1}


def test_augmentation_is_redrawn_each_pass_from_the_seed(tmp_path):
    def pixels(images):
        return b"".join(img.pixels.tobytes() for img in images)

    write_cifar(tmp_path)
    images = Loader.load_train_data(tmp_path, seed=1)
    first, second = pixels(images), pixels(images)
    assert first != second == pixels(Loader.load_train_data(tmp_path, seed=1).epoch(1))
    assert first != pixels(Loader.load_train_data(tmp_path, seed=2))


@pytest.mark.parametrize("load", [data.load_cifar10, Loader.load_train, Loader.load_train_data])
def test_a_bad_file_is_named(tmp_path, load):
    write_cifar(tmp_path)
    path = tmp_path / "data_batch_2.bin"
    content = path.read_bytes()
    for damaged, problem in [
        (content[:-1], r"data_batch_2.bin' is truncated.*3073"),
        (b"", r"data_batch_2.bin' is truncated"),
        (content[:3073] + b"\x0a" + content[3074:], r"Record 1 of .*data_batch_2.bin' has the label 10"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=problem):
            load(tmp_path)
    path.rename(tmp_path / "data_batch_2")
    with pytest.raises(FileNotFoundError, match=r"no data_batch_2.bin.*binary version"):
        load(tmp_path)


def test_fuzzed_files_give_valid_arrays_or_a_clear_error(tmp_path):
    write_cifar(tmp_path)
    path, refused = tmp_path / "test_batch.bin", 0
    for content in mutations(path.read_bytes(), 150, head=2):
        path.write_bytes(content)
        try:
            _, (x, y) = data.load_cifar10(tmp_path)
            assert x.shape == (len(content) / 3073, 3, 32, 32) and y.max() <= 9
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 50
