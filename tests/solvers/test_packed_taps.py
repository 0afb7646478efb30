"""Convolutions of few channels, with some of their taps packed into the channels."""

import pytest

import graphconv as gcv
from tests.harness import assert_matches_reference, conv_graph, normal
from tests.nodes.hopper.graphs import outputs_of, plan_for, simulated_and_real
from tests.nodes.hopper.test_launches import H100, check_steps

# The shapes of x and w, the other arguments, and the packed filter's channels and taps.
CASES = {
    "7x7, stride 2": ((3, 3, 37, 30), (64, 3, 7, 7), {"stride": 2, "padding": 3}, (16, 4, 4)),
    "3x3": ((2, 3, 19, 20), (40, 3, 3, 3), {"padding": ((2, 0), (1, 3))}, (16, 1, 3)),
    "a volume": ((2, 1, 6, 9, 11), (32, 1, 3, 3, 3), {"padding": 1}, (16, 1, 1, 3)),
    "patches": ((2, 3, 17, 22), (96, 3, 4, 4), {"stride": 4}, (48, 1, 1)),
    "a waveform": ((3, 2, 1001), (32, 2, 10), {"stride": 5, "padding": 2}, (16, 2)),
    "a stride beyond the filter": ((2, 4, 20, 21), (8, 4, 2, 5), {"stride": (3, 2)}, (16, 1, 3)),
}
ON_CHIP_LEFT_OUT = "-packed_taps_fp16_mma", "-packed_taps_bf16_mma"


@simulated_and_real
@pytest.mark.parametrize(("dtype", "channels_last"), [("float16", True), ("bfloat16", False)])
@pytest.mark.parametrize("name", CASES)
def test_geometry(gpu, name, dtype, channels_last):
    x_shape, w_shape, options, packed = CASES[name]
    inputs = {"x": normal(x_shape, dtype, channels_last=channels_last)}
    graph = conv_graph(inputs["x"], normal(w_shape, dtype), normal(w_shape[:1], dtype), **options)
    plan = plan_for(graph, gpu, algorithm=["packed_taps", *ON_CHIP_LEFT_OUT])
    pack, gemm = plan._schedule.nodes
    assert (pack.kind, gemm.problem.w.shape[1:]) == ("pack", packed)
    check_steps(plan._schedule.steps, H100)
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, plan._schedule.choices[0].error * 1.3)


@simulated_and_real
@pytest.mark.parametrize("name", [name for name in CASES if name != "patches"])
def test_the_weight_gradient(gpu, name):
    """Its kernel needs a filter to be left."""
    x_shape, w_shape, options, _ = CASES[name]
    graph, channels_last = gcv.Graph(), len(x_shape) == 4
    x = graph.input("x", x_shape, "bfloat16", channels_last=channels_last)
    y = graph.conv(x, graph.constant("w", normal(w_shape, "bfloat16")), **options)
    dy = graph.input("dy", y.shape, "bfloat16", channels_last=channels_last)
    graph.output("dw", graph.conv_backward_weights(x, dy, w_shape, **options))
    inputs = {each.name: normal(each.shape, "bfloat16", channels_last=channels_last) for each in (x, dy)}
    plan = plan_for(graph, gpu, algorithm="packed_taps")
    check_steps(plan._schedule.steps, H100)
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, plan._schedule.choices[0].error * 1.3)


def stem(channels=3, dtype="bfloat16", **options):
    graph = gcv.Graph()
    x = graph.input("x", (128, channels, 224, 224), dtype, channels_last=True)
    w = graph.constant("w", shape=(64, channels, 7, 7), dtype=dtype)
    graph.output("y", graph.conv(x, w, **{"stride": 2, "padding": 3, **options}))
    return graph


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_it_is_chosen_by_its_cost(dtype):
    assert gcv.plan(stem(dtype=dtype), device="h100")._schedule.choices[0].variant.startswith("packed_taps")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"channels": 16}, "at most 8 input channels"),
        ({"dilation": 2}, "no dilation"),
        ({"dtype": "int8"}, "floats"),
        ({"stride": 40}, "fit in shared memory"),
    ],
    ids=str,
)
def test_refusals(options, reason):
    with pytest.raises(gcv.GraphConvError, match=reason):
        gcv.plan(stem(**options), device="h100", algorithm="packed_taps")
