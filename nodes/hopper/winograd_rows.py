"""Winograd down an image's rows, with the output transform inside the GEMM. M never reaches memory."""

import ctypes
import functools
from dataclasses import dataclass, replace

import numpy as np

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import HALO_MULTIPLE, RowsTile
from graphconv.nodes.hopper.convolution import HopperConvolution
from graphconv.nodes.hopper.gemm import Gather, StackShape, main_loop_constants
from graphconv.nodes.hopper.launch import Destination, DestinationArguments, columns_map, hopper_launch
from graphconv.nodes.hopper.sectors import Runs, is_planar
from graphconv.nodes.launch.geometry import three_axes
from graphconv.nodes.launch.launches import Divider, Launch
from graphconv.nodes.launch.tensor_maps import EncodedMap, TensorMap, padded_to_map_alignment
from graphconv.numerics.winograd.domains import RANGE_BITS
from graphconv.numerics.winograd.matrices import transform
from graphconv.numerics.winograd.tiling import AxisTiling, Tiling

_CHANNEL_MULTIPLE = 32
_CONSUMER_ROWS = 64
_MOST_ALIGNED_PITCH = 1.125
TRANSFORM = transform(4, 3)
# Aᵀ is this number times a matrix that takes M0 and M5 as they are.
OUTPUT_GAIN = float(TRANSFORM.output[0][0])
# What is parked in fp16 is scaled down by these powers of two: M1 ± M2, and then y1 and y2. M is below
# 2^(2·RANGE_BITS), and Aᵀ enlarges it by less than 8 in those two outputs.
NEAR_BITS, MIDDLE_BITS = RANGE_BITS + 1, RANGE_BITS + 3
_OUTPUT_SCALES = 2.0 ** np.array([0, MIDDLE_BITS, MIDDLE_BITS, 0])
PAIR_WEIGHTS = TRANSFORM.array("output")[:, 1:4:2] * [2**NEAR_BITS, 1] / OUTPUT_GAIN / _OUTPUT_SCALES[:, None]


@dataclass(frozen=True)
class RowGrid:
    """V has a row for each (sample, plane of x, row of tiles, column), and `pitch` columns."""

    problem: ConvProblem

    @functools.cached_property
    def tiling(self) -> Tiling:
        """Of y, and so of the filter."""
        tile, piece = ((1, size, 1)[-self.problem.rank :] for size in (TRANSFORM.outputs, TRANSFORM.taps))
        return Tiling.of(self.problem, tile, piece)

    @property
    def halo(self) -> int:
        return (self.problem.filter_shape[-1] - 1) * self.problem.dilation[-1]

    @property
    def _gap(self) -> int:
        """The columns between two rows' results. The zeros before a row are also those after the last."""
        return self.halo - max(min(*self.problem.padding[-1], self.halo), 0)

    @functools.cached_property
    def _skips_gaps(self) -> bool:
        """Each consumer's rows can start at any of V's, if they then lie within one row of the image."""
        return self.problem.y.shape[-1] % _CONSUMER_ROWS == 0 and self.halo + 2 * self._gap <= HALO_MULTIPLE

    @functools.cached_property
    def pitch(self) -> int:
        """Channels-first, rows start at aligned points where that adds few columns."""
        y, least = self.problem.y, self.problem.y.shape[-1] + self._gap
        if self._skips_gaps or not is_planar(y):
            return least
        aligned = round_up(least, Runs.of(y, least, 0).alignment)
        return aligned if aligned <= _MOST_ALIGNED_PITCH * least else round_up(least, 2)

    @property
    def summed_width(self) -> int:
        """Those of V's columns that the GEMM has rows for."""
        return self.problem.y.shape[-1] if self._skips_gaps else self.pitch

    @property
    def runs(self) -> Runs:
        return Runs.of(self.problem.y, self.summed_width, self.summed_width)

    @functools.cached_property
    def x_tiling(self) -> Tiling:
        *depth, height, width = self.tiling.axes
        planes = (AxisTiling(each.transform, each.input_size, each.input_size, 0, 1) for each in depth)
        columns = replace(width, output_size=self.pitch, dilation=1, pieces=1)
        return replace(self.tiling, axes=(*planes, height, columns))

    @property
    def segments(self) -> int:
        """Blocks run on from one sample into the next, unless they would then read its planes."""
        depth = self.tiling.three_axes[0]
        is_flat = (depth.pieces, depth.pad_before, depth.input_size) == (1, 0, depth.output_size)
        return 1 if is_flat else self.tiling.batch

    @property
    def plane_rows(self) -> int:
        return self.tiling.axes[-2].tiles * self.pitch

    @property
    def terms(self) -> int:
        """The channels of x, in whole stages."""
        return round_up(self.problem.x.shape[1], _CHANNEL_MULTIPLE)

    def shape(self, halves: int) -> StackShape:
        tiling = self.tiling
        planes = tiling.batch // self.segments * tiling.three_axes[0].output_size
        return StackShape(
            gemms=self.segments,
            rows=planes * tiling.axes[-2].tiles * self.summed_width,
            columns=self.problem.y.shape[1],
            taps=TRANSFORM.size * tiling.pieces,
            tap_terms=self.terms,
            halves=halves,
            stage_taps=self.problem.filter_shape[-1],
            halo=self.halo + 2 * (self.pitch - self.summed_width),  # three consumers may have two gaps
        )


