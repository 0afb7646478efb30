"""The buffers and nodes of a staged Winograd convolution, wired together for a GPU."""

from dataclasses import dataclass

from graphconv.core.dtypes import DType
from graphconv.core.sizes import round_up
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.gemm.batched_gemm import BatchedGemm
from graphconv.nodes.winograd.filter_transform import WinogradFilter
from graphconv.nodes.winograd.input_transform import WinogradInput
from graphconv.nodes.winograd.output_transform import WinogradOutput
from graphconv.nodes.winograd.range_scan import RangeScan
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers


@dataclass(frozen=True)
class WinogradNodes:
    scan: RangeScan | None
    filter: WinogradFilter
    input: WinogradInput
    gemm: BatchedGemm
    output: WinogradOutput


def build_nodes(
    conv: ConvBuffers,
    tiling: Tiling,
    domain: Domain,
    *,
    rows: int,
    copies: int = 1,
    channel_multiple: int = 1,
    scan_parts: int = 0,
    tile_order: Shape | None = None,
    filter_order: Shape | None = None,
    halves_once: bool = False,
    folds: bool = False,
) -> WinogradNodes:
    """V and M hold `rows` tiles, `copies` times over. With `scan_parts`, scales are per sample.

    `tile_order` is the memory order of V's and M's axes, and `filter_order` that of U's. If the GEMM
    `folds` the first axis into its sum, V holds all of x's planes, each once.
    """
    problem, name = conv.problem, conv.operation
    stack = (tiling.positions, problem.groups)
    piece_depth = (domain.halves if halves_once else domain.parts) * round_up(
        problem.group_in_channels, channel_multiple
    )
    depth, columns = tiling.pieces * piece_depth, round_up(problem.group_out_channels, channel_multiple)
    x_tiling = tiling.without_first_taps if folds else tiling
    v_rows = x_tiling.tiles if folds else rows

    v_shape = (*stack, v_rows, x_tiling.pieces * piece_depth)
    v = conv.new_buffer("V", TensorSpec.dense(v_shape, domain.operand_dtype, tile_order), copies)
    u = conv.new_buffer("U", TensorSpec.dense((*stack, columns, depth), domain.operand_dtype, filter_order))
    m = conv.new_buffer(
        "M", TensorSpec.dense((*stack, rows, columns), domain.product_dtype, tile_order), copies
    )
    tile_exponents = channel_exponents = peaks = None
    if domain.is_scaled:
        tile_exponents = conv.new_buffer("V_scales", TensorSpec.dense((v_rows,), DType.INT32), copies)
        channel_exponents = conv.new_buffer(
            "U_scales", TensorSpec.dense((problem.groups * columns,), DType.INT32)
        )
        if scan_parts:
            peaks = conv.new_buffer("peaks", TensorSpec.dense((tiling.batch, scan_parts), DType.FLOAT32))

    return WinogradNodes(
        scan=None if peaks is None else RangeScan(operation=name, x=conv.x, peaks=peaks),
        filter=WinogradFilter(
            operation=name,
            tiling=tiling,
            domain=domain,
            halves_once=halves_once,
            w=_first_taps_reversed(conv.w) if folds else conv.w,
            u=u,
            channel_exponents=channel_exponents,
        ),
        input=WinogradInput(
            operation=name,
            tiling=x_tiling,
            domain=domain,
            halves_once=halves_once,
            x=conv.x,
            v=v,
            tile_exponents=tile_exponents,
            sample_peaks=peaks,
        ),
        gemm=BatchedGemm(operation=name, v=v, u=u, m=m, rows=tiling.tiles, factor=domain.gemm_factor),
        output=WinogradOutput(
            operation=name,
            tiling=tiling,
            domain=domain,
            m=m,
            y=conv.y,
            tile_exponents=tile_exponents,
            exponents_per_sample=v_rows // tiling.batch if folds else 0,
            channel_exponents=channel_exponents,
        ),
    )


def _first_taps_reversed(w: Buffer) -> Buffer:
    """Pieces count from the filter's end, and a fold's taps from its start."""
    outer, channel, first, *rest = w.spec.strides
    return w.view(w.spec.shape, (outer, channel, -first, *rest), first=(w.spec.shape[2] - 1) * first)
