"""Staged Winograd on a GPU: one launch a stage, or a loop over slices of tiles when memory is short."""


from graphconv.devices import Device
from graphconv.nodes.base import Step
from graphconv.nodes.range_scan import can_scan, parts_per_sample
from graphconv.sizes import ceil_div
from graphconv.solvers.base import Site
from graphconv.solvers.winograd_nodes import build_nodes
from graphconv.winograd.domains import Domain
from graphconv.winograd.tiling import Tiling

# cuBLAS's tensor-core kernels want rows of whole 16-byte units.
_CHANNEL_MULTIPLE = 8

# Below this a launch does next to nothing, and the launches run into the hundreds of thousands.
_SMALLEST_SLICE = 16


def arrange(site: Site, tiling: Tiling, domain: Domain, device: Device, in_flight: int) -> list[Step]:
    x = site.problem.x
    slices = ceil_div(tiling.tiles, max(in_flight, _SMALLEST_SLICE))
    rows = ceil_div(tiling.tiles, slices)
    scans = not x.channels_last and can_scan(x)
    nodes = build_nodes(
        site,
        tiling,
        domain,
        rows=rows,
        channel_multiple=_CHANNEL_MULTIPLE,
        scan_parts=parts_per_sample(x, device.processors) if scans else 0,
    )
    steps = [Step.whole(node) for node in (nodes.filter, nodes.scan) if node is not None]
    stages = (nodes.input, nodes.gemm, nodes.output)
    # Apart, the stages let y take the place of x or V.
    return steps + ([Step.whole(stage) for stage in stages] if slices == 1 else [Step(stages, rows)])
