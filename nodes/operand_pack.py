"""Packing a tensor for implicit GEMM. The copy has one value for each of the tensor's: it is no im2col."""

import ctypes
import math
from dataclasses import dataclass

from graphconv.nodes.base import Buffer, Node, Span, present
from graphconv.nodes.geometry import dividers
from graphconv.nodes.launches import (
    POINTER_ALIGNMENT,
    RANGE_CONSTANTS,
    WARP,
    Divider,
    Launch,
    TensorStrides,
    channel_lanes,
    kernel_launch,
)
from graphconv.sizes import ceil_div, round_up

# The 16-bit values that one asynchronous copy moves.
CHUNK = 8

_THREAD_LIMIT = 256
_CHUNKS_PER_THREAD = 2


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        ("packed", ctypes.c_void_p),
        ("exponents", ctypes.c_void_p),
        ("peaks", ctypes.c_void_p),
        ("strides", TensorStrides),
        ("extents", Divider * 3),
        ("sample_blocks", Divider),
        ("fast_chunks", Divider),
        ("points", Divider),
        ("group_chunks", Divider),
        ("channels", ctypes.c_int32),
        ("groups", ctypes.c_int32),
        ("peaks_per_sample", ctypes.c_int32),
        ("peak_stride", ctypes.c_int32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class OperandPack(Node):
    """`packed` is channels-last, each group padded to whole chunks: once, or as high and then low halves.

    With `peaks`, of each sample or of the whole tensor, it is scaled, and `exponents` has one for each
    sample. The node is one unit.
    """

    kind = "pack"

    source: Buffer
    packed: Buffer
    groups: int
    split: bool
    peaks: Buffer | None
    exponents: Buffer | None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.source, self.peaks)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.packed, self.exponents)

    @property
    def extent(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return self.source.spec.size

    @property
    def bytes_moved(self) -> int:
        return self.source.spec.nbytes + self.packed.spec.nbytes

    def cuda_launch(self, span: Span) -> Launch:
        source = self.source.spec
        samples, channels, points = (
            source.shape[0],
            source.shape[1] // self.groups,
            math.prod(source.shape[2:]),
        )
        chunks = self.groups * ceil_div(channels, CHUNK)
        fast_chunks = chunks if source.channels_last else min(chunks, 2)
        sample_threads = ceil_div(points * round_up(chunks, fast_chunks), _CHUNKS_PER_THREAD)
        threads = min(_THREAD_LIMIT, round_up(sample_threads, WARP))
        peak_samples, peak_parts = self.peaks.spec.shape if self.peaks else (0, 0)
        constants = {
            **RANGE_CONSTANTS,
            "Source": source.dtype,
            "Operand": self.packed.spec.dtype,
            "RANK": len(source.shape) - 2,
            "SCALED": self.peaks is not None,
            "SPLIT": self.split,
            "LANES": channel_lanes(min(CHUNK, POINTER_ALIGNMENT // source.dtype.itemsize), channels, source),
            "CHUNKS_PER_THREAD": _CHUNKS_PER_THREAD,
            "THREAD_LIMIT": _THREAD_LIMIT,
        }
        arguments = _Arguments(
            strides=TensorStrides.of(source),
            extents=dividers(source.shape[2:]),
            sample_blocks=Divider.of(ceil_div(sample_threads, threads)),
            fast_chunks=Divider.of(fast_chunks),
            points=Divider.of(points),
            group_chunks=Divider.of(chunks // self.groups),
            channels=channels,
            groups=self.groups,
            peaks_per_sample=peak_parts,
            peak_stride=peak_parts if peak_samples > 1 else 0,
        )
        return kernel_launch(
            "operand_pack",
            constants,
            arguments,
            {"source": self.source, "packed": self.packed, "exponents": self.exponents, "peaks": self.peaks},
            blocks=samples * arguments.sample_blocks.divisor,
            block=(threads, 1),
        )
