"""Staged Winograd on the CPU: threads take cache-sized slices of tiles through all three stages."""

from graphconv.devices import Device
from graphconv.nodes.base import Step
from graphconv.sizes import ceil_div
from graphconv.solvers.base import Site
from graphconv.solvers.winograd_nodes import build_nodes
from graphconv.winograd.domains import Domain
from graphconv.winograd.tiling import Tiling


def arrange(site: Site, tiling: Tiling, domain: Domain, device: Device, in_flight: int) -> list[Step]:
    workers = min(device.processors, in_flight, tiling.tiles)
    rows = min(128, ceil_div(tiling.tiles, workers), in_flight // workers)
    nodes = build_nodes(site, tiling, domain, rows=rows, copies=workers, scan_parts=1)
    steps = [Step.whole(node, workers) for node in (nodes.filter, nodes.scan) if node is not None]
    return [*steps, Step((nodes.input, nodes.gemm, nodes.output), rows, workers)]
