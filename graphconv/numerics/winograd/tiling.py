"""How a stride-1 convolution is cut into Winograd tiles."""

import functools
import math
from dataclasses import dataclass, replace

from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape
from graphconv.numerics.winograd.matrices import Transform, transform


@dataclass(frozen=True)
class AxisTiling:
    """Dilation d makes d interleaved dense problems, whose tiles alternate along the axis.

    A filter longer than the transform's is cut into pieces, each with its own window of x, that count as
    further input channels. The last piece ends in `zero_taps` zeros. Each of the others ends in `overlap`
    zeros, where the next one starts.
    """

    transform: Transform
    input_size: int
    output_size: int
    pad_before: int
    dilation: int
    pieces: int = 1
    zero_taps: int = 0
    overlap: int = 0

    @property
    def filter_size(self) -> int:
        return self.pieces * (self.transform.taps - self.overlap) + self.overlap - self.zero_taps

    def piece_taps(self, piece: int) -> range:
        """Those of the filter that a piece holds, counting pieces from its start."""
        step = self.transform.taps - self.overlap
        return range(piece * step, self.filter_size if piece == self.pieces - 1 else (piece + 1) * step)

    @property
    def tiles(self) -> int:
        whole_rounds, rest = divmod(self.output_size, self.transform.outputs * self.dilation)
        return whole_rounds * self.dilation + min(rest, self.dilation)

    def first_output(self, tile: int) -> int:
        """Where a tile's outputs start. Its inputs start `pad_before` earlier; both step by the dilation."""
        return tile // self.dilation * self.dilation * self.transform.outputs + tile % self.dilation


_UNIT_AXIS = AxisTiling(transform(1, 1), input_size=1, output_size=1, pad_before=0, dilation=1)


@dataclass(frozen=True)
class Tiling:
    """Tiles are numbered row-major over (sample, axes...), and positions in a tile over the axes."""

    batch: int
    axes: tuple[AxisTiling, ...]

    @classmethod
    def of(cls, problem: ConvProblem, tile: Shape, piece: Shape | None = None, overlap: int = 0) -> "Tiling":
        """`piece` is the shape that the filter is cut into, if it is cut."""
        axes = (
            AxisTiling(
                transform(outputs, taps),
                input_size=problem.x.shape[2 + axis],
                output_size=problem.y.shape[2 + axis],
                pad_before=problem.padding[axis][0],
                dilation=problem.dilation[axis],
                pieces=ceil_div(problem.filter_shape[axis] - overlap, taps - overlap),
                zero_taps=(overlap - problem.filter_shape[axis]) % (taps - overlap),
                overlap=overlap,
            )
            for axis, (outputs, taps) in enumerate(zip(tile, piece or problem.filter_shape, strict=True))
        )
        return cls(problem.x.shape[0], tuple(axes))

    @property
    def three_axes(self) -> tuple[AxisTiling, ...]:
        """Kernels see every problem as 3-D, with leading axes of one element."""
        return (_UNIT_AXIS,) * (3 - len(self.axes)) + self.axes

    @property
    def upright_axes(self) -> tuple[AxisTiling, ...]:
        """The same, but a 1-D signal stands on end."""
        return (_UNIT_AXIS, *self.axes, _UNIT_AXIS) if len(self.axes) == 1 else self.three_axes

    @functools.cached_property
    def tiles(self) -> int:
        return self.batch * math.prod(axis.tiles for axis in self.axes)

    @functools.cached_property
    def positions(self) -> int:
        """Values in a transformed tile, which is the number of GEMMs per group."""
        return math.prod(axis.transform.size for axis in self.axes)

    @functools.cached_property
    def pieces(self) -> int:
        return math.prod(axis.pieces for axis in self.axes)

    @functools.cached_property
    def piece_steps(self) -> Shape:
        """How far apart neighbouring pieces' numbers are along each of the three axes.

        Pieces count from the filter's end, and the axes with zero taps run slowest, so the GEMM meets the
        zeros first. Tensor cores add a zero without drift: later, that would shrink a tile's positions
        unequally, and the output transform would amplify the difference.
        """
        axes = self.three_axes
        order = sorted(range(3), key=lambda index: axes[index].zero_taps > 0)
        return tuple(
            math.prod(axes[faster].pieces for faster in order[: order.index(index)]) for index in range(3)
        )

    @property
    def can_fold(self) -> bool:
        """Whether its only pieces are the taps of a first axis that is not transformed."""
        first = self.axes[0]
        return first.transform.size == 1 and self.pieces == first.pieces > 1

    @property
    def without_first_taps(self) -> "Tiling":
        """Each plane of x once, for a GEMM that itself sums over the taps of the first axis."""
        planes = self.axes[0].input_size
        return replace(
            self, axes=(replace(_UNIT_AXIS, input_size=planes, output_size=planes), *self.axes[1:])
        )

    @property
    def mirrored(self) -> "Tiling":
        return replace(
            self, axes=tuple(replace(axis, transform=axis.transform.mirrored) for axis in self.axes)
        )

    @property
    def tile(self) -> Shape:
        return tuple(axis.transform.outputs for axis in self.axes)

    def variant_name(self, domain: str) -> str:
        tile = "x".join(map(str, self.tile))
        # A tile of 1 already says that each tap is a piece.
        is_cut = any(axis.pieces > 1 and axis.transform.outputs > 1 for axis in self.axes)
        return f"winograd_{tile}_{domain}{'_pieces' if is_cut else ''}"

    @property
    def tile_outputs(self) -> int:
        return math.prod(self.tile)

    def transform_flops(self, role: str) -> int:
        """The work to apply the matrices of `role` to one tile, axis after axis."""
        matrices = [getattr(axis.transform, role) for axis in self.axes]
        total = 0
        for index, axis in enumerate(self.axes):
            done = math.prod(len(matrix) for matrix in matrices[:index])
            to_do = math.prod(len(matrix[0]) for matrix in matrices[index + 1 :])
            total += 2 * axis.transform.nonzeros[role] * done * to_do
        return total
