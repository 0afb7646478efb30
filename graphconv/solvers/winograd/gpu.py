"""Staged Winograd on a GPU: one launch a stage, or a loop over slices of tiles when memory is short."""

import functools
from dataclasses import replace

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import Shape
from graphconv.nodes.base import Node, Step
from graphconv.nodes.winograd.input_transform import WinogradInput
from graphconv.nodes.winograd.range_scan import parts_per_sample
from graphconv.nodes.winograd.stage import MOST_CLUSTER
from graphconv.nodes.winograd.transposing_blocks import TransposingBlocks
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.keeping import CHANNEL_MULTIPLE
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers
from graphconv.solvers.operands.rearranging import with_dense_samples
from graphconv.solvers.winograd.gemm_engines import GemmEngine
from graphconv.solvers.winograd.stages import WinogradNodes, build_nodes, input_nodes

# Below this a launch does next to nothing, and the launches run into the hundreds of thousands.
_SMALLEST_SLICE = 16


def keepable_tile(tiling: Tiling, domain: Domain, device: Device) -> Shape:
    is_fp16 = domain in (Domain.FP16_M16, Domain.FP16_M32)
    return tiling.tile if device.is_gpu and is_fp16 and tiling.pieces == 1 else ()


def as_kept(tiling: Tiling, conv: ConvBuffers) -> Tiling:
    return tiling.mirrored if any(each.form.mirrored for each in conv.kept.values()) else tiling


def arrange(
    conv: ConvBuffers, tiling: Tiling, domain: Domain, engine: GemmEngine, device: Device, in_flight: int
) -> list[Step]:
    steps, nodes = gpu_nodes(conv, tiling, domain, device, in_flight)
    return steps + stage_steps(conv, nodes, engine.nodes(conv, nodes.gemm))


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
    tiling, in_flight = as_kept(tiling, conv), tiling.tiles if "x" in conv.kept else in_flight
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
    return steps if "w" in conv.kept else [Step.whole(nodes.filter), *steps], nodes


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
    """The input's transform, after the steps that find its scales. Where V is kept, it has run already."""
    if kept := conv.kept.get("x"):
        _, transform = input_nodes(conv, tiling, domain, rows=rows, channel_multiple=channel_multiple)
        return [], replace(transform, v=kept.values, tile_exponents=kept.exponents)
    nodes = functools.partial(
        input_nodes,
        tiling=tiling,
        domain=domain,
        rows=rows,
        channel_multiple=channel_multiple,
        halves_once=halves_once,
        folds=folds,
    )
    x, most_cluster = conv.problem.x, MOST_CLUSTER if device.has_large_clusters else 1
    # A tile finds its own scale only if one block, or one cluster, sees all of it.
    columns = conv.problem.groups * round_up(conv.problem.group_in_channels, channel_multiple)
    blocks = TransposingBlocks(tiling.positions, x.dtype.itemsize).covering(columns)
    sees_tiles = x.channels_last or blocks <= most_cluster
    if not domain.is_scaled or (tiling.pieces == 1 and sees_tiles):
        return [], replace(nodes(conv)[1], most_cluster=most_cluster)
    conv, steps = with_dense_samples(conv, device)
    scan, transform = nodes(conv, scan_parts=parts_per_sample(conv.problem.x, device.processors))
    assert scan is not None
    return [*steps, Step.whole(scan)], transform


def stage_steps(conv: ConvBuffers, nodes: WinogradNodes, gemm: tuple[Node, ...]) -> list[Step]:
    rows = nodes.gemm.m.spec.shape[2]
    if rows < nodes.gemm.rows:
        return [Step((nodes.input, *gemm, nodes.output), rows)]
    # Apart, the stages let y take the place of x or V.
    transform = [] if "x" in conv.kept else [Step.whole(nodes.input)]
    return [*transform, Step(gemm, rows), Step.whole(nodes.output)]
