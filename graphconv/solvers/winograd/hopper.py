"""Staged Winograd around our own GEMM, which reads split halves once each, and can fold an axis."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.engines import Engine
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import round_up
from graphconv.core.tensors import Shape
from graphconv.nodes.base import Step
from graphconv.nodes.hopper.batched_gemm import Fold, HopperBatchedGemm
from graphconv.nodes.hopper.config import BLOCK_COLUMNS, MOST_STAGE_TERMS, GemmTile, not_hopper
from graphconv.nodes.hopper.gemm import StackShape
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.error_model import predicted_error, with_spread
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers, Variant
from graphconv.solvers.cost.hopper_tiles import TiledVariant, gemm_tiles
from graphconv.solvers.winograd import gpu

# Whole stages, and columns that can be dealt out for wide stores.
_CHANNEL_MULTIPLE = BLOCK_COLUMNS[0]


@dataclass(frozen=True)
class HopperStaged(TiledVariant[GemmTile]):
    problem: ConvProblem
    device: Device
    tiling: Tiling
    domain: Domain
    folds: bool

    @property
    def name(self) -> str:
        return self.tiling.variant_name(self.domain) + ("_folded" if self.folds else "")

    @property
    def family(self) -> object:
        return super().family, self.folds

    @property
    def shape(self) -> StackShape:
        problem, tiling = self.problem, self.tiling
        taps = tiling.pieces if self.folds else 1
        return StackShape(
            gemms=tiling.positions * problem.groups,
            rows=tiling.tiles,
            columns=round_up(problem.group_out_channels, _CHANNEL_MULTIPLE),
            taps=taps,
            tap_terms=tiling.pieces // taps * round_up(problem.group_in_channels, _CHANNEL_MULTIPLE),
            halves=self.domain.halves,
        )

    @property
    def tiles(self) -> Sequence[GemmTile]:
        return gemm_tiles(self.shape, self.domain.product_dtype.itemsize, self.device, ends_in_zeros=False)

    @property
    def error(self) -> float:
        problem, run = self.problem, MOST_STAGE_TERMS if self.domain is Domain.SPLIT else None
        error = predicted_error(
            self.tiling, self.domain, problem.group_in_channels, problem.y.dtype, self.device, run
        )
        return with_spread(error, problem)

    @property
    def preparation(self) -> Hashable:
        return self.tiling

    @property
    def keepable_tile(self) -> Shape:
        """Kept transforms have fewer channels of padding."""
        channels = self.problem.group_in_channels, self.problem.group_out_channels
        is_whole = not any(each % _CHANNEL_MULTIPLE for each in channels)
        return gpu.keepable_tile(self.tiling, self.domain, self.device) if is_whole else ()

    @property
    def reads_gaps(self) -> bool:
        return True

    @property
    def units(self) -> int:
        """A fold reads across the tiles, so they are not sliced."""
        return 1 if self.folds else self.tiling.tiles

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        steps, nodes = gpu.gpu_nodes(
            conv,
            self.tiling,
            self.domain,
            self.device,
            self.tiling.tiles if self.folds else in_flight,
            channel_multiple=_CHANNEL_MULTIPLE,
            halves_once=True,
            folds=self.folds,
        )
        gemm = HopperBatchedGemm(
            **vars(replace(nodes.gemm, engine=Engine.OWN)),
            halves=self.shape.halves,
            fold=Fold(self.tiling.batch, self.tiling.axes[0]) if self.folds else None,
            tile=self.tile,
            processors=self.device.processors,
        )
        return steps + gpu.stage_steps(conv, nodes, (gemm,))


def hopper_variants(
    problem: ConvProblem, device: Device, tiling: Tiling, domain: Domain
) -> Iterator[Variant]:
    """`problem` is a forward convolution."""
    if not_hopper(device) or not domain.is_scaled or tiling.tiles == 0:
        return
    variant = HopperStaged(problem, device, tiling, domain, folds=False)
    rows = max(tiling.tiles, tiling.without_first_taps.tiles, variant.shape.columns)
    if variant.shape.gemms * rows > INDEX_LIMIT:
        return
    yield replace(
        variant, folds=tiling.can_fold and Fold(tiling.batch, tiling.axes[0]).gather.suits_copy_engine
    )
