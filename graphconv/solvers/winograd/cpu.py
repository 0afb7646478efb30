"""Staged Winograd on the CPU: threads take cache-sized slices of tiles through all three stages.

Every slice reads all of U. Where that would cost more than sending V and M through memory, or where there are
few tiles, the stages run apart instead, and the threads share the products by matrix.
"""

import functools
import itertools
from dataclasses import replace
from typing import TypeVar

from graphconv.core.devices import Device
from graphconv.core.names import UniqueNames
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.nodes import cost
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.nodes.cpu.filters import (
    FilterForm,
    FilterMove,
    FilterTransform,
    GradientTransform,
    Piece,
    as_matrices,
)
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, WIDEST_PANEL, bytes_spec
from graphconv.nodes.cpu.raw_products import RawProducts, Scratch, can_transform_in_cache
from graphconv.nodes.cpu.winograd import (
    GradientInputTransform,
    InputTransform,
    OutputTransform,
    Strip,
    TileProducts,
    TileTransform,
    held_spec,
)
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers
from graphconv.solvers.winograd.cpu_scales import Scales, scales

_Transform = TypeVar("_Transform", bound=TileTransform)

# Whole blocks of a product's rows. With the most, reading U takes a few percent of the time.
_SLICE_TILES = (12, 24, 48, 96, 192)
# Several units for each thread even out their speeds.
_UNITS_PER_THREAD = 4
_MOST_RAW_TILES = 96  # the sums of more would not stay in the cache
_UNEVEN = 1.03  # what it costs to have fewer


