"""Staged Winograd: input transform, batched GEMM and output transform, with V and M in the workspace."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import Shape
from graphconv.nodes.base import Step
from graphconv.numerics.winograd.candidates import LARGEST_TRANSFORM, MOST_PIECES, candidate_tilings
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.error_model import predicted_error, predicted_weight_error, with_spread
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers, Solver, Variant, unsupported_device
from graphconv.solvers.operands.data_gradient import as_forward, in_direction_of
from graphconv.solvers.winograd import cpu, gpu, hopper, weights
from graphconv.solvers.winograd.gemm_engines import engines_for
from graphconv.solvers.winograd.shared_weights import SharedWeightGradient, can_share, windowed_problem
from graphconv.solvers.winograd.variant import WinogradVariant

# Kernels number tiles, the elements along an axis and those of a filter with 32-bit integers.
_INDEX_LIMIT = 2**30


@dataclass(frozen=True)
class Forward(WinogradVariant):
    slice_tiles: int | None = None  # on the CPU, where tuning has set it

    @property
    def settings(self) -> Mapping[str, int]:
        return super().settings if self.slice_tiles is None else {"slice_tiles": self.slice_tiles}

    def alternatives(self) -> Iterator[Variant]:
        if self.device.is_gpu or self.tiling.tiles == 0:
            return super().alternatives()
        sizes = cpu.slices_worth_timing(self.tiling, self.device)
        return (replace(self, slice_tiles=size) for size in (None, *sizes) if size != self.slice_tiles)

    @property
    def error(self) -> float:
        problem = self.problem
        error = predicted_error(
            self.tiling, self.domain, problem.group_in_channels, problem.y.dtype, self.device
        )
        return with_spread(error, problem)

    @property
    def preparation(self) -> Hashable:
        return self.tiling

    @property
    def keepable_tile(self) -> Shape:
        return gpu.keepable_tile(self.tiling, self.domain, self.device)

    @property
    def reads_gaps(self) -> bool:
        return True

    @property
    def units(self) -> int:
        return self.tiling.tiles

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        if self.tiling.tiles == 0:
            return []
        if self.device.is_gpu:
            return gpu.arrange(conv, self.tiling, self.domain, self.gemm, self.device, in_flight)
        return cpu.arrange(conv, self.tiling, self.domain, self.device, in_flight, self.slice_tiles)


class WeightGradient(WinogradVariant):
    """The tile is that of dy. The work is not sliced."""

    @property
    def error(self) -> float:
        run = weights.summed_run(self.problem, self.tiling, self.domain, self.device)
        error = predicted_weight_error(self.tiling, self.domain, run, self.problem.w.dtype, self.device)
        return with_spread(error, self.problem)

    @property
    def units(self) -> int:
        return 1

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        return weights.arrange(conv, self.tiling, self.domain, self.gemm, self.device)


class StagedWinograd(Solver):
    name = "winograd"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device):
            return refusal
        if problem.sources[0].dtype is DType.INT8:
            return "is not exact for int8: its transforms round"
        if set(problem.stride) != {1}:
            return f"needs stride 1, not {problem.stride}"
        if problem.direction is Direction.BACKWARD_WEIGHTS and problem.x.size == 0:
            return "has no tiles to sum over in an empty batch"
        if not candidate_tilings(problem):
            return f"would cut a filter of {problem.filter_shape} into more than {MOST_PIECES} pieces an axis"
        if not _tilings(as_forward(problem)):
            return (
                f"takes at most {_INDEX_LIMIT:,} tiles, and as many elements along an axis: split the input"
            )
        return None

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        tiled = as_forward(problem)
        of_weights = problem.direction is Direction.BACKWARD_WEIGHTS
        kind, domains = (WeightGradient, weights.domains(device)) if of_weights else (Forward, tuple(Domain))
        for tiling, domain in itertools.product(_tilings(tiled), domains):
            engines = engines_for(domain.operand_dtype, device)
            found: list[Variant] = [kind(tiled, device, tiling, domain, gemm) for gemm in engines]
            if not of_weights:
                found += hopper.hopper_variants(tiled, device, tiling, domain)
            yield from (in_direction_of(problem, device, variant) for variant in found)
        if of_weights and device.is_gpu:
            domain = Domain.FP16_M32
            for windows, gemm in itertools.product(("x", "dy"), engines_for(domain.operand_dtype, device)):
                for tiling in filter(can_share, _tilings(windowed_problem(problem, windows))):
                    yield SharedWeightGradient(problem, device, tiling, domain, gemm, windows)


def _tilings(problem: ConvProblem) -> list[Tiling]:
    """The candidates that kernels can index."""
    largest = max(
        *problem.x.shape[1:],
        *problem.y.shape[1:],
        *map(abs, itertools.chain(*problem.padding)),
        max(problem.dilation) * LARGEST_TRANSFORM,
        math.prod(problem.w.shape[1:]),
    )
    return [
        tiling
        for tiling in candidate_tilings(problem)
        if max(largest, tiling.tiles * tiling.pieces) <= _INDEX_LIMIT
    ]
