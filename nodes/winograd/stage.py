"""What the Winograd transforms share: their buffers' layout and their kernels' common arguments.

With P positions in a tile, G groups, and C and K channels in a group (padded with zeros):

    V  (P, G, tiles, parts·pieces·C)      U  (P, G, K, parts·pieces·C)      M  (P, G, tiles, K)

A weight gradient sums over chunks of tiles, and transforms dy into D:

    V  (P, G, chunks·parts·tiles, pieces·C)      D  (the same, K)      M  (P, G·chunks, K, pieces·C)

The last axis is contiguous; the other strides are the buffer's own.
"""

import ctypes
import math
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.nodes.base import Buffer, Node, Span
from graphconv.nodes.launch.launches import RANGE_CONSTANTS, WARP, Constants
from graphconv.nodes.winograd.matrix_source import declare_matrix
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.tiling import Tiling

_STATIC_SHARED_BYTES = 48 << 10
# An image of at most this many points can pass from one layer to the next in shared memory.
MOST_SMALL_IMAGE_POINTS = 256
MOST_CLUSTER = 8  # the largest that CUDA promises


class DomainLayout(ctypes.Structure):
    _fields_ = (
        ("position_stride", ctypes.c_int64),
        ("group_stride", ctypes.c_int64),
        ("row_stride", ctypes.c_int64),
        ("part_stride", ctypes.c_int64),
        ("groups", ctypes.c_int32),
        ("channels", ctypes.c_int32),
        ("padded_channels", ctypes.c_int32),
    )

    @classmethod
    def of(cls, buffer: Buffer, *, channels: int, parts: int = 1, pieces: int = 1) -> "DomainLayout":
        """`parts` are those that lie side by side in a row."""
        _, groups, _, row_length = buffer.spec.shape
        part_length = row_length // parts
        return cls(*buffer.spec.strides[:3], part_length, groups, channels, part_length // pieces)


class Pieces(ctypes.Structure):
    _fields_ = (
        ("counts", ctypes.c_int32 * 3),
        ("steps", ctypes.c_int32 * 3),
        ("filter_size", ctypes.c_int32 * 3),
    )

    @classmethod
    def of(cls, tiling: Tiling) -> "Pieces":
        axes = tiling.three_axes
        return cls(
            tuple(axis.pieces for axis in axes), tiling.piece_steps, tuple(axis.filter_size for axis in axes)
        )


class TileGrid(ctypes.Structure):
    _fields_ = (
        ("first_tile", ctypes.c_int32),
        ("tile_count", ctypes.c_int32),
        ("tiles", ctypes.c_int32 * 3),
        ("dilation", ctypes.c_int32 * 3),
        ("shift", ctypes.c_int32 * 3),
        ("size", ctypes.c_int32 * 3),
    )

    @classmethod
    def of(cls, tiling: Tiling, span: Span, *, over_input: bool) -> "TileGrid":
        axes = tiling.three_axes
        return cls(
            *span,
            tuple(axis.tiles for axis in axes),
            tuple(axis.dilation for axis in axes),
            tuple(axis.pad_before if over_input else 0 for axis in axes),
            tuple(axis.input_size if over_input else axis.output_size for axis in axes),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradStage(Node):
    tiling: Tiling
    domain: Domain
    halves_once: bool = False

    @property
    def parts(self) -> int:
        return self.domain.halves if self.halves_once else self.domain.parts

    def is_small_image(self, tensor: Buffer, held: Buffer, device: Device) -> bool:
        """Whether x or y could pass between two layers in shared memory. `held` is V or M."""
        is_small = math.prod(tensor.spec.shape[2:]) <= MOST_SMALL_IMAGE_POINTS
        return device.is_gpu and is_small and tensor.spec.channels_last and held.spec.shape[1] == 1

    def common_constants(self, layout: DomainLayout, pieces: int = 1) -> Constants:
        return {
            "RANK": len(self.tiling.axes),
            "DILATED": any(axis.dilation > 1 for axis in self.tiling.axes),
            "GROUPED": layout.groups > 1,
            "PIECED": pieces > 1,
            "PIECE_OVERLAP": self.tiling.axes[-1].overlap,
            "SCALED": self.domain.is_scaled,
            "SPLIT": self.domain is Domain.SPLIT,
            "PARTS": self.parts,
            **RANGE_CONSTANTS,
        }

    def matrix_declarations(self, role: str) -> str:
        """Each axis's matrix of that role as a C++ type."""
        axes = zip("DHW", self.tiling.three_axes, strict=True)
        return "\n".join(declare_matrix(f"Matrix{letter}", axis.transform, role) for letter, axis in axes)

    def bytes_over_all_tiles(self, buffer: Buffer) -> int:
        """What passes through V or M, however few tiles it holds at a time."""
        return buffer.spec.nbytes // buffer.spec.shape[2] * self.tiling.tiles


def tiles_per_transposing_block(words_per_lane: int, tile_values: int, offsets: int = 2) -> int:
    """The most tiles whose values, a warp of channels wide, fit in shared memory with their offsets."""
    value_bytes = 4 * (WARP * words_per_lane + 1) + 8 * max(offsets, 2)
    return next(tiles for tiles in (16, 8, 4, 2) if tiles * tile_values * value_bytes <= _STATIC_SHARED_BYTES)
