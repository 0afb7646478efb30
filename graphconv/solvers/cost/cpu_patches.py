"""The CPU's implicit GEMM and direct variants: choosing their patches and blocks, and lowering them."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR
from graphconv.core.engines import Engine
from graphconv.core.phases import most_taps
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import Shape
from graphconv.nodes.base import ALIGNMENT, Step
from graphconv.nodes.cost import shared_step
from graphconv.nodes.cpu.filters import FilterBlocks, PartTotals
from graphconv.nodes.cpu.layout import FLOAT64, LANES, WIDEST_PANEL, bytes_spec
from graphconv.nodes.cpu.patches import PatchDot, PatchGemm, patching_seconds
from graphconv.nodes.cpu.patching import Block, Method, Patching, Staging, pieces_of
from graphconv.numerics.summation import LONGEST_RUN, fp32_sum_error, run_length
from graphconv.solvers.base import ConvBuffers, Variant

# Rows of a tensor shorter than this are slow to transpose, and defeat the prefetcher.
_SHORT_WIDTH = 32
_MOST_PATCH_POINTS = 1024
# With fewer, the product is over before it has prefetched its next filters.
_FEWEST_PATCH_POINTS = 24
# Without a workspace limit, only the few largest patches are worth costing.
_USUAL_PATCHES = 6
_OPTIONS_WORTH_TIMING = 8
_LANE_SUM_TERMS = 8
# A weight gradient's parts decide its bits, so they are the same for any number of threads.
_GRADIENT_UNITS, _GRADIENT_ROWS, _MOST_TOTALS_BYTES = 64, 512, 8 << 20


class _Option(NamedTuple):
    patching: Patching
    workers: int
    seconds: float
    workspace_bytes: int


@dataclass(frozen=True)
class PatchVariant(Variant):
    """Its units are aligned pieces of scratch, as patches, blocks and threads can each be given up for it."""

    label: str
    method: Method
    device: Device
    rank: int = 0  # of its patch, block and threads, by the cost model

    @property
    def name(self) -> str:
        return self.label

    @property
    def engine(self) -> Engine | None:
        return Engine.BLAS if self.label.startswith("implicit_gemm") else None

    @property
    def settings(self) -> Mapping[str, int]:
        patching, workers, *_ = self._preferred
        parts = {"parts": patching.parts} if self.method.packs else {}
        return {"box": math.prod(patching.patch), **patching.block._asdict(), **parts, "threads": workers}

    def alternatives(self) -> Iterator[Variant]:
        ranks = range(len(_ranked(self.method, self.device)))
        return (replace(self, rank=rank) for rank in ranks if rank != self.rank)

    @property
    def rounds_operands(self) -> bool:
        return False

    @property
    def reads_gaps(self) -> bool:
        return True

    @property
    def error(self) -> float:
        method = self.method
        if method.problem.is_integer:
            return 0.0
        if method.sums_points:
            terms = run = min(max(math.prod(axis.points for axis in method.axes), 1), LONGEST_RUN)
        else:
            taps, depth = most_taps(method.problem), method.filter_form().sources
            run = method.staged_terms or run_length(taps, depth)
            terms = run if method.totals == FLOAT64 else taps * depth
            if method.filter_form().has_twins:  # two lanes share each run, and are then added
                half = run // 2 + _LANE_SUM_TERMS // 4
                terms, run = terms * half // run, half
            if method.dots:  # adding the lanes rounds four times more
                terms, run = terms + _LANE_SUM_TERMS, run + _LANE_SUM_TERMS
        return math.hypot(fp32_sum_error(terms, run), ROUNDING_ERROR[method.problem.result.dtype])

    @property
    def _preferred(self) -> _Option:
        return _ranked(self.method, self.device)[self.rank]

    @functools.cached_property
    def _frugal(self) -> list[_Option]:
        """Ever slower options, each of which needs less than the one before."""
        ladder = [self._preferred]
        for option in sorted(_options(self.method, self.device, frugal=True), key=lambda each: each.seconds):
            if option.workspace_bytes < ladder[-1].workspace_bytes and option.workers <= ladder[-1].workers:
                ladder.append(option)
        return ladder

    @property
    def units(self) -> int:
        return ceil_div(self._preferred.workspace_bytes, ALIGNMENT)

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        method, option = self.method, self._preferred
        if conv.result.spec.size == 0:
            return []
        if in_flight < self.units:
            fitting = (other for other in self._frugal if other.workspace_bytes <= in_flight * ALIGNMENT)
            option = next(fitting, self._frugal[-1])
        patching, workers = option.patching, option.workers
        scratch = conv.new_buffer("patch_scratch", bytes_spec(_scratch_bytes(patching)), workers)
        w = method.filter_matrices(conv.w)
        products = functools.partial(
            PatchGemm if self.engine else PatchDot,
            operation=conv.operation, patching=patching, source=conv.source, scratch=scratch,
        )  # fmt: skip
        if method.packs:
            return [Step.whole(products(factor=w, result=conv.result), workers)]
        form = method.filter_form(patching.parts)
        if in_flight >= self.units and not method.sums_points:
            form = form.staging_whole()
        held = conv.new_buffer(
            "part_totals" if method.sums_points else "filter_blocks", bytes_spec(form.held_bytes)
        )
        filters = (PartTotals if method.sums_points else FilterBlocks)(
            operation=conv.operation,
            form=form,
            pieces=pieces_of(method.axes),
            w=w,
            held=held,
            scratch=scratch
            if method.sums_points
            else conv.new_buffer("filter_scratch", bytes_spec(form.scratch_bytes), workers),
        )
        factor, result = (conv.y, held) if method.sums_points else (held, conv.result)
        steps = [
            shared_step(filters, self.device, workers),
            Step.whole(products(factor=factor, result=result), workers),
        ]
        return steps[::-1] if method.sums_points else steps


@functools.lru_cache(maxsize=1024)
def _ranked(method: Method, device: Device) -> list[_Option]:
    return sorted(_options(method, device, frugal=False), key=lambda each: each.seconds)[
        :_OPTIONS_WORTH_TIMING
    ]


def _options(method: Method, device: Device, *, frugal: bool) -> Iterator[_Option]:
    threads = device.processors
    crews = {threads >> halvings for halvings in range(0, threads.bit_length(), 1 if frugal else 2)} | {1}
    most_points = LONGEST_RUN if method.sums_points else _MOST_PATCH_POINTS
    patches = [patch for patch in _patches(method) if math.prod(patch) <= most_points]
    blocks = list(dict.fromkeys([*_blocks(method, frugal), *_equal_blocks(method, threads)]))
    if not frugal:
        usual = patches[1 : 1 if method.sums_points else _USUAL_PATCHES]
        patches = [patches[0], *(patch for patch in usual if math.prod(patch) >= _FEWEST_PATCH_POINTS)]
    for patching in (Patching(method, patch, block) for block in blocks for patch in patches):
        for parts in {*_parts(patching, threads), *[1] * frugal}:
            split = replace(patching, parts=parts) if parts > 1 else patching
            totals = method.filter_form(parts).held_bytes if method.sums_points else 0
            for workers in sorted({max(1, min(crew, split.units)) for crew in crews}):
                workspace = workers * round_up(_scratch_bytes(split), ALIGNMENT) + round_up(totals, ALIGNMENT)
                yield _Option(split, workers, patching_seconds(split, workers, device), workspace)


def _scratch_bytes(patching: Patching) -> int:
    """A weight gradient's two nodes share theirs."""
    method = patching.method
    return max(patching.scratch_bytes, method.filter_form().scratch_bytes if method.sums_points else 0)


