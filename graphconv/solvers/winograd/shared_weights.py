"""Weight gradients around the V of another direction, so that a plan with both transforms that tensor once.

The forward pass makes V of x, and the data gradient makes it of dy. A data gradient is a forward convolution
with mirrored filters, so its V gives their gradient, where x takes dy's place as D.

V keeps a scale for each tile. D's tiles make up for those, and so all the products share one.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.gemm.batched_gemm import BatchedGemm
from graphconv.nodes.winograd.input_transform import Counterpart, WinogradInput
from graphconv.nodes.winograd.least_exponent import LeastExponent
from graphconv.nodes.winograd.weight_gradient import WinogradWeightGradient
from graphconv.numerics.winograd.error_model import predicted_weight_error, with_spread
from graphconv.numerics.winograd.keeping import CHANNEL_MULTIPLE
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers
from graphconv.solvers.operands.data_gradient import as_forward
from graphconv.solvers.winograd import gpu, weights
from graphconv.solvers.winograd.stages import reversed_taps
from graphconv.solvers.winograd.variant import WinogradVariant


def windowed_problem(problem: ConvProblem, windows: str) -> ConvProblem:
    """The forward convolution whose input is "x" or "dy"."""
    direction = Direction.FORWARD if windows == "x" else Direction.BACKWARD_DATA
    return as_forward(replace(problem, direction=direction))


@dataclass(frozen=True)
class SharedWeightGradient(WinogradVariant):
    """`tiling` is that of the `windowed_problem`. Where it has pieces, they are folded. It is not sliced."""

    windows: str  # the tensor that becomes V

    @property
    def name(self) -> str:
        return f"{super().name}{'_folded' * self.tiling.can_fold}_{self.windows}"

    @property
    def preparation(self) -> Hashable:
        return self.tiling

    @property
    def keepable_tile(self) -> Shape:
        return gpu.keepable_tile(self.tiling, self.domain, self.device) if self.windows == "x" else ()

    @property
    def error(self) -> float:
        run = self.tiling.tiles // self._chunks
        error = predicted_weight_error(self.tiling, self.domain, run, self.problem.w.dtype, self.device)
        return with_spread(error, self.problem)

    @property
    def units(self) -> int:
        return 1

    @property
    def _chunks(self) -> int:
        """V has no spare rows, so they are equal. A fold's taps must stay within a sample."""
        tiles = self.tiling.tiles
        if self.tiling.can_fold:
            return self.tiling.batch
        wanted = ceil_div(tiles, weights.summed_run(self.problem, self.tiling, self.domain, self.device))
        divisors = (chunks for chunks in range(1, 2 * wanted) if tiles % chunks == 0)
        return min(divisors, key=lambda chunks: max(chunks / wanted, wanted / chunks))

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        tiling, of_dy = gpu.as_kept(self.tiling, conv), self.windows == "dy"
        forward = replace(conv, problem=windowed_problem(conv.problem, self.windows))
        if of_dy:
            forward = replace(forward, x=conv.y, y=conv.x)
        steps, windows = gpu.input_stage(
            forward, tiling, self.domain, self.device, tiling.tiles, folds=tiling.can_fold
        )
        scan = weights.whole_scan(conv, "D", "x" if of_dy else "dy", forward.y, self.device)
        assert windows.tile_exponents is not None
        least = LeastExponent(
            operation=conv.operation,
            exponents=windows.tile_exponents,
            least=conv.new_buffer("V_least_scale", TensorSpec.dense((1,), DType.INT32)),
        )
        columns = round_up(forward.problem.group_out_channels, CHANNEL_MULTIPLE)
        shape = (tiling.positions, conv.problem.groups, tiling.tiles, columns)
        tiles = WinogradInput(
            operation=conv.operation,
            label=scan.label,
            tiling=tiling,
            domain=self.domain,
            role="gradient",
            x=forward.y,
            v=conv.new_buffer("D", TensorSpec.dense(shape, self.domain.operand_dtype)),
            tile_exponents=conv.new_buffer("D_scales", TensorSpec.dense((tiling.tiles,), DType.INT32)),
            sample_peaks=scan.peaks,
            counterpart=Counterpart(least.exponents, least.least, by_sample=tiling.can_fold),
        )
        m, gemms = self._products(conv, windows.v, tiles.v)
        output = WinogradWeightGradient(
            operation=conv.operation,
            tiling=tiling,
            domain=self.domain,
            m=m,
            dw=reversed_taps(conv.w, range(conv.problem.rank)) if of_dy else conv.w,
            chunks=self._chunks,
            input_exponents=least.least,
            gradient_exponents=tiles.tile_exponents,
        )
        sums = tuple(node for gemm in gemms for node in self.gemm.nodes(conv, gemm))
        steps += map(Step.whole, (*[windows] * ("x" not in conv.kept), least, scan, tiles))
        return [*steps, Step(sums, gemms[0].extent), Step.whole(output)]

    def _products(self, conv: ConvBuffers, v: Buffer, d: Buffer) -> tuple[Buffer, list[BatchedGemm]]:
        """M, and for each piece the GEMM that fills its columns."""
        tiling, chunks, of_dy = self.tiling, self._chunks, self.windows == "dy"
        filters, channels = (each.spec.shape[3] for each in ((v, d) if of_dy else (d, v)))
        shape = (tiling.positions, conv.problem.groups * chunks, filters, tiling.pieces * channels)
        m, gemms = conv.new_buffer("M", TensorSpec.dense(shape, DType.FLOAT32)), []
        for piece, (of_v, of_d) in enumerate(_meeting_rows(tiling, chunks)):
            operands = _terms(v, chunks, of_v), _terms(d, chunks, of_d)
            left, right = operands if of_dy else operands[::-1]
            gemms.append(
                BatchedGemm(
                    operation=conv.operation,
                    label=f"piece{piece}" if tiling.can_fold else "",
                    v=left,
                    u=right,
                    m=m.view((*shape[:3], channels), m.spec.strides, first=piece * channels),
                    rows=filters,
                    factor=1.0,
                    by_matrix=True,
                )
            )
        return m, gemms


def can_share(tiling: Tiling) -> bool:
    """A tap that meets only padding would leave its part of M unwritten."""
    return tiling.pieces == 1 or (tiling.can_fold and all(rows for rows, _ in _meeting_rows(tiling, 1)))


def _meeting_rows(tiling: Tiling, chunks: int) -> Iterator[tuple[range, range]]:
    """For each piece, the rows of a chunk of V and of D that are multiplied. Pieces count from the end."""
    if not tiling.can_fold:
        yield range(tiling.tiles // chunks), range(tiling.tiles // chunks)
        return
    axis = tiling.axes[0]
    in_a_plane = tiling.tiles // tiling.batch // axis.output_size
    for tap in reversed(range(axis.pieces)):
        shift = tap * axis.dilation - axis.pad_before
        first, end = max(-shift, 0), min(axis.output_size, axis.input_size - shift)
        yield (
            range((first + shift) * in_a_plane, (end + shift) * in_a_plane),
            range(first * in_a_plane, end * in_a_plane),
        )


def _terms(stack: Buffer, chunks: int, rows: range) -> Buffer:
    """Those rows of each chunk, transposed."""
    positions, groups, tiles, columns = stack.spec.shape
    strides = (stack.spec.strides[0], tiles // chunks * columns, 1, columns)
    return stack.view((positions, groups * chunks, columns, len(rows)), strides, first=rows.start * columns)
