"""How the stores of a channels-first result meet L2's sectors.

A store that fills part of a sector takes several times as long as one that fills all of it.
"""

import math
from typing import NamedTuple

from graphconv.core.tensors import TensorSpec
from graphconv.nodes.launch.launches import SECTOR_BYTES
from graphconv.nodes.launch.vectors import point_run

# A warpgroup stores its rows together: see cuda_kernels/hopper/hopper_planes.cuh.
_STORED_ROWS = 64


def is_planar(tensor: TensorSpec) -> bool:
    """Whether neighbours along the width, and not channels, lie side by side."""
    return tensor.strides[-1] == 1 and not tensor.channels_last


def as_one_row(tensor: TensorSpec) -> TensorSpec | None:
    """With all of a sample's points along one axis, if their strides allow that."""
    return tensor.reshaped((*tensor.shape[:2], math.prod(tensor.shape[2:])))


def sector_points(result: TensorSpec) -> int:
    return SECTOR_BYTES // result.dtype.itemsize


class Runs(NamedTuple):
    """Neighbouring rows of a tile that are neighbours in memory too, counted in points."""

    length: int
    alignment: int = 1  # of their starts and their lengths
    interleaved: int = 0  # so many sets of rows take a run's points in turn

    @classmethod
    def of(cls, result: TensorSpec, length: int, step: int) -> "Runs":
        """For tiles that take so many points of a row, from multiples of `step` on."""
        return cls(min(length, result.shape[-1], _STORED_ROWS) or 1, point_run(result, step, SECTOR_BYTES))

    def split_stores(self, result: TensorSpec) -> float:
        """Those that fill part of a sector, for each sector of a result that is not interleaved."""
        if self.interleaved or not is_planar(result):
            return 0.0
        sector = sector_points(result)
        touched = 1 + (self.length - self.alignment) / sector
        return min(2 * (1 - self.alignment / sector), touched) * sector / self.length
