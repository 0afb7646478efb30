"""Winograd's products for filters that are transformed on every run, where there are few tiles.

U would take longer to go to memory and back than to multiply. So it is made a few sources at a time, in the
cache. The sums keep the runs of `TileProducts`, and so its bits.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div
from graphconv.nodes.base import Buffer
from graphconv.nodes.cost import overlapped, thread_bandwidth
from graphconv.nodes.cpu import cost
from graphconv.nodes.cpu.filters import FilterForm, as_one_line
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT_BYTES, LANES
from graphconv.nodes.cpu.winograd import TileProducts
from graphconv.numerics.summation import LONGEST_RUN

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.records import Call

# Their U stays in the second-level cache, beside the sums.
STAGED_SOURCES = 32


def can_transform_in_cache(form: FilterForm, w: Buffer) -> bool:
    """`w` is a view from `as_matrices`. Its sources or its taps must be dense, to be transposed."""
    (_, _, sources, *extents), strides = w.spec.shape, w.spec.strides
    is_plain = form.matrices == 1 and extents == [axis.taps for axis in form.transforms]
    return is_plain and sources >= STAGED_SOURCES and (strides[2] == 1 or as_one_line(w) is not None)


class Scratch(NamedTuple):
    """In bytes, and in this order."""

    tile: int
    position: int  # of U, for each
    sums: int  # of a run after the first, for each position
    total: int

    @classmethod
    def of(cls, form: FilterForm, tiles: int, columns: int) -> "Scratch":
        pitch = columns * FLOAT_BYTES
        tile = math.prod(axis.taps for axis in form.transforms) * STAGED_SOURCES * pitch
        # An odd number of lines spreads the positions over a cache's sets.
        position, sums = STAGED_SOURCES * pitch + CACHE_LINE, tiles * pitch * (form.sources > LONGEST_RUN)
        return cls(tile, position, sums, tile + form.positions * (position + sums))


@dataclass(frozen=True, eq=False, kw_only=True)
class RawProducts(TileProducts):
    """`factor` is a view of w. A unit is a block of `columns` at all the positions."""

    label: str = "raw"

    @property
    def extent(self) -> int:
        return ceil_div(self.form.padded_columns, self.columns)

    @property
    def bytes_moved(self) -> int:
        return super().bytes_moved - self.form.held_bytes + self.factor.spec.nbytes

    def seconds(self, units: int, device: Device) -> float:
        form, tiles, w, costs = self.form, self.tiling.tiles, self.factor.spec, device.cpu_costs.values
        arithmetic = cost.product_seconds(
            device, rows=tiles, taps=1, depth=STAGED_SOURCES, columns=self.columns
        )
        arithmetic *= form.positions * form.sources / STAGED_SOURCES
        # The transform reads and writes the second-level cache, and so takes much longer than usual.
        vectors = (form.held_bytes / FLOAT_BYTES + w.size) / LANES
        making = w.size * costs.transposing_seconds + 2.6 * vectors * costs.transform_seconds
        v, sums = (form.positions * tiles * each * FLOAT_BYTES for each in (form.sources, self.columns))
        made = Scratch.of(form, tiles, self.columns).total
        fetching = cost.fetch_seconds(device, v, v + sums + made)
        fetching += cost.fetch_seconds(device, 2 * sums * form.sources / STAGED_SOURCES, 2 * (sums + made))
        weights = w.nbytes / self.extent / thread_bandwidth(device)
        return units * (overlapped(arithmetic, weights) + making / self.extent + fetching)

    def cpu_call(self) -> "Call":
        from graphconv.nodes.cpu.kernels.raw_products import call

        return call(self)
