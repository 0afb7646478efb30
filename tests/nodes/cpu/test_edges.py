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
from graphconv.nodes.cpu.raw_products import RawProducts
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.solvers.winograd import cpu as winograd
from graphconv.verification import reference
from tests.harness import normal, problem_error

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


def test_raw_filters_are_cut_within_a_panel_for_each_thread_to_have_its_own():
    plan = assert_exact(layer((1, 600, 3, 3), (192, 600, 1, 1), "float32", True), algorithm=RAW, threads=2)
    assert plan._schedule.nodes[0].patching.block.columns % 64


def test_filters_that_lie_across_their_columns_are_packed_block_by_block():
    g = gcv.Graph()
    w = g.permute(g.input("w", (20, 70, 3, 3)), (1, 0, 2, 3))
    g.output("y", g.conv(g.input("x", (1, 20, 6, 7)), w))
    assert_exact(g, algorithm=RAW)


@pytest.mark.parametrize(("sources", "targets", "threads"), [(40, 90, 1), (290, 128, 2), (520, 128, 8)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_filters_transformed_in_the_cache_give_the_bits_of_kept_ones(
    sources, targets, threads, channels_last, monkeypatch
):
    monkeypatch.setattr(winograd, "_is_faster_raw", lambda *_: True)
    options = {"algorithm": "winograd_2x2_fp32", "threads": threads}
    graph = layer((1, sources, 7, 5), (targets, sources, 3, 3), "float32", channels_last, padding=1)
    plan = assert_exact(graph, **options)
    assert isinstance(plan._schedule.nodes[1], RawProducts)
    x, w = (normal(each.spec.shape, channels_last=channels_last) for each in plan._schedule.inputs.values())
    g = gcv.Graph()
    g.output("y", g.conv(g.input("x", x.shape), g.constant("w", w), padding=1))
    np.testing.assert_equal(plan.run({"x": x, "w": w}), gcv.plan(g, device="cpu", **options).run({"x": x}))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "geometry"),
    [
        ((2, 80, 9, 17), (80, 1, 3, 3), {"padding": (4, 9)}),
        ((1, 8, 4, 6, 2), (8, 1, 2, 3, 3), {"padding": 1, "dilation": (3, 2, 1), "stride": (2, 3, 1)}),
    ],
)
def test_depthwise_windows_that_leave_a_source_which_is_read_in_place(x_shape, w_shape, geometry):
    graph = layer(x_shape, w_shape, "float32", True, groups=w_shape[0], **geometry)
    assert (
        assert_exact(graph, algorithm="direct_rows", threads=3)
        ._schedule.nodes[-1]
        .patching.method.slides_in_place
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "circular"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_padding_copies_its_rows_in_runs(mode, channels_last):
    g = gcv.Graph()
    x = g.input("x", (2, 19, 45, 70), channels_last=channels_last)
    g.output("y", g.pad(x, (3, 2, 1, 4), mode=mode))
    assert_exact(g, threads=3)


@pytest.mark.parametrize(("sources", "targets"), [(8, 8), (6, 7), (4, 4), (2, 3), (3, 8), (60, 5)])
def test_narrow_groups(sources, targets):
    graph = layer((2, 5 * sources, 6, 7), (5 * targets, sources, 3, 3), "float32", True, groups=5, padding=1)
    assert_exact(graph, algorithm="direct_channels")


def test_only_weights_that_are_inputs_are_packed_within_the_product():
    def plan(constant, shape, side, **options):
        g = gcv.Graph()
        w = g.constant("w", shape=shape) if constant else g.input("w", shape)
        g.output("y", g.conv(g.input("x", (1, shape[1], side, side), channels_last=True), w))
        return gcv.plan(g, device="cpu", threads=2, **options)

    for constant in (True, False):
        assert plan(constant, (2048, 512, 1, 1), 7).explain()[0].variant == (PACKED[0] if constant else RAW)
        nodes = plan(constant, (256, 256, 3, 3), 16, algorithm="winograd")._schedule.nodes
        assert any(isinstance(node, RawProducts) for node in nodes) != constant
    assert plan(True, (32, 3, 3, 3), 112, algorithm="implicit_gemm").explain()[0].variant == PACKED[0]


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
