"""Winograd down an image's rows on Hopper. V is stored, and the output transform is inside the GEMM."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Step
from graphconv.nodes.gemm.implicit_gemm import Operand
from graphconv.nodes.hopper.config import RowsTile, not_hopper
from graphconv.nodes.hopper.row_grid import RowGrid
from graphconv.nodes.hopper.winograd_rows import RowsWinograd
from graphconv.nodes.launch.guessed_scale import Guesses
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.nodes.winograd.filter_transform import WinogradFilter
from graphconv.nodes.winograd.row_input import RowInput, RowRepair, RunGrid
from graphconv.numerics.summation import tensor_core_errors
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.error_model import parking_gain, predicted_error, with_spread
from graphconv.numerics.winograd.matrices import transform
from graphconv.solvers.base import ConvBuffers, Solver, Variant, unsupported_device
from graphconv.solvers.cost.hopper_tiles import WholeVariant, rows_tiles
from graphconv.solvers.operands.data_gradient import as_forward, in_direction_of
from graphconv.solvers.operands.split_reduction import split_writer

# A tile's outputs, by the filter's height. Transforms of over 9 points lose too many digits for any type.
_OUTPUTS = {3: (3, 4, 5, 6, 7), 4: (3, 4, 5), 5: (2, 3, 4, 5)}
_SIGNAL_OUTPUTS = (3, 4)
# Split operands are summed on the tensor cores alone, whose drift is only known for this transform.
# M0 and M5 are added to the starts of two outputs, which so drift more than the others. As measured:
_SPLIT_TRANSFORM, _DRIFT_GAIN = transform(4, 3), 2.5


@dataclass(frozen=True)
class RowsVariant(WholeVariant[RowsTile]):
    """Of a forward convolution."""

    grid: RowGrid
    device: Device
    domain: Domain

    @property
    def is_split(self) -> bool:
        return self.domain is Domain.SPLIT

    @property
    def name(self) -> str:
        return f"winograd_rows_{'split' if self.is_split else 'fp16'}_{self.grid.transform.outputs}"

    @property
    def tiles(self) -> Sequence[RowsTile]:
        return rows_tiles(self.grid, self.domain.halves, self.device)

    @property
    def error(self) -> float:
        problem, tiling = self.grid.problem, self.grid.tiling
        # A split operand's small products are truncated like the large ones, in the same sums.
        terms = problem.group_in_channels * self.domain.parts
        error = predicted_error(tiling, self.domain, terms, problem.y.dtype, self.device)
        if self.is_split:
            error = math.hypot(error, _DRIFT_GAIN * tensor_core_errors(terms * tiling.pieces, self.device)[1])
        else:
            error = math.hypot(error, ROUNDING_ERROR[DType.FLOAT16] * parking_gain(tiling.upright_axes[1]))
        return with_spread(error, problem)

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        grid, processors = self.grid, self.device.processors
        columns, terms, samples = grid.problem.y.shape[1], grid.terms, grid.tiling.batch

        def operand(role: str, rows: int, taps: int, scales: int) -> Operand:
            shape = (grid.transform.size, 1, rows, self.domain.halves * taps * terms)
            return Operand(
                conv.new_buffer(role, TensorSpec.dense(shape, DType.FLOAT16)),
                conv.new_buffer(f"{role}_scales", TensorSpec.dense((scales,), DType.INT32)),
            )

        v, u = (
            operand("V", grid.x_tiling.tiles, 1, samples),
            operand("U", columns, grid.tiling.pieces, columns),
        )
        filters = WinogradFilter(
            operation=conv.operation,
            tiling=grid.tiling,
            domain=self.domain,
            halves_once=True,
            w=conv.w,
            u=u.packed,
            channel_exponents=u.exponents,
        )
        runs = RunGrid.of(grid.x_tiling, conv.x.spec, terms)
        rows = RowInput(
            operation=conv.operation,
            tiling=grid.x_tiling,
            domain=self.domain,
            halves_once=True,
            x=conv.x,
            v=v.packed,
            tile_exponents=None,
            sample_peaks=None,
            grid=runs,
            guesses=Guesses.new(conv.new_buffer, "V", samples, runs.parts(samples, processors)),
            processors=processors,
        )
        repair = RowRepair(**vars(replace(rows, tile_exponents=v.exponents)))
        gemm = RowsWinograd(
            operation=conv.operation,
            problem=grid.problem,
            transform=grid.transform,
            left=v,
            right=u,
            split_operands=self.is_split,
            writer=split_writer(conv, 1)[0],
            tile=self.tile,
            processors=processors,
        )
        return [Step.whole(node) for node in (filters, rows, repair, gemm)]


class RowsWinogradSolver(Solver):
    name = "winograd_rows"

    @property
    def suffixes(self) -> tuple[str, ...]:
        outputs = sorted(set().union(*_OUTPUTS.values()))
        return (*(f"fp16_{count}" for count in outputs), f"split_{_SPLIT_TRANSFORM.outputs}")

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device) or not_hopper(device):
            return refusal
        if problem.direction is Direction.BACKWARD_WEIGHTS or problem.is_integer:
            return "computes y and dx, in floats"
        if set(problem.stride) != {1} or problem.groups > 1:
            return "needs stride 1 and one group"
        forward = as_forward(problem)
        if not (grids := _grids(forward)):
            least, most = min(_OUTPUTS), max(_OUTPUTS)
            return f"needs a filter {least} to {most} high, or a 1-D one of {least} taps or more"
        if 0 in (forward.x.size, forward.y.size):
            return "has no tiles in an empty tensor"
        if max(map(_largest_count, grids)) > INDEX_LIMIT // 4:
            return f"counts its tiles and chunks up to {INDEX_LIMIT // 4:,}: split the input"
        if not any(self.variants(problem, device)):
            return "cannot hold so wide a filter's taps in shared memory"
        return None

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        for grid in _grids(as_forward(problem)):
            splits = problem.x.dtype is DType.FLOAT32 and grid.transform is _SPLIT_TRANSFORM
            for domain in (Domain.FP16_M32, *[Domain.SPLIT] * splits):
                if (variant := RowsVariant(grid, device, domain)).tiles:
                    yield in_direction_of(problem, device, variant)


def _grids(problem: ConvProblem) -> list[RowGrid]:
    if problem.rank > 1:
        taps = problem.filter_shape[-2]
        return [RowGrid(problem, transform(outputs, taps)) for outputs in _OUTPUTS.get(taps, ())]
    (taps,) = problem.filter_shape
    if taps < min(_OUTPUTS):
        return []

    def cheapest(outputs: int) -> RowGrid:
        """A piece starts where the next tile does, and the last may have one tap more."""
        grids = (RowGrid(problem, transform(outputs, min(piece, taps))) for piece in (outputs, outputs + 1))
        return min(grids, key=lambda grid: grid.transform.size * grid.tiling.pieces)

    return [cheapest(outputs) for outputs in _SIGNAL_OUTPUTS]


def _largest_count(grid: RowGrid) -> int:
    problem, shape = grid.problem, grid.shape(2)
    reach = max(*problem.dilation, *(abs(pad) for pads in problem.padding for pad in pads))
    return max(
        grid.x_tiling.tiles,
        shape.gemms * shape.rows * shape.columns // 128,
        RunGrid.of(grid.x_tiling, problem.x, shape.tap_terms).sample_runs,
        problem.x.size // problem.x.shape[0] // 4,
        shape.taps * max(shape.tap_terms, shape.columns),
        reach * max(grid.plane_rows * grid.tiling.pieces, 16),
    )
