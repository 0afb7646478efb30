"""A reduction's tensors as rows, and how a GPU's threads share those."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape
from graphconv.nodes.base import Buffer
from graphconv.nodes.fusion import distinct_bytes
from graphconv.nodes.launch.vectors import aligned_vec_size
from graphconv.nodes.pointwise.elementwise import Axis, loop_nest

THREADS = 256

# The packs that a thread loads at once, as a rule, and the most that its registers hold.
_USUAL_PACKS, _MOST_PACKS = 4, 8
# Neighbouring threads read at least this much neighbouring memory, where there is as much.
_RUN_BYTES = 64
_SMALL_TEAM = 4
# A GPU is full with about this many blocks on each processor. Twins take the registers of two.
_BLOCKS_PER_PROCESSOR = 4
# A longer chain of float32 sums would lose precision.
_MOST_ROUNDS = 256
# A second launch costs about as much as this many rounds.
_FEWEST_ROUNDS_TO_SPLIT = 8


class Rows(NamedTuple):
    """Two loop nests, each with its fastest axis first. Strides are the leader's, the operands' and y's."""

    outer: tuple[Axis, ...]  # from row to row
    inner: tuple[Axis, ...]  # along a row
    leader: Buffer  # the largest operand, whose order in memory the loops follow
    twins: Axis | None = None  # from a row to another that the same threads take, and which `outer` lacks

    @classmethod
    def of(cls, operands: Sequence[Buffer], y: Buffer, shape: Shape, axes: Shape) -> "Rows":
        leader = max(operands, key=lambda operand: (operand.spec.size, distinct_bytes(operand)))
        specs = [tensor.spec.broadcast_to(shape) for tensor in (leader, *operands, y)]

        def nest(*, is_inner: bool) -> tuple[Axis, ...]:
            sizes = tuple(size if (axis in axes) == is_inner else 1 for axis, size in enumerate(shape))
            if math.prod(sizes) == 1:
                return (Axis(1, (0,) * len(specs)),)
            return loop_nest(*(replace(spec, shape=sizes) for spec in specs))

        outer = nest(is_inner=False)
        # Rows that repeat the leader's data come close together, for the cache, but after those in a pack.
        if [axis.strides[0] for axis in outer[:2]] == [0, 1]:
            outer = outer[1], outer[0], *outer[2:]
        return cls(outer, nest(is_inner=True), leader)

    def in_twins(self) -> "Rows":
        """Two rows that differ only in values that are constant along them share their loads."""
        varying = [index for index in range(len(self.fastest.strides)) if self.varies_along_rows(index)]
        for axis in self.outer[1:] if self.side_by_side else ():
            if axis.size == 2 and not any(axis.strides[index] for index in varying):
                return self._replace(outer=tuple(each for each in self.outer if each is not axis), twins=axis)
        return self

    def varies_along_rows(self, index: int) -> bool:
        """Of the tensor with that place in the strides."""
        return any(axis.strides[index] for axis in self.inner)

    @property
    def number(self) -> int:
        """Twins count as one."""
        return math.prod(axis.size for axis in self.outer)

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.inner)

    @property
    def side_by_side(self) -> bool:
        """Whether neighbours in memory belong to neighbouring rows, as a channels-first image's pixels do."""
        across, along = (abs(nest[0].strides[0]) or math.inf for nest in (self.outer, self.inner))
        return across < along

    @property
    def fastest(self) -> Axis:
        return (self.outer if self.side_by_side else self.inner)[0]

    def aligned_vec_size(self, tensor: Buffer, index: int) -> int:
        """The widest access to the tensor with that place in the strides, along the fastest axis."""
        others = (
            axis for axis in (*self.outer, *self.inner, self.twins) if axis and axis is not self.fastest
        )
        return aligned_vec_size(tensor, *(axis.strides[index] for axis in others))


class Teams(NamedTuple):
    """A team of threads shares a row, or `vec_size` rows that lie side by side.

    A pack is `vec_size` neighbours in memory. In each round, each member of a team loads `packs` of them.
    """

    vec_size: int
    members: int
    packs: int
    number: int
    rounds: int  # for a whole row; with one, the row stays in registers
    twins: int  # 2 if each row has a twin

    @classmethod
    def of(cls, rows: Rows) -> "Teams":
        fastest = rows.fastest
        vec_size = 1
        if fastest.strides[0] == 1:
            vec_size = math.gcd(rows.aligned_vec_size(rows.leader, 0), fastest.size)
        run = max(_RUN_BYTES // (vec_size * rows.leader.spec.dtype.itemsize), 1)
        if rows.side_by_side:
            count, row_packs = rows.number // vec_size, rows.length
            most = THREADS // min(2 * run, _power_of_two_from(count))
            members = min(_power_of_two_from(ceil_div(row_packs, _MOST_PACKS)), most)
        else:
            count, row_packs = rows.number, rows.length // vec_size
            # With narrow packs, a large team would spend most of its time on joining its totals.
            usual = _USUAL_PACKS if run <= _SMALL_TEAM else _MOST_PACKS
            fewest = min(run, _SMALL_TEAM, _power_of_two_from(row_packs + 1) // 2)
            members = min(max(_power_of_two_from(ceil_div(row_packs, usual)), fewest), THREADS)
        each = ceil_div(row_packs, members)
        packs = each if each <= _MOST_PACKS else _USUAL_PACKS
        return cls(vec_size, members, packs, count, ceil_div(each, packs), 2 if rows.twins else 1)

    @property
    def blocks(self) -> int:
        return ceil_div(self.number, THREADS // self.members)

    def parts(self, device: Device) -> int:
        """Into how many a row is best cut, for as many teams. A second reduction then joins them."""
        if not device.is_gpu or self.rounds < _FEWEST_ROUNDS_TO_SPLIT:
            return 1
        to_fill = _BLOCKS_PER_PROCESSOR // self.twins * device.processors // self.blocks
        wanted = max(to_fill, ceil_div(self.rounds, _MOST_ROUNDS))
        return ceil_div(self.rounds, ceil_div(self.rounds, wanted))


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()
