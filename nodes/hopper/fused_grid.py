"""How the fused Winograd kernel lays its blocks of tiles over x.

See cuda_kernels/hopper/winograd_fused.cu.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.hopper.config import FusedTile
from graphconv.nodes.hopper.sectors import Runs
from graphconv.nodes.launch.tensor_maps import LONGEST_BOX

TILE_OUTPUTS, TAPS, TILE_INPUTS = 2, 3, 4
# A step from one image to the next that is longer than this would waste too much of a patch.
_LONGEST_JUMP = 4
_BANK_PERIOD = 8
# Planes of x from this size on leave L2 before a later tap along the depth comes back to them.
LARGE_PLANE_BYTES = 4 << 20


def upright(values: Iterable[int], fill: int) -> Shape:
    """Along D, H and W, where H is the axis that is transformed: a 1-D signal stands on end."""
    values = tuple(values)
    return (fill, *values, fill) if len(values) == 1 else (fill,) * (3 - len(values)) + values


def tall_image(x: TensorSpec) -> Shape:
    """The rows and the columns of x, as one image of all its samples and planes."""
    planes, rows, columns = upright(x.shape[2:], 1)
    return x.shape[0] * planes * rows, columns


@dataclass(frozen=True)
class FusedGrid:
    """A segment is cut into strips `width` tiles wide, and a block takes a strip's next tiles, row by row.

    It may start within a row, and run on from one image into the next.
    """

    tile_rows: int  # of an image
    segments: int
    segment_rows: int
    width: int
    block_tiles: int
    width_blocks: int
    patch_width: int
    patch_height: int

    @classmethod
    def of(cls, problem: ConvProblem, width: int, *, by_planes: bool = False) -> "FusedGrid | None":
        """None if no patch holds even one row of such a block."""
        (x_planes, x_rows, _), (planes, rows, columns) = (
            upright(t.shape[2:], 1) for t in (problem.x, problem.y)
        )
        tile_rows = ceil_div(rows, TILE_OUTPUTS)
        jump = x_rows - TILE_OUTPUTS * (tile_rows - 1)
        all_rows = problem.x.shape[0] * planes * tile_rows
        plane_bytes = 2 * problem.x.shape[1] * math.prod(problem.x.shape[3:])
        is_deep = upright(problem.filter_shape, 1)[0] > 1 and plane_bytes >= LARGE_PLANE_BYTES
        if 0 <= jump <= _LONGEST_JUMP and not (is_deep or by_planes):
            segment_rows, skipped = all_rows if planes == x_planes else planes * tile_rows, max(jump - 2, 0)
        else:
            segment_rows, skipped = tile_rows, 0

        def patch_height(height: int) -> int:
            return TILE_OUTPUTS * (height - 1) + skipped * ceil_div(height - 1, tile_rows) + TILE_INPUTS

        def fits(height: int, patch_width: int) -> bool:
            return patch_height(height) <= min(FusedTile.PATCH_LINES // patch_width, LONGEST_BOX)

        patch_width = width + (upright(problem.filter_shape, 1)[2] - 1) * upright(problem.dilation, 1)[2]
        heights = range(min(FusedTile.TILES // width, segment_rows), 0, -1)
        if not (height := next((each for each in heights if fits(each, patch_width)), 0)):
            return None
        block_tiles = height * width
        spanned = ceil_div(FusedTile.TILES + width - math.gcd(width, FusedTile.TILES), width)
        saves_blocks = ceil_div(segment_rows * width, FusedTile.TILES) < ceil_div(segment_rows, height)
        if saves_blocks and fits(spanned, patch_width):
            height, block_tiles = spanned, FusedTile.TILES
        # Spare columns can put the next row of tiles on the banks that follow this row's.
        spare = (width - TILE_OUTPUTS * patch_width) % _BANK_PERIOD // 2 if width % _BANK_PERIOD else 0
        if width % 2 == 0 and fits(height, patch_width + spare):
            patch_width += spare
        return cls(
            tile_rows,
            all_rows // segment_rows,
            segment_rows,
            width,
            block_tiles,
            ceil_div(columns, width),
            patch_width,
            patch_height(height),
        )

    @property
    def keeps_to_planes(self) -> bool:
        """Whether each segment is one plane. Blocks then run through the planes first, and share x in L2."""
        return self.segment_rows == self.tile_rows

    @property
    def segment_blocks(self) -> int:
        return ceil_div(self.segment_rows * self.width, self.block_tiles)

    @property
    def blocks(self) -> int:
        return self.segments * self.segment_blocks * self.width_blocks

    @property
    def patch_lines(self) -> int:
        return self.patch_width * self.patch_height

    def runs(self, y: TensorSpec) -> Runs:
        """A 1-D signal's tiles lie along it, and their outputs are stored apart."""
        return Runs.of(y, self.width, self.width) if len(y.shape) > 3 else Runs(1, interleaved=TILE_OUTPUTS)

    @property
    def conflicted_share(self) -> float:
        """Of the loads of 8 tiles' lines, those that meet a bank twice."""
        if (
            self.width - TILE_OUTPUTS * self.patch_width
        ) % _BANK_PERIOD == 0 or self.width % _BANK_PERIOD == 0:
            return 0.0
        return min(1.0, (_BANK_PERIOD - 1) / self.width)


def cluster_tiles(problem: ConvProblem, grid: FusedGrid, tile: FusedTile) -> int:
    column_blocks = ceil_div(problem.group_out_channels, tile.block_columns)
    return ceil_div(grid.blocks, tile.cluster) * problem.groups * column_blocks
