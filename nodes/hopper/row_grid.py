"""How Winograd down the rows lays its tiles over x. See cuda_kernels/hopper/winograd_rows.cu."""

import functools
from dataclasses import dataclass, replace

from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import round_up
from graphconv.nodes.hopper.config import HALO_MULTIPLE
from graphconv.nodes.hopper.gemm import StackShape
from graphconv.nodes.hopper.sectors import Runs, is_planar
from graphconv.numerics.winograd.matrices import Transform
from graphconv.numerics.winograd.tiling import AxisTiling, Tiling

_CHANNEL_MULTIPLE = 32
_CONSUMER_ROWS = 64
_MOST_ALIGNED_PITCH = 1.125


@dataclass(frozen=True)
class RowGrid:
    """V has a row for each (sample, plane of x, row of tiles, column), and `pitch` columns.

    A 1-D signal is one column. Its filter may be in pieces that start a tile apart, and so read the same V.
    """

    problem: ConvProblem
    transform: Transform

    @property
    def _is_signal(self) -> bool:
        return self.problem.rank == 1

    @functools.cached_property
    def tiling(self) -> Tiling:
        """Of y, and so of the filter."""
        outputs, taps, rank = self.transform.outputs, self.transform.taps, self.problem.rank
        if self._is_signal:
            return Tiling.of(self.problem, (outputs,), (taps,), overlap=max(taps - outputs, 0))
        return Tiling.of(self.problem, (1, outputs, 1)[-rank:], (1, taps, 1)[-rank:])

    @property
    def halo(self) -> int:
        """The rows of V that the last axis's later taps or pieces read beyond the first one's."""
        last = self.tiling.axes[-1]
        return (last.pieces - 1) * last.dilation

    @property
    def _gap(self) -> int:
        """The columns between two rows' results. The zeros before a row are also those after the last."""
        return self.halo - max(min(*self.problem.padding[-1], self.halo), 0)

    @property
    def _width(self) -> int:
        return self.tiling.upright_axes[2].output_size

    @functools.cached_property
    def _skips_gaps(self) -> bool:
        """Each consumer's rows can start at any of V's, if they then lie within one row of the image."""
        return self._width % _CONSUMER_ROWS == 0 and self.halo + 2 * self._gap <= HALO_MULTIPLE

    @functools.cached_property
    def pitch(self) -> int:
        """Channels-first, rows start at aligned points where that adds few columns."""
        if self._is_signal:
            return 1
        y, least = self.problem.y, self._width + self._gap
        if self._skips_gaps or not is_planar(y):
            return least
        aligned = round_up(least, Runs.of(y, least, 0).alignment)
        return aligned if aligned <= _MOST_ALIGNED_PITCH * least else round_up(least, 2)

    @property
    def summed_width(self) -> int:
        """Those of V's columns that the GEMM has rows for."""
        return self._width if self._skips_gaps else self.pitch

    @property
    def runs(self) -> Runs:
        if self._is_signal:
            return Runs(1, interleaved=self.transform.outputs)
        return Runs.of(self.problem.y, self.summed_width, self.summed_width)

    @functools.cached_property
    def x_tiling(self) -> Tiling:
        if self._is_signal:
            (axis,) = self.tiling.axes
            length = axis.output_size + self.halo * self.transform.outputs
            return replace(self.tiling, axes=(replace(axis, output_size=length, pieces=1),))
        *depth, height, width = self.tiling.axes
        planes = (AxisTiling(each.transform, each.input_size, each.input_size, 0, 1) for each in depth)
        columns = replace(width, output_size=self.pitch, dilation=1, pieces=1)
        return replace(self.tiling, axes=(*planes, height, columns))

    @property
    def tile_rows(self) -> int:
        """Of V, in a plane."""
        return self.x_tiling.upright_axes[1].tiles

    @property
    def segments(self) -> int:
        """Blocks run on from one sample into the next, unless they would then read its planes."""
        depth = self.tiling.three_axes[0]
        is_flat = (depth.pieces, depth.pad_before, depth.input_size) == (1, 0, depth.output_size)
        return 1 if is_flat else self.tiling.batch

    @property
    def plane_rows(self) -> int:
        return self.tile_rows * self.pitch

    @property
    def terms(self) -> int:
        """The channels of x, in whole stages."""
        return round_up(self.problem.x.shape[1], _CHANNEL_MULTIPLE)

    def shape(self, halves: int) -> StackShape:
        tiling = self.tiling
        planes = tiling.batch // self.segments * tiling.three_axes[0].output_size
        return StackShape(
            gemms=self.segments,
            rows=planes * self.tile_rows * self.summed_width,
            columns=self.problem.y.shape[1],
            taps=self.transform.size * tiling.pieces,
            tap_terms=self.terms,
            halves=halves,
            stage_taps=tiling.axes[-1].pieces,
            halo=self.halo + 2 * (self.pitch - self.summed_width),  # three consumers may have two gaps
        )