def _parts(patching: Patching, threads: int) -> list[int]:
    if patching.method.packs:
        return [
            min(ceil_div(units, patching.blocks), patching.patches or 1) for units in (threads, 4 * threads)
        ]
    if not patching.method.sums_points:
        return [1]
    fitting = _MOST_TOTALS_BYTES // patching.method.filter_form().held_bytes
    return [max(1, min(_GRADIENT_UNITS // patching.blocks, patching.patches // 4, fitting))]


def _patches(method: Method) -> Iterator[Shape]:
    """From everything down to one point, each time halving the axis that leaves the least to stage."""
    patch = [max(1, axis.points) for axis in method.axes]

    def overhead(index: int) -> tuple[bool, float]:
        axis, size, half = method.axes[index], patch[index], ceil_div(patch[index], 2)
        growth = Staging.of(axis, half).size / half / (Staging.of(axis, size).size / size)
        return index == len(patch) - 1 and half < _SHORT_WIDTH and math.prod(patch) > 2 * size, growth

    yield tuple(patch)
    while divisible := [index for index, size in enumerate(patch) if size > 1]:
        index = min(divisible, key=overhead)
        patch[index] = ceil_div(patch[index], 2)
        yield tuple(patch)


def _equal_blocks(method: Method, threads: int) -> list[Block]:
    """Raw filters can be cut within a panel, so that no two threads need to stage the same ones."""
    if not method.staged_terms:
        return []
    columns, counts = method.padded_columns, range(threads, 4 * threads, threads)
    widths = (columns // count for count in counts if columns % (count * LANES) == 0)
    return [Block(1, method.whole.sources, width) for width in widths if width <= 4 * WIDEST_PANEL]


def _blocks(method: Method, frugal: bool) -> list[Block]:
    """Columns are cut only between panels, and only whole matrices share a block."""
    (matrices, sources, _), columns = method.whole, method.padded_columns

    def share(size: int, most: int, multiple: int = 1) -> int:
        return min(size, round_up(ceil_div(size, ceil_div(size, max(1, most))), multiple))

    depths = [sources]
    if method.sums_points:
        depths = [share(sources, rows // method.taps) for rows in (_GRADIENT_ROWS, *[LANES] * frugal)]
    blocks, panels = [], (2,) if method.sums_points and not frugal else (1, 2, 4) if method.packs else (1, 4)
    widths = [count * WIDEST_PANEL for count in panels]
    for depth in depths:
        for width in widths:
            own = share(columns, width, WIDEST_PANEL)
            together = (
                share(matrices, width // max(sources, columns)) if depth == sources and own == columns else 1
            )
            blocks += [
                Block(matrices if method.lanewise else together, depth, own),
                *[Block(1, depth, own)] * frugal,
            ]
    return list(dict.fromkeys(blocks))
