"""Winograd along one axis with both transforms inside the GEMM, on Hopper. V and M never reach memory."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Node, Span
from graphconv.nodes.fusion import Ends
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import FusedTile
from graphconv.nodes.hopper.fused_grid import (
    TAPS,
    TILE_INPUTS,
    TILE_OUTPUTS,
    FusedGrid,
    cluster_tiles,
    tall_image,
    upright,
)
from graphconv.nodes.hopper.launch import DestinationArguments, columns_map
from graphconv.nodes.hopper.patches import PatchConvolution
from graphconv.nodes.hopper.sectors import Runs
from graphconv.nodes.launch.fused import FusedArguments
from graphconv.nodes.launch.launches import Divider, Launch
from graphconv.nodes.launch.tensor_maps import (
    EncodedMap,
    padded_to_map_alignment,
)

# A byte for each quad of a block's consumers.
_OVERFLOW_BYTES_PER_BLOCK = 64
_MOST_MORE_BLOCKS = 1.05


def overflows_spec(problem: ConvProblem, grid: FusedGrid, tile: FusedTile) -> TensorSpec:
    blocks = cluster_tiles(problem, grid, tile) * tile.cluster
    return TensorSpec.dense((blocks * _OVERFLOW_BYTES_PER_BLOCK,), DType.UINT8)


class _Arguments(ctypes.Structure):
    _fields_ = padded_to_map_alignment(
        (
            ("x", EncodedMap),
            ("front", EncodedMap),
            ("back", EncodedMap),
            ("u", EncodedMap),
            ("destination", DestinationArguments),
            ("prologue", FusedArguments),
            ("overflows", ctypes.c_void_p),
            ("column_blocks", Divider),
            ("groups", Divider),
            ("width_blocks", Divider),
            ("segment_blocks", Divider),
            ("block_width", Divider),
            ("tile_rows", Divider),
            ("planes", Divider),
            ("interleaved_segments", Divider),
            ("patch_width", Divider),
            ("x_size", ctypes.c_int32 * 3),
            ("y_size", ctypes.c_int32 * 2),
            ("padding", ctypes.c_int32 * 3),
            ("taps", ctypes.c_int32 * 2),
            ("dilation", ctypes.c_int32 * 2),
            ("tap_pitch", ctypes.c_int32 * 2),
            ("block_tiles", ctypes.c_int32),
            ("patch_lines", ctypes.c_int32),
            ("segment_rows", ctypes.c_int32),
            ("segments", ctypes.c_int32),
            ("front_planes", ctypes.c_int32),
            ("back_planes", ctypes.c_int32),
            ("group_terms", ctypes.c_int32),
            ("columns", ctypes.c_int32),
            ("padded_columns", ctypes.c_int32),
            ("tiles", ctypes.c_uint32),
        )
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedWinograd(PatchConvolution):
    """`problem` is a forward convolution, `right` its U, and `scratch` the record of rows that overflowed."""

    kind = "fused_winograd"

    grid: FusedGrid
    tile: FusedTile
    scratch: Buffer

    def arranged(self, values: Sequence[int], fill: int) -> Shape:
        return upright(values, fill)

    def map_grid(self, x: TensorSpec) -> Shape:
        return tall_image(x)

    def fitted(self) -> Self | str:
        by_sample = (
            any(each.spec.strides[0] for each in self.prologue.operands) and self.problem.x.shape[0] > 1
        )
        by_planes = by_sample or upright(self.border.widths(self.problem.rank), 0)[0] > 0
        grid = FusedGrid.of(self.problem, self.tile.block_width, by_planes=by_planes)
        if grid is None or grid.blocks > _MOST_MORE_BLOCKS * self.grid.blocks + self.processors // 2:
            return "would need more blocks, to keep each to one image"
        scratch = replace(self.scratch, spec=overflows_spec(self.problem, grid, self.tile))
        return replace(self, grid=grid, scratch=scratch)

    def with_ends(self, operand: Buffer, ends: Ends) -> Node | str:
        if not self.grid.keeps_to_planes:
            return "reads its input in parts only where the planes are large"
        return super().with_ends(operand, ends)

    @property
    def flops(self) -> int:
        return self.problem.direct_flops * TILE_INPUTS // (TILE_OUTPUTS * TAPS)

    @property
    def runs(self) -> Runs:
        return self.grid.runs(self.problem.y)

    @property
    def blocks(self) -> int:
        return self.tile.blocks(cluster_tiles(self.problem, self.grid, self.tile), self.processors)

    def seconds(self, units: int, device: Device) -> float:
        stored = cost.stored_bytes(self.destination, device)
        on_chip = cost.fused_seconds(
            self.problem, self.grid, self.tile, stored, device, cost.prologue_steps(self.prologue)
        )
        return cost.with_traffic(self, units, on_chip, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.hopper.reference import fused_winograd

        fused_winograd(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        problem, grid, tile, destination = self.problem, self.grid, self.tile, self.destination
        x_size, y_size = upright(problem.x.shape[2:], 1), upright(problem.y.shape[2:], 1)
        taps, dilation = upright(problem.filter_shape, 1)[::2], upright(problem.dilation, 1)[::2]
        *matrices, padded_columns, row_length = self.right.packed.spec.shape
        group_terms = self.left.packed.spec.shape[1] // problem.groups
        maps = {
            **self.x_maps((grid.patch_height, grid.patch_width, tile.stage_terms)),
            "u": columns_map(
                self.right.packed,
                math.prod(matrices) * padded_columns,
                row_length,
                destination,
            ),
        }
        arguments = _Arguments(
            destination=self.destination_arguments,
            prologue=self.prologue_arguments,
            column_blocks=Divider.of(ceil_div(destination.columns, tile.block_columns)),
            groups=Divider.of(problem.groups),
            width_blocks=Divider.of(grid.width_blocks),
            segment_blocks=Divider.of(grid.segment_blocks),
            block_width=Divider.of(grid.width),
            tile_rows=Divider.of(grid.tile_rows),
            planes=Divider.of(y_size[0]),
            interleaved_segments=Divider.of(y_size[0] if grid.keeps_to_planes else 1),
            x_size=x_size,
            y_size=y_size[1:],
            padding=upright((before for before, _ in problem.padding), 0),
            taps=taps,
            dilation=dilation,
            tap_pitch=(group_terms, taps[0] * group_terms),
            block_tiles=grid.block_tiles,
            patch_width=Divider.of(grid.patch_width),
            patch_lines=grid.patch_lines,
            segment_rows=grid.segment_rows,
            segments=grid.segments,
            front_planes=self.ends.planes[0],
            back_planes=self.ends.planes[1],
            group_terms=group_terms,
            columns=destination.columns,
            padded_columns=padded_columns,
            tiles=cluster_tiles(problem, grid, tile),
        )
        constants = {
            "PASSES": tile.passes,
            "STAGES": tile.stages(destination.exchange_bytes),
            "PATCHES": tile.patches,
            "PATCH_BYTES": tile.patch_bytes,
        }
        return self.patch_launch("winograd_fused", constants, arguments, maps, overflows=self.scratch)
