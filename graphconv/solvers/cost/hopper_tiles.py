"""The tiles that the Hopper kernels could take for a problem, from the likeliest on."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Generic, TypeVar

from graphconv.core.devices import Device
from graphconv.core.engines import Engine
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import (
    BLOCK_COLUMNS,
    COLUMN_MULTIPLE,
    LINE_BYTES,
    FusedTile,
    GemmTile,
    ResidentTile,
    RowSharingTile,
    RowsTile,
    StageForm,
    StreamKTile,
    Tile,
)
from graphconv.nodes.hopper.fused_grid import FusedGrid, upright
from graphconv.nodes.hopper.gemm import StackShape
from graphconv.nodes.hopper.resident_grid import ResidentGrid
from graphconv.nodes.hopper.row_grid import RowGrid
from graphconv.nodes.hopper.sectors import is_planar
from graphconv.solvers.base import Variant

_CLUSTERS = (1, 2)
BLOCK_ROWS = (128, 192, 256)
# With up to so many results for each multiprocessor, it matters how evenly tiles share them out.
_FEW_RESULTS = 65_000
_FINE_ROWS = (64, *BLOCK_ROWS)
_STREAM_K_SPLITS = (2, 4, 8, 16)
_BLOCK_WIDTHS = 3
_WORTH_TIMING = 10
_RESIDENT_COLUMN_BLOCKS = (2, 3, 4)
# Their heights, and their points.
_RESIDENT_TILES = ((1, 64), (1, 128), (8, 64), (16, 128))
_PLANAR_RESIDENT_TILES = ((8, 128),)
_RESIDENT_CONSUMERS = (2, 3, 4)

AnyTile = TypeVar("AnyTile", bound=Tile)


@dataclass(frozen=True, kw_only=True)
class TiledVariant(Variant, Generic[AnyTile]):
    """A variant on a Hopper kernel. Most are never lowered, so tiles are ranked only when one is needed."""

    rank: int = 0

    @property
    @abstractmethod
    def tiles(self) -> Sequence[AnyTile]: ...

    @property
    def tile(self) -> AnyTile:
        return self.tiles[self.rank]

    @property
    def engine(self) -> Engine:
        return Engine.OWN

    @property
    def settings(self) -> Mapping[str, int]:
        return asdict(self.tile)

    def alternatives(self) -> Iterator[Variant]:
        ranks = range(min(len(self.tiles), _WORTH_TIMING))
        return (replace(self, rank=rank) for rank in ranks if rank != self.rank)

    def with_settings(self, settings: Mapping[str, int]) -> Variant | None:
        ranks = (rank for rank, tile in enumerate(self.tiles) if asdict(tile) == settings)
        return next((replace(self, rank=rank) for rank in ranks), None)


class WholeVariant(TiledVariant[AnyTile]):
    """One launch computes all of it, and stores its result straight from the registers."""

    @property
    def reads_gaps(self) -> bool:
        return True

    @property
    def units(self) -> int:
        return 1


def line_lengths(tap_bytes: int, *, ends_in_zeros: bool, most: int = 2) -> list[int]:
    """A line may reach past a tap's terms only where the tensor ends there, and the copies bring zeros."""
    allowed = [length for length in LINE_BYTES if ends_in_zeros or tap_bytes % length == 0]
    return [length for length in allowed if length < 2 * tap_bytes or length == min(allowed)][:most]


def _clusters(device: Device) -> list[int]:
    return [size for size in _CLUSTERS if size <= device.processors]


def _block_columns(columns: int) -> list[int]:
    """Those that waste little, and are not needlessly narrow."""
    least = round_up(columns, BLOCK_COLUMNS[0])
    return [
        width
        for width in BLOCK_COLUMNS
        if round_up(columns, width) <= 1.25 * least and width >= min(least, 64)
    ]


