import numpy as np
import pytest

from graphconv.numerics.convolution import product_on_one_thread


@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(32, 500, 144), (32, 96, 570), (3, 4, 5), (2, 0, 3), (2, 3, 0)]
)
def test_a_product_in_parts_is_the_whole_product(rows, inner, columns):
    rng = np.random.default_rng(0)
    left, right = rng.standard_normal((2, rows, inner)), rng.standard_normal((3, 2, inner, columns))
    np.testing.assert_allclose(product_on_one_thread(left, right), left @ right, atol=1e-11, strict=True)
