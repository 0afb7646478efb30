"""The phases of a strided transposed convolution, as cuda_kernels/hopper/hopper_phases.cuh takes them."""

import ctypes
import math
from dataclasses import dataclass

from graphconv.core.phases import AxisPhases, axis_phases
from graphconv.core.problems import ConvProblem, Padding
from graphconv.core.tensors import Shape
from graphconv.nodes.launch.geometry import dividers, three_axes
from graphconv.nodes.launch.launches import Divider


class PhasesArguments(ctypes.Structure):
    _fields_ = (
        ("columns", Divider),
        ("strides", Divider * 3),
        *((name, ctypes.c_int32 * 3) for name in ("most_taps", "long_phases", "late_phases", "result_size")),
    )


@dataclass(frozen=True)
class Phases:
    """All of them read the source through one set of windows, one for each point of the longest phase."""

    axes: tuple[AxisPhases, ...]

    @classmethod
    def of(cls, problem: ConvProblem) -> "Phases":
        return cls(axis_phases(problem))

    @property
    def suit_kernel(self) -> bool:
        """A phase's taps read neighbouring points wherever there is a stride. One without any is zeros."""
        return all(axis.stride == 1 or axis.dilation == 1 for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(axis.stride for axis in self.axes)

    @property
    def points(self) -> Shape:
        return tuple(axis.points for axis in self.axes)

    @property
    def most_taps(self) -> Shape:
        return tuple(axis.most_taps for axis in self.axes)

    @property
    def late_phases(self) -> Shape:
        """How many on each axis read one point past the window."""
        return tuple(axis.pad_before % axis.stride for axis in self.axes)

    @property
    def window_padding(self) -> Padding:
        pairs = []
        for axis in self.axes:
            skipped = axis.pad_before // axis.stride
            before = (axis.most_taps - 1) * axis.dilation - skipped
            pairs.append((before, axis.points + skipped - axis.source_size))
        return tuple(pairs)

    def arguments(self, tiled_columns: int) -> PhasesArguments:
        longest = (axis.filter_size - (axis.most_taps - 1) * axis.stride for axis in self.axes)
        return PhasesArguments(
            columns=Divider.of(tiled_columns),
            strides=dividers([axis.stride for axis in self.axes]),
            most_taps=three_axes(self.most_taps, 1),
            long_phases=three_axes(longest, 1),
            late_phases=three_axes(self.late_phases, 0),
            result_size=three_axes((axis.target_size for axis in self.axes), 1),
        )
