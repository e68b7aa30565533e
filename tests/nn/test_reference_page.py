"""docs/reference.md names all that is exported, and its examples run."""

import re
from pathlib import Path

import numpy as np

from distnn import autodiff, metrics, nn, optim
from tests.autodiff.finite_differences import check_derivatives

PAGE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")


def test_every_export_is_named():
    exports = {*autodiff.__all__, *nn.__all__, *optim.__all__, *metrics.__all__}
    assert exports - set(re.findall(r"\w+", PAGE)) == set()


def test_the_examples_work():
    page = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), page)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert page["Gate"](3).predict(x).shape == (2, 3)
    check_derivatives(page["running_sum"], x)
    check_derivatives(page["pinball"], x, 5 - x)
    weights = np.zeros(2, np.float32)
    updater = page["SignMomentum"](page["InverseRoot"](1.0)).bind([("w", 2)])
    updater.step(weights, np.float32([3, -3]), 1.0, [True], 3, 4, 1)
    assert weights.tolist() == [-0.5, 0.5]
    assert page["Bias"]().value(page["Bias"]().observe(x[:, :1], x[:, 1])) == -1
