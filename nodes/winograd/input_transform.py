"""The input transform: tiles of x become V = Bᵀ x B. With other matrices, tiles of dy become D = G dy Gᵀ."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import POINTER_ALIGNMENT, Shape, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.fusion import Border, Ends, Prologue, is_same_view
from graphconv.nodes.launch.borders import border_constants
from graphconv.nodes.launch.fused import FUSED_CONSTANTS, FusedArguments, FusedLaunch
from graphconv.nodes.launch.geometry import three_axes
from graphconv.nodes.launch.launches import (
    INDEX_LIMIT,
    WARP,
    Constants,
    KernelLaunch,
    TensorStrides,
    channel_vec_size,
    kernel_launch,
)
from graphconv.nodes.winograd import cost
from graphconv.nodes.winograd.range_scan import MOST_PARTS
from graphconv.nodes.winograd.stage import (
    DomainLayout,
    Pieces,
    TileGrid,
    WinogradStage,
)
from graphconv.nodes.winograd.transposing_blocks import BLOCK_TILES, TransposingBlocks
from graphconv.numerics.winograd.tiling import Tiling

# Small blocks let more tiles overlap their loads and their arithmetic.
_BLOCK_THREADS, _FEWEST_BLOCKS = 128, 3
_NARROW_TILES = 2  # along the width


class _End(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("sample_stride", ctypes.c_int64), ("planes", ctypes.c_int64))

    @classmethod
    def of(cls, end: Buffer | None) -> "_End":
        return cls(None, end.spec.strides[0], end.spec.shape[2]) if end else cls()


class Counterpart(NamedTuple):
    """The scales of the V whose tiles these will be multiplied with, and summed over."""

    exponents: Buffer
    least: Buffer
    by_sample: bool  # V has other tiles, and a sample's exponents are all equal

    def steps(self, tiling: Tiling) -> tuple[int, int]:
        """So many of the own tiles share an exponent, and those lie so far apart."""
        if not self.by_sample:
            return 1, 1
        return tiling.tiles // tiling.batch, self.exponents.spec.size // tiling.batch


class _Counterpart(ctypes.Structure):
    _fields_ = (
        ("exponents", ctypes.c_void_p),
        ("least", ctypes.c_void_p),
        ("rows", ctypes.c_uint32),
        ("stride", ctypes.c_uint32),
    )


class InputArguments(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("v", ctypes.c_void_p),
        ("tile_exponents", ctypes.c_void_p),
        ("sample_peaks", ctypes.c_void_p),
        ("counterpart", _Counterpart),
        ("prologue", FusedArguments),
        ("doublings", ctypes.c_int32 * 3),
        ("border_before", ctypes.c_int32 * 3),
        ("inner_size", ctypes.c_int32 * 3),
        ("front", _End),
        ("back", _End),
        ("x_strides", TensorStrides),
        ("layout", DomainLayout),
        ("grid", TileGrid),
        ("pieces", Pieces),
        ("peaks_per_sample", ctypes.c_int32),
        ("peaks_stride", ctypes.c_int32),
        ("chunk_rows", ctypes.c_int32),
        ("samples", ctypes.c_int32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradInput(WinogradStage):
    """Units are tiles. A span fills V, and `tile_exponents` in a scaled domain, from row 0.

    A tile's scale comes from `sample_peaks` where that is given, and else from its own values, which
    will not do for a filter in pieces. A single row of peaks serves all samples. Each tile is
    then scaled down by as much as its `counterpart` is scaled beyond the least, which is not recorded.
    """

    kind = "input_transform"

    x: Buffer
    v: Buffer
    tile_exponents: Buffer | None
    sample_peaks: Buffer | None
    role: str = "input"  # or "gradient", where x is dy
    chunk_rows: int = 0  # a GPU's V lies in chunks of this many tiles, and zeros fill up the last
    counterpart: Counterpart | None = None
    prologue: Prologue = field(default_factory=Prologue)
    border: Border = field(default_factory=Border)  # the tiles cover it, and x lacks it
    ends: Ends = field(default_factory=Ends)
    most_cluster: int = 1  # blocks that may share a tile, to find its scale

    @property
    def absorbed(self) -> Sequence[str]:
        return (*self.prologue.names, *self.border.names)

    @property
    def columns(self) -> int:
        layout = self._layout()
        return int(layout.groups * layout.padded_channels)

    @property
    def vec_size(self) -> int:
        """The channels that a GPU thread takes, where it does not transpose."""
        return channel_vec_size(4 if self.tiling.positions <= 36 else 2, self._layout().channels, self.x.spec)

    @property
    def pieces(self) -> int:
        return self.tiling.pieces if self.role == "input" else 1

    @property
    def reads(self) -> tuple[Buffer, ...]:
        scales = self.counterpart[:2] if self.counterpart else ()
        return present(*self.ends.parts(self.x), self.sample_peaks, *scales, *self.prologue.fused.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.v, self.tile_exponents)

    @property
    def extent(self) -> int:
        return round_up(self.tiling.tiles, self.chunk_rows or 1)

    @property
    def flops(self) -> int:
        return self.tiling.transform_flops(self.role) * self.pieces * self.extent * self.x.spec.shape[1]

    @property
    def bytes_moved(self) -> int:
        written = self.v.spec.nbytes if self.chunk_rows else self.bytes_over_all_tiles(self.v)
        return self.x.spec.nbytes + written

    @property
    def transposes(self) -> bool:
        """On a GPU. Such a block sees few channels, so it takes a cluster of them to find a tile's scale."""
        sees_tiles = self.pieces == 1 and self.transposing_blocks.covering(self.columns) <= self.most_cluster
        return not self.x.spec.channels_last and (sees_tiles or not self._finds_scales)

    @property
    def transposing_blocks(self) -> TransposingBlocks:
        return TransposingBlocks(self.tiling.positions, self.x.spec.dtype.itemsize)

    @property
    def _finds_scales(self) -> bool:
        return self.domain.is_scaled and self.sample_peaks is None

    def seconds(self, units: int, device: Device) -> float:
        return cost.input_seconds(self, units, device)

    @property
    def preparation(self) -> tuple[Node, ...]:
        return (self,)

    def with_prologue(
        self, operand: Buffer, source: Buffer, prologue: Prologue, device: Device
    ) -> Node | str:
        x, own = self.x.spec, self.prologue
        dense = TensorSpec.activations(source.spec.shape, x.dtype, channels_last=True)
        whole = prologue.then(own)
        fused = whole.fused
        if not device.is_gpu:
            return "takes a prologue only on a GPU"
        if self.sample_peaks is not None or self.chunk_rows:
            return "needs a range scan of the values, which would no longer be stored"
        if not (is_same_view(operand, self.x) and x.channels_last and source.spec.channels_last):
            return "takes a prologue only on a channels-last tensor"
        strides = dense.strides if dense.lies_like(source.spec.strides) else source.spec.strides
        if (
            source.spec.dtype != x.dtype
            or strides[1] != 1
            or min(strides) < 1
            or source.offset % POINTER_ALIGNMENT
        ):
            return "needs an aligned source of the same type, with its channels side by side"
        if own.factors and prologue.factors:
            return "upsamples only once"
        if any(factor.bit_count() > 1 for factor in prologue.factors):
            return "upsamples only by powers of two"
        if fused.varies_within_images:
            return "takes only operands that are the same throughout a sample's channel"
        fused = replace(
            fused, operands=tuple(each.view(dense.shape, each.spec.strides) for each in fused.operands)
        )
        return fused.excess or replace(
            self,
            x=source.view(dense.shape, strides),
            prologue=replace(whole, fused=fused),
        )

    def with_border(self, operand: Buffer, source: Buffer, border: Border) -> Node | str:
        if self.role != "input" or self.chunk_rows or self.border or self.prologue != Prologue():
            return "reads a border only forward, and only one"
        return self._cannot_read(operand, source) or replace(self, x=source, border=border)

    def with_ends(self, operand: Buffer, ends: Ends) -> Node | str:
        if self.border or self.prologue != Prologue():
            return "reads its input in parts only as it is"
        for end in filter(None, ends):
            if refusal := self._cannot_read(operand, end):
                return refusal
            if end.spec.strides[3:] != self.x.spec.strides[3:] or (
                end.spec.shape[2] > 1 and end.spec.strides[2] != self.x.spec.strides[2]
            ):
                return "reads only parts whose planes lie as the rest do"
        return replace(self, ends=ends)

    def _cannot_read(self, operand: Buffer, source: Buffer) -> str | None:
        if not (is_same_view(operand, self.x) and self.x.spec.channels_last):
            return "reads only a channels-last input in another way"
        is_packed = channel_vec_size(self.vec_size, self.vec_size, source.spec) == self.vec_size
        is_aligned = is_packed and source.offset % POINTER_ALIGNMENT == 0
        if source.spec.dtype != operand.spec.dtype or not (is_aligned and source.spec.channels_last):
            return "needs an aligned source of the same type, with its channels side by side"
        return None

    def may_join(self, device: Device) -> bool:
        reads_x = self.prologue == Prologue() and not self.border and not any(self.ends)
        is_plain = self.sample_peaks is None and reads_x and not self.chunk_rows
        return is_plain and self.pieces == 1 and self.is_small_image(self.x, self.v, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.winograd.reference import input_transform

        input_transform(self, memory, span)

    def cuda_launch(self, span: Span) -> KernelLaunch:
        if self.transposes:
            return self._transposing_launch(span)
        vec_size, row_length = self.vec_size, self.columns
        thread_limit = _thread_limit(self.tiling.positions * vec_size)
        # With a few blocks to a multiprocessor, one loads while another stores.
        rounds = ceil_div(row_length, vec_size * (thread_limit // _FEWEST_BLOCKS // WARP * WARP))
        cluster = rounds if self._finds_scales else 1
        if cluster > self.most_cluster:
            rounds, cluster = ceil_div(row_length, vec_size * thread_limit), 1
        team = round_up(ceil_div(row_length, vec_size * rounds), WARP)
        constants = {"THREAD_LIMIT": thread_limit, "WHOLE_TILES": rounds == cluster, "CLUSTER": cluster}
        block = (team, max(1, _BLOCK_THREADS // team))
        return replace(
            self._launch("winograd_input", span, vec_size, constants, block, rounds), cluster=cluster
        )

    def _transposing_launch(self, span: Span) -> KernelLaunch:
        blocks, layout, step = self.transposing_blocks, self._layout(), self.x.spec.strides[1]
        column_blocks = blocks.covering(self.columns)
        cluster = column_blocks if self._finds_scales else 1
        has_whole_warps = (
            math.gcd(layout.channels, layout.padded_channels) % (blocks.columns // BLOCK_TILES) == 0
        )
        constants = {
            "THREAD_LIMIT": WARP * BLOCK_TILES,
            "RESIDENT_BLOCKS": blocks.resident,
            "CLUSTER": cluster,
            "NARROW": self.tiling.axes[-1].tiles <= _NARROW_TILES,
            "CHANNEL_STEP": step if has_whole_warps and abs(step) <= INDEX_LIMIT else 0,
        }
        block = WARP, BLOCK_TILES
        launch = self._launch(
            "winograd_input_transposing", span, blocks.vec_size, constants, block, column_blocks
        )
        return replace(launch, cluster=cluster)

    def _launch(
        self, name: str, span: Span, vec_size: int, own: Constants, block: tuple[int, int], column_blocks: int
    ) -> KernelLaunch:
        return kernel_launch(
            name,
            {**self.constants(vec_size), **own},
            self.arguments(span),
            self.pointers,
            blocks=ceil_div(span.length, block[1]) * column_blocks * self.pieces,
            block=block,
            declarations=f"{self.matrix_declarations(self.role)}\n{self.prologue_declaration(vec_size)}",
        )

    def constants(self, vec_size: int) -> Constants:
        return {
            **self.common_constants(self._layout(), self.pieces),
            "Source": self.x.spec.dtype,
            "Operand": self.domain.operand_dtype,
            "VEC_SIZE": vec_size,
            "SCANNED": self.sample_peaks is not None,
            "MOST_PEAKS": MOST_PARTS,
            "HAS_COUNTERPART": self.counterpart is not None,
            "CHUNKED": self.chunk_rows > 0,
            **FUSED_CONSTANTS,
            "HAS_PROLOGUE": self.prologue.changes_values,
            "UPSAMPLES": bool(self.prologue.factors),
            "HAS_ENDS": any(self.ends),
            **border_constants(self._border_widths, self.border.mode),
            "LOW_PART": 0 if self.role == "input" and not self.halves_once else 1,
        }

    def prologue_declaration(self, vec_size: int) -> str:
        return FusedLaunch(self.prologue.fused).declaration("PrologueExpression", vec_size)

    def arguments(self, span: Span) -> InputArguments:
        grid, widths = TileGrid.of(self.tiling, span, over_input=self.role == "input"), self._border_widths
        peak_rows, peaks_per_sample = self.sample_peaks.spec.shape if self.sample_peaks else (0, 0)
        other = self.counterpart
        return InputArguments(
            counterpart=_Counterpart(None, None, *other.steps(self.tiling)) if other else _Counterpart(),
            prologue=FusedLaunch(self.prologue.fused).arguments(),
            doublings=three_axes((factor.bit_length() - 1 for factor in self.prologue.factors), 0),
            border_before=three_axes((before for before, _ in self.border.amounts), 0),
            inner_size=tuple(size - width for size, width in zip(grid.size, widths, strict=True)),
            front=_End.of(self.ends.front),
            back=_End.of(self.ends.back),
            x_strides=TensorStrides.of(self.x.spec),
            layout=self._layout(),
            grid=grid,
            pieces=Pieces.of(self.tiling),
            peaks_per_sample=peaks_per_sample,
            peaks_stride=peaks_per_sample if peak_rows > 1 else 0,
            chunk_rows=self.chunk_rows,
            samples=self.tiling.batch,
        )

    @property
    def pointers(self) -> dict[str, Buffer | None]:
        return {
            "x": None if self.ends.cover(self.x) else self.x,
            "front.data": self.ends.front,
            "back.data": self.ends.back,
            "v": self.v,
            "tile_exponents": self.tile_exponents,
            "sample_peaks": self.sample_peaks,
            "counterpart.exponents": self.counterpart.exponents if self.counterpart else None,
            "counterpart.least": self.counterpart.least if self.counterpart else None,
            **FusedLaunch(self.prologue.fused).pointers("prologue"),
        }

    @property
    def _border_widths(self) -> Shape:
        return three_axes(self.border.widths(len(self.tiling.axes)), 0)

    def _layout(self) -> DomainLayout:
        channels = self.x.spec.shape[1] // self.v.spec.shape[1]
        if not self.chunk_rows:
            return DomainLayout.of(self.v, channels=channels, parts=self.parts, pieces=self.pieces)
        layout = DomainLayout.of(self.v, channels=channels, pieces=self.pieces)
        layout.part_stride = self.chunk_rows * layout.row_stride
        return layout


def _thread_limit(values_per_thread: int) -> int:
    """The largest block whose threads each still have registers for their values."""
    limits = ((40, 1024), (72, 640), (100, 512))
    return next((threads for values, threads in limits if values_per_thread <= values), 384)
