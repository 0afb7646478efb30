"""Depthwise convolution by a sliding window on a GPU, forward or as a data gradient."""

import ctypes
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.problems import Direction
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.direct import cost
from graphconv.nodes.direct.direct import DirectNode
from graphconv.nodes.direct.sliding_grid import THREADS, SlidingGrid, SlidingTile
from graphconv.nodes.launch.geometry import three_axes
from graphconv.nodes.launch.launches import Divider, Launch, TensorStrides, kernel_launch
from graphconv.nodes.launch.result_writer import WriterArguments


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("writer", WriterArguments),
        ("source_strides", TensorStrides),
        ("result_strides", TensorStrides),
        *((name, Divider) for name in ("slab_packs", "bands", "runs", "depth", "slabs")),
        ("threads", ctypes.c_uint32),
        ("block_threads", ctypes.c_uint32),
        *((name, ctypes.c_int32 * 3) for name in ("source_size", "padding")),
        *((name, ctypes.c_int32 * 2) for name in ("taps", "dilation", "stride", "result_size")),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class SlidingDepthwise(DirectNode):
    """`second` lies as (filter..., channel)."""

    tile: SlidingTile

    def seconds(self, units: int, device: Device) -> float:
        return cost.sliding_seconds(SlidingGrid(self.problem, self.tile), self.bytes_moved, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.direct.reference import convolution

        convolution(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        problem, tile, grid = self.problem, self.tile, SlidingGrid(self.problem, self.tile)
        source, result, channels = self.first.spec, self.writer.result.spec, problem.groups
        if tile.staged:  # an axis of one element may have had any stride, and a block's end lies past it
            result = TensorSpec.dense(result.shape, result.dtype)
        weights, tap_step = self.second, channels
        if problem.direction is Direction.BACKWARD_DATA:
            weights, tap_step = weights.view((), (), weights.spec.size - channels), -channels
        depth, height, width = three_axes(result.shape[2:], 1)
        taps, stride = three_axes(problem.filter_shape, 1), three_axes(problem.stride, 1)
        # Steps are constants, so that a thread's accesses are one address and immediate offsets.
        constants = {
            **self.writer.constants,
            "Source": source.dtype,
            "RANK": problem.rank,
            "TAPS": taps[2],
            "TAP_ROWS": grid.tap_rows,
            "LOOPS_OVER_ROWS": grid.tap_rows < taps[1],
            "STRIDE": stride[2],
            "ROW_STRIDE": stride[1] if tile.rows > 1 else 1,
            "ROWS": tile.rows,
            "POINTS": tile.points,
            "VEC_SIZE": tile.vec_size,
            "RUN": grid.run,
            "SKEW": grid.skew,
            "ROWS_AHEAD": grid.rows_ahead,
            "FIRST_INNER": grid.inner_columns.start,
            "END_INNER": grid.inner_columns.stop,
            "INNER_POINTS": (width - 1) % tile.points + 1,
            "SOURCE_STEP": source.strides[-1],
            "RESULT_STEP": result.strides[-1],
            "TAP_STEP": tap_step,
            "RESULT_VEC_SIZE": grid.result_vec_size,
            "RESULT_RUN": grid.result_run,
            "STAGED": bool(tile.staged),
            "CHANNELS_FAST": source.channels_last,
            "THREADS": THREADS,
            "RESIDENT_BLOCKS": grid.resident_blocks,
        }
        arguments = _Arguments(
            writer=self.writer.arguments,
            source_strides=TensorStrides.of(source),
            result_strides=TensorStrides.of(result),
            slab_packs=Divider.of(grid.slab // tile.vec_size),
            bands=Divider.of(grid.bands),
            runs=Divider.of(grid.runs),
            depth=Divider.of(depth),
            slabs=Divider.of(channels // grid.slab),
            threads=grid.threads,
            block_threads=grid.block_threads,
            source_size=three_axes(source.shape[2:], 1),
            padding=three_axes(grid.padding, 0),
            taps=taps[:2],
            dilation=three_axes(problem.dilation, 1)[:2],
            stride=stride[:2],
            result_size=(height, width),
        )
        return kernel_launch(
            "depthwise",
            constants,
            arguments,
            {"source": self.first, "weights": weights, **self.writer.pointers},
            blocks=grid.blocks,
            block=(THREADS, 1),
            declarations=self.writer.declaration(grid.result_vec_size),
        )
