"""What the Hopper kernels rely on their planning for. No GPU is needed."""

import itertools
import math
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphconv as gcv
from graphconv.core.devices import PRESETS
from graphconv.core.dtypes import DType
from graphconv.core.problems import forward_problem
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.hopper.config import FusedTile, GemmTile
from graphconv.nodes.hopper.fused_grid import FusedGrid
from graphconv.nodes.hopper.launch import columns_map
from graphconv.nodes.launch.tensor_maps import LONGEST_BOX
from graphconv.numerics.winograd.matrices import transform
from graphconv.planning.selection.estimates import offers
from graphconv.runtime.cuda import compiler

H100 = PRESETS["h100"]


def problem_of(x, w, dtype="float16", **geometry):
    specs = (TensorSpec.activations(shape, DType(dtype), channels_last=True) for shape in (x, w))
    return forward_problem(*specs, **geometry)


def plan_of(x, w, dtype, *, device="h100", algorithm="auto", **geometry):
    graph = gcv.Graph()
    source, weights = (
        graph.input("x", x, dtype, channels_last=True),
        graph.constant("w", shape=w, dtype=dtype),
    )
    graph.output("y", graph.conv(source, weights, **geometry))
    return gcv.plan(graph, device=device, algorithm=algorithm)


def test_the_fused_kernels_formulas_fit_the_filter_transform():
    d, w = np.random.default_rng(0).standard_normal((2, 4))
    m = np.array([d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]) * (
        transform(2, 3).array("filter") @ w[:3]
    )
    found = m[0] + 2 * (m[1] + m[2]), m[3] + 2 * (m[1] - m[2])
    np.testing.assert_allclose(found, np.correlate(d, w[:3]))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    x=st.tuples(st.integers(1, 9), st.just(32), st.integers(2, 5), st.integers(3, 40), st.integers(5, 40)),
    taps=st.tuples(st.integers(1, 2), st.just(3), st.integers(1, 5)),
    padding=st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 3),
    width=st.integers(1, 40),
)
def test_a_patch_holds_every_input_of_its_block(x, taps, padding, width):
    problem = problem_of(x, (32, 32, *taps), padding=padding)
    grid, (samples, _, planes, rows, columns) = FusedGrid.of(problem, width), problem.y.shape
    tops = [
        (sample * x[2] + plane) * x[3] + top
        for sample, plane, top in itertools.product(range(samples), range(planes), range(0, rows, 2))
    ]
    assert len(tops) == grid.segments * grid.segment_rows
    for segment in np.reshape(tops, (grid.segments, -1)):
        tiles = segment.repeat(grid.width)
        for first in range(0, len(tiles), grid.block_tiles):
            within = tiles[first : first + grid.block_tiles] - tiles[first]
            assert within.min() >= 0
            assert within.max() + 4 <= grid.patch_height <= LONGEST_BOX
    assert grid.width * grid.width_blocks >= columns
    assert grid.patch_width >= width + taps[2] - 1
    assert grid.patch_lines <= FusedTile.PATCH_LINES
    assert grid.block_tiles <= FusedTile.TILES


def test_blocks_are_full_where_rows_do_not_divide_them():
    grid = FusedGrid.of(problem_of((64, 32, 19, 19), (32, 32, 3, 3), padding=1), 19)
    assert grid.blocks == 64 * 10 * 19 // FusedTile.TILES


