"""Transformed tensors that a forward pass keeps for its gradients, and how they lie in memory.

The weight gradient can read the forward pass's V. The data gradient mirrors the filters and swaps their
channels. So if the forward pass takes mirrored transforms, its U is the data gradient's, transposed. That U
has one scale, since the two directions sum over different channels.
"""

from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import round_up
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.numerics.winograd.tiling import Tiling

# cuBLAS's tensor-core kernels want rows of whole 16-byte units.
CHANNEL_MULTIPLE = 8


def sum_bits(u: TensorSpec) -> int:
    """By which a sum over a row or a column of U can exceed its largest term."""
    return (max(u.shape[2:]) - 1).bit_length()


class KeptForm(NamedTuple):
    """In the fp16 domain, for a filter that is not cut into pieces."""

    role: str  # "x" for V, or "w" for U
    tile: Shape
    mirrored: bool

    def tiling(self, problem: ConvProblem) -> Tiling:
        tiling = Tiling.of(problem, self.tile)
        return tiling.mirrored if self.mirrored else tiling

    def parts(self, problem: ConvProblem) -> tuple[TensorSpec, TensorSpec]:
        """The values, and after them their exponents. `problem` is a forward convolution."""
        tiling, groups = self.tiling(problem), problem.groups
        channels, filters = (
            round_up(each, CHANNEL_MULTIPLE)
            for each in (problem.group_in_channels, problem.group_out_channels)
        )
        rows = tiling.tiles if self.role == "x" else filters
        scales = rows if self.role == "x" else groups * max(channels, filters)
        values = TensorSpec.dense((tiling.positions, groups, rows, channels), DType.FLOAT16)
        return values, TensorSpec.dense((scales,), DType.INT32)

    def spec(self, problem: ConvProblem) -> TensorSpec:
        """Of both parts as plain bytes."""
        return TensorSpec.dense((sum(part.nbytes for part in self.parts(problem)),), DType.INT8)
