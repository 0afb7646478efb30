"""A convolution of small groups on the tensor cores. See cuda_kernels/direct/grouped.cu."""

import ctypes
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.nodes.base import Span
from graphconv.nodes.direct import cost
from graphconv.nodes.direct.words import CHUNK_BYTES, BlockTile, Grid, WordsNode, resident_blocks
from graphconv.nodes.launch.geometry import dividers
from graphconv.nodes.launch.launches import (
    INDEX_LIMIT,
    WARP,
    Divider,
    Launch,
    TensorStrides,
    channel_vec_size,
)
from graphconv.nodes.launch.result_writer import WriterArguments
from graphconv.nodes.launch.vectors import point_run

WARP_CHANNELS = 8
_WIDTHS, _HEIGHTS, _COLUMNS = (8, 16, 32, 64), (4, 7, 8, 14, 16), (16, 24, 32, 48, 64)
_PRODUCT_POINTS, _MOST_POINTS, _WORKING_REGISTERS = 16, 256, 36
_MOST_STORED = 4  # values at once
_MOST_ROUNDS = 8  # of a gather's loads that are in flight together


class GroupedGrid(Grid):
    def __init__(self, problem: ConvProblem, tile: BlockTile, device: Device, is_split: bool) -> None:
        super().__init__(problem, tile, device, is_split)
        x, y, (height, width, slab) = problem.x, problem.y, tile
        itemsize, self.points = x.dtype.itemsize, height * width
        self.threads = slab // WARP_CHANNELS * WARP
        self.slabs = ceil_div(y.shape[1], slab)
        self.sample_tiles = tuple(map(ceil_div, y.shape[2:], tile[:2]))
        self.blocks = y.shape[0] * self.slabs * math.prod(self.sample_tiles)

        self.copies_chunks = (
            channel_vec_size(CHUNK_BYTES // itemsize, x.shape[1], x) * itemsize == CHUNK_BYTES
        )
        self.run = 1 if self.copies_chunks else point_run(x, 4 // itemsize)
        self.skew = -problem.padding[1][0] % self.run
        self.patch_height, reach = (
            (size - 1) * step + taps
            for size, step, taps in zip(tile[:2], problem.stride, problem.filter_shape, strict=True)
        )
        self.patch_width = round_up(self.skew + reach, self.run)
        self.bundle = max(problem.group_in_channels, WARP_CHANNELS)
        self.row_chunks = problem.filter_shape[1] * self.bundle * itemsize // CHUNK_BYTES

        self.result_vec_size = channel_vec_size(_MOST_STORED, y.shape[1], y)
        self.result_run = point_run(y, _MOST_STORED) if self.result_vec_size == 1 else 1
        chunks, step = slab * itemsize // CHUNK_BYTES, problem.stride[1]
        patch_row = self.patch_width * chunks + self.patch_width // step * (1 - step * chunks % 2)
        self.shared_bytes = max(
            self.patch_height * patch_row * CHUNK_BYTES,
            4 * self.points * (slab // 16 * 16 + 8),
            4 * slab * (self.points + 4),
        )
        weights = problem.filter_shape[0] * self.row_chunks * (1 + is_split)
        registers = self.points // 4 + weights + _WORKING_REGISTERS
        self.resident_blocks = resident_blocks(self.threads, registers, self.shared_bytes, device)

    @property
    def is_valid(self) -> bool:
        return self.resident_blocks > 0 and 0 < self.blocks <= INDEX_LIMIT

    def seconds(self, bytes_moved: int, device: Device) -> float:
        return cost.grouped_seconds(self, bytes_moved, device)


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("w", ctypes.c_void_p),
        ("writer", WriterArguments),
        *((name, TensorStrides) for name in ("x_strides", "y_strides")),
        ("slabs", Divider),
        ("sample_tiles", Divider * 3),
        *((name, ctypes.c_int32 * 2) for name in ("x_size", "y_size", "padding")),
        ("channels", ctypes.c_int32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedConv(WordsNode):
    """On images. Groups have as many output as input channels: a divisor or a multiple of WARP_CHANNELS."""

    grid_type = GroupedGrid
    needs_channels_last_filters = True

    @staticmethod
    def summed_terms(problem: ConvProblem) -> int:
        return math.prod(problem.filter_shape) * max(problem.group_in_channels, WARP_CHANNELS)

    @staticmethod
    def tiles(problem: ConvProblem) -> Iterator[BlockTile]:
        for height, width, columns in itertools.product(_HEIGHTS, _WIDTHS, _COLUMNS):
            has_whole_products = height * width % _PRODUCT_POINTS == 0
            if (
                has_whole_products
                and height * width <= _MOST_POINTS
                and columns % problem.group_in_channels == 0
            ):
                yield BlockTile(height, width, columns)

    def cuda_launch(self, span: Span) -> Launch:
        grid = GroupedGrid(self.problem, self.tile, self.device, self.is_split)
        problem, x, y = self.problem, self.first.spec, self.writer.result.spec
        constants = {
            "GROUP": problem.group_in_channels,
            "WARPS": grid.threads // WARP,
            "COPIES_CHUNKS": grid.copies_chunks,
            "SOURCE_BY_POINT": x.channels_last,
            "RESULT_BY_POINT": grid.result_vec_size > 1,
            "RUN": grid.run,
            "SKEW": grid.skew,
            "MOST_ROUNDS": _MOST_ROUNDS,
        }
        arguments = _Arguments(
            writer=self.writer.arguments,
            x_strides=TensorStrides.of(x),
            y_strides=TensorStrides.of(y),
            slabs=Divider.of(grid.slabs),
            sample_tiles=dividers(grid.sample_tiles),
            x_size=x.shape[2:],
            y_size=y.shape[2:],
            padding=tuple(before for before, _ in problem.padding),
            channels=y.shape[1],
        )
        return self.launch("grouped", grid, constants, arguments)
