import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distnn.exchange import SumSpec
from distnn.exchange.tree import Adder, subtrees
from distnn.kernels.bfloat16 import compress, expand
from tests.exchange.helpers import draw, tree_sum


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.sets(st.integers(0, 3), max_size=3))
def test_any_assignment_and_any_absentees_give_the_trees_bits(task_of, absent):
    absent -= {task_of[0]}
    replicas = len(task_of)
    values, _ = draw(SumSpec(replicas, 50, 0), replicas)
    hosted = [[r for r in range(replicas) if task_of[r] == task] for task in set(task_of) - absent]
    trees = sorted((tree for ids in hosted for tree in subtrees(ids, replicas)), key=min)
    parts = [Adder(tree).add(values[tree.start : tree.stop], np.empty(50, np.float32)) for tree in trees]
    total = Adder([tree.start for tree in trees]).add(parts, np.empty(50, np.float32))
    assert total.tobytes() == tree_sum([None if t in absent else v for t, v in zip(task_of, values)]).tobytes()


def test_the_test_values_show_the_order_of_addition():
    values, _ = draw(SumSpec(8, 50, 0), 8)
    assert tree_sum(list(values)).tobytes() != sum(values).tobytes()


@pytest.mark.parametrize(
    ("hosted", "replicas", "expected"),
    [
        (range(7), 7, [(0, 7)]),
        ([4, 5, 6], 7, [(4, 7)]),
        ([4, 5, 6], 8, [(4, 6), (6, 7)]),
        ([1, 2, 3, 7], 8, [(1, 2), (2, 4), (7, 8)]),
    ],
)
def test_subtrees_are_as_large_as_they_can_be(hosted, replicas, expected):
    assert [(tree.start, tree.stop) for tree in subtrees(hosted, replicas)] == expected


def test_bfloat16_rounds_as_pytorch_does():
    tops = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([tops | low for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(np.float32)
    rounded = expand(compress(values, np.empty(len(values), np.uint16)), np.empty_like(values))
    np.testing.assert_array_equal(rounded, torch.from_numpy(values).bfloat16().float().numpy())
