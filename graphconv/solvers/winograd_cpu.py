"""Staged Winograd on the CPU: threads take cache-sized slices of tiles through all three stages.

Every slice reads all of U. Where that would cost more than sending V and M through memory, the stages
run apart instead, and the threads share the GEMM by matrix.
"""

import math
from dataclasses import replace

from graphconv.devices import Device
from graphconv.dtypes import DType
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.cpu import layout
from graphconv.nodes.range_scan import parts_per_sample
from graphconv.sizes import ceil_div, round_up
from graphconv.solvers.base import Site
from graphconv.solvers.winograd_nodes import WinogradNodes, build_nodes
from graphconv.tensors import TensorSpec
from graphconv.winograd.domains import Domain
from graphconv.winograd.tiling import Tiling

KNOBS: dict[str, int] = {}


def arrange(site: Site, tiling: Tiling, domain: Domain, device: Device, in_flight: int) -> list[Step]:
    workers = min(device.processors, in_flight, tiling.tiles)
    most_rows = KNOBS.get("rows", 128) if in_flight >= tiling.tiles else min(128, in_flight // workers)
    rows = ceil_div(tiling.tiles, round_up(ceil_div(tiling.tiles, most_rows), workers))
    apart = KNOBS.get("apart")
    if apart:
        nodes = _nodes(site, tiling, domain, device, rows=tiling.tiles, copies=1, workers=workers)
        stages = (nodes.input, replace(nodes.gemm, by_matrix=True), nodes.output)
        steps = [Step.whole(stage, workers) for stage in stages]
    else:
        nodes = _nodes(site, tiling, domain, device, rows=rows, copies=workers, workers=workers)
        steps = [Step((nodes.input, nodes.gemm, nodes.output), rows, workers)]
    return [Step.whole(node, workers) for node in (nodes.filter, nodes.scan) if node is not None] + steps


def _nodes(
    site: Site, tiling: Tiling, domain: Domain, device: Device, *, rows: int, copies: int, workers: int
) -> WinogradNodes:
    """The nodes with V and M laid out for the CPU, and with scratch for each of `workers`."""
    problem = site.problem
    nodes = build_nodes(
        site,
        tiling,
        domain,
        rows=rows,
        copies=copies,
        scan_parts=parts_per_sample(problem.x, device.processors),
        filter_order=layout.FILTER_ORDER,
    )
    v, m = (
        replace(buffer, spec=layout.tile_major(buffer.spec.shape, buffer.spec.dtype))
        for buffer in (nodes.gemm.v, nodes.gemm.m)
    )

    def scratch(role: str, size: int) -> Buffer:
        return site.new_buffer(f"{role}_scratch", TensorSpec.dense((size,), DType.UINT8), workers)

    filter_bytes = layout.filter_strip_shape(tiling, problem.group_out_channels).nbytes
    input_bytes = layout.strip_shape(tiling, problem.x).nbytes
    output_bytes = layout.output_strip_bytes(tiling, problem.y)
    gemm_scratch = None
    if domain.is_scaled:
        input_bytes += layout.padded_bytes(layout.staging(v.spec, domain.parts))
        output_bytes += layout.padded_bytes(layout.staging(m.spec))
        widened = layout.widened_shapes(problem.groups, rows, nodes.gemm.depth, nodes.gemm.columns)
        gemm_scratch = scratch("gemm", layout.FLOAT_BYTES * sum(map(math.prod, widened)))
    return WinogradNodes(
        scan=nodes.scan,
        filter=replace(nodes.filter, scratch=scratch("filter", filter_bytes)),
        input=replace(nodes.input, v=v, scratch=scratch("input", input_bytes)),
        gemm=replace(nodes.gemm, v=v, m=m, scratch=gemm_scratch),
        output=replace(nodes.output, m=m, scratch=scratch("output", output_bytes)),
    )
