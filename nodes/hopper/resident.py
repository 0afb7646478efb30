"""Implicit GEMM on Hopper for thin layers, whose whole filter stays in shared memory."""

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Node, Span
from graphconv.nodes.fusion import FusedExpression
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import ResidentTile
from graphconv.nodes.hopper.launch import DestinationArguments, columns_map
from graphconv.nodes.hopper.patches import PatchConvolution
from graphconv.nodes.hopper.resident_grid import ResidentGrid
from graphconv.nodes.hopper.sectors import Runs, as_one_row
from graphconv.nodes.launch.fused import FusedArguments
from graphconv.nodes.launch.launches import Divider, Launch
from graphconv.nodes.launch.tensor_maps import EncodedMap, TensorMap, padded_to_map_alignment, planes_map


class _Arguments(ctypes.Structure):
    _fields_ = padded_to_map_alignment(
        (
            *((name, EncodedMap) for name in ("x", "front", "back", "w")),
            ("destination", DestinationArguments),
            ("prologue", FusedArguments),
            *(
                (name, Divider)
                for name in ("column_blocks", "width_tiles", "height_tiles", "strips", "patch_width")
            ),
            *((name, ctypes.c_int32 * 3) for name in ("x_size", "y_size", "padding")),
            *((name, ctypes.c_int32 * 2) for name in ("tile_size", "run_step", "part_step", "dilation")),
            *((name, ctypes.c_int32) for name in ("height_taps", "patch_lines", "strip_planes")),
            *((name, ctypes.c_int32) for name in ("front_planes", "back_planes", "terms", "columns")),
            ("tiles", ctypes.c_uint32),
        )
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidentGemm(PatchConvolution):
    tile: ResidentTile
    turns_patches: bool = False

    @functools.cached_property
    def grid(self) -> ResidentGrid:
        term_bytes, halves = self.left.packed.spec.dtype.itemsize, 2 if self.split_operands else 1
        return ResidentGrid(self.problem, self.tile, term_bytes, halves, self.processors, self.turns_patches)

    def arranged(self, values: Sequence[int], fill: int) -> Shape:
        return self.grid.arranged(values, fill)

    def map_grid(self, x: TensorSpec) -> Shape:
        return x.shape[0], *self.arranged(x.shape[2:], 1)

    def with_epilogue(self, result: Buffer, epilogue: FusedExpression) -> Node | str:
        if self.grid.joins_rows and not all(as_one_row(each.spec) for each in epilogue.point_operands):
            return "takes only operands whose rows lie end to end"
        return super().with_epilogue(result, epilogue)

    def cannot_read(self, operand: Buffer, source: Buffer) -> str | None:
        if self.turns_patches:
            return "reads a channels-first input only as it is"
        return super().cannot_read(operand, source)

    @property
    def runs(self) -> Runs:
        return self.grid.runs

    @property
    def blocks(self) -> int:
        return self.grid.blocks

    def seconds(self, units: int, device: Device) -> float:
        stored = cost.stored_bytes(self.destination, device)
        return cost.resident_seconds(
            self.grid, stored, self.bytes_moved, device, cost.prologue_steps(self.prologue)
        )

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.hopper.reference import resident_gemm

        resident_gemm(self, memory, span)

    def _patch_maps(self) -> dict[str, TensorMap]:
        grid, x = self.grid, self.left.packed
        terms = self.tile.line_bytes // grid.term_bytes
        if self.turns_patches:
            height, width = grid.landed
            return {"x": planes_map(x, self.arranged(x.spec.shape[2:], 1), (1, 1, height, terms, width))}
        return self.x_maps((1, 1, *grid.patch, terms))

    def cuda_launch(self, span: Span) -> Launch:
        problem, grid, tile, destination = self.problem, self.grid, self.tile, self.destination
        row_length = math.prod(grid.taps) * grid.halves * grid.terms
        maps = {
            **self._patch_maps(),
            "w": columns_map(self.right.packed, destination.columns, row_length, destination),
        }
        arguments = _Arguments(
            destination=self.destination_arguments,
            prologue=self.prologue_arguments,
            column_blocks=Divider.of(grid.column_blocks),
            width_tiles=Divider.of(grid.plane_tiles[1]),
            height_tiles=Divider.of(grid.plane_tiles[0]),
            strips=Divider.of(ceil_div(grid.y_size[0], grid.strip_planes)),
            patch_width=Divider.of(grid.patch[1]),
            x_size=self.arranged(problem.x.shape[2:], 1),
            y_size=grid.y_size,
            padding=self.arranged([before for before, _ in problem.padding], 0),
            tile_size=tile.size,
            run_step=tile.run_step,
            part_step=tile.part_step,
            dilation=self.arranged(problem.dilation, 1)[1:],
            height_taps=grid.taps[1],
            patch_lines=math.prod(grid.patch),
            strip_planes=grid.strip_planes,
            front_planes=self.ends.planes[0],
            back_planes=self.ends.planes[1],
            terms=grid.terms,
            columns=destination.columns,
            tiles=grid.strips,
        )
        constants = {
            "SPLIT": self.split_operands,
            "PRODUCT_COLUMNS": grid.product_columns,
            "PLANE_TAPS": grid.taps[0],
            "WIDTH_TAPS": grid.taps[2],
            "ROW_TILES": tile.row_tiles,
            "STAGES": grid.stages,
            "PATCH_BYTES": grid.patch_bytes,
            "SIDE_BY_SIDE": tile.is_side_by_side,
            "TURNS_PATCHES": self.turns_patches,
            **dict(zip(("PATCH_HEIGHT", "PATCH_WIDTH"), grid.patch, strict=True)),
            "PATCH_LEAD": grid.patch_lead,
            "LANDED_WIDTH": grid.landed[1],
        }
        return self.patch_launch("hopper_resident", constants, arguments, maps)
