"""The weight gradient of thin layers on Hopper. See cuda_kernels/hopper/hopper_patch_weights.cu."""

import ctypes
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.gemm.cost import scattering_seconds
from graphconv.nodes.gemm.implicit_gemm import ImplicitGemmNode
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import RUN_POINTS, SWIZZLE_PERIOD, GradientTile
from graphconv.nodes.hopper.launch import Destination, DestinationArguments, hopper_launch
from graphconv.nodes.hopper.resident_grid import arranged, patch_of
from graphconv.nodes.launch.launches import Divider, Launch
from graphconv.nodes.launch.tensor_maps import LONGEST_BOX, EncodedMap, images_map, padded_to_map_alignment


@dataclass(frozen=True)
class GradientGrid:
    """How the kernel cuts a problem into jobs, and their sums into tiles."""

    problem: ConvProblem
    tile: GradientTile

    def arranged(self, values: Iterable[int], fill: int) -> Shape:
        return arranged(values, fill, rolls_rows=self.problem.rank == 2)

    def map_grid(self, tensor: TensorSpec) -> Shape:
        return tensor.shape[0], *self.arranged(tensor.shape[2:], 1)

    @functools.cached_property
    def taps(self) -> Shape:
        return self.arranged(self.problem.filter_shape, 1)

    @functools.cached_property
    def x_box(self) -> Shape:
        size = self.tile.size
        return size[0], *patch_of(size[1:], self.taps[1:], self.arranged(self.problem.dilation, 1)[1:])

    @property
    def dy_box(self) -> Shape:
        return self.tile.block_depth + self.taps[0] - 1, *self.tile.size[1:]

    @property
    def box_bytes(self) -> list[int]:
        return [math.prod(box) * self.tile.line_bytes for box in (self.x_box, self.dy_box)]

    @property
    def stage_bytes(self) -> int:
        return sum(round_up(size, SWIZZLE_PERIOD) for size in self.box_bytes)

    @property
    def product_columns(self) -> int:
        return self.taps[0] * self.tile.block_columns

    @property
    def row_blocks(self) -> int:
        return ceil_div(math.prod(self.taps[1:]) * self.tile.block_columns, 64)

    @property
    def channel_blocks(self) -> list[int]:
        """Of the filters, and of x's channels. With groups, a job has the filters of its channels."""
        sizes = 1 if self.group_size else self.problem.w.shape[0], self.problem.x.shape[1]
        return [ceil_div(size, self.tile.block_columns) for size in sizes]

    @property
    def group_size(self) -> int:
        """0 for a single group."""
        return self.problem.group_in_channels if self.problem.groups > 1 else 0

    @functools.cached_property
    def sample_tiles(self) -> Shape:
        x, y = (self.map_grid(tensor) for tensor in (self.problem.x, self.problem.y))
        return tuple(map(ceil_div, (x[1], *y[2:]), self.tile.size))

    @property
    def summed_tiles(self) -> int:
        return self.problem.x.shape[0] * math.prod(self.sample_tiles)

    @property
    def is_valid(self) -> bool:
        return (
            (self.taps[0] == 1 or self.arranged(self.problem.dilation, 1)[0] == 1)
            and (not self.group_size or self._holds_whole_groups)
            and max(*self.x_box, *self.dy_box) <= LONGEST_BOX
            and self.tile.is_valid(self.stage_bytes, self.row_blocks, self.product_columns)
        )

    @property
    def _holds_whole_groups(self) -> bool:
        return (
            self.problem.group_out_channels == self.group_size
            and self.tile.block_columns % self.group_size == 0
        )


class _Arguments(ctypes.Structure):
    _fields_ = padded_to_map_alignment(
        (
            ("x", EncodedMap),
            ("dy", EncodedMap),
            ("destination", DestinationArguments),
            ("split_stride", ctypes.c_int64),
            *((name, Divider) for name in ("channel_blocks", "filter_blocks")),
            *((name, Divider) for name in ("width_tiles", "height_tiles", "depth_tiles", "width_taps")),
            *((name, ctypes.c_int32 * 3) for name in ("tile_size", "padding")),
            ("dilation", ctypes.c_int32 * 2),
            *((name, ctypes.c_int32) for name in ("patch_width", "patch_lines", "run_lines", "copied_bytes")),
            *((name, ctypes.c_int32) for name in ("channels", "filters", "splits", "summed_tiles")),
            ("tiles", ctypes.c_uint32),
        )
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchWeightGradient(ImplicitGemmNode):
    """`left` is dy and `right` x."""

    tile: GradientTile
    processors: int

    @property
    def grid(self) -> GradientGrid:
        return GradientGrid(self.problem, self.tile)

    def seconds(self, units: int, device: Device) -> float:
        on_chip = cost.patch_gradient_seconds(self.grid, self.writer.splits, device)
        on_chip += scattering_seconds(self.writer.result.spec, math.prod(self.grid.channel_blocks), device)
        return cost.with_traffic(self, units, on_chip, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.hopper.reference import patch_gradient

        patch_gradient(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        problem, grid, tile = self.problem, self.grid, self.tile
        destination = Destination(
            self.writer, 1, tile, self.left.exponents, self.right.exponents, terms_apart=True
        )
        filter_blocks, channel_blocks = grid.channel_blocks
        arguments = _Arguments(
            destination=destination.arguments,
            split_stride=problem.w.size,
            channel_blocks=Divider.of(channel_blocks),
            filter_blocks=Divider.of(filter_blocks),
            width_tiles=Divider.of(grid.sample_tiles[2]),
            height_tiles=Divider.of(grid.sample_tiles[1]),
            depth_tiles=Divider.of(grid.sample_tiles[0]),
            width_taps=Divider.of(grid.taps[2]),
            tile_size=tile.size,
            padding=grid.arranged((before for before, _ in problem.padding), 0),
            dilation=grid.arranged(problem.dilation, 1)[1:],
            patch_width=grid.x_box[2],
            patch_lines=math.prod(grid.x_box[1:]),
            run_lines=RUN_POINTS if tile.block_height == 1 else grid.x_box[2],
            copied_bytes=sum(grid.box_bytes),
            channels=problem.x.shape[1],
            filters=problem.w.shape[0],
            splits=self.writer.splits,
            summed_tiles=grid.summed_tiles,
            tiles=filter_blocks * channel_blocks * self.writer.splits,
        )
        arguments.destination.strides.space = grid.arranged(self.writer.result.spec.strides[2:], 0)
        maps = {
            name: images_map(tensor, grid.map_grid(tensor.spec), (1, *box, tile.block_columns))
            for name, tensor, box in (
                ("x", self.right.packed, grid.x_box),
                ("dy", self.left.packed, grid.dy_box),
            )
        }
        constants = {
            "RANK": 3,
            "GROUP_SIZE": grid.group_size,
            "PRODUCT_COLUMNS": grid.product_columns,
            "TAPS_IN_PLANE": math.prod(grid.taps[1:]),
            "PLANE_POINTS": math.prod(tile.size[1:]),
            "X_BYTES": round_up(grid.box_bytes[0], SWIZZLE_PERIOD),
            "STAGE_BYTES": grid.stage_bytes,
            "STAGES": tile.stages(grid.stage_bytes),
        }
        blocks = tile.blocks(arguments.tiles, self.processors)
        return hopper_launch("hopper_patch_weights", constants, arguments, maps, destination, blocks)
