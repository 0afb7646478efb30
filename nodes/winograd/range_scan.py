"""The range scan: each sample's largest finite magnitude, for transforms that cannot find their own scale."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import POINTER_ALIGNMENT, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.fusion import Border, Ends, Statistic, is_same_view
from graphconv.nodes.launch.launches import WARP, Launch, kernel_launch

_THREAD_LIMIT = 1024
_LOADS_IN_FLIGHT = 4

# Every warp of the input transform reads all its sample's peaks, so there are few.
MOST_PARTS = 128


class _Run(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("sample_stride", ctypes.c_int64), ("first_pack", ctypes.c_int64))


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("runs", _Run * 3),
        ("peaks", ctypes.c_void_p),
        ("sample_packs", ctypes.c_int64),
        ("part_packs", ctypes.c_int64),
        ("first_part", ctypes.c_int32),
        ("parts", ctypes.c_int32),
    )


def can_scan(x: TensorSpec) -> bool:
    """Whether each sample is one dense run of memory."""
    sample = TensorSpec(x.shape[1:], x.dtype, x.strides[1:])
    return sample.span_bytes == sample.nbytes and min(sample.strides) > 0


def parts_per_sample(x: TensorSpec, processors: int) -> int:
    """Enough parts to keep the processors busy, while each has a fair amount to read."""
    sample_bytes = math.prod(x.shape[1:]) * x.dtype.itemsize
    return max(1, min(MOST_PARTS, 2 * processors // x.shape[0], sample_bytes // (16 << 10)))


@dataclass(frozen=True, eq=False, kw_only=True)
class RangeScan(Node):
    """`peaks` is (N, parts) float32: each sample is cut into runs, and the units are these runs."""

    kind = "range_scan"

    x: Buffer
    peaks: Buffer
    ends: Ends = field(default_factory=Ends)

    @property
    def runs(self) -> list[Buffer]:
        """The tensors that hold x, each as (N, elements)."""
        return [
            part.view((part.spec.shape[0], math.prod(part.spec.shape[1:])), (part.spec.strides[0], 1))
            for part in self.ends.parts(self.x)
        ]

    @property
    def vec_size(self) -> int:
        itemsize = self.x.spec.dtype.itemsize
        steps = (
            step
            for run in self.runs
            for step in (run.spec.shape[1], run.spec.strides[0], run.offset // itemsize)
        )
        return math.gcd(POINTER_ALIGNMENT // itemsize, *steps)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(*self.ends.parts(self.x))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.peaks)

    @property
    def extent(self) -> int:
        return self.peaks.spec.size

    @property
    def flops(self) -> int:
        return self.x.spec.size

    @property
    def bytes_moved(self) -> int:
        return self.x.spec.nbytes + self.peaks.spec.nbytes

    @property
    def measures(self) -> tuple[Statistic, Buffer] | None:
        return None if any(self.ends) else (Statistic.PEAKS, self.x)

    def with_border(self, operand: Buffer, source: Buffer, border: Border) -> Node | str:
        """A border repeats values, and so adds no peak."""
        return self._cannot_scan(operand, [source]) or replace(self, x=source)

    def with_ends(self, operand: Buffer, ends: Ends) -> Node | str:
        return self._cannot_scan(operand, ends.parts(operand)) or replace(self, ends=ends)

    def _cannot_scan(self, operand: Buffer, parts: Sequence[Buffer]) -> str | None:
        are_dense = all(can_scan(part.spec) and part.spec.dtype == operand.spec.dtype for part in parts)
        return None if are_dense and is_same_view(operand, self.x) else "scans only samples that are dense"

    def given_statistic(self, gathered: Sequence[Buffer], readers: Sequence[Node]) -> dict[Node, Node | None]:
        """The scan remains, and reads those few peaks instead of the tensor."""
        return {self: replace(self, x=gathered[0])}

    @property
    def preparation(self) -> tuple[Node, ...]:
        return (self,)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.winograd.reference import range_scan

        range_scan(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        x, parts, runs, vec_size = self.x.spec, self.peaks.spec.shape[1], self.runs, self.vec_size
        *firsts, sample_packs = itertools.accumulate(
            (run.spec.shape[1] // vec_size for run in runs), initial=0
        )
        arguments = _Arguments(
            runs=tuple(
                _Run(None, run.spec.strides[0], first) for run, first in zip(runs, firsts, strict=True)
            ),
            sample_packs=sample_packs,
            part_packs=ceil_div(sample_packs, parts),
            first_part=span.start,
            parts=parts,
        )
        threads = min(_THREAD_LIMIT, round_up(ceil_div(arguments.part_packs, _LOADS_IN_FLIGHT), WARP))
        return kernel_launch(
            "range_scan",
            {
                "Source": x.dtype,
                "VEC_SIZE": vec_size,
                "RUNS": len(runs),
                "LOADS_IN_FLIGHT": _LOADS_IN_FLIGHT,
                "THREAD_LIMIT": _THREAD_LIMIT,
            },
            arguments,
            {f"runs.{index}.data": run for index, run in enumerate(runs)} | {"peaks": self.peaks},
            blocks=span.length,
            block=(threads, 1),
        )
