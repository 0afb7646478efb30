"""The weight gradient on Hopper from patches that all the taps share, for thin layers at stride 1."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import channels_last_order
from graphconv.nodes.base import Step
from graphconv.nodes.gemm.cost import split_sum_seconds
from graphconv.nodes.hopper.config import GradientTile, not_hopper
from graphconv.nodes.hopper.cost import patch_gradient_seconds
from graphconv.nodes.hopper.patch_gradient import GradientGrid, PatchWeightGradient
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.numerics.summation import SUM_ERROR
from graphconv.solvers.base import ConvBuffers, Variant
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from graphconv.solvers.implicit_gemm.hopper import wgmma_error
from graphconv.solvers.operands.packing import OperandForm, prepare_operand
from graphconv.solvers.operands.split_reduction import MOST_TERMS_PER_SPLIT, split_writer

_CHANNELS = (32, 64)
_CONSUMERS = (2, 3)
# By the number of spatial axes: the sizes along D, H and W, where an image's rows count as planes.
_SIZES = {
    1: [(1, 1, 64), (1, 1, 128), (1, 1, 192)],
    2: [(4, 1, 32), (4, 1, 64), (7, 1, 16), (7, 1, 32), (8, 1, 16), (8, 1, 32), (16, 1, 16)],
    3: [(1, 8, 8), (2, 8, 8), (4, 8, 8), (2, 16, 8)],
}


@dataclass(frozen=True)
class PatchWeightsVariant(TiledVariant[GradientTile]):
    problem: ConvProblem
    device: Device

    @property
    def form(self) -> OperandForm:
        return OperandForm.BF16 if self.problem.x.dtype is DType.BFLOAT16 else OperandForm.FP16

    @property
    def name(self) -> str:
        return f"implicit_gemm_{self.form}_patches"

    @property
    def tiles(self) -> Sequence[GradientTile]:
        return _tiles(self.problem, self.device)

    @property
    def rounds_operands(self) -> bool:
        return self.problem.x.dtype is DType.FLOAT32

    @property
    def error(self) -> float:
        terms = min(self.problem.y.size // self.problem.y.shape[1], MOST_TERMS_PER_SPLIT)
        products = wgmma_error(self.problem, self.form, terms, self.device)
        return math.hypot(products, SUM_ERROR * math.sqrt(self.units))

    @property
    def units(self) -> int:
        """The partial results of a split sum."""
        return self.tile.splits

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        grid = GradientGrid(self.problem, self.tile)
        # The sum runs over samples, so their scales could not be taken out again.
        (dy, dy_steps), (x, x_steps) = (
            prepare_operand(conv, role, tensor, self.form, self.device, groups=1, one_scale=True)
            for role, tensor in (("y", conv.y), ("x", conv.x))
        )
        order = channels_last_order(len(self.problem.w.shape))
        writer, total = split_writer(conv, _splits(grid, in_flight), order)
        gemm = PatchWeightGradient(
            operation=conv.operation,
            problem=self.problem,
            left=dy,
            right=x,
            split_operands=False,
            writer=writer,
            tile=self.tile,
            processors=self.device.processors,
        )
        return [*dy_steps, *x_steps, Step.whole(gemm), *total]


def patch_weights_variants(problem: ConvProblem, device: Device) -> Iterator[Variant]:
    if not_hopper(device) or problem.direction is not Direction.BACKWARD_WEIGHTS or problem.is_integer:
        return
    points = [tensor.size // tensor.shape[1] for tensor in problem.sources]
    farthest = max(*points, *(abs(pad) for pads in problem.padding for pad in pads))
    applies = set(problem.stride) == {1} and min(points) > 0
    if applies and farthest <= INDEX_LIMIT // 4 and _tiles(problem, device):
        yield PatchWeightsVariant(problem, device)


def _splits(grid: GradientGrid, wanted: int) -> int:
    """Each has something to sum, and none too much."""
    fewest = ceil_div(grid.summed_tiles, MOST_TERMS_PER_SPLIT // math.prod(grid.tile.size))
    return min(max(wanted, fewest), grid.summed_tiles)


@functools.lru_cache(maxsize=256)
def _tiles(problem: ConvProblem, device: Device) -> list[GradientTile]:
    seconds = {}
    for channels, size, consumers in itertools.product(_CHANNELS, _SIZES[problem.rank], _CONSUMERS):
        grid = GradientGrid(problem, GradientTile(channels, 2 * channels, 1, *size, consumers, 1))
        if grid.is_valid:
            # Splitting pays by filling whole waves of blocks.
            jobs = math.prod(grid.channel_blocks)
            waves = ceil_div(_splits(grid, 1) * jobs, device.processors)
            splits = _splits(grid, waves * device.processors // jobs)
            total = split_sum_seconds(problem.w, splits, device)
            seconds[replace(grid.tile, splits=splits)] = patch_gradient_seconds(grid, splits, device) + total
    return sorted(seconds, key=seconds.__getitem__)
