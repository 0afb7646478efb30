"""A transform's matrix as C++. Its sums are written out: NVRTC takes minutes to unroll them from a table."""

import functools
from collections.abc import Iterable
from fractions import Fraction

from graphconv.numerics.winograd.factoring import factors
from graphconv.numerics.winograd.matrices import Transform
from graphconv.numerics.winograd.mixing import mixing


@functools.cache
def declare_matrix(name: str, transform: Transform, role: str) -> str:
    """A type for the matrix that has `role`, as cuda_kernels/winograd/winograd.cuh expects it."""
    gain, first, second = factors(transform, role)
    return "\n".join(
        [
            f"struct {name} {{",
            f"  static constexpr int ROWS = {len(second)}, COLUMNS = {len(first[0])};",
            f"  static constexpr int TILE_STEP = {transform.outputs}, TAPS = {transform.taps};",
            f"  static constexpr float GAIN = {float(gain)!r}f;",
            "  static void apply(const float (&in)[COLUMNS], float (&out)[ROWS]) {",
            f"    float middle[{len(first)}];",
            *(f"    middle[{index}] = {_weighted_sum(row, 'in')};" for index, row in enumerate(first)),
            *(f"    out[{index}] = {_weighted_sum(row, 'middle')};" for index, row in enumerate(second)),
            "  }",
            "};",
        ]
    )


@functools.cache
def declare_mixing(transform: Transform) -> str:
    """The output transform in steps, as cuda_kernels/hopper/winograd_rows.cu expects it."""
    found = mixing(transform)
    gains = "".join(f"set == {at} ? {gain!r}f : " for at, gain in enumerate(found.gains.tolist()))
    lines = [
        f"constexpr float output_gain(int set) {{ return {gains}0.0f; }}",
        "template <int PAIR> struct Mix;",
    ]
    for pair, step in enumerate(found.steps):
        lines += [
            f"template <> struct Mix<{pair}> {{",
            f"  static constexpr int PARKS = {sum(1 << at for at in step.parks)};",
            f"  static constexpr bool CARRIES = {step.carries:d};",
            "  static void apply(const float (&in)[OUTPUTS], float (&out)[OUTPUTS]) {",
            *(f"    out[{at}] = {_weighted_sum(row, 'in') or 0};" for at, row in enumerate(step.matrix)),
            "  }",
            "};",
        ]
    return "\n".join(lines)


def _weighted_sum(weights: Iterable[Fraction | float], array: str) -> str:
    """Weights of ±1 come first, so that every other term is one fused multiply-add."""
    terms = sorted((abs(weight) != 1, index, float(weight)) for index, weight in enumerate(weights) if weight)
    return " + ".join(f"{weight!r}f * {array}[{index}]" for _, index, weight in terms)
