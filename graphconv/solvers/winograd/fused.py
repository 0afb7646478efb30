"""Fused Winograd: F(2, 3) along one axis inside Hopper's GEMM, for layers too narrow to pay for staging."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import round_up
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Step
from graphconv.nodes.gemm.implicit_gemm import Operand
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.hopper.config import FusedTile, not_hopper
from graphconv.nodes.hopper.fused_grid import (
    TAPS,
    TILE_INPUTS,
    TILE_OUTPUTS,
    tall_image,
    upright,
)
from graphconv.nodes.hopper.winograd_fused import FusedWinograd, overflows_spec
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.nodes.winograd.filter_transform import WinogradFilter
from graphconv.numerics.summation import PAIR_ROUNDING, tensor_core_errors
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.error_model import axis_gain, with_spread
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers, Solver, Variant, unsupported_device
from graphconv.solvers.cost.hopper_tiles import WholeVariant, fused_grids, fused_tiles
from graphconv.solvers.operands.data_gradient import as_forward, in_direction_of
from graphconv.solvers.operands.packing import OperandForm, counted_chunks, prepare_operand
from graphconv.solvers.operands.split_reduction import split_writer

_MERGED_CHANNELS = 32
_THIN_GROUPS = (4, 8, 16)


@dataclass(frozen=True)
class FusedVariant(WholeVariant[FusedTile]):
    """`problem` is a forward convolution, each of whose groups is `merged_groups` of the user's."""

    problem: ConvProblem
    device: Device
    merged_groups: int
    stored_width: int | None = None  # of a block, where it is none of the likeliest

    @classmethod
    def of(cls, problem: ConvProblem, device: Device) -> "FusedVariant":
        """Thin groups fill a stage together, with zeros between them in U."""
        channels = problem.group_in_channels
        merged = _MERGED_CHANNELS // channels if channels in _THIN_GROUPS else 1
        if problem.groups % merged:
            return cls(problem, device, 1)
        w = TensorSpec.dense((problem.w.shape[0], channels * merged, *problem.filter_shape), problem.w.dtype)
        return cls(replace(problem, w=w, groups=problem.groups // merged), device, merged)

    @property
    def form(self) -> OperandForm:
        return OperandForm.BF16 if self.problem.x.dtype is DType.BFLOAT16 else OperandForm.FP16

    @property
    def tiling(self) -> Tiling:
        axis = max(self.problem.rank - 2, 0)
        tile, piece = (
            [size if index == axis else 1 for index in range(self.problem.rank)]
            for size in (TILE_OUTPUTS, TAPS)
        )
        return Tiling.of(self.problem, tuple(tile), tuple(piece))

    @property
    def name(self) -> str:
        return f"winograd_fused_{'merged_' if self.merged_groups > 1 else ''}{self.form}"

    @property
    def tiles(self) -> Sequence[FusedTile]:
        return fused_tiles(self.problem, self.device, self.stored_width)

    def with_settings(self, settings: Mapping[str, int]) -> Variant | None:
        of_that_width = replace(self, stored_width=settings.get("block_width"))
        return super().with_settings(settings) or WholeVariant.with_settings(of_that_width, settings)

    @property
    def error(self) -> float:
        problem, tiling, rounding = self.problem, self.tiling, ROUNDING_ERROR[self.form.dtype]
        power = math.prod(map(axis_gain, tiling.axes)) ** 2
        # The outer two of U's four positions are single taps, which need no rounding if they had its type.
        # So the inner two carry U's error, as much as a direct sum would.
        is_packed = problem.x.dtype is DType.FLOAT32
        roundings = PAIR_ROUNDING**2 * power + (1 + power if is_packed else max(power - 2 / 3, 1))
        noise, drift = tensor_core_errors(
            2 * tiling.pieces * problem.group_in_channels // self.merged_groups, self.device
        )
        error = math.hypot(rounding * math.sqrt(roundings), noise, drift, ROUNDING_ERROR[problem.y.dtype])
        return with_spread(error, problem)

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        problem, tile, device = self.problem, self.tile, self.device
        grid, filters = fused_grids(problem)[tile.block_width], self._filter_transform(conv)
        left, steps = prepare_operand(
            conv,
            "x",
            conv.x,
            self.form,
            device,
            groups=problem.groups,
            one_scale=False,
            map_grid=tall_image(problem.x),
        )
        fused = FusedWinograd(
            operation=conv.operation,
            problem=problem,
            left=left,
            right=Operand(filters.u, filters.channel_exponents),
            split_operands=False,
            writer=split_writer(conv, 1)[0],
            scratch=conv.new_buffer("overflows", overflows_spec(problem, grid, tile)),
            grid=grid,
            tile=tile,
            processors=device.processors,
        )
        return [Step.whole(filters), *steps, Step.whole(fused)]

    def _filter_transform(self, conv: ConvBuffers) -> WinogradFilter:
        """bfloat16 has float32's range, and needs no scale."""
        problem, tiling, is_scaled = self.problem, self.tiling, self.form is OperandForm.FP16
        terms = tiling.pieces * round_up(problem.group_in_channels, CHUNK)
        shape = (TILE_INPUTS, problem.groups, problem.group_out_channels, terms)
        scales = TensorSpec.dense(problem.w.shape[:1], DType.INT32)
        return WinogradFilter(
            operation=conv.operation,
            tiling=tiling,
            domain=Domain.FP16_M32 if is_scaled else Domain.FP32,
            w=conv.w,
            u=conv.new_buffer("U", TensorSpec.dense(shape, self.form.dtype)),
            channel_exponents=conv.new_buffer("U_scales", scales) if is_scaled else None,
            merged_groups=self.merged_groups,
        )


class FusedWinogradSolver(Solver):
    name = "winograd_fused"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device) or not_hopper(device):
            return refusal
        if problem.direction is Direction.BACKWARD_WEIGHTS or problem.is_integer:
            return "computes y and dx, in floats"
        if set(problem.stride) != {1}:
            return f"needs stride 1, not {problem.stride}"
        if (upright(problem.filter_shape, 1)[1], upright(problem.dilation, 1)[1]) != (TAPS, 1):
            return f"needs a filter {TAPS} high, and no dilation along the height"
        forward = as_forward(problem)
        if forward.x.size == 0:
            return "has no tiles in an empty batch"
        points = (tensor.size // tensor.shape[1] for tensor in (forward.x, forward.y))
        # Four times as many chunks of x can be packed.
        chunks = counted_chunks(forward.x, forward.groups, OperandForm.FP16) // 4
        largest = max(*points, chunks, forward.y.size // CHUNK, problem.w.size)
        if max(largest, *(abs(pad) for pads in forward.padding for pad in pads)) > INDEX_LIMIT // 4:
            return f"counts its points and blocks up to {INDEX_LIMIT // 4:,}: split the input"
        if not fused_grids(forward):
            return "cannot hold so wide a filter's inputs in shared memory"
        if not FusedVariant.of(forward, device).tiles:
            return "needs groups of 4, 8 or 16 channels that add up to 32, or of a multiple of 32"
        return None

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        yield in_direction_of(problem, device, FusedVariant.of(as_forward(problem), device))
