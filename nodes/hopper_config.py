"""How the Hopper kernels cut up their work, and whether they can run that way."""

from dataclasses import dataclass

from graphconv.devices import Device

HOPPER = (9, 0)
THREADS = 384  # a producer warpgroup, and two consumers
SHARED_BYTES = 227 << 10
STAGE_TERMS = (64, 32, 16)
BLOCK_COLUMNS = (32, 64, 96, 128, 160, 192, 256)

# Barriers, and the fused kernel's zeros.
_SPARE_BYTES = 2 << 10
_CONSUMER_THREADS = 256
_MOST_SUMS_PER_THREAD = 192
# With more, the fused kernel's operands no longer fit in the registers beside its sums.
_MOST_FUSED_COLUMNS = 160
# One is being multiplied, one is not yet released, and one at least must be on its way.
_FEWEST_STAGES = 3
_MOST_STAGES = 12


def not_hopper(device: Device) -> str | None:
    """wgmma exists on no later GPU either."""
    return None if device.compute_capability == HOPPER else "needs a Hopper GPU, of compute capability 9.0"


@dataclass(frozen=True)
class Tile:
    block_columns: int
    stage_terms: int
    cluster: int  # blocks that share each fetch of the columns

    def _stages(self, stage_bytes: int, other_bytes: int = 0) -> int:
        return min((SHARED_BYTES - _SPARE_BYTES - other_bytes) // stage_bytes, _MOST_STAGES)

    def _is_valid(self, stages: int, sums: int) -> bool:
        return (
            stages >= _FEWEST_STAGES
            and sums <= _MOST_SUMS_PER_THREAD * _CONSUMER_THREADS
            and self.block_columns % (32 * self.cluster) == 0
        )


@dataclass(frozen=True)
class GemmTile(Tile):
    """For cuda_kernels/hopper_gemm.cu. Split operands double both the stages' size and the sums."""

    block_rows: int

    def stage_bytes(self, halves: int) -> int:
        return halves * (self.block_rows + self.block_columns) * 2 * self.stage_terms

    def stages(self, halves: int) -> int:
        return self._stages(self.stage_bytes(halves))

    def is_valid(self, halves: int) -> bool:
        return self._is_valid(self.stages(halves), halves * self.block_rows * self.block_columns)


@dataclass(frozen=True)
class FusedTile(Tile):
    """For cuda_kernels/winograd_fused.cu."""

    block_width: int  # in tiles; the block is as high as its patch allows

    TILES = 128
    PATCH_LINES = 384

    @property
    def passes(self) -> int:
        return 1 if self.block_columns <= 64 else 2

    @property
    def patches(self) -> int:
        return 128 // self.stage_terms

    @property
    def patch_bytes(self) -> int:
        return self.PATCH_LINES * 2 * self.stage_terms

    @property
    def stage_bytes(self) -> int:
        return 4 // self.passes * self.block_columns * 2 * self.stage_terms

    @property
    def stages(self) -> int:
        return self._stages(self.stage_bytes, self.patches * self.patch_bytes)

    @property
    def is_valid(self) -> bool:
        # The kernel alternates between two sets of operands, 16 terms at a time.
        fits = self.block_columns <= _MOST_FUSED_COLUMNS and self.stage_terms >= 32
        return fits and self._is_valid(self.stages, 2 * self.TILES * self.block_columns)