def _fine_columns(columns: int) -> list[int]:
    """For each number of tiles side by side, the narrowest that covers the columns."""
    widths = range(BLOCK_COLUMNS[-1], BLOCK_COLUMNS[0] - 1, -COLUMN_MULTIPLE)
    return sorted({*{ceil_div(columns, width): width for width in widths}.values(), *_block_columns(columns)})


def _fills_clusters(columns: int, tile: Tile) -> bool:
    """Where a cluster's blocks lie side by side."""
    return ceil_div(columns, tile.block_columns) % tile.cluster == 0


@functools.lru_cache(maxsize=4096)
def gemm_tiles(
    shape: StackShape, result_bytes: float, device: Device, *, ends_in_zeros: bool
) -> list[GemmTile]:
    # Stages with many taps may fit only with the shortest lines.
    lines = tuple(line_lengths(shape.tap_bytes, ends_in_zeros=ends_in_zeros, most=3 if shape.halo else 2))
    may_share_rows = shape.phases == 1 and not shape.copied_points
    is_fine = shape.results <= _FEW_RESULTS * device.processors
    tiles = _valid_gemm_tiles(shape.columns, lines, shape.form, may_share_rows, is_fine, device)
    if shape.copied_points:
        tiles = [tile for tile in tiles if tile.holds_planar_rows]
    return sorted(tiles, key=lambda tile: cost.gemm_seconds(shape, tile, result_bytes, device))


@functools.lru_cache(maxsize=256)
def stream_k_tiles(
    shape: StackShape, result_bytes: float, device: Device, *, ends_in_zeros: bool
) -> list[GemmTile]:
    """With each number of splits that shares out the last wave in another way."""
    by_shares: dict[tuple[GemmTile, int], GemmTile] = {}
    for whole in gemm_tiles(shape, result_bytes, device, ends_in_zeros=ends_in_zeros):
        for splits in () if isinstance(whole, RowSharingTile) else _STREAM_K_SPLITS:
            tile = StreamKTile(**vars(whole), splits=splits)
            if (share := shape.shares(tile, device.processors).share) < shape.tap_stages(tile):
                by_shares.setdefault((whole, share), tile)
    return sorted(by_shares.values(), key=lambda tile: cost.gemm_seconds(shape, tile, result_bytes, device))


@functools.lru_cache(maxsize=256)
def _valid_gemm_tiles(
    columns: int, lines: tuple[int, ...], form: StageForm, may_share_rows: bool, is_fine: bool, device: Device
) -> list[GemmTile]:
    """The same for the hundred or so staged variants of a layer."""
    widths, heights = (
        (_fine_columns(columns), _FINE_ROWS) if is_fine else (_block_columns(columns), BLOCK_ROWS)
    )
    sizes = itertools.product(widths, lines, _clusters(device), heights)
    tiles = list(itertools.starmap(GemmTile, sizes))
    tiles += [
        RowSharingTile(**vars(tile), row_sharers=tile.cluster)
        for tile in tiles
        if may_share_rows and tile.cluster > 1 and _fills_clusters(columns, tile)
    ]
    return [tile for tile in tiles if tile.is_valid(form)]


@functools.lru_cache(maxsize=256)
def rows_tiles(grid: RowGrid, halves: int, device: Device) -> list[RowsTile]:
    """Ranked for an epilogue of middling weight."""
    shape, y = grid.shape(halves), grid.problem.y
    lines = line_lengths(shape.tap_bytes, ends_in_zeros=False, most=3)
    heights = _FINE_ROWS if y.size <= _FEW_RESULTS * device.processors else BLOCK_ROWS
    sizes = itertools.product(_block_columns(shape.columns), lines, _clusters(device), heights)
    stored = cost.plain_bytes(y, grid.runs, device) + device.gpu_costs.hopper.moments_bytes
    tiles = (tile for tile in itertools.starmap(RowsTile, sizes) if _fills_clusters(shape.columns, tile))
    return sorted(
        (tile for tile in tiles if tile.holds(shape.form, grid.transform.outputs)),
        key=lambda tile: cost.rows_seconds(grid, shape, tile, stored, device),
    )


