"""What the Hopper kernels' launches share: the frame, the right operand and the way out."""

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from graphconv.core.tensors import POINTER_ALIGNMENT, TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.fusion import FusedExpression, GatheredMoments, SecondResult
from graphconv.nodes.hopper.config import EXCHANGE_BYTES, SHARED_BYTES, WARPGROUP, Tile
from graphconv.nodes.hopper.sectors import Runs
from graphconv.nodes.hopper.wgmma_source import declare_wgmma
from graphconv.nodes.launch.fused import FusedArguments, FusedLaunch
from graphconv.nodes.launch.launches import (
    Constants,
    KernelLaunch,
    TensorStrides,
    channel_vec_size,
    kernel_launch,
)
from graphconv.nodes.launch.result_writer import ResultWriter, WriterArguments
from graphconv.nodes.launch.tensor_maps import TensorMap

# The threads that share a row of the sums.
_QUAD = 4


class _MomentParts(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in GatheredMoments._fields),
        ("samples", ctypes.c_int32),
        ("channels", ctypes.c_int32),
    )


class DestinationArguments(ctypes.Structure):
    _fields_ = (
        ("writer", WriterArguments),
        ("second_result", ctypes.c_void_p),
        ("second", FusedArguments),
        ("moments", _MomentParts),
        ("sample_exponents", ctypes.c_void_p),
        ("channel_exponents", ctypes.c_void_p),
        ("strides", TensorStrides),
        ("factor", ctypes.c_float),
    )


