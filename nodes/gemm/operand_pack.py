"""Packing a tensor for implicit GEMM. The copy has one value for each of the tensor's: it is no im2col."""

import ctypes
import math
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import POINTER_ALIGNMENT, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.cost import streaming_seconds
from graphconv.nodes.launch.geometry import dividers
from graphconv.nodes.launch.guessed_scale import GUESS_CONSTANTS, PROBES, Guesses, ScalesArguments
from graphconv.nodes.launch.launches import (
    WARP,
    Divider,
    Launch,
    TensorStrides,
    channel_vec_size,
    kernel_launch,
)

# The 16-bit values that one asynchronous copy moves.
CHUNK = 8

_THREAD_LIMIT = 256
CHUNKS_PER_THREAD = 2
# For each multiprocessor. Few, as each block of the pack probes, and each of the repair reads all peaks.
_PACK_BLOCKS = 16
_REPAIR_BLOCKS = 2
# Of a large channels-first source, all the channels of so many points are packed together.
FAST_POINTS = 128


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        ("packed", ctypes.c_void_p),
        ("scales", ScalesArguments),
        ("strides", TensorStrides),
        ("extents", Divider * 3),
        ("scope_blocks", Divider),
        ("fast_chunks", Divider),
        ("fast_points", Divider),
        ("slow_chunks", Divider),
        ("group_chunks", Divider),
        ("points", ctypes.c_uint32),
        ("scope_chunks", ctypes.c_uint32),
        ("channels", ctypes.c_int32),
        ("groups", ctypes.c_int32),
    )


@dataclass(frozen=True)
class PackGrid:
    """How blocks share out a tensor's chunks. A scope is what has one scale: a sample, or the whole."""

    source: TensorSpec
    groups: int
    scopes: int
    processors: int

    @property
    def scope_samples(self) -> int:
        return self.source.shape[0] // self.scopes

    @property
    def points(self) -> int:
        return self.scope_samples * math.prod(self.source.shape[2:])

    @property
    def channels(self) -> int:
        return self.source.shape[1] // self.groups

    @property
    def point_chunks(self) -> int:
        return self.groups * ceil_div(self.channels, CHUNK)

    @property
    def fast_chunks(self) -> int:
        return self.point_chunks if self.source.channels_last else min(self.point_chunks, 2)

    @property
    def slow_chunks(self) -> int:
        return ceil_div(self.point_chunks, self.fast_chunks)

    @property
    def fast_points(self) -> int:
        return FAST_POINTS if self.slow_chunks > 1 and self.points >= 8 * FAST_POINTS else self.points

    @property
    def scope_chunks(self) -> int:
        return round_up(self.points, self.fast_points) * self.slow_chunks * self.fast_chunks

    @property
    def threads(self) -> int:
        wanted = round_up(ceil_div(self.scope_chunks, CHUNKS_PER_THREAD), WARP)
        return max(PROBES, min(wanted, _THREAD_LIMIT))

    @property
    def parts(self) -> int:
        """The pack's blocks in a scope, each of which has a peak."""
        return self.scope_blocks(_PACK_BLOCKS)

    def scope_blocks(self, per_processor: int) -> int:
        rounds = ceil_div(self.scope_chunks, self.threads * CHUNKS_PER_THREAD)
        most = ceil_div(per_processor * self.processors, self.scopes)
        return ceil_div(rounds, ceil_div(rounds, most))


@dataclass(frozen=True, eq=False, kw_only=True)
class OperandPack(Node):
    """`packed` is channels-last, each group padded to whole chunks: once, or as high and then low halves.

    With `guesses` it is scaled, and an OperandRepair must follow. The node is one unit.
    """

    kind = "pack"

    source: Buffer
    packed: Buffer
    grid: PackGrid
    split: bool
    guesses: Guesses | None = None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.source)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.packed, *(self.guesses or ()))

    @property
    def extent(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return self.source.spec.size

    @property
    def bytes_moved(self) -> int:
        return self.source.spec.nbytes + self.packed.spec.nbytes

    def seconds(self, units: int, device: Device) -> float:
        gathers = channel_vec_size(2, self.grid.channels, self.source.spec) == 1
        flops = (
            gathers
            * self.grid.scopes
            * self.grid.scope_chunks
            * CHUNK
            * device.gpu_costs.streaming.value_gathering_flops
        )
        return streaming_seconds(self, units, device) + flops / device.fp32_flops

    @property
    def preparation(self) -> tuple[Node, ...]:
        """A scaled pack is not done until it is repaired."""
        return (self,) if self.guesses is None else ()

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.gemm.pack_reference import pack

        pack(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        return self.launch_of("operand_pack", self.grid.parts)

    def launch_of(self, kernel: str, scope_blocks: int, exponents: Buffer | None = None) -> Launch:
        source, grid = self.source.spec, self.grid
        constants = {
            **GUESS_CONSTANTS,
            "Source": source.dtype,
            "Operand": self.packed.spec.dtype,
            "RANK": len(source.shape) - 2,
            "SCALED": self.guesses is not None,
            "SPLIT": self.split,
            "VEC_SIZE": channel_vec_size(
                min(CHUNK, POINTER_ALIGNMENT // source.dtype.itemsize), grid.channels, source
            ),
            "CHUNKS_PER_THREAD": CHUNKS_PER_THREAD,
            "THREAD_LIMIT": _THREAD_LIMIT,
        }
        arguments = _Arguments(
            strides=TensorStrides.of(source),
            extents=dividers(source.shape[2:]),
            scope_blocks=Divider.of(scope_blocks),
            fast_chunks=Divider.of(grid.fast_chunks),
            fast_points=Divider.of(grid.fast_points),
            slow_chunks=Divider.of(grid.slow_chunks),
            points=grid.points,
            group_chunks=Divider.of(grid.point_chunks // grid.groups),
            scope_chunks=grid.scope_chunks,
            channels=grid.channels,
            groups=grid.groups,
            scales=ScalesArguments(parts=grid.parts, scope_samples=grid.scope_samples),
        )
        scales = self.guesses.pointers(exponents) if self.guesses else {}
        return kernel_launch(
            kernel,
            constants,
            arguments,
            {"source": self.source, "packed": self.packed, **scales},
            blocks=grid.scopes * scope_blocks,
            block=(grid.threads, 1),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class OperandRepair(Node):
    """Writes each sample's exponent, and mends `pack.packed` in place where the guess was too high.

    A buffer has one writer, so whatever reads the packed values follows this node by reading `exponents`.
    """

    kind = "pack_repair"

    pack: OperandPack
    exponents: Buffer

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.pack.buffers

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.exponents)

    @property
    def extent(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes_moved(self) -> int:
        """When every guess holds."""
        return sum(b.spec.nbytes for b in present(*(self.pack.guesses or ()), self.exponents))

    @property
    def preparation(self) -> tuple[Node, ...]:
        return self.pack, self

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.gemm.pack_reference import repair

        repair(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        blocks = self.pack.grid.scope_blocks(_REPAIR_BLOCKS)
        return self.pack.launch_of("operand_repair", blocks, self.exponents)
