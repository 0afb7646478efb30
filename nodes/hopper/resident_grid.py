"""How the kernel with a resident filter lays its tiles over y. See cuda_kernels/hopper/hopper_resident.cu."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import POINTER_ALIGNMENT, Shape
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.hopper.config import (
    BLOCK_COLUMNS,
    RUN_POINTS,
    SHARED_BYTES,
    SWIZZLE_PERIOD,
    WARPGROUP,
    ResidentTile,
)
from graphconv.nodes.hopper.sectors import Runs, as_one_row, is_planar
from graphconv.nodes.launch.launches import WARP
from graphconv.nodes.launch.tensor_maps import LONGEST_BOX, planes_strides

_FEWEST_STAGES, _MOST_STAGES = 2, 8
# A prologue marks the lines of a patch in 32 turns of 2 KiB.
_LARGEST_PATCH = 64 << 10
_MOST_ROUNDS = 8


def arranged(values: Iterable[int], fill: int, *, rolls_rows: bool) -> Shape:
    """Along D, H and W, where D is the axis that the kernel rolls along."""
    values = tuple(values)
    return (values[0], fill, values[1]) if rolls_rows else (fill,) * (3 - len(values)) + values


def patch_of(tile: Shape, taps: Shape, dilation: Shape) -> Shape:
    """The size of what a tile reads."""
    return tuple(size + (count - 1) * step for size, count, step in zip(tile, taps, dilation, strict=True))


@dataclass(frozen=True)
class ResidentGrid:
    problem: ConvProblem
    tile: ResidentTile
    term_bytes: int
    halves: int
    processors: int
    turns_patches: bool = False  # x is channels-first: see cuda_kernels/hopper/hopper_turning.cuh

    def reading_in_place(self) -> Self:
        """With `turns_patches`, if x and the tile allow that."""
        x, turning = self.problem.x, replace(self, turns_patches=True)
        has_form = (self.halves, self.term_bytes, self.terms) == (1, x.dtype.itemsize, x.shape[1])
        has_map = has_form and is_planar(x) and planes_strides(x, turning.arranged(x.shape[2:], 1))
        return turning if has_map and turning.is_valid else self

    @functools.cached_property
    def joins_rows(self) -> bool:
        """A filter of one tap takes a channels-first sample as one row, however short its own rows are."""
        problem = self.problem
        is_pointwise = set(problem.filter_shape) == {1} and set(problem.padding) == {(0, 0)}
        is_in_rows = self.turns_patches and self.tile.block_height == 1 and problem.y.shape[-1] > 1
        return is_pointwise and is_in_rows and all(map(as_one_row, (problem.x, problem.y)))

    def arranged(self, values: Iterable[int], fill: int) -> Shape:
        """`fill` is 1 for sizes, and 0 for steps."""
        if self.joins_rows:
            return fill, fill, math.prod(values) if fill else tuple(values)[-1]
        return arranged(values, fill, rolls_rows=self.problem.rank == 2 and self.tile.block_height == 1)

    @functools.cached_property
    def taps(self) -> Shape:
        return self.arranged(self.problem.filter_shape, 1)

    @functools.cached_property
    def y_size(self) -> Shape:
        return self.arranged(self.problem.y.shape[2:], 1)

    @property
    def terms(self) -> int:
        return round_up(self.problem.group_in_channels, CHUNK)

    @property
    def x_bytes(self) -> int:
        x = self.problem.x
        return x.size // x.shape[1] * self.terms * self.halves * self.term_bytes

    @property
    def plane_stages(self) -> int:
        return ceil_div(self.terms * self.term_bytes, self.tile.line_bytes)

    @property
    def _aligned_points(self) -> int:
        """A copy starts at a multiple of so many columns of x, and takes a multiple."""
        return POINTER_ALIGNMENT // self.term_bytes if self.turns_patches else 1

    @property
    def patch_lead(self) -> int:
        """The columns of a patch before those that a tile reads."""
        return -self.problem.padding[-1][0] % self._aligned_points

    @functools.cached_property
    def patch(self) -> Shape:
        height, width = patch_of(self.tile.size, self.taps[1:], self.arranged(self.problem.dilation, 1)[1:])
        return height, round_up(self.patch_lead + width, self._aligned_points)

    @functools.cached_property
    def landed(self) -> Shape:
        """What is copied for a patch. Rows of an odd number of chunks let `ldmatrix` reach all the banks."""
        height, width = self.patch
        return height, width | RUN_POINTS if self._aligned_points == RUN_POINTS else width

    @property
    def patch_bytes(self) -> int:
        return round_up(math.prod(self.landed) * self.tile.line_bytes, SWIZZLE_PERIOD)

    @property
    def turned_bytes(self) -> int:
        """Those of a patch that a consumer holds in its registers as it turns it."""
        lines = round_up(math.prod(self.patch), RUN_POINTS if self.term_bytes == 2 else WARP)
        return round_up(lines * self.tile.line_bytes, WARPGROUP * POINTER_ALIGNMENT) * self.turns_patches

    @property
    def runs(self) -> Runs:
        y, width = self.problem.y, self.tile.size[1]
        return Runs.of((self.joins_rows and as_one_row(y)) or y, width, width)

    @property
    def product_columns(self) -> int:
        return self.taps[0] * self.tile.block_columns

    @property
    def filter_bytes(self) -> int:
        return (
            math.prod(self.taps)
            * self.plane_stages
            * self.halves
            * self.tile.block_columns
            * self.tile.line_bytes
        )

    @property
    def stages(self) -> int:
        """Of each consumer. The last period of the swizzle holds the barriers."""
        room = (
            SHARED_BYTES
            - SWIZZLE_PERIOD
            - self.filter_bytes
            - self.tile.exchange_bytes * is_planar(self.problem.y)
        )
        return min(room // (self.tile.consumers * self.halves * self.patch_bytes), _MOST_STAGES)

    @property
    def is_valid(self) -> bool:
        return (
            (self.taps[0] == 1 or self.arranged(self.problem.dilation, 1)[0] == 1)
            and self.product_columns <= BLOCK_COLUMNS[-1]
            and self.tile.holds_sums(self.product_columns, self.turned_bytes // (4 * WARPGROUP))
            and max(self.landed) <= LONGEST_BOX
            and self.patch_bytes <= _LARGEST_PATCH
            and self.stages >= _FEWEST_STAGES
            and self.column_blocks <= self.processors
        )

    @property
    def column_blocks(self) -> int:
        return ceil_div(self.problem.group_out_channels, self.tile.block_columns)

    @functools.cached_property
    def plane_tiles(self) -> Shape:
        return tuple(map(ceil_div, self.y_size[1:], self.tile.size))

    @functools.cached_property
    def strip_planes(self) -> int:
        """Short strips share out evenly, but each must roll up to its first plane."""
        planes, piles = self.y_size[0], self.problem.y.shape[0] * math.prod(self.plane_tiles)
        workers = self.processors // self.column_blocks * self.tile.consumers
        cuts = {max(rounds * workers // piles, 1) for rounds in range(1, _MOST_ROUNDS + 1)} | {1, 2, 3, 4}
        return min(
            sorted({ceil_div(planes, count) for count in cuts}),
            key=lambda length: (
                ceil_div(piles * ceil_div(planes, length), workers) * (length + self.taps[0] - 1)
            ),
        )

    @property
    def strips(self) -> int:
        """Of one block of columns."""
        piles = self.problem.y.shape[0] * math.prod(self.plane_tiles)
        return piles * ceil_div(self.y_size[0], self.strip_planes)

    @property
    def blocks(self) -> int:
        return min(self.strips, self.processors // self.column_blocks) * self.column_blocks
