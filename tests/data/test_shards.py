"""Steps and epochs, and the external sort against the sort in memory."""

import random

import numpy as np
import pytest
import scipy.sparse

from distnn.data import ranking, shards
from distnn.data.ranking import KeyCounts, sort_range
from distnn.data.readers import pack_arrays, read_rows
from distnn.data.shards import load_shards
from tests.data.row_checks import contents, epoch


@pytest.fixture(autouse=True)
def tiny_limits(monkeypatch):
    """Give small data many spans, windows, buckets and pieces."""
    monkeypatch.setattr(shards, "SPAN_BYTES", 100)
    monkeypatch.setattr(shards, "WINDOW_SPANS", 3)
    monkeypatch.setattr(ranking, "SORT_BYTES", 1000)
    monkeypatch.setattr(ranking, "PIECE_BYTES", 200)


def numbered(rows):
    return read_rows((np.arange(rows) / 2, np.arange(rows), np.arange(rows) + 1))


def order_of(shard, seed, number):
    return np.concatenate([batch.labels[0] for batch in shard.batches(seed, number, 10)]).tolist()


@pytest.mark.parametrize("rows", [1, 4, 33, 200])
@pytest.mark.parametrize("replicas", [1, 3, 8])
@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_steps_are_full_and_use_each_row_once(rows, replicas, batch_size):
    steps = list(zip(*(shard.batches(0, 0, batch_size) for shard in numbered(rows).shards(replicas)), strict=True))
    sizes = [min(batch_size, rows - start) for start in range(0, rows, batch_size)]
    assert [sum(map(len, step)) for step in steps] == sizes
    assert all(np.ptp(list(map(len, step))) <= 1 for step in steps)
    batches = [batch for step in steps for batch in step]
    assert sorted(np.concatenate([batch.labels[0] for batch in batches])) == list(range(rows))
    assert all((b.features[0] * 2 == b.labels[0]).all() and (b.weights == b.labels[0] + 1).all() for b in batches)


def test_rank_i_goes_to_replica_i_mod_r():
    rows = numbered(100)
    by_key = sorted(range(100), key=lambda row: rows.block.keys[row].tolist())
    for shard in rows.shards(3):
        assert [row for batch in shard.in_order(7) for row in batch.labels[0]] == by_key[shard.replica :: 3]


def test_an_epoch_resumes_at_any_step():
    shard = numbered(200).shards(3)[1]
    whole = list(map(contents, shard.batches(5, 2, 16)))
    for step in range(len(whole) + 1):
        assert list(map(contents, shard.batches(5, 2, 16, step))) == whole[step:]


def test_the_order_follows_from_the_seed_and_the_epoch():
    [shard] = numbered(200).shards(1)
    assert order_of(shard, 0, 0) == order_of(shard, 0, 0)
    assert len({tuple(order_of(shard, seed, number)) for seed in (0, 1, -1) for number in (0, 1)}) == 6


def sort_externally(x, y, replicas, ranges, again=lambda block: block):
    total, by_range = KeyCounts(), [[] for _ in range(ranges)]
    for part in np.array_split(np.random.default_rng(1).permutation(len(y)), 5):
        survey = KeyCounts()
        chunks = [pack_arrays((x[rows], y[rows]), "training", None) for rows in np.array_split(part, 4)]
        for index, block in survey.scatter(chunks, ranges):
            by_range[index].append(again(block))
        total.merge(survey)
    pieces = [piece for i, blocks in enumerate(by_range) for piece in sort_range(blocks, i, ranges, total, replicas)]
    random.Random(0).shuffle(pieces)
    return list(load_shards(pieces, total.summary, replicas).values())


def some_rows(kind):
    rng = np.random.default_rng(0)
    if kind == "copies":
        return np.arange(900)[:, None] % 3 / 2, np.arange(900) % 3
    y = rng.integers(0, 9, 300)
    if kind == "encoded":
        return np.array([rng.bytes(size) for size in y], object), y
    if kind == "sparse":
        x = (rng.random((300, 3000)) < 0.001).astype(np.float32)
        x[5] = 2
        return scipy.sparse.csr_array(x), y
    if "pixels" in kind:
        x = rng.integers(0, 256, (300, 8, 8)).astype(np.float32) / np.float32(255)
        if kind == "mostly pixels":
            x[7, 1, 1], x[150, 2, 2] = -0.0, 0.3001
        return x, y
    return rng.random((300, 2, 2)), y


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "sparse", "encoded", "copies", "pixels", "mostly pixels"])
@pytest.mark.parametrize(("replicas", "ranges"), [(1, 1), (3, 2), (4, 7)])
@pytest.mark.parametrize("memory_bytes", [0, 4000, 10**9])
def test_the_external_sort_gives_the_same_shards(monkeypatch, kind, replicas, ranges, memory_bytes):
    monkeypatch.setattr(shards, "MEMORY_BYTES", memory_bytes)
    x, y = some_rows(kind)
    found = sort_externally(x, y, replicas, ranges)
    assert epoch(found, number=3) == epoch(read_rows((x, y)).shards(replicas), number=3)
    for shard in found:
        shard.close()


@pytest.mark.parametrize(("kind", "dtype"), [("pixels", np.uint8), ("mostly pixels", np.float32)])
def test_only_floats_that_are_all_pixels_travel_as_bytes(kind, dtype):
    block = read_rows(some_rows(kind)).block
    assert block.shrink().columns[0].dtype == dtype
    assert block.shrink().restore().columns[0].tobytes() == block.columns[0].tobytes()


def flip_keys(block):
    block.keys[:, 1] ^= np.uint64(1)
    block.keys[:, 1] |= np.uint64(2)
    return block


@pytest.mark.parametrize("again", [flip_keys, lambda block: block.cut(0, 1)])
def test_rows_that_change_after_the_survey_are_noticed(again):
    with pytest.raises(ValueError, match="gave other rows"):
        sort_externally(*some_rows("dense"), 2, 2, lambda block: again(block.take(np.arange(len(block)))))