def store_vec_size(columns: int, result: TensorSpec) -> int:
    """The neighbouring channels that a thread stores at once. Above two, each quad's must all exist."""
    vec_size = channel_vec_size(POINTER_ALIGNMENT // result.dtype.itemsize, columns, result)
    while vec_size > 2 and columns % (_QUAD * vec_size):
        vec_size //= 2
    return vec_size


@dataclass(frozen=True)
class Destination:
    """See cuda_kernels/hopper/hopper_store.cuh. The sums are of operands that were scaled by 2^exponents."""

    writer: ResultWriter
    columns: int  # of one GEMM
    tile: Tile
    sample_exponents: Buffer | None = None
    channel_exponents: Buffer | None = None
    factor: float = 1.0
    terms_apart: bool = False  # the operands' lines run across the sum, so the columns cannot be dealt out
    second: SecondResult | None = None
    moments: GatheredMoments | None = None
    runs: Runs | None = None  # of a channels-first result, which is exchanged on its way

    @property
    def exchanges_results(self) -> bool:
        return self.runs is not None

    @property
    def exchange_bytes(self) -> int:
        return self.tile.exchange_bytes * self.exchanges_results

    @property
    def vec_size(self) -> int:
        if self.exchanges_results:
            return math.gcd(self.columns, 2)
        vec_size = store_vec_size(math.gcd(self.columns, self.tile.block_columns), self.writer.result.spec)
        return min(vec_size, 2) if self.terms_apart else vec_size

    @property
    def run_points(self) -> int:
        """The neighbouring points of a channel that a thread stores at once, after an exchange."""
        if self.runs is None:
            return 1
        result = self.writer.result
        itemsize = result.spec.dtype.itemsize
        return math.gcd(itemsize * self.runs.alignment, POINTER_ALIGNMENT, result.offset) // itemsize

    @property
    def arguments(self) -> DestinationArguments:
        samples, _, channels = self.moments.means.spec.shape if self.moments else (0, 0, 0)
        return DestinationArguments(
            writer=self.writer.arguments,
            second=self._second_launch.arguments(),
            moments=_MomentParts(samples=samples, channels=channels),
            strides=TensorStrides.of(self.writer.result.spec),
            factor=self.factor,
        )

    @property
    def constants(self) -> Constants:
        return {
            **self.writer.constants,
            "TERMS_APART": self.terms_apart,
            "VEC_SIZE": self.vec_size,
            "EXCHANGES_RESULTS": self.exchanges_results,
            "EXCHANGE_BYTES": EXCHANGE_BYTES,
            "RUN_POINTS": self.run_points,
            "SCALED_SAMPLES": self.sample_exponents is not None,
            "SCALED_CHANNELS": self.channel_exponents is not None,
            "HAS_FACTOR": self.factor != 1,
            "HAS_SECOND": self.second is not None,
            "GATHERS_MOMENTS": self.moments is not None,
        }

    @property
    def declarations(self) -> tuple[str, str]:
        second = self._second_launch.declaration("SecondExpression", self.vec_size)
        return self.writer.declaration(self.vec_size), second

    @property
    def pointers(self) -> dict[str, Buffer | None]:
        moments = self.moments._asdict() if self.moments else {}
        return {
            **self.writer.pointers,
            "second_result": self.second.result if self.second else None,
            **self._second_launch.pointers("second"),
            **{f"moments.{name}": buffer for name, buffer in moments.items()},
            "sample_exponents": self.sample_exponents,
            "channel_exponents": self.channel_exponents,
        }

    @property
    def _second_launch(self) -> FusedLaunch:
        return FusedLaunch(self.second.fused if self.second else FusedExpression())


def copied_columns(destination: Destination) -> int:
    """Of a tile's. The copy engine fills a missing column with zeros far more slowly than it copies one.

    So a lone tile's spare columns keep what was in shared memory, and their sums are never looked at.
    """
    tile = destination.tile
    is_lone = destination.columns < tile.block_columns and tile.cluster == 1 and not destination.terms_apart
    return destination.columns if is_lone else tile.block_columns


def columns_map(buffer: Buffer, rows: int, row_length: int, destination: Destination) -> TensorMap:
    """A dense right operand. Thread q of a quad sums the columns in lines 8j + 2q and 8j + 2q + 1.

    So those lines get columns vec_size·q + 2j and the next, and its sums are of `vec_size` neighbours.
    """
    tile = destination.tile
    share, vec_size = copied_columns(destination) // tile.sharers[1], destination.vec_size
    terms = tile.line_bytes // buffer.spec.dtype.itemsize
    if vec_size <= 2:
        return TensorMap(buffer, (rows, 1, 1, 1, row_length), (row_length,) * 4, (share, 1, 1, 1, terms))
    together, dealt = _QUAD * vec_size, (vec_size // 2, _QUAD, 2)
    strides = tuple(step * row_length for step in (together, 2, vec_size, 1))
    return TensorMap(
        buffer, (rows // together, *dealt, row_length), strides, (share // together, *dealt, terms)
    )


def hopper_launch(
    name: str,
    constants: Constants,
    arguments: ctypes.Structure,
    maps: Mapping[str, TensorMap],
    destination: Destination,
    blocks: int,
    declarations: str = "",
    pointers: Mapping[str, Buffer] | None = None,
) -> KernelLaunch:
    """`constants` may ask for PRODUCT_COLUMNS beyond the tile's."""
    tile, dtype = destination.tile, next(iter(maps.values())).buffer.spec.dtype
    constants = {
        **constants,
        **destination.constants,
        "Operand": dtype,
        "BLOCK_COLUMNS": tile.block_columns,
        "COPIED_COLUMNS": copied_columns(destination),
        "LINE_BYTES": tile.line_bytes,
        "CONSUMERS": tile.consumers,
        "CLUSTER": tile.cluster,
        "ROW_SHARERS": tile.sharers[0],
        "SHARED_BYTES": SHARED_BYTES - destination.exchange_bytes,
    }
    wgmma = declare_wgmma(
        constants.get("PRODUCT_COLUMNS", tile.block_columns), dtype, terms_apart=destination.terms_apart
    )
    launch = kernel_launch(
        name,
        constants,
        arguments,
        {f"destination.{field}": buffer for field, buffer in destination.pointers.items()}
        | dict(pointers or {}),
        blocks=blocks,
        block=((tile.consumers + 1) * WARPGROUP, 1),
        declarations="\n".join([wgmma, *destination.declarations, declarations]),
        shared_bytes=SHARED_BYTES,
    )
    return replace(launch, tensor_maps=maps)
