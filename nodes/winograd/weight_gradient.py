"""A weight gradient's output transform: the chunks' products are added up, and become dw = Aᵀ M A."""

import ctypes
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div
from graphconv.nodes.base import Buffer, Memory, Span, present
from graphconv.nodes.launch.launches import WARP, Launch, TensorStrides, kernel_launch
from graphconv.nodes.winograd import cost
from graphconv.nodes.winograd.stage import DomainLayout, Pieces, WinogradStage

_BLOCK_WARPS = 4


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("m", ctypes.c_void_p),
        ("dw", ctypes.c_void_p),
        ("input_exponents", ctypes.c_void_p),
        ("gradient_exponents", ctypes.c_void_p),
        ("dw_strides", TensorStrides),
        ("layout", DomainLayout),
        ("chunk_stride", ctypes.c_int64),
        ("pieces", Pieces),
        ("chunks", ctypes.c_int32),
        ("filters", ctypes.c_int32),
        ("first_row", ctypes.c_int32),
        ("row_count", ctypes.c_int32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradWeightGradient(WinogradStage):
    """Units are dw's output channels. M is fp32. All tiles share a scale, so the first exponents are read."""

    kind = "output_transform"

    m: Buffer
    dw: Buffer
    chunks: int = 1
    input_exponents: Buffer | None = None
    gradient_exponents: Buffer | None = None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.m, self.input_exponents, self.gradient_exponents)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.dw)

    @property
    def extent(self) -> int:
        return self.dw.spec.shape[0]

    @property
    def flops(self) -> int:
        per_piece = self.tiling.transform_flops("filter_gradient") + (self.chunks - 1) * self.tiling.positions
        return per_piece * self.tiling.pieces * self.extent * self.dw.spec.shape[1]

    @property
    def bytes_moved(self) -> int:
        return self.m.spec.nbytes + self.dw.spec.nbytes

    def seconds(self, units: int, device: Device) -> float:
        return cost.filter_seconds(self, units, device, self.chunks)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.winograd.reference import weight_gradient

        weight_gradient(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        dw, pieces = self.dw.spec, self.tiling.pieces
        layout = DomainLayout.of(self.m, channels=dw.shape[1], pieces=pieces)
        layout.groups //= self.chunks
        layout.group_stride *= self.chunks
        constants = {
            **self.common_constants(layout, pieces),
            "Result": dw.dtype,
            "CHANNELS_LAST": dw.channels_last,
            "VEC_SIZE": 1,
            "BLOCK_WARPS": _BLOCK_WARPS,
        }
        arguments = _Arguments(
            dw_strides=TensorStrides.of(dw),
            layout=layout,
            chunk_stride=self.m.spec.strides[1],
            pieces=Pieces.of(self.tiling),
            chunks=self.chunks,
            filters=dw.shape[0] // layout.groups,
            first_row=span.start,
            row_count=span.length,
        )
        pointers = {
            "m": self.m,
            "dw": self.dw,
            "input_exponents": self.input_exponents,
            "gradient_exponents": self.gradient_exponents,
        }
        return kernel_launch(
            "winograd_weight_gradient",
            constants,
            arguments,
            pointers,
            blocks=ceil_div(span.length * pieces * ceil_div(dw.shape[1], WARP), _BLOCK_WARPS),
            block=(WARP, _BLOCK_WARPS),
            declarations=self.matrix_declarations("filter_gradient"),
        )