@functools.lru_cache(maxsize=256)
def fused_grids(problem: ConvProblem) -> dict[int, FusedGrid]:
    """By width, from those that need the fewest blocks, with an eye to the banks, stores and the patch."""
    columns = upright(problem.y.shape[2:], 1)[2]
    even_cuts = (ceil_div(columns, blocks) for blocks in range(1, 9))
    widths = {1, 2, 4, 8, 16, 32, 64, *(round_up(width, step) for width in even_cuts for step in (1, 2))}
    grids = (
        FusedGrid.of(problem, width) for width in sorted(widths) if width <= min(columns + 3, FusedTile.TILES)
    )

    def weight(grid: FusedGrid) -> float:
        split_stores = grid.runs(problem.y).split_stores(problem.y)
        return grid.blocks * (1 + 0.15 * grid.conflicted_share + 0.1 * split_stores + grid.patch_lines / 4000)

    return {grid.width: grid for grid in sorted(filter(None, grids), key=weight)}


@functools.lru_cache(maxsize=256)
def fused_tiles(problem: ConvProblem, device: Device, width: int | None = None) -> list[FusedTile]:
    """Of that width, or else of the likeliest few."""
    grids, tap_terms = fused_grids(problem), round_up(problem.group_in_channels, CHUNK)
    widths = [each for each in grids if width in (None, each)][:_BLOCK_WIDTHS]
    is_whole = problem.groups == 1
    lines = line_lengths(2 * (max(tap_terms, 32) if is_whole else tap_terms), ends_in_zeros=is_whole)
    tiles = itertools.starmap(
        FusedTile,
        itertools.product(_block_columns(problem.group_out_channels), lines, _clusters(device), widths),
    )

    def seconds(tile: FusedTile) -> float:
        grid = grids[tile.block_width]
        stored = cost.plain_bytes(problem.y, grid.runs(problem.y), device)
        return cost.fused_seconds(problem, grid, tile, stored, device)

    return sorted((tile for tile in tiles if tile.is_valid), key=seconds)


@functools.lru_cache(maxsize=256)
def resident_grids(
    problem: ConvProblem, term_bytes: int, halves: int, device: Device
) -> dict[ResidentTile, ResidentGrid]:
    columns, tap_bytes = problem.group_out_channels, round_up(problem.group_in_channels, CHUNK) * term_bytes
    # Each block of columns copies x again.
    widths = {round_up(columns, CHUNK)} | {
        round_up(ceil_div(columns, blocks), BLOCK_COLUMNS[0]) for blocks in _RESIDENT_COLUMN_BLOCKS
    }
    sizes = itertools.product(
        sorted(width for width in widths if width < columns + CHUNK),
        line_lengths(tap_bytes, ends_in_zeros=halves == 1, most=3),
        _RESIDENT_TILES + _PLANAR_RESIDENT_TILES * (is_planar(problem.x) or is_planar(problem.y)),
        _RESIDENT_CONSUMERS,
    )
    grids = (
        ResidentGrid(
            problem, ResidentTile(width, line, 1, *tile, consumers), term_bytes, halves, device.processors
        )
        for width, line, tile, consumers in sizes
        if tile[0] == 1 or problem.rank > 1
    )

    def seconds(grid: ResidentGrid) -> float:
        """With a pass over x, unless it is turned on the way: where all need one, that ranks them alike."""
        stored = cost.plain_bytes(problem.y, grid.runs, device)
        own_pass = 2 * grid.x_bytes / device.bandwidth + device.gpu_costs.streaming.launch_seconds
        kernel = cost.resident_seconds(grid, stored, grid.x_bytes + problem.y.nbytes, device)
        return kernel if grid.turns_patches else kernel + own_pass

    ranked = sorted((grid.reading_in_place() for grid in grids if grid.is_valid), key=seconds)
    return {grid.tile: grid for grid in ranked}
