"""How the Hopper kernels cut up their work, and whether they can run that way."""

from dataclasses import dataclass
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.sizes import round_up
from graphconv.nodes.launch.tensor_maps import LONGEST_BOX

HOPPER = (9, 0)
WARPGROUP = 128
SHARED_BYTES = 227 << 10
SWIZZLE_PERIOD = 1 << 10
# A line is one row's or column's terms in a stage.
LINE_BYTES = (128, 64, 32)
MOST_STAGE_TERMS = 64
BLOCK_COLUMNS = (32, 64, 96, 128, 160, 192, 256)
# The fewest for which a quad's stores fill a sector.
COLUMN_MULTIPLE = 16
# The rows of a product that wgmma finds side by side.
RUN_POINTS = 8

# For each consumer, where they exchange their results: see cuda_kernels/hopper/hopper_planes.cuh.
EXCHANGE_BYTES = 4608

# Barriers, and the fused kernel's zeros.
_SPARE_BYTES = 2 << 10
# By the consumer warpgroups of a block, which share its registers.
_MOST_SUMS_PER_THREAD = {1: 192, 2: 192, 3: 96, 4: 48}
# The same, with what else a thread holds while it is not storing them.
_MOST_VALUES_PER_THREAD = {2: 200, 3: 128, 4: 80}
# With more, the fused kernel's operands no longer fit in the registers beside its sums.
_MOST_FUSED_COLUMNS = 160
# One is being multiplied, one is not yet released, and one at least must be on its way.
_FEWEST_STAGES = 3
_MOST_STAGES = 12
_SWIZZLE_LINES = 8
# So many of the shortest lines make one period of the swizzle.
HALO_MULTIPLE = 32


def not_hopper(device: Device) -> str | None:
    """wgmma exists on no later GPU either."""
    return None if device.compute_capability == HOPPER else "needs a Hopper GPU, of compute capability 9.0"


class StageForm(NamedTuple):
    """What a stage of the GEMM holds, whatever the tile."""

    halves: int = 1
    taps: int = 1  # which read the same rows, each from another line on
    halo: int = 0  # the rows that they need beyond the tile's

    @property
    def halo_rows(self) -> int:
        """The room for those."""
        return round_up(self.halo, HALO_MULTIPLE)


