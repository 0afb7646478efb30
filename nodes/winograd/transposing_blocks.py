"""The blocks of the input transform of a channels-first x. See winograd_input_transposing.cu."""

from typing import NamedTuple

from graphconv.core.sizes import ceil_div
from graphconv.nodes.launch.launches import WARP

# More would read fewer sectors twice, but leave too few blocks to hide each other's waits.
BLOCK_TILES = 4
_REGISTERS, _WORKING_REGISTERS = 1 << 16, 13
_MOST_BLOCKS = 8


class TransposingBlocks(NamedTuple):
    positions: int
    itemsize: int

    @property
    def _lane_words(self) -> int:
        return 2 if self.positions <= 20 else 1

    @property
    def vec_size(self) -> int:
        return self._lane_words * 4 // self.itemsize

    @property
    def columns(self) -> int:
        return WARP * self.vec_size

    @property
    def resident(self) -> int:
        """On a multiprocessor. This tells the compiler how many registers it may spend."""
        registers = self.positions * max(self.vec_size, 2) + _WORKING_REGISTERS * self._lane_words
        return min(_REGISTERS // (WARP * BLOCK_TILES) // registers, _MOST_BLOCKS)

    def covering(self, columns: int) -> int:
        """How many it takes to hold that many columns of a tile."""
        return ceil_div(columns, self.columns)
