"""What the kernels for stems and for small groups share. See cuda_kernels/direct/words.cuh."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import round_up
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.direct.direct import DirectNode
from graphconv.nodes.launch.geometry import three_axes
from graphconv.nodes.launch.launches import WARP, Constants, Launch, kernel_launch

CHUNK_BYTES = 16
# Of each of a multiprocessor's four parts, which each run whole warps.
_PARTS, _PART_REGISTERS = 4, 1 << 14
_MOST_REGISTERS, _MOST_THREADS = 255, 1024
_RESERVED_SHARED_BYTES = 1024  # for each block


class BlockTile(NamedTuple):
    """A block's points, and the output channels that it takes at a time."""

    block_height: int
    block_width: int
    block_columns: int


def resident_blocks(threads: int, registers: int, shared_bytes: int, device: Device) -> int:
    """How many such blocks a multiprocessor holds, if any."""
    if registers > _MOST_REGISTERS:
        return 0
    warps = _PARTS * (_PART_REGISTERS // WARP // round_up(registers, 8))
    shared = (device.shared_memory_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)
    return min(shared, min(warps * WARP, _MOST_THREADS) // threads)


class Grid(ABC):
    """How a kernel's blocks share out a problem, in one size of tile."""

    blocks: int
    threads: int
    shared_bytes: int
    resident_blocks: int
    result_vec_size: int
    result_run: int

    def __init__(self, problem: ConvProblem, tile: BlockTile, device: Device, is_split: bool) -> None:
        self.problem, self.tile, self.is_split = problem, tile, is_split

    @property
    @abstractmethod
    def is_valid(self) -> bool: ...

    @abstractmethod
    def seconds(self, bytes_moved: int, device: Device) -> float: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class WordsNode(DirectNode):
    """Forward and without dilation, on the tensor cores. It reads x as it lies, and float32 as TF32."""

    kind = "implicit_gemm"
    grid_type: ClassVar[type[Grid]]
    needs_channels_last_filters: ClassVar[bool] = False

    tile: BlockTile
    is_split: bool
    device: Device

    @staticmethod
    @abstractmethod
    def tiles(problem: ConvProblem) -> Iterator[BlockTile]: ...

    @staticmethod
    def summed_terms(problem: ConvProblem) -> int:
        """With any zeros among them, since the tensor cores truncate after each product."""
        return math.prod(problem.w.shape[1:])

    @classmethod
    def ranked_tiles(cls, problem: ConvProblem, device: Device, *, is_split: bool) -> list[BlockTile]:
        grids = (cls.grid_type(problem, tile, device, is_split) for tile in cls.tiles(problem))
        valid, moved = (grid for grid in grids if grid.is_valid), problem.x.nbytes + problem.y.nbytes
        return [grid.tile for grid in sorted(valid, key=lambda grid: grid.seconds(moved, device))]

    def seconds(self, units: int, device: Device) -> float:
        return self.grid_type(self.problem, self.tile, self.device, self.is_split).seconds(
            self.bytes_moved, device
        )

    @property
    def uses_tensor_cores(self) -> bool:
        return True

    @property
    def flops(self) -> int:
        return self.problem.direct_flops * (3 if self.is_split else 1)

    def launch(self, name: str, grid: Grid, own: Constants, arguments: ctypes.Structure) -> Launch:
        taps, stride = three_axes(self.problem.filter_shape, 1), three_axes(self.problem.stride, 1)
        constants = {
            **self.writer.constants,
            "Source": self.first.spec.dtype,
            "RANK": self.problem.rank,
            "SPLIT": self.is_split,
            **{f"TAPS_{axis}": size for axis, size in zip("DHW", taps, strict=True)},
            "STRIDE_H": stride[1],
            "STRIDE_W": stride[2],
            "TILE_H": self.tile.block_height,
            "TILE_W": self.tile.block_width,
            "RESULT_VEC_SIZE": grid.result_vec_size,
            "RESULT_RUN": grid.result_run,
            "SHARED_BYTES": grid.shared_bytes,
            "RESIDENT_BLOCKS": grid.resident_blocks,
        }
        return kernel_launch(
            name,
            {**constants, **own},
            arguments,
            {"x": self.first, "w": self.second, **self.writer.pointers},
            blocks=grid.blocks,
            block=(grid.threads, 1),
            declarations=self.writer.declaration(grid.result_vec_size),
            shared_bytes=grid.shared_bytes,
        )

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.direct.reference import of_words

        of_words(self, memory)
