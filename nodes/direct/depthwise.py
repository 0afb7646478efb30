"""Depthwise convolution by a sliding window on a GPU, forward or as a data gradient."""

import ctypes
import math
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.direct import cost
from graphconv.nodes.direct.direct import THREADS, DirectNode
from graphconv.nodes.launch import geometry
from graphconv.nodes.launch.launches import Divider, Launch, TensorStrides, channel_vec_size, kernel_launch
from graphconv.nodes.launch.result_writer import WriterArguments

_MOST_VEC_SIZE = 4
_RUN_LENGTHS = (4, 7, 8, 14)
# A thread holds a run's sums and a filter's row in registers, for each of its channels.
_MOST_POINTS_AND_TAPS = 21
_RESIDENT_BLOCKS = 3
_MOST_UNROLLED_ROWS = 3
_LINE_BYTES = 128
_SECTOR_BYTES = 32


def run_lengths(problem: ConvProblem) -> list[int]:
    """How many results along W a thread may take. There are none where the kernel does not apply."""
    source, taps = problem.sources[0], problem.filter_shape[-1]
    stride = problem.stride[-1]
    is_forward = problem.direction is Direction.FORWARD or set(problem.stride) == {1}
    slides = is_forward and problem.dilation[-1] == 1 and taps > stride
    applies = (
        problem.direction is not Direction.BACKWARD_WEIGHTS
        and geometry.group_channels(problem) == (1, 1)
        and source.channels_last
        and source.dtype is not DType.INT8
    )
    return [
        points
        for points in _RUN_LENGTHS
        if applies and slides and points * stride + taps <= _MOST_POINTS_AND_TAPS
    ]


def vec_size_of(problem: ConvProblem) -> int:
    return channel_vec_size(_MOST_VEC_SIZE, problem.groups, problem.sources[0])


def thread_count(problem: ConvProblem, points: int) -> int:
    *slower, width = problem.result.shape
    return math.prod(slower) // vec_size_of(problem) * ceil_div(width, points)


def on_chip_seconds(problem: ConvProblem, points: int, device: Device) -> float:
    vec_size, threads = vec_size_of(problem), thread_count(problem, points)
    return cost.sliding_seconds(
        problem, device, points=points, vec_size=vec_size, threads=threads, block_threads=THREADS
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("writer", WriterArguments),
        ("source_strides", TensorStrides),
        ("result_strides", TensorStrides),
        ("slab_packs", Divider),
        ("height", Divider),
        ("runs", Divider),
        ("depth", Divider),
        ("slabs", Divider),
        ("threads", ctypes.c_uint32),
        ("source_size", ctypes.c_int32 * 3),
        ("padding", ctypes.c_int32 * 3),
        ("taps", ctypes.c_int32 * 2),
        ("dilation", ctypes.c_int32 * 2),
        ("stride", ctypes.c_int32 * 2),
        ("result_width", ctypes.c_int32),
        ("tap_stride", ctypes.c_int32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class SlidingDepthwise(DirectNode):
    """`second` lies as (filter..., channel). `points` is one of `run_lengths`."""

    points: int

    def seconds(self, units: int, device: Device) -> float:
        return cost.with_traffic(self, on_chip_seconds(self.problem, self.points, device), device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.direct.reference import convolution

        convolution(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        problem, source, vec_size = self.problem, self.first.spec, vec_size_of(self.problem)
        result, channels = self.writer.result.spec, problem.groups
        result_vec_size = channel_vec_size(vec_size, channels, result)
        weights, tap_stride, padding = self.second, channels, [before for before, _ in problem.padding]
        if problem.direction is Direction.BACKWARD_DATA:
            weights, tap_stride = weights.view((), (), weights.spec.size - channels), -channels
            axes = zip(problem.filter_shape, problem.dilation, padding, strict=True)
            padding = [(taps - 1) * step - before for taps, step, before in axes]
        # A slab is a cache line of channels, or the largest share of one that divides them.
        slab = math.gcd(channels, _LINE_BYTES // source.dtype.itemsize)
        if slab * source.dtype.itemsize < _SECTOR_BYTES:
            slab = channels
        depth, height, width = geometry.three_axes(result.shape[2:], 1)
        rows = geometry.three_axes(problem.filter_shape, 1)[1]
        constants = {
            **self.writer.constants,
            "Source": source.dtype,
            "RANK": problem.rank,
            "TAPS": problem.filter_shape[-1],
            "STRIDE": problem.stride[-1],
            "UNROLLED_ROWS": rows if rows <= _MOST_UNROLLED_ROWS else 0,
            "POINTS": self.points,
            "VEC_SIZE": vec_size,
            "RESULT_VEC_SIZE": result_vec_size,
            "THREADS": THREADS,
            "RESIDENT_BLOCKS": _RESIDENT_BLOCKS,
        }
        arguments = _Arguments(
            writer=self.writer.arguments,
            source_strides=TensorStrides.of(source),
            result_strides=TensorStrides.of(result),
            slab_packs=Divider.of(slab // vec_size),
            height=Divider.of(height),
            runs=Divider.of(ceil_div(width, self.points)),
            depth=Divider.of(depth),
            slabs=Divider.of(channels // slab),
            threads=thread_count(problem, self.points),
            source_size=geometry.three_axes(source.shape[2:], 1),
            padding=geometry.three_axes(padding, 0),
            taps=geometry.three_axes(problem.filter_shape, 1)[:2],
            dilation=geometry.three_axes(problem.dilation, 1)[:2],
            stride=geometry.three_axes(problem.stride, 1)[:2],
            result_width=width,
            tap_stride=tap_stride,
        )
        return kernel_launch(
            "depthwise",
            constants,
            arguments,
            {"source": self.first, "weights": weights, **self.writer.pointers},
            blocks=ceil_div(arguments.threads, THREADS),
            block=(THREADS, 1),
            declarations=self.writer.declaration(result_vec_size),
        )
