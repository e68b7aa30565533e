import numpy as np
import pytest

from distnn import nn
from distnn.spark.rdd.replicas import fetches, set_extra_parameters_from_model_rdd


def model(seed=None):
    made = nn.Sequential(nn.BatchNorm1d(3))
    if seed is not None:
        for place, array in enumerate(made.extra_parameters()):
            array[:] = np.random.default_rng([seed, place]).random(3)
    return made


def test_sizes_3_and_10_travel_as_3_4_4_2():
    assert [[stop - start for _, start, stop in job] for job in fetches([3, 10], 4)] == [[3], [4], [4], [2]]
    assert [len(fetches([3, 10], limit)) for limit in (13, 14)] == [2, 1]


@pytest.mark.parametrize("max_size", [2, 1000])
def test_it_averages_every_replica_in_place(spark, max_size):
    replicas, target = [model(seed) for seed in range(3)], model()
    arrays = target.extra_parameters()
    set_extra_parameters_from_model_rdd(spark.sparkContext.parallelize(replicas, 2), target, max_size)
    expected = np.mean([each.extra_parameters() for each in replicas], axis=0, dtype=np.float64)
    assert np.array_equal(arrays, expected.astype(np.float32))


def test_a_model_without_any_starts_no_job():
    set_extra_parameters_from_model_rdd(None, nn.Linear(2, 2), 10)


def test_other_arrays_or_no_replicas_are_errors_that_change_nothing(spark):
    target = model(0)
    for replicas, message in (([model(1), nn.Linear(2, 2)], "has 2 extra.* a replica has 0"), ([], "no replicas")):
        with pytest.raises(ValueError, match=message):
            set_extra_parameters_from_model_rdd(spark.sparkContext.parallelize(replicas, 1), target, 10)
    assert np.array_equal(target.extra_parameters(), model(0).extra_parameters())
