"""The weight gradient from patches that all the taps share."""

import pytest

import graphconv as gcv
from graphconv.core.dtypes import DType
from graphconv.core.problems import forward_problem
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.hopper.config import GradientTile
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from tests.harness import assert_matches_reference, normal
from tests.nodes.hopper.graphs import outputs_of, plan_for, simulated_and_real
from tests.nodes.hopper.test_launches import H100, check_steps

# The shapes of x and w, and the other arguments.
GEOMETRIES = {
    "a volume": ((2, 32, 7, 19, 11), (32, 32, 3, 3, 3), {"padding": 1}),
    "causal, with ragged blocks": ((1, 40, 4, 9, 20), (67, 40, 3, 3, 3), {"padding": ((2, 0), 1, 1)}),
    "one channel": ((2, 1, 5, 9, 9), (24, 1, 2, 2, 3), {"padding": (3, 0, 2), "dilation": (1, 3, 2)}),
    "an image": ((3, 64, 21, 70), (64, 64, 3, 3), {"padding": 1}),
    "one tile": ((1, 16, 4, 13), (16, 16, 4, 5), {}),
    "groups of 8": ((3, 72, 15, 20), (72, 8, 3, 3), {"padding": 1, "groups": 9}),
    "groups of 64": ((2, 128, 9, 20), (128, 64, 3, 3), {"padding": 1, "groups": 2}),
    "depthwise": ((2, 43, 15, 20), (43, 1, 5, 5), {"padding": 2, "groups": 43}),
    "a vocoder's": ((3, 32, 700), (48, 32, 7), {"padding": 27, "dilation": 9}),
}


def gradient(gpu, x_shape, w_shape, options, dtype="float16", scale=1.0):
    y = forward_problem(*(TensorSpec.dense(shape, DType(dtype)) for shape in (x_shape, w_shape)), **options).y
    inputs = {
        name: normal(shape, dtype, scale=scale, seed=len(name), channels_last=True)
        for name, shape in (("x", x_shape), ("dy", y.shape))
    }
    graph = gcv.Graph()
    x, dy = (graph.input(name, array.shape, dtype, channels_last=True) for name, array in inputs.items())
    graph.output("dw", graph.conv_backward_weights(x, dy, w_shape, **options))
    plan = plan_for(graph, gpu, algorithm="implicit_gemm_fp16_patches", tolerance=1e-3)
    check_steps(plan._schedule.steps, H100)
    outputs = outputs_of(plan, inputs)
    assert_matches_reference(graph, outputs, inputs, 1e-3)
    return outputs["dw"]


@simulated_and_real
@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometry(gpu, name):
    gradient(gpu, *GEOMETRIES[name])


@simulated_and_real
def test_float32_is_scaled(gpu):
    gradient(gpu, *GEOMETRIES["a volume"], "float32", 1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tile", [GradientTile(32, 64, 1, 4, 1, 32, 2, 40), GradientTile(64, 128, 1, 7, 1, 16, 3, 40)], ids=str
)
def test_more_jobs_than_blocks_give_the_same_bits_each_time(monkeypatch, tile):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    first, second = (gradient("cuda", (6, 96, 60, 70), (72, 96, 3, 3), {"padding": 1}) for _ in range(2))
    assert first.tobytes() == second.tobytes()
