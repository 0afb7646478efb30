"""The filter transform: each filter becomes U = G w Gᵀ."""

import ctypes
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer, Memory, Span, present
from graphconv.nodes.launch.launches import WARP, Launch, TensorStrides, channel_vec_size, kernel_launch
from graphconv.nodes.winograd import cost
from graphconv.nodes.winograd.stage import DomainLayout, Pieces, WinogradStage
from graphconv.numerics.winograd.keeping import sum_bits

_VEC_SIZE = 2
_THREAD_LIMIT = 256


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("w", ctypes.c_void_p),
        ("u", ctypes.c_void_p),
        ("channel_exponents", ctypes.c_void_p),
        ("peaks", ctypes.c_void_p),
        ("w_strides", TensorStrides),
        ("layout", DomainLayout),
        ("pieces", Pieces),
        ("first_row", ctypes.c_int32),
        ("filters", ctypes.c_int32),
        ("padded_filters", ctypes.c_int32),
        ("own_filters", ctypes.c_int32),
        ("own_channels", ctypes.c_int32),
        ("peak_count", ctypes.c_int32),
        ("sum_bits", ctypes.c_int32),
        ("exponent_count", ctypes.c_int32),
    )


def _is_channels_first_in_packs(w: TensorSpec) -> bool:
    return w.shape[1] % _VEC_SIZE == 0 and TensorSpec.dense(w.shape, w.dtype).lies_like(w.strides)


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradFilter(WinogradStage):
    """Units are the rows of U, over (group, padded output channel). `channel_exponents` has one for each.

    With w's `peaks`, all rows have one scale, which bounds the sums over U's columns too. It then fills all
    of `channel_exponents`, however long that is.
    """

    kind = "filter_transform"

    w: Buffer
    u: Buffer
    channel_exponents: Buffer | None
    merged_groups: int = 1  # of w, on the diagonal of each of U's groups; on a GPU only
    peaks: Buffer | None = None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.w, self.peaks)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.u, self.channel_exponents)

    @property
    def extent(self) -> int:
        return self.u.spec.shape[1] * self.u.spec.shape[2]

    @property
    def flops(self) -> int:
        filters, channels, *_ = self.w.spec.shape
        return self.tiling.transform_flops("filter") * self.tiling.pieces * filters * channels

    @property
    def bytes_moved(self) -> int:
        return self.w.spec.nbytes + self.u.spec.nbytes

    @property
    def sum_bits(self) -> int:
        return sum_bits(self.u.spec)

    def seconds(self, units: int, device: Device) -> float:
        return cost.filter_seconds(self, units, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.winograd.reference import filter_transform

        filter_transform(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        w, pieces = self.w.spec, self.tiling.pieces
        layout = DomainLayout.of(self.u, channels=w.shape[1], parts=self.parts, pieces=pieces)
        row_threads = pieces * layout.padded_channels // _VEC_SIZE
        # So that a last round does not leave most of the warps idle.
        threads = round_up(ceil_div(row_threads, ceil_div(row_threads, _THREAD_LIMIT)), WARP)
        constants = {
            **self.common_constants(layout, pieces),
            "Source": w.dtype,
            "Operand": self.u.spec.dtype,
            "VEC_SIZE": _VEC_SIZE,
            "SOURCE_VEC_SIZE": channel_vec_size(_VEC_SIZE, w.shape[1], w),
            "TAPS_TOGETHER": pieces == 1 and _is_channels_first_in_packs(w),
            "THREAD_LIMIT": _THREAD_LIMIT,
            "ONE_SCALE": self.peaks is not None,
        }
        arguments = _Arguments(
            w_strides=TensorStrides.of(w),
            layout=layout,
            pieces=Pieces.of(self.tiling),
            first_row=span.start,
            filters=w.shape[0] // layout.groups,
            padded_filters=self.u.spec.shape[2],
            own_filters=w.shape[0] // layout.groups // self.merged_groups,
            own_channels=w.shape[1],
            peak_count=self.peaks.spec.size if self.peaks else 0,
            sum_bits=self.sum_bits,
            exponent_count=self.channel_exponents.spec.size if self.channel_exponents else 0,
        )
        return kernel_launch(
            "winograd_filter",
            constants,
            arguments,
            {"w": self.w, "u": self.u, "channel_exponents": self.channel_exponents, "peaks": self.peaks},
            blocks=span.length,
            block=(threads, 1),
            declarations=self.matrix_declarations("filter"),
        )
