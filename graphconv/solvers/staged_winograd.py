"""Staged Winograd: input transform, batched GEMM and output transform, with V and M in the workspace."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from graphconv.devices import Device
from graphconv.nodes.base import Step
from graphconv.problems import ConvProblem, Direction
from graphconv.solvers import winograd_cpu, winograd_gpu
from graphconv.solvers.base import Site, Solver, Variant, unsupported_device
from graphconv.tensors import Shape
from graphconv.winograd.domains import Domain
from graphconv.winograd.error_model import predicted_error
from graphconv.winograd.tiling import Tiling

# Larger transforms lose too many digits, and larger tiles do not fit in a GPU thread's registers.
_LARGEST_TRANSFORM = 8
_MOST_POSITIONS = 64
_TILE_SIZES = range(2, 7)

# Kernels number tiles, and the elements along an axis, with 32-bit integers.
_INDEX_LIMIT = 2**30


@dataclass(frozen=True)
class WinogradVariant(Variant):
    problem: ConvProblem
    device: Device
    tiling: Tiling
    domain: Domain

    @property
    def name(self) -> str:
        tile = "x".join(str(axis.transform.outputs) for axis in self.tiling.axes)
        return f"winograd_{tile}_{self.domain}"

    @property
    def error(self) -> float:
        problem = self.problem
        return predicted_error(
            self.tiling, self.domain, problem.group_in_channels, problem.y.dtype, self.device
        )

    @property
    def units(self) -> int:
        return self.tiling.tiles

    def lower(self, site: Site, in_flight: int) -> list[Step]:
        if self.tiling.tiles == 0:
            return []
        arrangement = winograd_gpu if self.device.is_gpu else winograd_cpu
        steps: list[Step] = arrangement.arrange(site, self.tiling, self.domain, self.device, in_flight)
        return steps


class StagedWinograd(Solver):
    name = "winograd"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device):
            return refusal
        if problem.direction is not Direction.FORWARD:
            return "computes the forward direction only"
        if set(problem.stride) != {1}:
            return f"needs stride 1, not {problem.stride}"
        tiles = _tiles(problem)
        if not tiles:
            return (
                f"has no tile for a filter of {problem.filter_shape}: a transformed tile holds at most "
                f"{_LARGEST_TRANSFORM} values along an axis and {_MOST_POSITIONS} in all"
            )
        reach = max(*problem.x.shape[1:], *problem.y.shape[1:], *itertools.chain(*problem.padding))
        if (
            max(Tiling.of(problem, tiles[0]).tiles, reach, max(problem.dilation) * _LARGEST_TRANSFORM)
            > _INDEX_LIMIT
        ):
            return (
                f"takes at most {_INDEX_LIMIT:,} tiles, and as many elements along an axis: split the input"
            )
        return None

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        for tile in _tiles(problem):
            tiling = Tiling.of(problem, tile)
            for domain in Domain:
                yield WinogradVariant(problem, device, tiling, domain)


def _tiles(problem: ConvProblem) -> list[Shape]:
    """The output tiles to consider, the smallest first."""
    per_axis = [
        [size for size in _TILE_SIZES if size + taps - 1 <= _LARGEST_TRANSFORM] if taps > 1 else [1]
        for taps in problem.filter_shape
    ]
    return [
        tile
        for tile in itertools.product(*per_axis)
        if math.prod(size + taps - 1 for size, taps in zip(tile, problem.filter_shape, strict=True))
        <= _MOST_POSITIONS
    ]
