"""The sigmoid without a division, which would take longer than all the rest of a SiLU or a GELU.

It uses no instruction that only estimates, as those differ between processors.
"""

import math

from numpy.polynomial import Chebyshev, Polynomial

from graphconv.nodes.cpu.code.language import Value, least, multiply_add, select

# Adding it leaves a whole number in a float's low bits, as the exponent of a quarter of its power of two.
# A quarter of the denominator has a reciprocal that is never subnormal.
_ROUNDER = 1.5 * 2**23 + 127 - 2
_LN2_HIGH = 355 / 512  # its product with an exponent is exact
# Below, e^−x soon overflows, and the result is 0. Above, it rounds to 1.
_LOWEST, _HIGHEST = -88, 20
# e^−r where r is within half of ln 2, to 3e-9.
_SERIES = Chebyshev.interpolate(lambda r: math.e**-r, 6, [-0.35, 0.35]).convert(kind=Polynomial).coef
# Less a float's bits, it gives those of the reciprocal to about 5%.
_RECIPROCAL_BITS = 0x7EF311C7


def sigmoid(x: Value) -> Value:
    bounded = least(_HIGHEST, x)
    shifted = multiply_add(bounded, -1 / math.log(2), _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = multiply_add(exponent, math.log(2) - _LN2_HIGH, multiply_add(exponent, _LN2_HIGH, bounded))
    series = multiply_add(rest, _SERIES[-1], _SERIES[-2])
    for coefficient in _SERIES[-3::-1]:
        series = multiply_add(series, rest, coefficient)
    scale = (shifted.cast("bitcast", "i32") << 23).cast("bitcast", "float")
    return select(x < _LOWEST, 0, _reciprocal(multiply_add(series, scale, 0.25)) * 0.25)


def _reciprocal(x: Value) -> Value:
    """One step cubes the first guess's error, and one squares it."""
    guess = (_RECIPROCAL_BITS - x.cast("bitcast", "i32")).cast("bitcast", "float")
    error = multiply_add(-x, guess, 1)
    guess = multiply_add(multiply_add(error, error, error), guess, guess)
    return multiply_add(multiply_add(-x, guess, 1), guess, guess)
