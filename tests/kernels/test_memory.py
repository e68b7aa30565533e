import numpy as np
import pytest

from distnn.kernels.memory import Pool, empty


@pytest.mark.parametrize("rows", [10, 1000])
def test_a_pool_recycles_a_block_only_when_no_view_of_it_is_left(rows):
    with Pool():
        array = empty((rows, 100))
        address, view = array.ctypes.data, array.T[3:5]
        del array
        other = empty((rows * 100,))
        assert not np.shares_memory(other, view)
        del view
        assert empty((rows * 100 - 1,)).ctypes.data == address
        assert address % 64 == other.ctypes.data % 64 == 0


def test_arrays_of_any_sizes_and_lifetimes_never_overlap():
    rng, alive = np.random.default_rng(0), {}
    with Pool():
        for number in range(300):
            alive[rng.integers(12)] = array = empty((int(2 ** rng.uniform(0, 20)),))
            array.fill(number)
            assert all(held.min() == held.max() for held in alive.values())
            assert len({held[0] for held in alive.values()}) == len(alive)