@pytest.mark.parametrize("vec_size", [2, 4, 8])
def test_columns_are_dealt_so_that_a_thread_sums_neighbours(vec_size):
    buffer = Buffer("w", TensorSpec.dense((128, 64), DType.FLOAT16))
    destination = types.SimpleNamespace(columns=128, vec_size=vec_size, tile=GemmTile(128, 128, 1, 128))
    dealt = columns_map(buffer, 128, 64, destination)
    lines = [np.dot(index, dealt.strides) // 64 for index in np.ndindex(dealt.box[:-1])]
    for thread in range(4):
        own = np.reshape(
            [column for line, column in enumerate(lines) if line % 8 // 2 == thread], (-1, vec_size)
        )
        expected = (4 * np.arange(len(own))[:, None] + thread) * vec_size + np.arange(vec_size)
        np.testing.assert_array_equal(own, expected)


@pytest.mark.parametrize(
    ("x", "w", "geometry", "applies"),
    [
        ((1, 32, 40, 40), (32, 32, 3, 3), {"stride": 8}, True),
        ((1, 32, 40, 40), (32, 32, 3, 3), {"stride": 9}, False),
        ((1, 32, 40, 40), (32, 32, 3, 3), {"padding": 127}, True),
        ((1, 32, 40, 40), (32, 32, 3, 3), {"padding": 128}, False),
        ((1, 32, 40, 40, 40), (32, 32, 3, 3, 3), {"dilation": 15, "padding": 15}, True),
        ((1, 32, 40, 40, 40), (32, 32, 3, 3, 3), {"dilation": 16, "padding": 15}, False),
        ((1, 48, 40, 40), (32, 24, 3, 3), {"groups": 2}, False),
    ],
)
def test_what_the_copy_engine_cannot_gather_is_left_to_the_other_kernel(x, w, geometry, applies):
    names = {offer.name for offer in offers(problem_of(x, w, **geometry), H100)}
    assert "implicit_gemm_fp16_mma" in names
    assert ("implicit_gemm_fp16_wgmma" in names) == applies


def test_other_gpus_are_offered_no_hopper_kernel():
    rows = plan_of((8, 64, 28, 28), (64, 64, 3, 3), "float16", device="a100", padding=1).explain()
    assert {row.variant for row in rows if row.engine == "graphconv"} == {"implicit_gemm_fp16_mma"}
    assert [row.reason for row in rows if row.variant == "winograd_fused"] == [
        "does not apply: needs a Hopper GPU, of compute capability 9.0"
    ]


def test_a_fused_convolution_keeps_v_and_m_out_of_the_workspace():
    x = (32, 128, 64, 64)
    plan = plan_of(x, (128, 128, 3, 3), "bfloat16", padding=1)
    assert plan.explain()[0].variant == "winograd_fused_bf16"
    assert plan.workspace_bytes < math.prod(x) // 100


def test_our_own_gemm_holds_each_half_of_v_once_and_a_fold_each_plane():
    def v_bytes(algorithm, x, w):
        plan = plan_of(x, w, "float32", algorithm=algorithm, padding=1)
        assert plan.explain()[0].engine == "graphconv"
        return next(buffer.size for buffer in plan.buffers if buffer.name.endswith(".V"))

    plane = 36 * 16 * 16 * 256 * 2 * 2
    assert v_bytes("winograd_4x4_split", (8, 256, 64, 64), (256, 256, 3, 3)) == 8 * plane
    assert v_bytes("winograd_1x4x4_split", (1, 256, 8, 64, 64), (256, 256, 3, 3, 3)) == 8 * plane


@pytest.mark.parametrize(("x", "filters"), [((8, 1024, 14, 14), 256), ((2, 1280, 16, 16), 1280)])
def test_a_small_layer_is_cut_finely_enough_for_most_multiprocessors(x, filters):
    (gemm,) = plan_of(x, (filters, x[1], 1, 1), "bfloat16")._schedule.nodes
    assert gemm.scratch is None
    assert gemm.blocks > 0.7 * H100.processors


def test_every_setting_of_a_variant_is_distinct():
    for offer in offers(problem_of((8, 128, 30, 30), (192, 128, 3, 3), padding=1), H100):
        if offer.variant is not None:
            every = [offer.variant, *offer.variant.alternatives()]
            assert len({tuple(variant.settings.items()) for variant in every}) == len(every)


@pytest.mark.parametrize(
    ("algorithm", "dtype", "channels"),
    [
        ("winograd_fused", "float16", 64),
        ("winograd_fused", "bfloat16", 128),
        ("implicit_gemm_bf16_wgmma", "bfloat16", 256),
        ("implicit_gemm_split_wgmma", "float32", 128),
    ],
)
def test_the_compiler_keeps_the_products_asynchronous(algorithm, dtype, channels):
    """A branch in the wrong place makes it wait for each one, and it says so only in its log."""
    plan = plan_of((64, channels, 56, 56), (channels, channels, 3, 3), dtype, algorithm=algorithm, padding=1)
    assert_compiles_well(plan._schedule.steps[-1])


@pytest.mark.parametrize("algorithm", ["winograd_fused", "implicit_gemm_bf16_halo"])
def test_gathering_moments_keeps_the_products_asynchronous(algorithm):
    graph = gcv.Graph()
    x = graph.input("x", (1, 256, 416, 608), "bfloat16", channels_last=True)
    w, bias = (
        graph.constant(name, shape=shape, dtype="bfloat16")
        for name, shape in (("w", (256, 256, 3, 3)), ("b", (256,)))
    )
    graph.output("y", graph.group_norm(graph.conv(x, w, bias, padding=1, algorithm=algorithm), 32))
    step = gcv.plan(graph, device="h100")._schedule.steps[0]
    assert step.nodes[0].moments
    assert_compiles_well(step)


def assert_compiles_well(step):
    kernel = step.nodes[0].cuda_launch(next(step.spans())).kernel
    _, log = compiler._assemble(kernel.name, compiler.source_of(kernel), "sm_90a")
    assert " 0 bytes spill stores" in log
    assert "Performance Loss" not in log
    assert "is injected" not in log


@pytest.mark.parametrize("groups", [1, 4, 64])
@pytest.mark.parametrize("channels_last", [True, False])
def test_an_empty_batch_has_a_finite_price_in_every_direction(groups, channels_last):
    graph, shape, geometry = gcv.Graph(), (0, 64, 14, 14), {"padding": 1, "groups": groups}
    x, dy = (graph.input(name, shape, "bfloat16", channels_last=channels_last) for name in ("x", "dy"))
    w = graph.input("w", (64, 64 // groups, 3, 3), "bfloat16")
    graph.output("y", graph.conv(x, w, **geometry))
    graph.output("dx", graph.conv_backward_data(dy, w, shape, **geometry))
    graph.output("dw", graph.conv_backward_weights(x, dy, w.shape, **geometry))
    assert 0 < gcv.plan(graph, device="h100")._schedule.seconds < math.inf


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_large_depthwise_tile_has_room_for_its_converted_values(dtype):
    graph = gcv.Graph()
    x = graph.input("x", (64, 192, 28, 28), dtype, channels_last=True)
    graph.output(
        "y", graph.conv(x, graph.constant("w", shape=(192, 1, 7, 7), dtype=dtype), padding=3, groups=192)
    )
    assert_compiles_well(gcv.plan(graph, device="h100", algorithm="direct_fp32_sliding")._schedule.steps[0])
