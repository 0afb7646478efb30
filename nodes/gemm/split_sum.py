"""The last stage of a split reduction: the partial results, summed in a fixed order, and the epilogue."""

import ctypes
import math
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import MOST_AXES, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Span, present
from graphconv.nodes.cost import streaming_seconds
from graphconv.nodes.launch.launches import Launch, kernel_launch
from graphconv.nodes.launch.result_writer import WriterArguments, WritingNode
from graphconv.nodes.launch.vectors import aligned_vec_size
from graphconv.nodes.pointwise.elementwise import loop_nest

_THREADS = 256
# Threads share an element's partials until there are about this many, enough to fill a large GPU.
_AMPLE_THREADS = 1 << 17
_VEC_SIZE = 4


class _Axis(ctypes.Structure):
    _fields_ = (("stride", ctypes.c_int64), ("size", ctypes.c_int64))


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("partials", ctypes.c_void_p),
        ("writer", WriterArguments),
        ("elements", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * MOST_AXES),
        ("result_strides", ctypes.c_int64 * MOST_AXES),
        ("axes", _Axis * 5),
        ("splits", ctypes.c_int32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class SplitSum(WritingNode):
    """`partials` is (splits, the result's shape...), dense with the splits slowest. It is one unit."""

    kind = "split_sum"

    partials: Buffer

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.partials, *self.writer.reads)

    @property
    def extent(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return self.partials.spec.size

    @property
    def bytes_moved(self) -> int:
        return self.partials.spec.nbytes + self.writer.bytes_moved

    def seconds(self, units: int, device: Device) -> float:
        costs, result = device.gpu_costs.streaming, self.writer.result.spec
        transposes = not result.lies_like(self.partials.spec.strides[1:])
        flops = costs.value_summing_flops + transposes * costs.value_transposing_flops
        return streaming_seconds(self, units, device) + result.size * flops / device.fp32_flops

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.gemm.reference import split_sum

        split_sum(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        partials, result = self.partials.spec, self.writer.result.spec
        splits, elements = partials.shape[0], result.size
        one_partial = TensorSpec(result.shape, partials.dtype, partials.strides[1:])
        axes = loop_nest(one_partial, result)
        pairs = list(zip(one_partial.strides, one_partial.shape, strict=True))
        (size, (_, step)), *slower = axes
        aligned = aligned_vec_size(self.writer.result, size, *(axis.strides[1] for axis in slower))
        vec_size = math.gcd(_VEC_SIZE, aligned) if step == 1 and not self.writer.epilogue else 1
        ways, packs = 1, elements // vec_size
        while ways < _THREADS and 8 * ways <= splits and ways * packs < _AMPLE_THREADS:
            ways *= 2
        arguments = _Arguments(
            writer=self.writer.arguments,
            elements=elements,
            sizes=tuple(axis.size for axis in axes),
            result_strides=tuple(axis.strides[1] for axis in axes),
            axes=(*pairs[:2], *[(1, 1)] * (5 - len(pairs)), *pairs[2:]),
            splits=splits,
        )
        return kernel_launch(
            "split_sum",
            {
                **self.writer.constants,
                "RANK": 3,
                "AXES": len(axes),
                "MOST_AXES": MOST_AXES,
                "THREADS": _THREADS,
                "VEC_SIZE": vec_size,
            },
            arguments,
            {"partials": self.partials, **self.writer.pointers},
            blocks=ceil_div(packs, _THREADS // ways),
            block=(_THREADS // ways, ways),
            declarations=self.writer.declaration(1),
        )
