"""The buffers and nodes of a staged Winograd convolution, wired together for a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

from graphconv.core.dtypes import DType
from graphconv.core.sizes import round_up
from graphconv.core.tensors import TensorSpec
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
    filter: WinogradFilter
    input: WinogradInput
    gemm: BatchedGemm
    output: WinogradOutput


def input_nodes(
    conv: ConvBuffers,
    tiling: Tiling,
    domain: Domain,
    *,
    rows: int,
    channel_multiple: int,
    scan_parts: int = 0,
    halves_once: bool = False,
    folds: bool = False,
) -> tuple[RangeScan | None, WinogradInput]:
    """V holds `rows` tiles. With `scan_parts`, scales are per sample.

    If the GEMM `folds` the first axis into its sum, V holds all of x's planes, each once. Equal Vs come from
    equal nodes, whatever the GEMM makes of them, so that convolutions can share one.
    """
    problem, name = conv.problem, conv.operation
    if folds:
        tiling = tiling.without_first_taps
        rows = tiling.tiles
    parts = domain.halves if halves_once else domain.parts
    depth = tiling.pieces * parts * round_up(problem.group_in_channels, channel_multiple)
    shape = (tiling.positions, problem.groups, rows, depth)
    v = conv.new_buffer("V", TensorSpec.dense(shape, domain.operand_dtype))
    tile_exponents = peaks = None
    if domain.is_scaled:
        tile_exponents = conv.new_buffer("V_scales", TensorSpec.dense((rows,), DType.INT32))
        if scan_parts:
            peaks = conv.new_buffer("peaks", TensorSpec.dense((tiling.batch, scan_parts), DType.FLOAT32))
    return None if peaks is None else RangeScan(operation=name, x=conv.x, peaks=peaks), WinogradInput(
        operation=name,
        tiling=tiling,
        domain=Domain.FP16_M32 if domain is Domain.FP16_M16 else domain,
        halves_once=halves_once and domain is Domain.SPLIT,
        x=conv.x,
        v=v,
        tile_exponents=tile_exponents,
        sample_peaks=peaks,
    )


def build_nodes(
    conv: ConvBuffers,
    tiling: Tiling,
    domain: Domain,
    transform: WinogradInput,
    *,
    channel_multiple: int,
    folds: bool = False,
) -> WinogradNodes:
    """Around the input's `transform`."""
    problem, name, v = conv.problem, conv.operation, transform.v
    positions, groups, v_rows, v_depth = v.spec.shape
    rows, depth = (tiling.tiles, tiling.pieces * v_depth) if folds else (v_rows, v_depth)
    columns = round_up(problem.group_out_channels, channel_multiple)
    u = conv.new_buffer("U", TensorSpec.dense((positions, groups, columns, depth), domain.operand_dtype))
    m = conv.new_buffer("M", TensorSpec.dense((positions, groups, rows, columns), domain.product_dtype))
    channel_exponents = None
    if domain.is_scaled:
        channel_exponents = conv.new_buffer("U_scales", TensorSpec.dense((groups * columns,), DType.INT32))
    if kept := conv.kept.get("w"):
        u, channel_exponents = kept.values, kept.exponents.view((groups * columns,), (1,))

    return WinogradNodes(
        filter=WinogradFilter(
            operation=name,
            tiling=tiling,
            domain=domain,
            halves_once=transform.halves_once,
            # Pieces count from the filter's end, and a fold's taps from its start.
            w=reversed_taps(conv.w, [0]) if folds else conv.w,
            u=u,
            channel_exponents=channel_exponents,
        ),
        input=transform,
        gemm=BatchedGemm(operation=name, v=v, u=u, m=m, rows=tiling.tiles, factor=domain.gemm_factor),
        output=WinogradOutput(
            operation=name,
            tiling=tiling,
            domain=domain,
            m=m,
            y=conv.y,
            tile_exponents=transform.tile_exponents,
            exponents_per_sample=v_rows // tiling.batch if folds else 0,
            channel_exponents=channel_exponents,
        ),
    )


def reversed_taps(w: Buffer, axes: Iterable[int]) -> Buffer:
    """Along those of the spatial axes."""
    strides, first = list(w.spec.strides), 0
    for axis in axes:
        first += (w.spec.shape[2 + axis] - 1) * strides[2 + axis]
        strides[2 + axis] *= -1
    return w.view(w.spec.shape, strides, first)
