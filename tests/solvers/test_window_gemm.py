"""Strided convolutions whose windows are copied into the channels of a 1×1 convolution."""

import pytest

import graphconv as gcv
from tests.harness import assert_matches_reference, conv_graph, normal
from tests.nodes.hopper.graphs import outputs_of, plan_for, simulated_and_real
from tests.nodes.hopper.test_launches import H100, check_steps

# The shapes of x and w, and the other arguments.
CASES = {
    "patches of 16": ((2, 3, 48, 35), (40, 3, 16, 16), {"stride": 16}),
    "patches of 14": ((2, 3, 28, 42), (48, 3, 14, 14), {"stride": 14}),
    "a video's": ((3, 3, 4, 20, 30), (32, 3, 2, 10, 10), {"stride": (2, 10, 10)}),
    "one for each sample": ((70, 3, 2, 14, 14), (24, 3, 2, 14, 14), {"stride": (2, 14, 14)}),
    "with gaps": ((2, 5, 301), (16, 5, 9), {"stride": 11}),
}


@simulated_and_real
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_geometry(gpu, name, dtype, channels_last):
    x_shape, w_shape, options = CASES[name]
    inputs = {"x": normal(x_shape, dtype, channels_last=channels_last)}
    graph = conv_graph(inputs["x"], normal(w_shape, dtype), normal(w_shape[:1], dtype), **options)
    plan = plan_for(graph, gpu, algorithm="window_gemm", tolerance=4e-3)
    check_steps(plan._schedule.steps, H100)
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, plan._schedule.choices[0].error * 1.3)


def embedding(side, channels_last=True, **options):
    graph = gcv.Graph()
    x = graph.input("x", (32, 3, 224, 224), "bfloat16", channels_last=channels_last)
    w = graph.constant("w", shape=(768, 3, side, side), dtype="bfloat16")
    graph.output("y", graph.conv(x, w, **{"stride": side, **options}))
    return graph


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("side", [14, 16, 32])
def test_a_vision_transformers_first_layer_takes_it(side, channels_last):
    (choice,) = gcv.plan(embedding(side, channels_last), device="h100")._schedule.choices
    assert choice.variant.startswith("window_gemm")


@pytest.mark.parametrize("options", [{"stride": 15}, {"padding": 1}, {"dilation": 2}])
def test_it_says_why_it_does_not_apply(options):
    with pytest.raises(gcv.GraphConvError, match="do not overlap, with no padding or dilation"):
        gcv.plan(embedding(16, **options), device="h100", algorithm="window_gemm")
