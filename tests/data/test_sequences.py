"""Columns of sequences: how they are read and padded, and that fits and predictions on them are right."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

import distnn
from distnn import nn, optim
from distnn.data import TensorSample
from distnn.data.arrow import ColumnRoles, Feature
from distnn.data.readers import read_rows
from distnn.interop import TorchModule

_rng = np.random.default_rng(0)
TOKENS = [_rng.integers(1, 9, length) for length in [1] * 16 + [*_rng.integers(1, 12, 45)]]
TAGS = [np.cumsum(row) % 3 for row in TOKENS]
ANY = (-1,)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(10, 3)
        self.gru = nn.GRU(4, 5, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.gru(self.embedding(ids), lengths=(ids != 0).sum(1))[0]).transpose(1, 2)


def trainer(loss=None, **options):
    distnn.manual_seed(0)
    return distnn.Trainer(Tagger(), loss or nn.CrossEntropyLoss(), optim.SGD(0.5), progress=False, **options)


def summary_of_arrow(features, labels, shape=ANY, chunk=2):
    table = pa.table({"x": features, "y": labels})
    batches = (dict(zip("xy", batch.columns)) for batch in table.to_batches(chunk))
    packed = ColumnRoles((Feature("x", shape),), ("y",)).pack(batches, "a table")
    summary, *others = (summary for summary, _ in packed)
    for other in others:
        summary = summary.merge(other)
    return summary


def whole_batch(data, shape=ANY):
    rows = read_rows(data, input_shape=shape)
    return rows.summary.batch(rows.block, np.arange(len(rows.block)))


def test_a_batch_is_padded_to_its_longest_row_and_ids_stay_exact():
    batch = whole_batch(([[1, 2**60 + 1, 3], [], [4]], [[0, 1, 2], [], [1]]))
    assert batch.features[0].tolist() == [[1, 2**60 + 1, 3], [0, 0, 0], [4, 0, 0]]
    assert batch.labels[0].tolist() == [[0, 1, 2], [-100] * 3, [1, -100, -100]]


def test_other_features_labels_and_weights_keep_their_shapes():
    steps = [np.ones((2, 3)), np.full((1, 3), 0.5)]
    for given in steps, [row.ravel() for row in steps]:
        batch = whole_batch(((given, np.array([2, 1])), (np.array([7, 8]), np.eye(2)), [1, 2]), [(-1, 3), None])
        assert batch.features[0].tolist() == [[[1] * 3] * 2, [[0.5] * 3, [0] * 3]]
        assert [each.tolist() for each in (batch.features[1], batch.weights)] == [[2, 1], [1, 2]]
        assert [each.tolist() for each in batch.labels] == [[7, 8], [[1, 0], [0, 1]]]


@pytest.mark.parametrize("labels", [TAGS, [int(row[-1]) for row in TAGS]], ids=["for each position", "for each row"])
def test_arrays_samples_and_arrow_give_the_same_rows_in_any_order_and_type(labels):
    summaries = [
        read_rows((TOKENS, labels), input_shape=ANY).summary,
        read_rows(([row.astype(float) for row in TOKENS[::-1]], labels[::-1]), input_shape=ANY).summary,
        read_rows(list(map(TensorSample, TOKENS, labels)), input_shape=ANY).summary,
        summary_of_arrow(TOKENS, labels),
    ]
    assert (
        len({(each.key_sum, each.row_bytes, each.labels[0].shape, each.labels[0].shortest) for each in summaries}) == 1
    )
    assert len({str(each.example.labels[0].tolist()) for each in summaries}) == 1


def test_trailing_zeros_make_another_row():
    assert len({read_rows(([row], [0]), input_shape=ANY).summary.key_sum for row in ([1], [1, 0])}) == 2


def test_a_chunk_of_empty_rows_changes_neither_type_nor_shape():
    rows = [[], [], [[1, 2]], [[3, 4], [5, 6]]]
    summary = summary_of_arrow(rows, rows, (-1, 2))
    assert {(column.kind, column.shape) for column in summary.features + summary.labels} == {("integer", (2, 2))}


def test_a_fit_and_its_scores_match_pytorch_on_packed_sequences():
    ours = trainer(batch_size=len(TOKENS), replicas=2, metrics=["accuracy"])
    parts = {"embedding": torch.nn.Embedding(9, 4), "head": torch.nn.Linear(10, 3)}
    theirs = torch.nn.ModuleDict({**parts, "gru": torch.nn.GRU(4, 5, bidirectional=True)})
    theirs.load_state_dict({name: torch.tensor(array) for name, array in ours.model.state_dict().items()})
    labels, optimizer = (
        pad_sequence(list(map(torch.tensor, TAGS)), True, -100),
        torch.optim.SGD(theirs.parameters(), 0.5),
    )
    for _ in range(4):
        optimizer.step()
        optimizer.zero_grad()
        packed = pack_sequence([theirs.embedding(torch.tensor(row)) for row in TOKENS], enforce_sorted=False)
        logits = theirs.head(pad_packed_sequence(theirs.gru(packed)[0], True)[0]).transpose(1, 2)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()

    ours.fit((TOKENS, TAGS), epochs=3, input_shape=ANY)
    accuracy = (logits.argmax(1) == labels).sum().item() / sum(map(len, TAGS))
    assert ours.evaluate((TOKENS, TAGS), input_shape=ANY) == pytest.approx({"loss": loss.item(), "accuracy": accuracy})
    for output, expected, row in zip(ours.predict(TOKENS, input_shape=ANY), logits.detach(), TOKENS, strict=True):
        np.testing.assert_allclose(output, expected[:, : len(row)], atol=1e-5)


def test_a_prediction_does_not_depend_on_its_company_even_without_a_mask():
    class Mean(nn.Module):
        def forward(self, x, scale):
            return x.mean(1) * scale, x * 2

    scorer = distnn.Trainer(Mean(), nn.MSELoss(), optim.SGD())
    means, doubled = scorer.predict(([[2, 4], [6], [], [1, 1]], [1, 2, 3, 4]), input_shape=[ANY, None])
    assert means.tolist() == [3, 12, 0, 4] and [row.tolist() for row in doubled] == [[4, 8], [12], [0], [2, 2]]
    assert scorer.predict(([], []), input_shape=[ANY, None])[0].shape == (0,)


@pytest.mark.parametrize(
    ("rows", "shape", "message"),
    [
        ([[1, 2], [3]], None, "start input_shape with -1"),
        ([[1, 2], [3]], (2, -1), "The first may be -1"),
        ([[1, 2], [3]], (-1, 2), r"row of 1 values, which is not whole steps of shape \(2,\)"),
        ([[[1, 2, 3, 4]], []], (-1, 2), r"steps have shape \(4,\)"),
        ([[[1, 2]], [[1], [2]]], (-1, 2), "holds rows of shape"),
        ([[1.0, np.nan], [3.0]], ANY, "nan"),
        ([1, 2], ANY, "not a (sequence|column of arrays)"),
        ([[1], None], ANY, "not a sequence|holds a null"),
        ([["a"], ["b", "c"]], ANY, "not numbers"),
    ],
)
def test_bad_rows_are_named(rows, shape, message):
    with pytest.raises(ValueError, match=message):
        read_rows((rows, [0, 1]), input_shape=shape)
    if shape != (2, -1):
        with pytest.raises(ValueError, match=message):
            summary_of_arrow(rows, [0, 1], shape)


@pytest.mark.parametrize(
    "options", [{"loss": nn.MSELoss()}, {"loss": nn.CrossEntropyLoss(ignore_index=0)}, {"metrics": ["mae"]}], ids=str
)
def test_padded_labels_are_never_counted_unawares(options):
    with pytest.raises(ValueError, match="Array y holds rows of 1 to 11 labels, so batches are padded with -100"):
        trainer(**options).fit((TOKENS, TAGS), input_shape=ANY)


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(9, 4, padding_idx=0), nn.LayerNorm(4), nn.Linear(4, 1)
        self.gru, self.pool = nn.GRU(4, 4, batch_first=True), pool

    def forward(self, ids):
        return self.head(self.pool(self, self.embedding(ids)))


MEANS = [row.mean() for row in TOKENS]
ONE_SHORT = [row[: 2 if place == 77 else 5] for place, row in enumerate(_rng.integers(1, 9, (500, 5)))]


@pytest.mark.parametrize("tokens", [TOKENS, ONE_SHORT], ids=["any lengths", "one short row"])
@pytest.mark.parametrize(
    "pool",
    [lambda _, x: x.mean(1), lambda self, x: self.gru(x)[0][:, -1], lambda self, x: self.norm(x).sum(1)],
    ids=["mean", "last step", "once the bias has moved"],
)
def test_a_model_that_padding_would_change_is_refused(pool, tokens):
    fit = distnn.Trainer(Pooled(pool), nn.MSELoss(), optim.SGD(0.01))
    for use in fit.fit, fit.evaluate:
        with pytest.raises(ValueError, match=r"Row \d+ of the \w+ data is padded.*changes the model's output"):
            use((tokens, np.ones(len(tokens))), input_shape=ANY)


def test_a_model_that_ignores_padding_needs_no_mask():
    fit = distnn.Trainer(Pooled(lambda _, x: x.sum(1)), nn.L1Loss(), optim.SGD(0.01))
    last = fit.fit((TOKENS, MEANS), 2, (TOKENS, MEANS), input_shape=ANY).epochs[-1]
    assert last["val_loss"] == pytest.approx(np.abs(fit.predict(TOKENS, input_shape=ANY).ravel() - MEANS).mean())


class PadsWithOne(torch.nn.Embedding):
    def __init__(self):
        super().__init__(10, 1, padding_idx=1)

    def forward(self, ids):
        return super().forward(ids).sum((1, 2)) / (ids != 1).sum(1)


def assert_pads_with_one(kind):
    module, tokens, labels = PadsWithOne(), [*(row + 1 for row in TOKENS), np.zeros(0, int)], [*MEANS, 0]
    outputs = torch.cat([module(torch.tensor(row if len(row) else [0])[None]) for row in tokens])
    expected = ((outputs - torch.tensor(labels)) ** 2).mean().item()
    fit = kind(TorchModule(module), torch.nn.MSELoss(), optim.SGD(0.0), progress=False)
    [record] = fit.fit((tokens, labels), 1, (tokens, labels), input_shape=ANY).epochs
    found = record["loss"], record["val_loss"], fit.evaluate((tokens, labels), input_shape=ANY)["loss"]
    assert found == pytest.approx([expected] * 3)


def test_rows_are_padded_with_the_models_padding_idx():
    assert_pads_with_one(distnn.Trainer)


def test_a_loss_of_ones_own_must_skip_the_padding():
    def masked(output, labels):
        return ((output[:, 0] - labels) ** 2 * (labels != -100)).sum(1) / (labels != -100).sum(1)

    assert trainer(masked).fit((TOKENS, TAGS), input_shape=ANY).epochs[0]["loss"] < 3
    with pytest.raises(ValueError, match="changes the loss"):
        trainer(lambda output, labels: (output[:, 0] - labels) ** 2).fit((TOKENS, TAGS), input_shape=ANY)


def with_a_miscounted_row(tags):
    return [*TOKENS[:40], np.arange(1, 6), *TOKENS[40:]], [*TAGS[:40], np.zeros(tags, int), *TAGS[40:]]


@pytest.mark.parametrize("tags", [0, 1, 4, 6])
def test_a_row_whose_tags_do_not_match_its_tokens_is_named(tags):
    with pytest.raises(ValueError, match=f"Row 40 of the training data has the lengths 5 in array x and {tags} in"):
        trainer().fit(with_a_miscounted_row(tags), input_shape=ANY)
