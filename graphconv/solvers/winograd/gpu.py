"""Staged Winograd on a GPU: one launch a stage, or a loop over slices of tiles when memory is short."""

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div
from graphconv.nodes.base import Node, Step
from graphconv.nodes.winograd.input_transform import WinogradInput
from graphconv.nodes.winograd.range_scan import parts_per_sample
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers
from graphconv.solvers.operands.rearranging import with_dense_samples
from graphconv.solvers.winograd.gemm_engines import GemmEngine
from graphconv.solvers.winograd.stages import WinogradNodes, build_nodes, input_nodes

# cuBLAS's tensor-core kernels want rows of whole 16-byte units.
CHANNEL_MULTIPLE = 8

# Below this a launch does next to nothing, and the launches run into the hundreds of thousands.
_SMALLEST_SLICE = 16


def arrange(
    conv: ConvBuffers, tiling: Tiling, domain: Domain, engine: GemmEngine, device: Device, in_flight: int
) -> list[Step]:
    steps, nodes = gpu_nodes(conv, tiling, domain, device, in_flight)
    return steps + stage_steps(nodes, engine.nodes(conv, nodes.gemm))


def gpu_nodes(
    conv: ConvBuffers,
    tiling: Tiling,
    domain: Domain,
    device: Device,
    in_flight: int,
    *,
    channel_multiple: int = CHANNEL_MULTIPLE,
    halves_once: bool = False,
    folds: bool = False,
) -> tuple[list[Step], WinogradNodes]:
    """The steps that come before the three stages, and the nodes."""
    rows = ceil_div(tiling.tiles, ceil_div(tiling.tiles, max(in_flight, _SMALLEST_SLICE)))
    steps, transform = input_stage(
        conv,
        tiling,
        domain,
        device,
        rows,
        channel_multiple=channel_multiple,
        halves_once=halves_once,
        folds=folds,
    )
    nodes = build_nodes(conv, tiling, domain, transform, channel_multiple=channel_multiple, folds=folds)
    return [Step.whole(nodes.filter), *steps], nodes


def input_stage(
    conv: ConvBuffers,
    tiling: Tiling,
    domain: Domain,
    device: Device,
    rows: int,
    *,
    channel_multiple: int = CHANNEL_MULTIPLE,
    halves_once: bool = False,
    folds: bool = False,
) -> tuple[list[Step], WinogradInput]:
    """The input's transform, after the steps that find its scales."""
    # A tile finds its own scale only if one block sees all of it.
    scans = domain.is_scaled and (tiling.pieces > 1 or not conv.problem.x.channels_last)
    conv, steps = with_dense_samples(conv, device) if scans else (conv, [])
    scan, transform = input_nodes(
        conv,
        tiling,
        domain,
        rows=rows,
        channel_multiple=channel_multiple,
        scan_parts=parts_per_sample(conv.problem.x, device.processors) if scans else 0,
        halves_once=halves_once,
        folds=folds,
    )
    return [*steps, Step.whole(scan)] if scan else steps, transform


def stage_steps(nodes: WinogradNodes, gemm: tuple[Node, ...]) -> list[Step]:
    rows = nodes.gemm.m.spec.shape[2]
    if rows < nodes.gemm.rows:
        return [Step((nodes.input, *gemm, nodes.output), rows)]
    # Apart, the stages let y take the place of x or V.
    return [Step.whole(nodes.input), Step(gemm, rows), Step.whole(nodes.output)]
