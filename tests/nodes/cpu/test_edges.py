"""Tensors that end at a page which cannot be touched, with whole numbers, whose sums are exact."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.dtypes import DType
from graphconv.graph import snapshot
from graphconv.nodes.cpu.code import compiling
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.verification import reference
from tests.harness import problem_error

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")

PACKED = ["implicit_gemm_im2col", "-implicit_gemm_im2col_raw", "-implicit_gemm_im2col_short"]
RAW = "implicit_gemm_im2col_raw"


def fenced(size):
    """Bytes that are NaN in every float type."""
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    return memory[end - size : end]


def assert_exact(graph, **options):
    plan, random = gcv.plan(graph, device="cpu", **options), np.random.default_rng(0)
    inputs, out = (
        {
            name: np.ndarray(b.spec.shape, b.spec.dtype.numpy, fenced(b.spec.nbytes), 0, b.spec.byte_strides)
            for name, b in buffers.items()
        }
        for buffers in (plan._schedule.inputs, plan._schedule.outputs)
    )
    for array in inputs.values():
        array[...] = random.integers(-4, 5, array.shape, np.int8)
    plan.run(inputs, out=out, workspace=fenced(-(-plan.workspace_bytes // 4) * 4))
    assert np.array_equal(out["y"], reference.evaluate(snapshot(graph), inputs)["y"])
    return plan


def layer(x_shape, w_shape, dtype, channels_last, **geometry):
    g = gcv.Graph()
    x, w = (g.input(*each, dtype, channels_last=channels_last) for each in (("x", x_shape), ("w", w_shape)))
    g.output("y", g.conv(x, w, out_dtype=DType.FLOAT32, **geometry))
    return g


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("algorithm", [PACKED, RAW], ids=["packed", "raw"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "geometry"),
    [
        ((1, 96, 5, 37), (300, 96, 3, 3), {"padding": 1}),  # several blocks, and strips that overlap
        ((3, 96, 7, 1), (44, 96, 1, 1), {}),  # all the points in one line
        ((1, 96, 9, 35), (44, 96, 2, 3), {"stride": 2, "dilation": (3, 1)}),
        ((1, 96, 1, 1), (300, 96, 1, 1), {}),
        ((1, 6, 14, 14), (44, 6, 9, 9), {"padding": 2}),  # too many taps to stage at once
    ],
)
def test_filters_packed_apart_or_block_by_block(x_shape, w_shape, geometry, algorithm, dtype):
    for channels_last, threads in ((False, 1), (True, 7)):
        assert_exact(
            layer(x_shape, w_shape, dtype, channels_last, **geometry), algorithm=algorithm, threads=threads
        )


@pytest.mark.parametrize(("sources", "targets"), [(8, 8), (6, 7), (4, 4), (2, 3), (3, 8), (60, 5)])
def test_narrow_groups(sources, targets):
    graph = layer((2, 5 * sources, 6, 7), (5 * targets, sources, 3, 3), "float32", True, groups=5, padding=1)
    assert_exact(graph, algorithm="direct_channels")


def test_only_weights_that_are_inputs_are_packed_within_the_product():
    def variant(constant):
        g, shape = gcv.Graph(), (2048, 512, 1, 1)
        w = g.constant("w", shape=shape) if constant else g.input("w", shape)
        g.output("y", g.conv(g.input("x", (1, 512, 7, 7), channels_last=True), w))
        return gcv.plan(g, device="cpu", threads=2).explain()[0].variant

    assert (variant(True), variant(False)) == (PACKED[0], RAW)


@pytest.mark.skipif(not compiling.target.has("amx-bf16"), reason="needs AMX")
def test_the_longest_sum_on_the_matrix_unit_keeps_its_predicted_error():
    error, choice = problem_error(
        "forward", (1, 1024, 8, 8), (32, 1024, 4, 4), "bfloat16", "cpu", channels_last=True, geometry={},
        out_dtype="float32", algorithm=PACKED,
    )  # fmt: skip
    assert choice.estimate.variant.method.matrix_pairs == 16
    assert error.l2 <= SAFETY_FACTOR * choice.error


@pytest.mark.parametrize(("method", "axes"), [("sum", (2, 3)), ("amax", (0, 2, 3)), ("mean", (0, 2))])
def test_a_large_reduction_takes_its_planes_apart(method, axes):
    g = gcv.Graph()
    g.output("y", getattr(g, method)(g.input("x", (2, 19, 64, 41), channels_last=True), axes))
    assert assert_exact(g, threads=3)._schedule.nodes[0].label == "planes"


def test_a_large_resampling_streams_those_points_that_are_aligned():
    g = gcv.Graph()
    g.output("y", g.interpolate(g.input("x", (1, 72, 31, 30), channels_last=True), scale_factor=8.0))
    assert_exact(g, threads=2)
