import numpy as np
import pytest

from distnn.exchange import LocalSum, SumSpec
from distnn.kernels.rows import Rows
from tests.exchange.helpers import LINKS, OPEN_SUMS, draw, in_threads, tree_sum

TABLE_ROWS, WIDTHS = 3000, (1, 40)


def draw_rows(replicas, step):
    """From none to more than a socket's buffer holds, of mixed magnitude."""
    rng = np.random.default_rng(step)

    def some(width):
        ids = np.sort(rng.choice(TABLE_ROWS, rng.choice([0, 3, 2500]), replace=False))
        return Rows(ids, (rng.normal(size=(len(ids), width)) * 10.0 ** rng.integers(-3, 4)).astype(np.float32))

    return [[some(width) for width in WIDTHS] for _ in range(replicas)]


def whole(rows):
    table = np.zeros((TABLE_ROWS, rows.values.shape[1]), np.float32)
    table[rows.ids] = rows.values
    return table


def check_steps(task_sum):
    for step in range(4):
        inputs = (*draw(task_sum.spec, step), draw_rows(task_sum.spec.replicas, step))
        total = task_sum.add(*([each[replica] for replica in task_sum.hosted] for each in inputs))
        assert total.gradient.tobytes() == tree_sum(list(inputs[0])).tobytes()
        for found, terms in zip(total.touched, zip(*inputs[2]), strict=True):
            assert found.ids.tolist() == sorted({id for rows in terms for id in rows.ids.tolist()})
            assert whole(found).tobytes() == tree_sum([whole(rows) for rows in terms]).tobytes()


def test_one_process_merges_in_the_trees_order():
    check_steps(LocalSum(SumSpec(7, 5, 2, widths=WIDTHS)))


@pytest.mark.parametrize("exchange", OPEN_SUMS)
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("size", [0, 200_000])
def test_every_task_gets_the_trees_bits(exchange, link, size):
    spec = SumSpec(7, size, 2, widths=WIDTHS, timeout_s=20)
    with OPEN_SUMS[exchange](spec, [[0, 6], [1, 4, 5], [2, 3]], link) as (sums, _):
        in_threads(check_steps, sums)