def arrange(
    conv: ConvBuffers, tiling: Tiling, domain: Domain, device: Device, in_flight: int, slice_tiles: int | None
) -> list[Step]:
    """A slice of all the tiles runs the stages apart. With no `slice_tiles`, the cost model decides."""
    if domain.is_scaled:
        scaling = scales(conv, tiling.pieces, device)
        steps = arrange(
            replace(scaling.conv, keeps_filters=True), tiling, Domain.FP32, device, in_flight, slice_tiles
        )
        return _in_domain(steps, domain, scaling)
    threads = _useful_threads(conv.problem, tiling, device)
    rows = slice_tiles or _preferred_rows(conv.problem, tiling, device)
    is_raw = not (conv.keeps_filters or slice_tiles) and _is_faster_raw(conv.problem, tiling, device)
    if in_flight < tiling.tiles:
        fewer = min(threads, in_flight)
        slicing = tiling, device, fewer, min(rows, in_flight // fewer)
        # Slices need all of U, which may be more than all the tiles take with raw filters.
        given = _stand_ins(conv.problem)
        if not is_raw or _own_bytes(_in_slices(given, *slicing)) < _own_bytes(
            _with_raw_filters(given, tiling, threads)
        ):
            return _in_slices(conv, *slicing)
    return (
        _with_raw_filters(conv, tiling, threads) if is_raw else _stages(conv, tiling, device, threads, rows)
    )


def weight_gradient(conv: ConvBuffers, tiling: Tiling, device: Device) -> list[Step]:
    form, threads = _form(conv.problem, tiling), _useful_threads(conv.problem, tiling, device)
    of_x = _shared(conv, tiling, InputTransform, "V", conv.x, threads)
    of_dy = _shared(conv, tiling, GradientInputTransform, "D", conv.y, threads)
    output = _filters(conv, tiling, GradientTransform, "M", threads)
    products = TileProducts(
        operation=conv.operation, tiling=tiling, form=form, v=of_x.held, factor=of_dy.held,
        product=output.held, sums_tiles=True, columns=_block_columns(form, threads),
    )  # fmt: skip
    nodes = replace(of_x, label="x"), replace(of_dy, label="dy"), products, output
    return [Step.whole(node, threads) for node in nodes]


def slices_worth_timing(tiling: Tiling, device: Device) -> list[int]:
    share = ceil_div(tiling.tiles, device.processors)
    sizes = [size for size in _SLICE_TILES if size < share]
    return [*sizes, *dict.fromkeys([share, tiling.tiles])] if share <= _SLICE_TILES[-1] else sizes


def _useful_threads(problem: ConvProblem, tiling: Tiling, device: Device) -> int:
    form = _form(problem, tiling)
    products = form.held_bytes // FLOAT_BYTES * max(tiling.tiles, _SLICE_TILES[0])
    return cost.useful_threads(2 * products / cost.thread_flops(device), device)


@functools.lru_cache(maxsize=4096)
def _preferred_rows(problem: ConvProblem, tiling: Tiling, device: Device) -> int:
    threads, form = _useful_threads(problem, tiling, device), _form(problem, tiling)

    def seconds(rows: int) -> float:
        steps = _stages(_stand_ins(problem), tiling, device, threads, rows)
        return sum(step.seconds(device) for step in steps[1:])

    # Each trial takes time to plan. The best slice's V and M are about as large as U, or fill a core's cache.
    row_bytes = (
        tiling.positions * form.matrices * (form.pieces * form.sources + form.padded_columns) * FLOAT_BYTES
    )
    usual = max(form.held_bytes / 2, device.cpu_costs.caches.private_bytes / 2) / row_bytes
    rows = min(
        next((size for size in _SLICE_TILES if size >= usual), _SLICE_TILES[-1]),
        ceil_div(tiling.tiles, threads),
    )
    has_few_slices = rows < tiling.tiles <= _UNITS_PER_THREAD * threads * rows
    return tiling.tiles if has_few_slices and seconds(tiling.tiles) < _UNEVEN * seconds(rows) else rows


@functools.lru_cache(maxsize=4096)
def _is_faster_raw(problem: ConvProblem, tiling: Tiling, device: Device) -> bool:
    conv, threads = _stand_ins(problem), _useful_threads(problem, tiling, device)
    if tiling.tiles > _MOST_RAW_TILES or not can_transform_in_cache(
        _form(problem, tiling), as_matrices(conv.w, problem)
    ):
        return False
    staged = _stages(conv, tiling, device, threads, _preferred_rows(problem, tiling, device))
    raw = _with_raw_filters(conv, tiling, threads)
    return sum(step.seconds(device) for step in raw) < sum(step.seconds(device) for step in staged)


def _own_bytes(steps: list[Step]) -> int:
    return sum(buffer.size for buffer in {each for step in steps for each in step.buffers} if buffer.name)


def _stand_ins(problem: ConvProblem) -> ConvBuffers:
    """They have no names."""
    x, w, y = (Buffer("", spec) for spec in (problem.x, problem.w, problem.y))
    return ConvBuffers("", problem, x, w, y, UniqueNames())


def _stages(conv: ConvBuffers, tiling: Tiling, device: Device, threads: int, rows: int) -> list[Step]:
    if rows < tiling.tiles or threads == 1:
        return _in_slices(conv, tiling, device, threads, rows)
    filters = _filters(conv, tiling, FilterTransform, "U", threads)
    of_x = _shared(conv, tiling, InputTransform, "V", conv.x, threads)
    of_y = _shared(conv, tiling, OutputTransform, "M", conv.y, threads)
    products = replace(_products(filters, of_x, of_y), columns=_block_columns(filters.form, threads))
    return [Step.whole(node, threads) for node in (filters, of_x, products, of_y)]


def _with_raw_filters(conv: ConvBuffers, tiling: Tiling, threads: int) -> list[Step]:
    form, w = _form(conv.problem, tiling), as_matrices(conv.w, conv.problem)
    columns = min(form.padded_columns, WIDEST_PANEL)
    while (
        form.padded_columns < threads * columns
        and columns % (2 * LANES) == form.padded_columns % columns == 0
    ):
        columns //= 2
    workers = min(threads, ceil_div(form.padded_columns, columns))
    of_x = _shared(conv, tiling, InputTransform, "V", conv.x, threads)
    of_y = _shared(conv, tiling, OutputTransform, "M", conv.y, threads)
    scratch = bytes_spec(Scratch.of(form, tiling.tiles, columns).total)
    products = RawProducts(
        operation=conv.operation, tiling=tiling, form=form, v=of_x.held, factor=w, product=of_y.held,
        columns=columns, scratch=conv.new_buffer("filter_scratch", scratch, workers),
    )  # fmt: skip
    return [Step.whole(of_x, threads), Step.whole(products, workers), Step.whole(of_y, threads)]


def _in_slices(conv: ConvBuffers, tiling: Tiling, device: Device, threads: int, most_rows: int) -> list[Step]:
    # Equal slices, and as many for each thread.
    rows, copies = (
        ceil_div(tiling.tiles, round_up(ceil_div(tiling.tiles, most_rows), threads)),
        min(threads, tiling.tiles),
    )
    filters = _filters(conv, tiling, FilterTransform, "U", threads)
    of_x = _transform(conv, tiling, InputTransform, "V", conv.x, rows, copies, threads)
    of_y = _transform(conv, tiling, OutputTransform, "M", conv.y, rows, copies, threads)
    workers = min(copies, ceil_div(tiling.tiles, rows))
    return [Step.whole(filters, threads), Step((of_x, _products(filters, of_x, of_y), of_y), rows, workers)]


def _form(problem: ConvProblem, tiling: Tiling) -> FilterForm:
    columns, transforms = problem.group_out_channels, tuple(axis.transform for axis in tiling.three_axes)
    return FilterForm(
        problem.groups,
        columns,
        round_up(columns, LANES),
        problem.group_in_channels,
        tiling.pieces,
        transforms,
    )


def _block_columns(form: FilterForm, threads: int) -> int:
    blocks = ceil_div(_UNITS_PER_THREAD * threads, form.positions * form.matrices)
    return round_up(ceil_div(form.padded_columns, blocks), WIDEST_PANEL)


def _filters(
    conv: ConvBuffers, tiling: Tiling, kind: type[FilterMove], name: str, threads: int
) -> FilterMove:
    form = _form(conv.problem, tiling)
    corners = itertools.product(
        *(range(0, axis.filter_size, axis.transform.taps) for axis in tiling.three_axes)
    )
    return kind(
        operation=conv.operation,
        form=form,
        pieces=tuple(Piece(corner, 0, form.pieces, place) for place, corner in enumerate(corners)),
        w=as_matrices(conv.w, conv.problem),
        held=conv.new_buffer(name, bytes_spec(form.held_bytes)),
        scratch=conv.new_buffer("filter_scratch", bytes_spec(form.scratch_bytes), threads),
    )


def _transform(
    conv: ConvBuffers,
    tiling: Tiling,
    kind: type[_Transform],
    name: str,
    tensor: Buffer,
    rows: int,
    copies: int,
    threads: int,
) -> _Transform:
    groups, pieces = conv.problem.groups, tiling.pieces if kind is InputTransform else 1
    held = conv.new_buffer(
        name, held_spec(tiling, rows, groups, pieces, tensor.spec.shape[1] // groups), copies
    )
    strip = Strip.of(tiling, tensor.spec, held.spec, over_input=kind is InputTransform)
    scratch = conv.new_buffer(f"{name}_scratch", bytes_spec(strip.nbytes), threads)
    return kind(operation=conv.operation, tiling=tiling, tensor=tensor, held=held, scratch=scratch)


def _shared(
    conv: ConvBuffers, tiling: Tiling, kind: type[_Transform], name: str, tensor: Buffer, threads: int
) -> _Transform:
    node = _transform(conv, tiling, kind, name, tensor, tiling.tiles, 1, threads)
    return replace(node, shares=min(node.channel_blocks, ceil_div(_UNITS_PER_THREAD * threads, tiling.tiles)))


def _products(filters: FilterMove, of_x: TileTransform, of_y: TileTransform) -> TileProducts:
    return TileProducts(
        operation=of_x.operation,
        tiling=of_x.tiling,
        form=filters.form,
        v=of_x.held,
        factor=filters.held,
        product=of_y.held,
    )


def _in_domain(steps: list[Step], domain: Domain, scaling: Scales) -> list[Step]:
    """V, U and M stay float32, and hold what they would in the domain's types."""

    def rounding(node: Node) -> Node:
        if isinstance(node, FilterMove):
            return replace(node, form=replace(node.form, domain=domain))
        if isinstance(node, TileTransform):
            return replace(node, domain=domain, fused=scaling.of_y if node.role == "output" else scaling.of_x)
        return node

    return [*scaling.steps, *(replace(step, nodes=tuple(map(rounding, step.nodes))) for step in steps)]
