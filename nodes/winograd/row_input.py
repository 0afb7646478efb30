"""The input transform down an image's rows alone. See cuda_kernels/winograd/winograd_rows_input.cuh.

The GEMM sums over the taps along the other axes, so a sample has one scale, and that is guessed.
"""

import ctypes
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import POINTER_ALIGNMENT, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.fusion import Prologue
from graphconv.nodes.launch.guessed_scale import GUESS_CONSTANTS, Guesses, ScalesArguments
from graphconv.nodes.launch.launches import WARP, Divider, KernelLaunch, channel_vec_size, kernel_launch
from graphconv.nodes.winograd import cost
from graphconv.nodes.winograd.input_transform import InputArguments, WinogradInput
from graphconv.numerics.winograd.matrices import Transform
from graphconv.numerics.winograd.tiling import Tiling

THREADS = 128
# What a thread has registers for.
_MOST_RUN_ROWS = 11
# For each multiprocessor: those that run at once, and those of the transform and of its repair.
_RESIDENT_BLOCKS, _BLOCKS, _REPAIR_BLOCKS = 4, 16, 2


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("input", InputArguments),
        ("scales", ScalesArguments),
        *((name, Divider) for name in ("scope_blocks", "fast_chunks", "fast_places", "slow_chunks")),
        *((name, Divider) for name in ("columns", "plane_runs", "phases")),
        ("sample_runs", ctypes.c_uint32),
        ("block_runs", ctypes.c_uint32),
    )


def run_tiles(transform: Transform) -> int:
    """The tiles that a thread takes, one above the other."""
    return (_MOST_RUN_ROWS - transform.taps + 1) // transform.outputs


class RunGrid(NamedTuple):
    """How threads number a sample's runs of tiles. A place is a run's plane, height and column."""

    planes: int
    plane_runs: int
    columns: int
    slow_chunks: int
    fast_places: int
    fast_chunks: int

    @classmethod
    def of(cls, tiling: Tiling, x: TensorSpec, padded_channels: int) -> "RunGrid":
        depth, height, width = tiling.upright_axes
        chunks = padded_channels * x.dtype.itemsize // POINTER_ALIGNMENT
        places, fast_chunks = (1, chunks) if x.channels_last else (WARP, THREADS // WARP)
        runs = ceil_div(height.tiles, run_tiles(height.transform) * height.dilation) * height.dilation
        return cls(depth.tiles, runs, width.tiles, chunks // fast_chunks, places, fast_chunks)

    @property
    def slow_places(self) -> int:
        return ceil_div(self.planes * self.plane_runs * self.columns, self.fast_places)

    @property
    def sample_runs(self) -> int:
        return self.slow_places * self.slow_chunks * self.fast_places * self.fast_chunks

    @property
    def exchanges_runs(self) -> bool:
        return self.fast_places > 1

    def block_runs(self, samples: int, processors: int, blocks: int = _BLOCKS) -> int:
        return round_up(ceil_div(self.sample_runs, ceil_div(blocks * processors, samples)), THREADS)

    def parts(self, samples: int, processors: int) -> int:
        """The transform's blocks in a sample."""
        return ceil_div(self.sample_runs, self.block_runs(samples, processors))


@dataclass(frozen=True, eq=False, kw_only=True)
class RowInput(WinogradInput):
    """A RowRepair must follow. The node is one unit."""

    kernel: ClassVar[str] = "winograd_rows_input"

    grid: RunGrid
    guesses: Guesses
    processors: int

    @property
    def chunk(self) -> int:
        """The channels that a thread takes."""
        return POINTER_ALIGNMENT // self.x.spec.dtype.itemsize

    @property
    def vec_size(self) -> int:
        """Those that it loads at once."""
        is_whole = channel_vec_size(self.chunk, self.x.spec.shape[1], self.x.spec) == self.chunk
        return self.chunk if is_whole else 1

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.v, *self.guesses)

    @property
    def extent(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return super().flops * self.tiling.tiles

    @property
    def transposes(self) -> bool:
        return False

    @property
    def block_runs(self) -> int:
        return self.grid.block_runs(self.tiling.batch, self.processors)

    def seconds(self, units: int, device: Device) -> float:
        return cost.row_input_seconds(self, device)

    @property
    def preparation(self) -> tuple[Node, ...]:
        return ()

    def with_prologue(
        self, operand: Buffer, source: Buffer, prologue: Prologue, device: Device
    ) -> Node | str:
        fused = super().with_prologue(operand, source, prologue, device)
        if isinstance(fused, RowInput) and fused.vec_size == 1:
            return f"takes a prologue only on channels in aligned sets of {self.chunk}"
        return fused

    def may_join(self, device: Device) -> bool:
        return False

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.winograd.reference import row_input

        row_input(self, memory)

    def cuda_launch(self, span: Span) -> KernelLaunch:
        grid, sample_runs = self.grid, self.grid.sample_runs
        height = self.tiling.upright_axes[1]
        scope_blocks = ceil_div(sample_runs, self.block_runs)
        arguments = _Arguments(
            input=self.arguments(Span(0, self.tiling.tiles)),
            scales=ScalesArguments(parts=self.guesses.peaks.spec.shape[1], scope_samples=1),
            scope_blocks=Divider.of(scope_blocks),
            **{name: Divider.of(size) for name, size in grid._asdict().items() if name != "planes"},
            phases=Divider.of(height.dilation),
            sample_runs=sample_runs,
            block_runs=self.block_runs,
        )
        constants = {
            **self.constants(self.chunk),
            **GUESS_CONSTANTS,
            "SCANNED": True,
            "THREAD_LIMIT": THREADS,
            "RESIDENT_BLOCKS": _RESIDENT_BLOCKS,
            "RUN_TILES": run_tiles(height.transform),
            "EXCHANGES_RUNS": grid.exchanges_runs,
            "LOADS_CHUNKS": self.vec_size > 1,
        }
        pointers = {f"input.{name}": buffer for name, buffer in self.pointers.items()}
        return kernel_launch(
            self.kernel,
            constants,
            arguments,
            pointers | self.guesses.pointers(self.tile_exponents),
            blocks=self.tiling.batch * scope_blocks,
            block=(THREADS, 1),
            declarations=f"namespace input {{\n{self.matrix_declarations(self.role)}\n}}\n"
            + self.prologue_declaration(self.chunk),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class RowRepair(RowInput):
    """Writes each sample's exponent to `tile_exponents`, and mends V in place where the guess was too high.

    A buffer has one writer, so whatever reads V follows this node by reading the exponents.
    """

    kind = "transform_repair"
    kernel = "winograd_rows_repair"
    repairs = True

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (*super().reads, *super().writes)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.tile_exponents)

    @property
    def absorbed(self) -> tuple[str, ...]:
        return ()

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes_moved(self) -> int:
        """When every guess holds."""
        return self.guesses.nbytes

    @property
    def block_runs(self) -> int:
        return self.grid.block_runs(self.tiling.batch, self.processors, _REPAIR_BLOCKS)

    def seconds(self, units: int, device: Device) -> float:
        return self.bytes_moved / device.bandwidth

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.winograd.reference import row_repair

        row_repair(self, memory)
