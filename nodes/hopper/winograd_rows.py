"""Winograd down an image's rows, with the output transform inside the GEMM. M never reaches memory."""

import ctypes
import functools
import math
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import RowsTile
from graphconv.nodes.hopper.convolution import HopperConvolution
from graphconv.nodes.hopper.gemm import Gather, StackShape, main_loop_constants
from graphconv.nodes.hopper.launch import DestinationArguments, columns_map, hopper_launch
from graphconv.nodes.hopper.row_grid import RowGrid
from graphconv.nodes.hopper.sectors import Runs
from graphconv.nodes.launch.launches import Divider, Launch
from graphconv.nodes.launch.tensor_maps import EncodedMap, TensorMap, padded_to_map_alignment
from graphconv.nodes.winograd.matrix_source import declare_mixing
from graphconv.numerics.winograd.matrices import Transform


class _Arguments(ctypes.Structure):
    _fields_ = padded_to_map_alignment(
        (
            ("left", EncodedMap),
            ("right", EncodedMap),
            ("destination", DestinationArguments),
            *((name, Divider) for name in ("column_blocks", "row_blocks", "width", "tile_rows", "planes")),
            ("phases", Divider),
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
    transform: Transform

    @functools.cached_property
    def grid(self) -> RowGrid:
        return RowGrid(self.problem, self.transform)

    @functools.cached_property
    def shape(self) -> StackShape:
        return self.grid.shape(2 if self.split_operands else 1)

    @property
    def flops(self) -> int:
        return (
            super().flops * self.shape.taps // (self.transform.outputs * math.prod(self.problem.filter_shape))
        )

    @property
    def runs(self) -> Runs:
        return self.grid.runs

    @property
    def blocks(self) -> int:
        return self.tile.blocks(self.shape.tiles(self.tile), self.processors)

    def seconds(self, units: int, device: Device) -> float:
        stored = cost.stored_bytes(self.destination, device)
        on_chip = cost.rows_seconds(self.grid, self.shape, self.tile, stored, device)
        return cost.with_traffic(self, units, on_chip, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.hopper.reference import rows_winograd

        rows_winograd(self, memory)

    def cuda_launch(self, span: Span) -> Launch:
        grid, shape, tile, destination = self.grid, self.shape, self.tile, self.destination
        (depth, height, width), v, u = grid.tiling.upright_axes, self.left.packed, self.right.packed
        segment_rows, row_length = v.spec.shape[2] // grid.segments, v.spec.shape[3]
        copied_rows, (row_blocks, column_blocks) = tile.copied_rows(shape.halo), shape.cuts(tile)
        maps = {
            "left": TensorMap(
                v,
                (self.transform.size * grid.segments, segment_rows, row_length),
                (segment_rows * row_length, row_length),
                (1, copied_rows, tile.line_bytes // 2),
            ),
            "right": columns_map(u, self.transform.size * shape.columns, u.spec.shape[3], destination),
        }
        arguments = _Arguments(
            destination=destination.arguments,
            column_blocks=Divider.of(column_blocks),
            row_blocks=Divider.of(row_blocks),
            width=Divider.of(grid.summed_width),
            tile_rows=Divider.of(grid.tile_rows),
            planes=Divider.of(depth.output_size),
            phases=Divider.of(height.dilation),
            y_size=(height.output_size, width.output_size),
            depth_taps=depth.pieces,
            first_depth_shift=-depth.pad_before * grid.plane_rows,
            depth_shift=depth.dilation * grid.plane_rows,
            width_shift=self.problem.dilation[-1] if shape.halo else 0,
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
                tile, shape.form, Gather.none(self.problem.rank), destination.exchange_bytes
            ),
            "OUTPUTS": self.transform.outputs,
            "POSITIONS": self.transform.size,
        }
        mixing = declare_mixing(self.transform)
        return hopper_launch("winograd_rows", constants, arguments, maps, destination, self.blocks, mixing)
