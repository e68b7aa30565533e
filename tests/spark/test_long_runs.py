import gc
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from distnn import nn, optim
from distnn.nn.random import manual_seed
from tests.spark.fits import assert_idle, cached_rdds, on_spark
from tests.train.helpers import Fault, assert_same_run, network, rows, trained

pytestmark = pytest.mark.slow


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def holdings(spark):
    assert_idle(spark)
    gc.collect()
    return {
        "cached RDDs": len(cached_rdds(spark)),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "broadcast and other temporary files": len(os.listdir(spark.sparkContext._temp_dir)),
    }


def test_5000_steps_and_then_20_fits_hold_on_to_nothing(spark, tmp_path):
    def note(step):
        return Fault(lambda: (tmp_path / str(step)).write_text(str(resident_bytes())) and None, step)

    on_spark(model=network(note(1000), note(5000)), batch_size=8).fit(rows(800), 50, rows(20))
    assert int((tmp_path / "5000").read_text()) - int((tmp_path / "1000").read_text()) < 4 << 20

    before, resident = holdings(spark), resident_bytes()
    for fit in range(20):
        on_spark(exchange=("driver", "peer")[fit % 2], replicas=2 + fit % 3).fit(rows(), 1)
    after = holdings(spark)
    assert all(after[name] <= before[name] for name in before), (before, after)
    assert resident_bytes() - resident < 30 << 20


def test_a_50_mb_model_passes_a_small_result_limit_in_memory_that_ignores_the_replicas(start_spark):
    def options(replicas):
        manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 3600), nn.BatchNorm1d(3600), nn.Linear(3600, 3600), nn.Linear(3600, 3))
        return {"model": model, "optimizer": optim.SGD(lr=1e-4, momentum=0.9), "replicas": replicas}

    start_spark("local[2]", {"spark.driver.maxResultSize": "200k"})
    peaks = []
    for replicas in (2, 8):  # The batch statistics of eight are over the limit too.
        trainer = on_spark(**options(replicas))
        tracemalloc.start()
        trainer.fit(rows(32), 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert sum(np.prod(parameter.shape) for parameter in trainer.model.parameters()) * 4 > 50e6
    assert peaks[1] < 1.1 * peaks[0]
    assert_same_run(trainer, trained(rows(32), 1, **options(8)))
