"""The output transform along one axis, for a kernel that sums two positions at a time.

The kernel has one set of sums for each of the m outputs. The first and the last set take products, in fp32.
The others are *parked*, usually in fp16. After the products at each pair of points ±p, the first set is
replaced by the sum of those two and the last by their difference, and a step mixes all m sets. The last step
leaves the outputs, to the first and the last of which the products at 0 and ∞ are then added.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.numerics.winograd.domains import RANGE_BITS
from graphconv.numerics.winograd.matrices import Transform

Floats = NDArray[np.float64]

# fp16's largest value, less room for the roundings of V and U.
_MOST_PARKED = 60_000


class MixingStep(NamedTuple):
    matrix: Floats  # from the sets before it to those after it

    @property
    def parks(self) -> list[int]:
        """The sets that it rounds anew."""
        rows, unchanged = self.matrix, np.eye(len(self.matrix))
        return [at for at in range(1, len(rows) - 1) if rows[at].any() and (rows[at] != unchanged[at]).any()]

    @property
    def carries(self) -> bool:
        """Whether the next products add to what it leaves in the first and the last set."""
        return bool(self.matrix[[0, -1]].any())


class Mixing(NamedTuple):
    pairs: list[tuple[int, int]]  # of positions, in the order of the steps
    steps: list[MixingStep]
    ends: dict[int, int]  # the positions at 0 and ∞, by their sets
    gains: Floats  # from the sets to the outputs
    parked: Floats  # each value that is rounded, as the weights of the products of an input and a tap
    effects: Floats  # of those roundings, on each output


def butterfly(sets: Floats) -> Floats:
    return np.array([sets[0] + sets[-1], *sets[1:-1], sets[0] - sets[-1]])


@functools.cache
def mixing(transform: Transform) -> Mixing:
    """Needs three taps or more. Each parked set is scaled by a power of two that keeps any data in range."""
    output, size, last = transform.array("output"), transform.size, transform.outputs - 1
    pairs = [(plus, plus + 1) for plus in range(1 - size % 2, size - 1, 2)]
    ends = {last: size - 1} | ({} if size % 2 else {0: 0})
    gains = np.ones(last + 1)
    gains[list(ends)] = output[list(ends), list(ends.values())]
    matrices = _unscaled_steps(output[:, [plus for plus, _ in pairs]] / gains[:, None])

    products = np.einsum("pi,pt->pit", transform.array("input"), transform.array("filter"))
    held, scales = np.zeros((last + 1, *products.shape[1:])), np.ones(last + 1)
    steps, parked, effects = list[MixingStep](), list[Floats](), np.zeros((last + 1, 0))
    for pair, matrix in zip(pairs, matrices, strict=True):
        held[[0, last]] += products[list(pair)]
        held, parks, earlier = (
            np.tensordot(matrix, butterfly(held), 1),
            MixingStep(matrix).parks,
            scales.copy(),
        )
        for at in parks:
            bound = np.abs(held[at]).sum() * 4.0**RANGE_BITS
            scales[at] = 2.0 ** -math.ceil(math.log2(bound / _MOST_PARKED))
        steps.append(MixingStep(scales[:, None] * matrix / earlier))
        parked.append(held[parks])
        effects = np.hstack([matrix @ butterfly(effects), np.eye(last + 1)[:, parks]])
    return Mixing(pairs, steps, ends, gains / scales, np.concatenate(parked), gains[:, None] * effects)


def _unscaled_steps(columns: Floats) -> list[Floats]:
    """`columns` are Aᵀ's at the positive points. Even outputs take sums, and odd ones differences.

    Where a parity has k outputs, k − 1 pairs are parked as they are. Each later one is a combination of those
    and the next pair, and is spread over them.
    """
    outputs, pairs = columns.shape
    steps = [np.zeros((outputs, outputs)) for _ in range(pairs)]
    free_sets = iter(range(1, outputs - 1))
    for parity, source in enumerate((0, -1)):
        rows, sets = columns[parity::2], list[int]()
        for pair, step in enumerate(steps[:-1]):
            step[sets, sets] = 1
            if pair < len(rows) - 1:
                sets.append(next(free_sets))
                step[sets[-1], source] = 1
            else:
                *parked, carried = np.linalg.solve(rows[:, [*range(len(sets)), pair + 1]], rows[:, pair])
                step[sets, source] = parked
                step[[0, -1], source] = carried / 2, (-1) ** parity * carried / 2
        steps[-1][parity::2, [*sets, source]] = rows[:, [*range(len(sets)), -1]]
    return steps
