"""The launch of hopper_gemm.cu, for any stack of GEMMs that can be told as convolutions."""

import ctypes
import math
from dataclasses import dataclass
from typing import NamedTuple

from graphconv.core.problems import Padding
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.hopper.config import GemmTile, StageForm
from graphconv.nodes.hopper.launch import Destination, DestinationArguments, columns_map, hopper_launch
from graphconv.nodes.hopper.phases import Phases, PhasesArguments
from graphconv.nodes.hopper.planar_rows import PlanesArguments
from graphconv.nodes.hopper.stream_k import Shares, SharesArguments
from graphconv.nodes.launch.geometry import dividers, three_axes
from graphconv.nodes.launch.launches import Constants, Divider, KernelLaunch
from graphconv.nodes.launch.tensor_maps import (
    LONGEST_STRIDE,
    WINDOW_BITS,
    EncodedMap,
    TensorMap,
    Windows,
    images_map,
    padded_to_map_alignment,
)


class _OperandSteps(ctypes.Structure):
    _fields_ = (("gemm_outer", ctypes.c_int32), ("gemm_term", ctypes.c_int32), ("low_term", ctypes.c_int32))


class _Arguments(ctypes.Structure):
    _fields_ = padded_to_map_alignment(
        (
            ("left", EncodedMap),
            ("right", EncodedMap),
            ("destination", DestinationArguments),
            ("planes", PlanesArguments),
            ("shares", SharesArguments),
            ("gemm_stride", ctypes.c_int64),
            ("left_steps", _OperandSteps),
            ("right_steps", _OperandSteps),
            ("points", Divider * 3),
            ("column_blocks", Divider),
            ("row_blocks", Divider),
            ("phases", PhasesArguments),
            ("taps", ctypes.c_int32 * 3),
            ("padding", ctypes.c_int32 * 3),
            ("dilation", ctypes.c_int32 * 3),
            ("stride", ctypes.c_int32 * 3),
            ("tap_pitch", ctypes.c_int32),
            ("gemm_channels", ctypes.c_int32),
            ("left_bytes", ctypes.c_int32),
            ("width", ctypes.c_int32),
            ("rows", ctypes.c_uint32),
            ("columns", ctypes.c_uint32),
            ("tiles", ctypes.c_uint32),
        )
    )


