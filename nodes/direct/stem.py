"""A convolution of very few channels, whose taps are gathered on chip. See cuda_kernels/direct/stem.cu."""

import ctypes
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import POINTER_ALIGNMENT
from graphconv.nodes.base import Span
from graphconv.nodes.direct import cost
from graphconv.nodes.direct.words import BlockTile, Grid, WordsNode, resident_blocks
from graphconv.nodes.launch.geometry import dividers, three_axes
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

_TILE_POINTS, _TILE_WIDTHS, _COLUMNS = (128, 256), (8, 16, 32, 64, 128, 256), (16, 32, 64)
_STEP_WORDS, _MOST_STEPS = 8, 64
_WORKING_REGISTERS, _SPLIT_REGISTERS = 56, 12
# With a pitch of so many banks, the words that a warp gathers from two rows of a patch seldom meet in one.
_PITCH_BANKS = 19


class StemGrid(Grid):
    def __init__(self, problem: ConvProblem, tile: BlockTile, device: Device, is_split: bool) -> None:
        super().__init__(problem, tile, device, is_split)
        (samples, channels, *_), y = problem.x.shape, problem.y
        self.taps, self.stride = three_axes(problem.filter_shape, 1), three_axes(problem.stride, 1)
        self.threads, self.columns = tile.block_height * tile.block_width, tile.block_columns
        self.passes = ceil_div(y.shape[1], self.columns)
        self.sample_tiles = tuple(map(ceil_div, three_axes(y.shape[2:], 1), (1, *tile[:2])))
        self.tiles = samples * math.prod(self.sample_tiles)

        row_words = ceil_div(self.taps[2] * problem.x.dtype.itemsize, 4)
        self.steps = ceil_div(channels * self.taps[0] * self.taps[1] * row_words, _STEP_WORDS)
        height, width = (
            (size - 1) * step + taps
            for size, step, taps in zip(tile[:2], self.stride[1:], self.taps[1:], strict=True)
        )
        self.pitch = round_up(width - _PITCH_BANKS, WARP) + _PITCH_BANKS
        self.span = ceil_div(width, ceil_div(width, self.threads))
        self.lines = min(self.threads // self.span, height)
        self.thread_loads = (
            channels * self.taps[0] * ceil_div(height, self.lines) * ceil_div(width, self.span)
        )

        filter_words = (1 + is_split) * self.passes * self.columns * (self.steps * _STEP_WORDS + 4)
        patch_words = channels * self.taps[0] * height * self.pitch
        self.shared_bytes = round_up(4 * (filter_words + 2 * self.steps * _STEP_WORDS + patch_words), 16)
        registers = self.columns + self.thread_loads + _WORKING_REGISTERS + is_split * _SPLIT_REGISTERS
        self.resident_blocks = resident_blocks(self.threads, registers, self.shared_bytes, device)
        self.blocks = min(self.tiles, self.resident_blocks * device.processors)

        widest = min(POINTER_ALIGNMENT // y.dtype.itemsize, self.columns // 4)
        self.result_vec_size = channel_vec_size(widest, y.shape[1], y)
        # Longer runs would put a warp's gathers into the same banks.
        self.result_run = point_run(y, 4 if self.stride[2] == 1 else 2) if self.result_vec_size == 1 else 1

    @property
    def is_valid(self) -> bool:
        return self.blocks > 0 and self.steps <= _MOST_STEPS and self.tiles <= INDEX_LIMIT

    def seconds(self, bytes_moved: int, device: Device) -> float:
        return cost.stem_seconds(self, bytes_moved, device)


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("w", ctypes.c_void_p),
        ("writer", WriterArguments),
        *((name, TensorStrides) for name in ("x_strides", "w_strides", "y_strides")),
        ("sample_tiles", Divider * 3),
        *((name, ctypes.c_int32 * 3) for name in ("x_size", "y_size", "padding")),
        ("depth_stride", ctypes.c_int32),
        ("columns", ctypes.c_int32),
        ("tiles", ctypes.c_uint32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class StemConv(WordsNode):
    """With one group."""

    grid_type = StemGrid

    @staticmethod
    def tiles(problem: ConvProblem) -> Iterator[BlockTile]:
        for points, width, columns in itertools.product(_TILE_POINTS, _TILE_WIDTHS, _COLUMNS):
            if width == points or (width < points and problem.rank > 1):
                yield BlockTile(points // width, width, columns)

    def cuda_launch(self, span: Span) -> Launch:
        grid = StemGrid(self.problem, self.tile, self.device, self.is_split)
        x, y = self.first.spec, self.writer.result.spec
        constants = {
            "CHANNELS": x.shape[1],
            "PITCH": grid.pitch,
            "SPAN": grid.span,
            "LINES": grid.lines,
            "COLUMNS": grid.columns,
            "PASSES": grid.passes,
            "WHOLE_PASSES": y.shape[1] % grid.columns == 0,
        }
        arguments = _Arguments(
            writer=self.writer.arguments,
            x_strides=TensorStrides.of(x),
            w_strides=TensorStrides.of(self.second.spec),
            y_strides=TensorStrides.of(y),
            sample_tiles=dividers(grid.sample_tiles),
            x_size=three_axes(x.shape[2:], 1),
            y_size=three_axes(y.shape[2:], 1),
            padding=three_axes((before for before, _ in self.problem.padding), 0),
            depth_stride=grid.stride[0],
            columns=y.shape[1],
            tiles=grid.tiles,
        )
        return self.launch("stem", grid, constants, arguments)
