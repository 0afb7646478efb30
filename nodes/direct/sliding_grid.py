"""How the sliding depthwise kernel's threads share out a layer. See cuda_kernels/direct/depthwise.cu."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import POINTER_ALIGNMENT, Shape, TensorSpec
from graphconv.nodes.launch.geometry import group_channels, three_axes
from graphconv.nodes.launch.launches import INDEX_LIMIT, WARP, channel_vec_size
from graphconv.nodes.launch.vectors import point_run

THREADS = 128
_REGISTERS = 1 << 16  # of a multiprocessor
_MOST_REGISTERS, _WORKING_REGISTERS, _REGISTERS_IN_FLIGHT = 232, 26, 24
# Of the registers that are counted. The compiler can put loads off, and convert values again.
# In float16 it keeps more of them, and the smaller share would make large tiles spill.
_NEEDED_SHARE, _NEEDED_SHARE_IN_FLOAT16 = 0.83, 0.9
_MOST_BLOCKS, _MOST_STAGED_SUMS = 8, 64
_POINTS, _ROWS, _VEC_SIZES = (1, 2, 4, 7, 8, 14, 16), (1, 2, 4, 7, 8), (1, 2, 4, 8)
# Both keep the unrolled code within the instruction cache.
_MOST_PRODUCTS, _MOST_TAP_ROWS = 3200, 9
_LINE_BYTES, _LEAST_SLAB_BYTES = 128, 64


class SlidingTile(NamedTuple):
    """A thread's results: along W, along H, and along the channels."""

    points: int
    rows: int
    vec_size: int
    staged: int = 0  # 1 where they leave through shared memory


