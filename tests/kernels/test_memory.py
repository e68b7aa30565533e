import numpy as np

from distnn.kernels.memory import Pool, empty


def test_a_pool_recycles_a_block_only_when_no_view_of_it_is_left():
    with Pool():
        array = empty((10, 100))
        address, view = array.ctypes.data, array.T[3:5]
        del array
        assert not np.shares_memory(empty((1000,)).base, view)
        other = empty((1000,))
        del view
        assert empty((999,)).ctypes.data == address != other.ctypes.data
        assert address % 64 == 0