@dataclass(frozen=True)
class Tile:
    block_columns: int
    line_bytes: int
    cluster: int  # blocks that share each fetch of one operand

    @property
    def sharers(self) -> tuple[int, int]:
        """Of the rows, and of the columns."""
        return 1, self.cluster

    @property
    def consumers(self) -> int:
        return 2

    def blocks(self, tiles: int, processors: int) -> int:
        """For that many tiles of whole clusters."""
        return min(tiles, processors // self.cluster) * self.cluster

    @property
    def exchange_bytes(self) -> int:
        return round_up(self.consumers * EXCHANGE_BYTES, SWIZZLE_PERIOD)

    def _stages(self, stage_bytes: int, other_bytes: int = 0) -> int:
        return min((SHARED_BYTES - _SPARE_BYTES - other_bytes) // stage_bytes, _MOST_STAGES)

    def _is_valid(self, stages: int, sums: int) -> bool:
        return (
            stages >= _FEWEST_STAGES
            and sums <= _MOST_SUMS_PER_THREAD[self.consumers] * self.consumers * WARPGROUP
            and self.block_columns % (64 if self.sharers[1] > 1 else COLUMN_MULTIPLE) == 0
        )


@dataclass(frozen=True)
class GemmTile(Tile):
    """For cuda_kernels/hopper/hopper_gemm.cu. Split operands double both the stages' size and the sums."""

    block_rows: int

    @property
    def consumers(self) -> int:
        """Each takes 64 rows, or twice that."""
        return 2 if self.block_rows == 256 else self.block_rows // 64

    def stages(self, form: StageForm, exchange_bytes: int = 0) -> int:
        """An exchange may leave two, which is slow but enough."""
        lines = self.block_rows + form.halo_rows + form.taps * self.block_columns
        return self._stages(form.halves * lines * self.line_bytes, exchange_bytes)

    def copied_rows(self, halo: int) -> int:
        """By one block. Those that share the rows copy whole swizzles."""
        sharers = self.sharers[0]
        return round_up(self.block_rows + halo, _SWIZZLE_LINES * sharers if sharers > 1 else 1) // sharers

    @property
    def holds_planar_rows(self) -> bool:
        """They pass through registers. Three consumers leave the producer too few for its copies."""
        values = self.block_rows * (self.block_columns + self.line_bytes // 4) // (self.consumers * WARPGROUP)
        return self.consumers <= 2 and values <= _MOST_VALUES_PER_THREAD[2]

    def is_valid(self, form: StageForm) -> bool:
        return self._is_valid(self.stages(form), form.halves * self.block_rows * self.block_columns)


@dataclass(frozen=True)
class RowSharingTile(GemmTile):
    """Each row is fetched once for both blocks, and kept in only one of L2's two halves."""

    row_sharers: int  # the whole cluster; this tells its settings from those of the other kind

    @property
    def sharers(self) -> tuple[int, int]:
        return self.row_sharers, self.cluster // self.row_sharers


@dataclass(frozen=True)
class StreamKTile(GemmTile):
    """See cuda_kernels/hopper/hopper_stream_k.cuh."""

    splits: int  # a block sums at least this part of a tile


@dataclass(frozen=True)
class WeightsTile(GemmTile):
    """For cuda_kernels/hopper/hopper_gemm_weights.cu."""

    splits: int  # blocks that share one sum, each writing a partial result


@dataclass(frozen=True)
class RowsTile(GemmTile):
    """For cuda_kernels/hopper/winograd_rows.cu. All but two of its sets of sums are in fp16, unless split."""

    @property
    def sharers(self) -> tuple[int, int]:
        return self.cluster, 1

    def is_crowded(self, halves: int, outputs: int) -> bool:
        """Whether the sums leave too few registers for an epilogue to load several things at once."""
        return self._sums(halves, outputs) // (self.consumers * WARPGROUP) == _MOST_SUMS_PER_THREAD[2]

    def _sums(self, halves: int, outputs: int) -> int:
        return (4 + (outputs - 2) * halves) * self.block_rows * self.block_columns // 2

    def holds(self, form: StageForm, outputs: int) -> bool:
        fits = self.block_rows == 64 * self.consumers and self.block_rows + form.halo <= LONGEST_BOX
        return fits and self._is_valid(self.stages(form), self._sums(form.halves, outputs))


@dataclass(frozen=True)
class FusedTile(Tile):
    """For cuda_kernels/hopper/winograd_fused.cu."""

    block_width: int  # in tiles; the block is as high as its patch allows

    TILES = 128
    PATCH_LINES = 384

    @property
    def stage_terms(self) -> int:
        return self.line_bytes // 2

    @property
    def passes(self) -> int:
        return 1 if self.block_columns <= 64 else 2

    @property
    def patches(self) -> int:
        return 256 // self.line_bytes

    @property
    def patch_bytes(self) -> int:
        return self.PATCH_LINES * self.line_bytes

    @property
    def stage_bytes(self) -> int:
        return 4 // self.passes * self.block_columns * self.line_bytes

    def stages(self, exchange_bytes: int = 0) -> int:
        return self._stages(self.stage_bytes, self.patches * self.patch_bytes + exchange_bytes)

    @property
    def is_valid(self) -> bool:
        # The kernel alternates between two sets of operands, 16 terms at a time.
        fits = self.block_columns <= _MOST_FUSED_COLUMNS and self.line_bytes >= 64
        return fits and self._is_valid(self.stages(), 2 * self.TILES * self.block_columns)


@dataclass(frozen=True)
class ResidentTile(Tile):
    """For cuda_kernels/hopper/hopper_resident.cu. Each consumer has a tile to itself."""

    block_height: int  # 1 for a piece of a row; else each 64 rows are a part of 8 × 8 points
    block_rows: int
    warpgroups: int

    @property
    def consumers(self) -> int:
        return self.warpgroups

    @property
    def size(self) -> tuple[int, int]:
        return self.block_height, self.block_rows // self.block_height

    @property
    def row_tiles(self) -> int:
        return self.block_rows // 64

    @property
    def run_step(self) -> tuple[int, int]:
        """From one 8 of its rows to the next, along the height and the width."""
        return (0, RUN_POINTS) if self.block_height == 1 else (1, 0)

    @property
    def is_side_by_side(self) -> bool:
        return self.size == (RUN_POINTS, 2 * RUN_POINTS)

    @property
    def part_step(self) -> tuple[int, int]:
        """From one 64 of its rows to the next."""
        down, along = self.run_step
        return (0, RUN_POINTS) if self.is_side_by_side else (8 * down, 8 * along)

    def holds_sums(self, product_columns: int, other_registers: int = 0) -> bool:
        sums = self.block_rows * product_columns // WARPGROUP
        most = _MOST_SUMS_PER_THREAD[self.consumers]
        return sums <= most and sums + other_registers <= _MOST_VALUES_PER_THREAD[self.consumers]


@dataclass(frozen=True)
class GradientTile(Tile):
    """For cuda_kernels/hopper/hopper_patch_weights.cu. A line holds a job's `block_columns` channels."""

    block_depth: int
    block_height: int  # 1 for a piece of a row; else the tile is 8 points wide
    block_width: int
    warpgroups: int
    splits: int

    @property
    def consumers(self) -> int:
        return self.warpgroups

    @property
    def size(self) -> tuple[int, int, int]:
        return self.block_depth, self.block_height, self.block_width

    def stages(self, stage_bytes: int) -> int:
        return self._stages(stage_bytes)

    def is_valid(self, stage_bytes: int, row_blocks: int, product_columns: int) -> bool:
        sums = round_up(row_blocks, self.consumers) * 64 * product_columns
        is_shared = row_blocks >= self.consumers and product_columns <= BLOCK_COLUMNS[-1]
        return is_shared and self._is_valid(self.stages(stage_bytes), sums)
