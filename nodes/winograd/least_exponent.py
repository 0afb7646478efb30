"""The scale of the tile with the largest values, to which a sum over tiles brings all the others."""

import ctypes
from dataclasses import dataclass

from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.launch.launches import RANGE_CONSTANTS, WARP, Launch, kernel_launch


class _Arguments(ctypes.Structure):
    _fields_ = (("exponents", ctypes.c_void_p), ("least", ctypes.c_void_p), ("count", ctypes.c_int32))


@dataclass(frozen=True, eq=False, kw_only=True)
class LeastExponent(Node):
    """It is one unit."""

    kind = "least_exponent"

    exponents: Buffer
    least: Buffer

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.exponents)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.least)

    @property
    def extent(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return self.exponents.spec.size

    @property
    def bytes_moved(self) -> int:
        return self.exponents.spec.nbytes + self.least.spec.nbytes

    def run_reference(self, memory: Memory, span: Span) -> None:
        memory[self.least][0] = memory[self.exponents].min()

    def cuda_launch(self, span: Span) -> Launch:
        return kernel_launch(
            "least_exponent",
            RANGE_CONSTANTS,
            _Arguments(count=self.exponents.spec.size),
            {"exponents": self.exponents, "least": self.least},
            blocks=1,
            block=(WARP * WARP, 1),
        )
