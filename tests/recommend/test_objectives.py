import numpy as np
import pyarrow as pa
import pytest

from distnn import Trainer
from distnn.autodiff import constant
from distnn.data.batch import MiniBatch
from distnn.data.columns import store
from distnn.data.values import offsets_of
from distnn.nn.random import drawing_from
from distnn.recommend import fit
from distnn.recommend.histories import Histories
from distnn.recommend.model import user_factors
from distnn.recommend.objectives import LearnerLoss, contexts_of
from distnn.train.replica import Blueprint
from tests.recommend import logs


def design_for(items, users=None, ordered=False, spread=None, ratings=None):
    users = np.ones(items, np.int64) if users is None else users
    return fit.Design(fit.Catalogue(pa.array(np.arange(items)), users, ratings, {}), ordered, spread, None, None)


def histories_of(log, values=None):
    offsets = offsets_of(log.groupby("user", sort=False).size().to_numpy())
    return Histories(offsets, log.item.to_numpy(), np.ones(len(log), np.float32) if values is None else values)


def trained(design, histories, replicas=1):
    sizes = len(histories), len(histories.items)
    learner = design.learner(32, *sizes, seed=0)
    batch_size, course, optimizer = fit.training(learner, *sizes, None, None, None)
    trainer = Trainer(learner, LearnerLoss(), optimizer, batch_size=batch_size, replicas=replicas, progress=False)
    return design.fitted(learner, trainer.fit((histories.to_rows(), ()), course).epochs)


def test_rows_give_the_histories_back_with_their_zeros_and_the_largest_item():
    given = Histories(np.array([0, 0, 3, 4]), np.array([0, 2**24 - 2, 5, 0]), np.float32([0, -1.5, 0, 2]))
    found = Histories.from_rows(*(store("The events", rows)[1] for rows in given.to_rows()))
    assert [list(each) for each in (found.offsets, found.items, found.values)] == [
        [0, 0, 3, 4],
        [0, 2**24 - 2, 5, 0],
        [0, -1.5, 0, 2],
    ]


def test_the_sampled_sum_over_items_is_unbiased_and_the_same_in_every_replica():
    users = (20_000 / np.arange(1, 5001)).astype(np.int64)
    learner, scores = design_for(5000, users).learner(8, 1, 1, seed=0), np.random.default_rng(0).random(5000) * users

    def sample(step, replica):
        with drawing_from(0, step, replica):
            return learner._sample(512)

    sums = [(scores[items] / chances).sum() for items, chances in (sample(step, 0) for step in range(300))]
    assert np.mean(sums) == pytest.approx(scores.sum(), rel=0.003)
    assert list(sample(7, 0)[0]) == list(sample(7, 5)[0]) != list(sample(8, 0)[0])


def test_a_step_touches_only_its_own_items_and_the_sample():
    blueprint, weights = Blueprint.of(design_for(300_000).learner(8, 1, 1, seed=0))
    replica, histories = blueprint.make_replica(weights, LearnerLoss()), histories_of(logs.tastes(20))
    with drawing_from(0, 0, 0):
        replica.differentiate(MiniBatch(histories.to_rows()))
    [touched] = replica.touched()
    assert len(replica.gradient) < 100 and 512 <= len(touched.ids) <= 2 * 512 + len(histories.items)


def test_the_loss_and_the_recommendations_are_as_good_on_any_number_of_replicas():
    log = logs.tastes(400).drop_duplicates()
    design, histories = design_for(logs.ITEMS, np.bincount(log.item) + 1), histories_of(log)
    models = [trained(design, histories, replicas) for replicas in (1, 5)]
    assert models[0].history[-1]["loss"] == pytest.approx(models[1].history[-1]["loss"], rel=0.02)
    for model in models:
        best = (user_factors(model, histories, []) @ model.item_factors.T).argmax(1)
        assert np.mean(best % logs.TASTES == np.arange(400) % logs.TASTES) > 0.98


def test_order_tells_which_way_a_new_user_is_going():
    log = logs.walks(500)[0].sort_values(["user", "at"])
    model = trained(design_for(200, np.bincount(log.item), ordered=True), histories_of(log))
    for history, wanted in ([50, 51, 52, 53], 54), ([53, 52, 51, 50], 49), ([197, 198, 199], 0):
        assert model.recommend(history, 1, exclude=history)[0][0] == wanted


@pytest.mark.parametrize(("noise", "least", "most"), [(0, 1.5, 5), (30, 0, 0.5)])
def test_calibration_trusts_the_network_only_as_far_as_it_is_right(noise, least, most):
    rng, design = np.random.default_rng(0), design_for(logs.ITEMS, 2 ** (np.arange(logs.ITEMS) // logs.TASTES % 6) * 20)
    model = design.fitted(design.learner(42, 1, 100, seed=0), [])
    model.item_factors[:, :-1] = rng.normal(0, noise / 100, (logs.ITEMS, 41))
    model.item_factors[:, :20] += np.eye(20)[np.arange(logs.ITEMS) % logs.TASTES] * 0.3
    model.item_factors[:, 20:-1] = 0
    log = logs.tastes(600, each=6)
    if noise:  # Users then take items by popularity alone.
        log["item"] = rng.choice(logs.ITEMS, len(log), p=design.catalogue.users / design.catalogue.users.sum())
    found = fit.calibrated(model, *histories_of(log).split(np.full(600, 2)), []).scoring.personal[0]
    assert least < found <= most


def test_the_squared_error_is_that_of_every_item_outside_the_context():
    rng, users = np.random.default_rng(0), np.arange(1, 31)
    learner = design_for(30, users).learner(9, 1, 100, seed=0)
    histories = Histories(np.array([0, 3, 4]), np.array([4, 9, 20, 9]), np.float32([1, 3, 1, 1]))
    left, right = (rng.standard_normal((rows, 4), np.float32) for rows in (2, 30))
    fields = map(constant, (left, right, right))
    found = learner._squared_errors(histories, contexts_of(histories, users, None), np.array([1, 3]), *fields)
    targets, weights = np.zeros((2, 30)), np.ones((2, 30))
    targets[:, 9], weights[:, 9], weights[0, [4, 20]] = 1, [1 + 2 * np.log2(4), 1 + 2 * np.log2(2)], 0
    penalties = [(3 * (right[own] ** 2).sum(1) / users[own]).sum() for own in ([4, 9, 20], [9])]
    expected = ((weights * (left @ right.T - targets) ** 2).sum(1) + penalties) * np.array([3, 1]) ** -0.4
    np.testing.assert_allclose(found.forward[:, 0], expected, rtol=1e-4)
