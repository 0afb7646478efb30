"""The output transform: M becomes tiles of y = Aᵀ M A, and takes the epilogue."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.fusion import (
    FusedExpression,
    GatheredMoments,
    NewBuffer,
    Statistic,
    extended_epilogue,
    is_same_tensor,
)
from graphconv.nodes.launch.fused import FUSED_CONSTANTS, FusedArguments, FusedLaunch
from graphconv.nodes.launch.launches import (
    WARP,
    KernelLaunch,
    TensorStrides,
    channel_vec_size,
    kernel_launch,
)
from graphconv.nodes.launch.vectors import point_run
from graphconv.nodes.winograd import cost
from graphconv.nodes.winograd.stage import DomainLayout, TileGrid, WinogradStage, tiles_per_transposing_block

BLOCK_TILES = 4
_LONGEST_RUN = 4


class OutputArguments(ctypes.Structure):
    _fields_ = (
        ("m", ctypes.c_void_p),
        ("y", ctypes.c_void_p),
        ("epilogue", FusedArguments),
        ("tile_exponents", ctypes.c_void_p),
        ("channel_exponents", ctypes.c_void_p),
        *((name, ctypes.c_void_p) for name in ("means", "variances", "counts", "peaks")),
        ("y_strides", TensorStrides),
        ("layout", DomainLayout),
        ("grid", TileGrid),
        ("tiles_per_sample", ctypes.c_uint32),
        ("exponents_per_sample", ctypes.c_uint32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradOutput(WinogradStage):
    """Units are tiles. A span reads M and `tile_exponents` from row 0."""

    kind = "output_transform"

    m: Buffer
    y: Buffer
    tile_exponents: Buffer | None
    channel_exponents: Buffer | None
    epilogue: FusedExpression = field(default_factory=FusedExpression)
    exponents_per_sample: int = 0  # where V has other tiles than M; a sample's exponents are then all equal
    # A GPU can gather these from a channels-last y, in a span of all the tiles.
    moments: GatheredMoments | None = None
    peaks: Buffer | None = None

    @property
    def absorbed(self) -> Sequence[str]:
        statistics = {Statistic.MOMENTS: self.moments, Statistic.PEAKS: self.peaks}
        return [*self.epilogue.names, *(name for name, gathered in statistics.items() if gathered)]

    @property
    def vec_size(self) -> int:
        """The channels that a GPU thread takes of a channels-last y."""
        y, channels = self.y.spec, self.y.spec.shape[1] // self.m.spec.shape[1]
        return channel_vec_size(4 if self.tiling.positions <= 36 else 2, channels, y)

    @property
    def run(self) -> int:
        """The points that a GPU thread stores at once of a channels-first y."""
        axis = self.tiling.axes[-1]
        step = math.gcd(_LONGEST_RUN, axis.transform.outputs, self.y.offset // self.y.spec.dtype.itemsize)
        return point_run(self.y.spec, step) if axis.dilation == 1 else 1

    @property
    def blocks_per_sample(self) -> int:
        return ceil_div(self.tiling.tiles // self.tiling.batch, BLOCK_TILES)

    @property
    def peaks_shape(self) -> Shape:
        """One for each warp."""
        _, groups, _, columns = self.m.spec.shape
        samples = self.tiling.batch
        return samples, self.tiling.tiles // samples * ceil_div(groups * columns, WARP * self.vec_size)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.m, self.tile_exponents, self.channel_exponents, *self.epilogue.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.y, *(self.moments or ()), self.peaks)

    @property
    def extent(self) -> int:
        return self.tiling.tiles

    @property
    def flops(self) -> int:
        return self.tiling.transform_flops("output") * self.extent * self.y.spec.shape[1]

    @property
    def bytes_moved(self) -> int:
        return self.bytes_over_all_tiles(self.m) + self.y.spec.nbytes + self.epilogue.bytes_moved

    def seconds(self, units: int, device: Device) -> float:
        return cost.output_seconds(self, units, device)

    def with_epilogue(self, result: Buffer, epilogue: FusedExpression) -> Node | str:
        extended = extended_epilogue(self.y, self.epilogue, result, epilogue)
        return extended if isinstance(extended, str) else replace(self, epilogue=extended)

    def with_statistic(
        self, result: Buffer, statistic: Statistic, new_buffer: NewBuffer, device: Device
    ) -> tuple[Node, Sequence[Buffer]] | str:
        if not device.is_gpu:
            return "gathers statistics only on a GPU"
        if not (self.y.spec.channels_last and is_same_tensor(self.y, result)):
            return "gathers statistics only of a whole channels-last tensor"
        if statistic is Statistic.PEAKS:
            peaks = self.peaks or new_buffer("y_peaks", TensorSpec.dense(self.peaks_shape, DType.FLOAT32))
            return replace(self, peaks=peaks), [peaks]
        parts, channels = (self.tiling.batch, self.blocks_per_sample), self.y.spec.shape[1]
        moments = self.moments or GatheredMoments.new(new_buffer, (*parts, channels), counts_shape=parts)
        return replace(self, moments=moments), moments

    def may_join(self, device: Device) -> bool:
        return self.is_small_image(self.y, self.m, device)

    def joined_with(self, reader: Node, device: Device, *, keeps_result: bool) -> Node | str:
        from graphconv.nodes.winograd.between import join  # which is built on this module

        return join(self, reader, device, keeps_result=keeps_result)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.winograd.reference import output_transform

        output_transform(self, memory, span)

    def cuda_launch(self, span: Span) -> KernelLaunch:
        y, epilogue = self.y.spec, FusedLaunch(self.epilogue)
        layout = DomainLayout.of(self.m, channels=y.shape[1] // self.m.spec.shape[1])
        if y.channels_last:
            vec_size = self.vec_size
            block = (WARP, BLOCK_TILES)
        else:
            # Small tiles take more channels, to spread the work of finding a tile over enough values.
            words = 2 if self.tiling.tile_outputs <= 6 and y.dtype.itemsize == 2 else 1
            vec_size = words * 4 // self.m.spec.dtype.itemsize
            offsets = 1 + len(self.epilogue.point_operands)
            block = (WARP, tiles_per_transposing_block(vec_size, self.tiling.tile_outputs, offsets))
        constants = {
            **self.common_constants(layout),
            "Product": self.m.spec.dtype,
            "Result": y.dtype,
            **FUSED_CONSTANTS,
            "SCALED_BY_SAMPLE": self.exponents_per_sample > 0,
            "GATHERS_MOMENTS": self.moments is not None,
            "GATHERS_PEAKS": self.peaks is not None,
            "VEC_SIZE": vec_size,
            "BLOCK_TILES": block[1],
        }
        if not y.channels_last:
            row_values = self.tiling.axes[-1].tiles * self.tiling.tile_outputs
            constants |= {"RUN": self.run, "NARROW": row_values <= WARP * self.run}
        arguments = OutputArguments(
            epilogue=epilogue.arguments(),
            y_strides=TensorStrides.of(y),
            layout=layout,
            grid=TileGrid.of(self.tiling, span, over_input=False),
            tiles_per_sample=self.tiling.tiles // self.tiling.batch,
            exponents_per_sample=self.exponents_per_sample,
        )
        pointers = {
            "m": self.m,
            "y": self.y,
            **epilogue.pointers("epilogue"),
            "tile_exponents": self.tile_exponents,
            "channel_exponents": self.channel_exponents,
            "peaks": self.peaks,
            **(self.moments._asdict() if self.moments else {}),
        }
        declaration = epilogue.declaration("EpilogueExpression", vec_size if y.channels_last else 1)
        channel_blocks = ceil_div(layout.groups * layout.padded_channels, WARP * vec_size)
        tile_blocks = (
            self.tiling.batch * self.blocks_per_sample if self.moments else ceil_div(span.length, block[1])
        )
        return kernel_launch(
            "winograd_output" if y.channels_last else "winograd_output_transposing",
            constants,
            arguments,
            pointers,
            blocks=tile_blocks * channel_blocks,
            block=block,
            declarations=f"{self.matrix_declarations('output')}\n{declaration}",
        )
