"""The output transform in steps."""

import numpy as np
import pytest

from graphconv.numerics.winograd.domains import RANGE_BITS
from graphconv.numerics.winograd.matrices import transform
from graphconv.numerics.winograd.mixing import butterfly, mixing

each_transform = pytest.mark.parametrize(
    "shape", [(outputs, taps) for taps in (3, 4, 5) for outputs in range(2 + (taps == 3), 11 - taps)], ids=str
)


def run(shape, x, w):
    """The outputs, and the largest value that was parked."""
    plain = transform(*shape)
    found, m = mixing(plain), (plain.array("input") @ x) * (plain.array("filter") @ w)
    sets, peak = np.zeros(plain.outputs), 0.0
    for pair, step in zip(found.pairs, found.steps, strict=True):
        sets[[0, -1]] += m[list(pair)]
        sets = step.matrix @ butterfly(sets)
        peak = max(peak, np.abs(sets[1:-1]).max(initial=0))
    sets[list(found.ends)] += m[list(found.ends.values())]
    return found.gains * sets, peak


@each_transform
def test_the_steps_give_the_convolution(shape):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal(sum(shape) - 1), rng.standard_normal(shape[1])
    np.testing.assert_allclose(run(shape, x, w)[0], np.correlate(x, w), atol=1e-10)


@each_transform
def test_the_worst_data_for_each_parked_value_stays_within_fp16(shape):
    full = 2.0**RANGE_BITS
    for weights in mixing(transform(*shape)).parked:
        for signs in np.ndindex((2,) * shape[1]):
            w = 1 - 2 * np.array(signs)
            assert run(shape, full * np.sign(weights @ w), full * w)[1] < np.finfo(np.float16).max