class _Arguments(ctypes.Structure):
    _fields_ = padded_to_map_alignment(
        (
            ("left", EncodedMap),
            ("right", EncodedMap),
            ("destination", DestinationArguments),
            *((name, Divider) for name in ("column_blocks", "row_blocks", "width", "tile_rows", "planes")),
            ("phases", Divider),
            ("weights", ctypes.c_float * 2 * TRANSFORM.outputs),
            ("y_size", ctypes.c_int32 * 2),
            *((name, ctypes.c_int32) for name in ("depth_taps", "first_depth_shift", "depth_shift")),
            *((name, ctypes.c_int32) for name in ("width_shift", "segments", "terms", "columns")),
            *((name, ctypes.c_int32) for name in ("left_bytes", "skipped_rows")),
            *((name, ctypes.c_uint32) for name in ("rows", "tiles")),
        )
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class RowsWinograd(HopperConvolution):
    """`problem` is a forward convolution, `left` its V and `right` its U."""

    kind = "fused_winograd"

    tile: RowsTile

    @functools.cached_property
    def grid(self) -> RowGrid:
        return RowGrid(self.problem)

    @functools.cached_property
    def shape(self) -> StackShape:
        return self.grid.shape(2 if self.split_operands else 1)

    @property
    def destination(self) -> Destination:
        return replace(super().destination, factor=OUTPUT_GAIN)

    @property
    def flops(self) -> int:
        return super().flops * TRANSFORM.size // (TRANSFORM.outputs * TRANSFORM.taps)

    @property
    def runs(self) -> Runs:
        return self.grid.runs

    @property
    def blocks(self) -> int:
        return self.tile.blocks(self.shape.tiles(self.tile), self.processors)

    def seconds(self, units: int, device: Device) -> float:
        stored = cost.stored_bytes(self.destination, device)
        on_chip = cost.rows_seconds(self.shape, self.tile, self.problem.y.dtype.itemsize, stored, device)
        return cost.with_traffic(self, units, on_chip, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.hopper.reference import rows_winograd

        rows_winograd(self, memory)

    def cuda_launch(self, span: Span) -> Launch:
        grid, shape, tile, destination = self.grid, self.shape, self.tile, self.destination
        (depth, height, width), v, u = grid.tiling.three_axes, self.left.packed, self.right.packed
        segment_rows, row_length = v.spec.shape[2] // grid.segments, v.spec.shape[3]
        copied_rows = tile.block_rows + shape.halo
        maps = {
            "left": TensorMap(
                v,
                (TRANSFORM.size * grid.segments, segment_rows, row_length),
                (segment_rows * row_length, row_length),
                (1, copied_rows, tile.line_bytes // 2),
            ),
            "right": columns_map(u, TRANSFORM.size * shape.columns, u.spec.shape[3], tile, destination),
        }
        arguments = _Arguments(
            destination=destination.arguments,
            column_blocks=Divider.of(ceil_div(shape.columns, tile.block_columns)),
            row_blocks=Divider.of(ceil_div(shape.rows, tile.block_rows)),
            width=Divider.of(grid.summed_width),
            tile_rows=Divider.of(height.tiles),
            planes=Divider.of(depth.output_size),
            phases=Divider.of(height.dilation),
            weights=tuple(map(tuple, PAIR_WEIGHTS)),
            y_size=three_axes(self.problem.y.shape[2:], 1)[1:],
            depth_taps=depth.pieces,
            first_depth_shift=-depth.pad_before * grid.plane_rows,
            depth_shift=depth.dilation * grid.plane_rows,
            width_shift=width.dilation if shape.halo else 0,
            segments=grid.segments,
            terms=shape.tap_terms,
            columns=destination.columns,
            left_bytes=copied_rows * tile.line_bytes,
            skipped_rows=grid.pitch - grid.summed_width,
            rows=shape.rows,
            tiles=shape.tiles(tile),
        )
        constants = {
            **main_loop_constants(
                tile, shape.form, Gather.none(self.problem.rank), destination.exchange_bytes(tile)
            ),
            "NEAR_BITS": NEAR_BITS,
            "MIDDLE_BITS": MIDDLE_BITS,
        }
        return hopper_launch("winograd_rows", constants, arguments, maps, destination, tile, self.blocks)
