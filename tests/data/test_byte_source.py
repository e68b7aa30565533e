import gzip
import pickle
import zipfile

import numpy as np
import pytest

from distnn.autodiff import DifferentiableField, parameter
from distnn.data import ByteDataSource, ByteLabelSource


@pytest.fixture
def eleven(tmp_path):
    (tmp_path / "eleven").write_bytes(bytes(range(11)))
    return tmp_path / "eleven"


def ticks(source, count):
    batches = []
    for _ in range(count):
        one_hot = isinstance(source, ByteLabelSource)
        batches.append((source.forward.argmax(1) if one_hot else np.rint(source.forward * 255).ravel()).tolist())
        source.step()
    return batches


@pytest.mark.parametrize("pipelined", [True, False])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stride": 2}, [[0, 1], [4, 5], [0, 1]]),
        ({"stride": 2, "offset": 1}, [[2, 3], [6, 7], [2, 3]]),
        ({"stride": 2, "offset": 1, "update_period": 2, "reset_state": 3}, [[6, 7], [2, 3], [2, 3], [6, 7]]),
        ({"header_len": 5, "field_count": 2}, [[5, 6], [7, 8], [9, 10], [5, 6]]),
        ({"stride": 5, "offset": 4}, [[8, 9], [8, 9]]),
    ],
)
def test_the_sequence_of_batches(eleven, options, expected, pipelined):
    options = {**options, "pipelined": pipelined}
    for source in ByteDataSource(eleven, (), 1, 2, **options), ByteLabelSource(eleven, 11, 2, **options):
        assert ticks(source, len(expected)) == expected
        source.reset()
        assert ticks(pickle.loads(pickle.dumps(source)), len(expected)) == expected
        assert {name: getattr(source, name) for name in options} == options


def test_the_vector_index_is_fastest(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(40, 88)))
    source = ByteDataSource(tmp_path / "data", (2, 4), 3, 2)
    assert (source.shape, source.batch_size, source.forward.dtype) == ((2, 2, 4, 3), 2, np.float32)
    assert (source.field_shape, source.vector_len, source.path) == ((2, 4), 3, tmp_path / "data")
    assert source.forward[0, 0, 3, 2] == np.float32(0.2)


def test_labels_are_one_hot_and_checked_at_their_own_tick(eleven):
    source = ByteLabelSource(eleven, 3, 2)
    assert source.forward.tolist() == [[1, 0, 0], [0, 1, 0]]
    with pytest.raises(ValueError, match=r"Record 3 of .*eleven' has the label 3"):
        source.step()
    assert source.tick == 0


def test_a_source_is_a_leaf_that_takes_no_gradient(eleven):
    source, weight = ByteDataSource(eleven, (), 1, 2), parameter([[1], [1]])
    first, product = source.forward.copy(), source * weight + 1
    source.step()
    product.activate_sgd(np.ones((2, 1)))
    np.testing.assert_array_equal(weight.backward, first)
    assert isinstance(source, DifferentiableField) and not source.gradient_consumer
    assert (source.inputs, source.backward, source.gradient_binding) == ({}, None, None)
    assert source.total_derivative().tolist() == [[0], [0]]


def test_unused_records_give_one_warning(eleven, caplog):
    ticks(ByteDataSource(eleven, (), 1, 2, stride=2), 5)
    ByteDataSource(eleven, (), 1, 11)
    [record] = caplog.records
    assert "last 3 records" in record.message


def test_the_prefix_is_plain_concatenation(eleven):
    assert ticks(ByteDataSource("ven", (), 1, 2, resource_path=str(eleven)[:-3]), 1) == [[0, 1]]


def test_a_packaged_resource_needs_its_count(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "job.zip", "w") as archive:
        archive.writestr("packaged_records/__init__.py", "")
        archive.writestr("packaged_records/data/eleven", bytes(range(11)))
    monkeypatch.syspath_prepend(tmp_path / "job.zip")
    name = "packaged_records/data/eleven"
    assert ticks(ByteDataSource(name, (), 1, 2, field_count=4), 3) == [[0, 1], [2, 3], [0, 1]]
    for count in None, 12:
        with pytest.raises(ValueError, match="field_count from 1 to 11"):
            ByteDataSource(name, (), 1, 2, field_count=count)


def test_a_start_beyond_two_gibibytes(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(2**31)
        file.write(bytes([51]) * 1024)
    assert ByteDataSource(tmp_path / "sparse", (), 1024, 1, reset_state=2**21).forward.min() == np.float32(0.2)


def test_records_are_read_by_range_from_any_directory(eleven, monkeypatch):
    monkeypatch.chdir(eleven.parent)
    records = pickle.loads(pickle.dumps(ByteDataSource("eleven", (), 2, 1, header_len=1, pipelined=False).records))
    monkeypatch.chdir("/")
    assert (len(records), records.read(3, 5).tolist()) == (5, [[7, 8], [9, 10]])
    with pytest.raises(ValueError, match="has 5 records"):
        records.read(4, 6)
    eleven.write_bytes(bytes(8))
    with pytest.raises(ValueError, match="now ends before"):
        records.read(3, 5)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"vector_len": 2}, "has 11 bytes"),
        ({"header_len": 12}, "has 11 bytes"),
        ({"batch_size": 6, "stride": 2}, "need at least 12"),
        ({"offset": 2, "stride": 2}, "must be below stride"),
        ({"field_shape": (1, 1, 1, 1)}, "0 to 3 sides"),
        ({"field_shape": (0,)}, "field_shape must be at least 1"),
        *(({name: 0}, f"{name} must be") for name in ("vector_len", "batch_size", "update_period", "stride")),
        *(({name: -1}, f"{name} must be") for name in ("header_len", "offset", "reset_state")),
    ],
)
def test_arguments_are_checked_at_construction(eleven, options, problem):
    with pytest.raises(ValueError, match=problem):
        ByteDataSource(eleven, **{"field_shape": (), "vector_len": 1, "batch_size": 2, **options})


def test_a_size_that_is_not_whole_is_refused(eleven):
    with pytest.raises(TypeError, match="batch_size must be a whole number"):
        ByteDataSource(eleven, (), 1, batch_size=1.5)


def test_files_that_cannot_be_sources(eleven):
    for name in "none", "no_such_package/file", "distnn/none", "./none", str(eleven.parent):
        with pytest.raises(FileNotFoundError, match="src/main/resources/"):
            ByteDataSource(name, (), 1, 1)
    eleven.with_suffix(".gz").write_bytes(gzip.compress(bytes(11)))
    with pytest.raises(ValueError, match="gzipped"):
        ByteLabelSource(eleven.with_suffix(".gz"), 256, 1)
    with pytest.raises(ValueError, match="at most 256"):
        ByteLabelSource(eleven, 257, 1)
