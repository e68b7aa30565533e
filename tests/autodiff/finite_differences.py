"""Checks both derivatives of a function of fields against central differences, in float64."""

import numpy as np

from distnn.autodiff import DifferentiableField, GradientPort, constant, parameter

STEP, TOLERANCE = 1e-6, 1e-6


def check_derivatives(function, *arrays):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(array, np.float64) for array in arrays]
    leaves = [parameter(array.copy(), np.float64) for array in arrays]
    output = function(*leaves)
    assert output.forward.dtype == np.float64
    seed = rng.standard_normal(output.shape)
    output.activate_sgd(constant(seed, np.float64))

    for position, leaf in enumerate(leaves):
        assert leaf.backward.shape == leaf.shape

        def output_with(field, position=position):
            return function(*(field if i == position else constant(a, np.float64) for i, a in enumerate(arrays)))

        for direction in rng.standard_normal((2, *leaf.shape)):
            above, below = (output_with(constant(arrays[position] + h * direction, np.float64)) for h in (STEP, -STEP))
            slope = (above.forward - below.forward) / (2 * STEP)
            tangent = output_with(_moving(arrays[position], direction)).total_derivative()
            _compare(tangent, slope, f"forward mode, input {position}")
            _compare((leaf.backward * direction).sum(), (seed * slope).sum(), f"reverse mode, input {position}")


def _moving(array, direction):
    """A field at `array` that moves along `direction` as its one consumer rises."""
    return DifferentiableField(array, input=GradientPort(parameter(0.0, np.float64), lambda t: t * direction, None))


def _compare(derivative, difference, what):
    np.testing.assert_allclose(derivative, difference, rtol=TOLERANCE, atol=TOLERANCE, err_msg=what)
