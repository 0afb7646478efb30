"""A norm's second stage: from moments to the scale and the shift of each channel in each sample."""

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphconv.core.sizes import round_up
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.launch.launches import WARP, Constants, Divider, Launch, kernel_launch

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.records import Call

_THREAD_LIMIT = 1024


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("means", "variances", "counts", "weight", "bias", "offset")),
        *((name, ctypes.c_void_p) for name in ("scales", "shifts")),
        *((name, ctypes.c_int64) for name in ("first", "groups", "group_channels")),
        *((name, ctypes.c_int64) for name in ("parts", "points", "part_points")),
        ("offset_strides", ctypes.c_int64 * 2),
        ("eps", ctypes.c_double),
        ("group_entries", Divider),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class NormCoefficients(Node):
    """x · scale + shift is the norm of x + offset. Units are the samples' groups.

    The moments are dense (N, parts, C), where a batch norm's are one part of one sample. `offset` is (N, C)
    with any strides, and the results are dense (N, C, 1) float32.
    """

    kind = "coefficients"

    means: Buffer
    variances: Buffer
    points: int = 1
    part_points: int = 1
    counts: Buffer | None = None  # float32, where parts differ: (N, parts), or on a GPU (N, parts, C)
    groups: int
    eps: float
    weight: Buffer | None
    bias: Buffer | None
    offset: Buffer | None
    scales: Buffer
    shifts: Buffer

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.means, self.variances, self.counts, self.weight, self.bias, self.offset)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.scales, self.shifts)

    @property
    def extent(self) -> int:
        return self.means.spec.shape[0] * self.groups

    @property
    def flops(self) -> int:
        return 6 * self.means.spec.size + 3 * self.scales.spec.size

    @property
    def bytes_moved(self) -> int:
        return sum(buffer.spec.nbytes for buffer in self.buffers)

    def cpu_call(self) -> "Call":
        from graphconv.nodes.cpu.kernels.norms import coefficients_call

        return coefficients_call(self)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.norms.reference import norm_coefficients

        norm_coefficients(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        _, parts, channels = self.means.spec.shape
        optional = {"weight": self.weight, "bias": self.bias, "offset": self.offset}
        constants: Constants = {
            "Mean": self.means.spec.dtype,
            "Variance": self.variances.spec.dtype,
            **{role.title(): (buffer or self.scales).spec.dtype for role, buffer in optional.items()},
            **{f"HAS_{role.upper()}": buffer is not None for role, buffer in optional.items()},
            "HAS_COUNTS": self.counts is not None,
            "COUNTS_BY_CHANNEL": self.counts is not None and len(self.counts.spec.shape) == 3,
            "RANK": 1,
            "THREAD_LIMIT": _THREAD_LIMIT,
        }
        arguments = _Arguments(
            first=span.start,
            groups=self.groups,
            group_channels=channels // self.groups,
            parts=parts,
            points=self.points,
            part_points=self.part_points,
            offset_strides=self.offset.spec.strides if self.offset else (0, 0),
            eps=self.eps,
            group_entries=Divider.of(channels // self.groups),
        )
        moments = {"means": self.means, "variances": self.variances, "counts": self.counts}
        return kernel_launch(
            "norm_coefficients",
            constants,
            arguments,
            {**moments, **optional, "scales": self.scales, "shifts": self.shifts},
            blocks=span.length,
            block=(min(_THREAD_LIMIT, round_up(parts * arguments.group_channels, WARP)), 1),
        )
