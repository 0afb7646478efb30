"""The buffers and nodes of a staged Winograd convolution, wired together for either device."""

from dataclasses import dataclass

from graphconv.dtypes import DType
from graphconv.nodes.batched_gemm import BatchedGemm
from graphconv.nodes.range_scan import RangeScan
from graphconv.nodes.winograd_filter import WinogradFilter
from graphconv.nodes.winograd_input import WinogradInput
from graphconv.nodes.winograd_output import WinogradOutput
from graphconv.sizes import round_up
from graphconv.solvers.base import Site
from graphconv.tensors import Shape, TensorSpec
from graphconv.winograd.domains import Domain
from graphconv.winograd.tiling import Tiling


@dataclass(frozen=True)
class WinogradNodes:
    scan: RangeScan | None
    filter: WinogradFilter
    input: WinogradInput
    gemm: BatchedGemm
    output: WinogradOutput


def build_nodes(
    site: Site,
    tiling: Tiling,
    domain: Domain,
    *,
    rows: int,
    copies: int = 1,
    channel_multiple: int = 1,
    scan_parts: int = 0,
    tile_order: Shape | None = None,
    filter_order: Shape | None = None,
) -> WinogradNodes:
    """V and M hold `rows` tiles, `copies` times over. With `scan_parts`, scales are per sample.

    `tile_order` is the memory order of V's and M's axes, and `filter_order` that of U's.
    """
    problem, name = site.problem, site.operation
    stack = (tiling.positions, problem.groups)
    depth = domain.parts * tiling.pieces * round_up(problem.group_in_channels, channel_multiple)
    columns = round_up(problem.group_out_channels, channel_multiple)

    v = site.new_buffer(
        "V", TensorSpec.dense((*stack, rows, depth), domain.operand_dtype, tile_order), copies
    )
    u = site.new_buffer("U", TensorSpec.dense((*stack, columns, depth), domain.operand_dtype, filter_order))
    m = site.new_buffer(
        "M", TensorSpec.dense((*stack, rows, columns), domain.product_dtype, tile_order), copies
    )
    tile_exponents = channel_exponents = peaks = None
    if domain.is_scaled:
        tile_exponents = site.new_buffer("V_scales", TensorSpec.dense((rows,), DType.INT32), copies)
        channel_exponents = site.new_buffer(
            "U_scales", TensorSpec.dense((problem.groups * columns,), DType.INT32)
        )
        if scan_parts:
            peaks = site.new_buffer("peaks", TensorSpec.dense((tiling.batch, scan_parts), DType.FLOAT32))

    return WinogradNodes(
        scan=None if peaks is None else RangeScan(operation=name, x=site.x, peaks=peaks),
        filter=WinogradFilter(
            operation=name, tiling=tiling, domain=domain, w=site.w, u=u, channel_exponents=channel_exponents
        ),
        input=WinogradInput(
            operation=name,
            tiling=tiling,
            domain=domain,
            x=site.x,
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
            y=site.y,
            tile_exponents=tile_exponents,
            channel_exponents=channel_exponents,
            bias=site.bias,
            residual=site.residual,
            epilogue=site.epilogue,
        ),
    )