class SlidingGrid:
    def __init__(self, problem: ConvProblem, tile: SlidingTile) -> None:
        self.problem, self.tile = problem, tile
        source, result = problem.sources[0], problem.result
        depth, height, width = three_axes(result.shape[2:], 1)
        _, filter_rows, self.taps = three_axes(problem.filter_shape, 1)
        _, row_stride, stride = three_axes(problem.stride, 1)
        self.bands, self.runs = ceil_div(height, tile.rows), ceil_div(width, tile.points)
        self.threads = math.prod(result.shape[:2]) // tile.vec_size * depth * self.bands * self.runs
        whole = self.runs if tile.staged and tile.rows > 1 else 1
        self.block_threads = max(THREADS // whole, 1) * whole  # that have work
        self.blocks = ceil_div(self.threads, self.block_threads)

        self.sums = tile.points * tile.rows * tile.vec_size
        is_short = filter_rows <= _MOST_TAP_ROWS and self.sums * filter_rows * self.taps <= _MOST_PRODUCTS
        self.tap_rows = filter_rows if is_short or tile.rows > 1 else 1  # that are taken at once
        self.source_rows = (tile.rows - 1) * row_stride + self.tap_rows
        self.window = (tile.points - 1) * stride + self.taps

        self.run = point_run(source, tile.points * stride) if tile.vec_size == 1 else 1
        self.skew = -self.padding[-1] % self.run
        self.row_loads = ceil_div(self.skew + self.window, self.run)
        self.load_bytes = tile.vec_size * self.run * source.dtype.itemsize
        widest = min(tile.vec_size, POINTER_ALIGNMENT // result.dtype.itemsize)
        self.result_vec_size = channel_vec_size(widest, problem.groups, result)
        self.result_run = point_run(result, tile.points) if self.result_vec_size == 1 else 1

        row_registers = self.row_loads * ceil_div(self.load_bytes, 4)
        self.rows_ahead = max(1, min(_REGISTERS_IN_FLIGHT // row_registers, self.source_rows))
        live_rows = min(self.tap_rows, (tile.rows - 1) * row_stride + 2)
        self.registers = (
            self.sums
            + live_rows * self.taps * tile.vec_size
            + min(self.rows_ahead, self.source_rows - 1) * row_registers
            + max(self.window * tile.vec_size, row_registers)
            + _WORKING_REGISTERS
        )
        needed = _NEEDED_SHARE_IN_FLOAT16 if source.dtype is DType.FLOAT16 else _NEEDED_SHARE
        self.resident_blocks = min(int(_REGISTERS / THREADS / (needed * self.registers)), _MOST_BLOCKS)

    @property
    def padding(self) -> Shape:
        """Before each axis of the source."""
        problem = self.problem
        axes = zip(problem.filter_shape, problem.dilation, problem.padding, strict=True)
        is_forward = problem.direction is Direction.FORWARD
        return tuple(before if is_forward else (taps - 1) * step - before for taps, step, (before, _) in axes)

    @property
    def inner_columns(self) -> range:
        """Those of its loads that no thread finds in the padding."""
        first, span = self.padding[-1] + self.skew, self.row_loads * self.run
        last_start = (self.runs - 1) * self.tile.points * self.problem.stride[-1] - first
        end = self.problem.sources[0].shape[-1] - last_start
        return range(min(max(first, 0), span), min(max(end, 0), span))

    @property
    def slab(self) -> int:
        """The channels that neighbouring threads take: a cache line, or a share of one that divides them."""
        source, channels = self.problem.sources[0], self.problem.groups
        if not source.channels_last:
            return 1
        slab = math.gcd(channels, _LINE_BYTES // source.dtype.itemsize)
        return slab if slab * source.dtype.itemsize >= _LEAST_SLAB_BYTES else channels

    def spread(self, unit: int) -> float:
        """The blocks of that many bytes that one store of a warp meets."""
        itemsize = self.problem.result.dtype.itemsize
        if self.problem.sources[0].channels_last:
            return WARP * self.tile.vec_size * itemsize / min(unit, self.slab * itemsize)
        _, height, width = three_axes(self.problem.result.shape[2:], 1)
        step = width / self.runs * itemsize
        # Neighbouring lanes lie along a row, and then in the next band.
        in_rows = max(WARP / self.runs, 1) * _blocks_met(min(self.runs, WARP) * step, width * itemsize, unit)
        return min(WARP, in_rows, _blocks_met(WARP * step * height / self.bands, width * itemsize, unit))

    @property
    def products(self) -> int:
        """In the kernel's code."""
        return self.sums * self.tap_rows * self.taps

    @property
    def is_valid(self) -> bool:
        problem = self.problem
        shares_rows = problem.rank > 1 and problem.dilation[-2] == 1 and problem.stride[-2] < self.tap_rows
        return (
            (self.tile.rows == 1 or shares_rows)
            and (not self.tile.staged or (self.block_threads <= THREADS and self.sums <= _MOST_STAGED_SUMS))
            and self.products <= _MOST_PRODUCTS
            and self.registers <= _MOST_REGISTERS
            and self.threads <= INDEX_LIMIT
        )


def _blocks_met(length: float, alignment: int, unit: int) -> float:
    """On average, by that many bytes from a multiple of `alignment` on."""
    return 1 + (length - min(math.gcd(alignment, unit), length)) / unit


def slides(problem: ConvProblem) -> bool:
    source = problem.sources[0]
    return (
        (problem.direction is Direction.FORWARD or set(problem.stride) == {1})
        and problem.direction is not Direction.BACKWARD_WEIGHTS
        and group_channels(problem) == (1, 1)
        and source.dtype is not DType.INT8
        and problem.dilation[-1] == 1
        and problem.filter_shape[-1] > problem.stride[-1]
        and problem.result.size > 0
        and max(source.strides[-1], problem.result.strides[-1]) <= INDEX_LIMIT
    )


def widest_vec_size(problem: ConvProblem) -> int:
    source = problem.sources[0]
    return channel_vec_size(POINTER_ALIGNMENT // source.dtype.itemsize, problem.groups, source)


def sliding_grids(problem: ConvProblem) -> Iterator[SlidingGrid]:
    """There are none where the kernel does not apply."""
    if slides(problem):
        vec_sizes = [size for size in _VEC_SIZES if size <= widest_vec_size(problem)]
        result = problem.result
        is_dense = TensorSpec.dense(result.shape, result.dtype).lies_like(result.strides)
        stagings = (0, 1) if is_dense and not problem.sources[0].channels_last else (0,)
        tiles = map(SlidingTile._make, itertools.product(_POINTS, _ROWS, vec_sizes, stagings))
        yield from (grid for tile in tiles if (grid := SlidingGrid(problem, tile)).is_valid)