class Gather(NamedTuple):
    """The windows that the rows of the left operand are taken from, by spatial axis."""

    taps: Shape
    stride: Shape
    padding: Padding
    dilation: Shape
    overshoots: bool = False  # some taps read one point past their window
    has_halo: bool = False  # windows run on past a row's last result, and taps read their neighbours'

    @classmethod
    def none(cls, rank: int) -> "Gather":
        return cls((1,) * rank, (1,) * rank, ((0, 0),) * rank, (1,) * rank)

    @property
    def has_windows(self) -> bool:
        return self != self.none(len(self.taps))

    @property
    def axes(self) -> int:
        return len(self.taps) * self.has_windows

    def grid(self, images: TensorSpec) -> Shape:
        """How their map counts the points."""
        points = (images.shape[0], *images.shape[2:])
        return points if self.has_windows else (math.prod(points),)

    @property
    def reaches(self) -> Shape:
        return tuple((taps - 1) * step for taps, step in zip(self.taps, self.dilation, strict=True))

    @property
    def halo(self) -> int:
        """The windows that this adds to each row."""
        return self.reaches[-1] // self.stride[-1] + self.overshoots if self.has_halo else 0

    @property
    def copies(self) -> int:
        """Of the rows, for all the taps along the width. With a halo, taps a stride apart share one."""
        return self.stride[-1] if self.has_halo else self.taps[-1]

    @property
    def windows(self) -> Windows:
        upper = [after - reach for (_, after), reach in zip(self.padding, self.reaches, strict=True)]
        upper[-1] += self.halo * self.stride[-1]
        return Windows(tuple(-before for before, _ in self.padding), tuple(upper), self.stride)

    @property
    def fields(self) -> dict[str, Shape]:
        """As the kernels' arguments hold them."""
        return {
            "padding": three_axes((before for before, _ in self.padding), 0),
            "dilation": three_axes(self.dilation, 1),
            "stride": three_axes(self.stride, 1),
        }

    @property
    def suits_copy_engine(self) -> bool:
        bound, windows = 1 << WINDOW_BITS[len(self.taps)] - 1, self.windows
        farthest = max(
            *map(abs, windows.lower + windows.upper),
            *((reach + self.overshoots) // 2 for reach in self.reaches),
        )
        return max(self.stride) <= LONGEST_STRIDE and farthest < bound


def points_map(images: Buffer, points: int, tile: GemmTile, gather: Gather) -> TensorMap:
    """A line's worth of channels at a run of points, or of windows, of a channels-last tensor."""
    box = (points, tile.line_bytes // images.spec.dtype.itemsize)
    return images_map(images, gather.grid(images.spec), box, gather.windows if gather.has_windows else None)


def main_loop_constants(
    tile: GemmTile, form: StageForm, gather: Gather, exchange_bytes: int = 0
) -> Constants:
    return {
        "RANK": len(gather.taps),
        "GATHERS": gather.has_windows,
        "SPLIT": form.halves == 2,
        "BLOCK_ROWS": tile.block_rows,
        "HALO_ROWS": form.halo_rows,
        "STAGE_TAPS": form.taps,
        "COPIED_POINTS": 0,
        "STAGES": tile.stages(form, exchange_bytes),
    }


class StackShape(NamedTuple):
    gemms: int
    rows: int
    columns: int
    taps: int
    tap_terms: int
    halves: int
    term_bytes: int = 2
    phases: int = 1  # which share out the taps; each has all the rows and columns
    stage_taps: float = 1  # that a stage holds on average
    halo: int = 0
    gathered_axes: int = 0  # along which the copy engine takes windows
    copied_points: int = 0  # at once, where threads copy the rows from a channels-first tensor

    @property
    def form(self) -> StageForm:
        return StageForm(self.halves, math.ceil(self.stage_taps), self.halo)

    @property
    def tap_bytes(self) -> int:
        return self.tap_terms * self.term_bytes

    @property
    def results(self) -> int:
        return self.gemms * self.phases * self.rows * self.columns

    def cuts(self, tile: GemmTile) -> tuple[int, int]:
        """The tiles of whole clusters, along a GEMM's rows and along its columns."""
        side_by_side, stacked = tile.sharers
        return (
            ceil_div(self.rows, tile.block_rows * stacked),
            ceil_div(self.columns, tile.block_columns * side_by_side),
        )

    def tiles(self, tile: GemmTile) -> int:
        return self.gemms * self.phases * math.prod(self.cuts(tile))

    def tap_stages(self, tile: GemmTile) -> int:
        return ceil_div(self.tap_bytes, tile.line_bytes)

    def stage_count(self, tile: GemmTile) -> int:
        """Of a tile, or of one tile in each phase. A stage with a halo counts once for each of its taps."""
        return self.taps * self.tap_stages(tile)

    def shares(self, tile: GemmTile, processors: int) -> Shares:
        return Shares.of(tile, self.tiles(tile), self.tap_stages(tile), processors)


@dataclass(frozen=True)
class GemmStack:
    """`left` is (samples, channels, space...), and `right` is dense (columns, terms).

    As groups, the GEMMs share out the channels of `left` and of the result. With a `gemm_stride` they
    share out the samples of `left` instead, and their results lie that far apart. Low halves follow the high
    ones: tap by tap in groups, and else after all the taps.
    """

    shape: StackShape
    left: Buffer
    right: Buffer
    gather: Gather
    destination: Destination
    gemm_stride: int = 0
    phases: Phases | None = None
    scratch: Buffer | None = None  # for stream-K

    def launch(self, tile: GemmTile, processors: int) -> KernelLaunch:
        shape, gather = self.shape, self.gather
        pitch = shape.halves * shape.tap_terms
        shares, copied_rows = shape.shares(tile, processors), tile.copied_rows(gather.halo)
        right = columns_map(self.right, shape.gemms * shape.columns, shape.taps * pitch, self.destination)
        maps, pointers = {"right": right}, shares.pointers(self.scratch) if self.scratch else {}
        if shape.copied_points:
            pointers["planes.x"] = self.left
        else:
            maps["left"] = points_map(self.left, copied_rows, tile, gather)
        left_steps = (maps["left"].shape[0] // shape.gemms, 0) if self.gemm_stride else (0, pitch)
        tap_pitch, low_term = (
            (shape.tap_terms, shape.taps * shape.tap_terms) if self.gemm_stride else (pitch, shape.tap_terms)
        )
        row_blocks, column_blocks = shape.cuts(tile)
        space = self.destination.writer.result.spec.shape[2:]
        *outer, width = self.phases.points if self.phases else space
        arguments = _Arguments(
            destination=self.destination.arguments,
            planes=PlanesArguments.of(self.left.spec) if shape.copied_points else PlanesArguments(),
            shares=shares.arguments,
            gemm_stride=self.gemm_stride,
            left_steps=(*left_steps, shape.tap_terms),
            right_steps=(shape.columns, 0, low_term),
            points=dividers((*outer, width + gather.halo)),
            column_blocks=Divider.of(shape.phases * column_blocks),
            row_blocks=Divider.of(row_blocks),
            taps=three_axes(gather.taps, 1),
            **gather.fields,
            tap_pitch=tap_pitch,
            gemm_channels=0 if self.gemm_stride else shape.columns,
            left_bytes=copied_rows * tile.line_bytes,
            width=space[-1],
            rows=shape.rows,
            columns=shape.columns,
            tiles=shape.tiles(tile),
        )
        if phases := self.phases:
            arguments.phases = phases.arguments(column_blocks * tile.block_columns)
            arguments.taps = three_axes((axis.filter_size for axis in phases.axes), 1)
            arguments.dilation = three_axes((-step for step in gather.dilation), 1)
        constants = {
            **main_loop_constants(tile, shape.form, gather, self.destination.exchange_bytes),
            "PHASED": phases is not None,
            "HALO_STRIDE": gather.stride[-1] if gather.has_halo else 1,
            "STREAM_K": self.scratch is not None,
            "COPIED_POINTS": shape.copied_points,
        }
        return hopper_launch(
            "hopper_gemm", constants, arguments, maps, self.destination, shares.blocks, pointers=pointers
        )
