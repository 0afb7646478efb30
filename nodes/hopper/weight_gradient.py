"""The weight gradient as implicit GEMM on Hopper. See cuda_kernels/hopper/hopper_gemm_weights.cu."""

import ctypes
import math
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.gemm.implicit_gemm import ImplicitGemmNode
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import MOST_STAGE_TERMS, GemmTile
from graphconv.nodes.hopper.gemm import Gather, StackShape, main_loop_constants, points_map
from graphconv.nodes.hopper.implicit_gemm import gather_of
from graphconv.nodes.hopper.launch import Destination, DestinationArguments, hopper_launch
from graphconv.nodes.launch.geometry import dividers
from graphconv.nodes.launch.launches import Divider, Launch
from graphconv.nodes.launch.tensor_maps import EncodedMap, padded_to_map_alignment

# The channels, and the points, that one copy takes.
PANEL = MOST_STAGE_TERMS


class _Arguments(ctypes.Structure):
    _fields_ = padded_to_map_alignment(
        (
            ("left", EncodedMap),
            ("right", EncodedMap),
            ("destination", DestinationArguments),
            ("split_stride", ctypes.c_int64),
            ("points", Divider * 3),
            ("taps", Divider * 3),
            ("tap_panels", Divider),
            ("groups", Divider),
            ("column_blocks", Divider),
            ("row_blocks", Divider),
            ("padding", ctypes.c_int32 * 3),
            ("dilation", ctypes.c_int32 * 3),
            ("stride", ctypes.c_int32 * 3),
            ("row_pitch", ctypes.c_int32),
            ("stages_per_split", ctypes.c_int32),
            ("stages", ctypes.c_int32),
            ("rows", ctypes.c_uint32),
            ("columns", ctypes.c_uint32),
            ("tiles", ctypes.c_uint32),
        )
    )


def all_stages(problem: ConvProblem) -> int:
    return ceil_div(problem.y.size // problem.y.shape[1], PANEL)


def useful_splits(problem: ConvProblem, splits: int) -> int:
    """At most that many, each with something to sum."""
    return ceil_div(all_stages(problem), ceil_div(all_stages(problem), splits))


def weights_shape(problem: ConvProblem, splits: int, halves: int) -> StackShape:
    terms = ceil_div(all_stages(problem), splits) * PANEL
    columns = math.prod(problem.w.shape[1:])
    return StackShape(
        problem.groups * splits,
        problem.group_out_channels,
        columns,
        1,
        terms,
        halves,
        gathered_axes=gather_of(problem).axes,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class HopperWeightGradient(ImplicitGemmNode):
    """`left` is dy and `right` x. The writer's result is dense and channels-last."""

    tile: GemmTile
    processors: int

    @property
    def shape(self) -> StackShape:
        return weights_shape(self.problem, self.writer.splits, 2 if self.split_operands else 1)

    def seconds(self, units: int, device: Device) -> float:
        on_chip = cost.weights_seconds(self.shape, self.tile, self.writer.result.spec.dtype.itemsize, device)
        return cost.with_traffic(self, units, on_chip, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.hopper.reference import weight_gradient

        weight_gradient(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        problem, shape, tile, gather = self.problem, self.shape, self.tile, gather_of(self.problem)
        matrix = self.writer.result.view((1, shape.columns, problem.w.shape[0]), (0, 1, shape.columns))
        destination = Destination(
            replace(self.writer, result=matrix),
            shape.columns,
            tile,
            self.left.exponents,
            self.right.exponents,
            terms_apart=True,
        )
        arguments = _Arguments(
            destination=destination.arguments,
            split_stride=problem.w.size,
            points=dividers(problem.y.shape[2:]),
            taps=dividers(gather.taps),
            tap_panels=Divider.of(problem.group_in_channels // PANEL),
            groups=Divider.of(problem.groups),
            column_blocks=Divider.of(ceil_div(shape.columns, tile.block_columns)),
            row_blocks=Divider.of(ceil_div(shape.rows, tile.block_rows)),
            **gather.fields,
            row_pitch=self.left.packed.spec.shape[1] // problem.groups // shape.halves,
            stages_per_split=shape.stage_count(tile),
            stages=all_stages(problem),
            rows=shape.rows,
            columns=shape.columns,
            tiles=shape.tiles(tile),
        )
        maps = {
            "left": points_map(self.left.packed, PANEL, tile, Gather.none(problem.rank)),
            "right": points_map(self.right.packed, PANEL, tile, gather),
        }
        constants = main_loop_constants(tile, shape.form, gather)
        return hopper_launch(
            "hopper_gemm_weights",
            constants,
            arguments,
            maps,
            destination,
            tile.blocks(arguments.tiles, self.processors),
        )
