"""The implicit GEMM whose one copy of x serves all the taps along the width."""

import pytest

import graphconv as gcv
from graphconv.nodes.hopper.config import GemmTile
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from tests.harness import assert_matches_reference, normal
from tests.nodes.hopper.graphs import ALGORITHMS, outputs_of, plan_for, simulated_and_real
from tests.nodes.hopper.test_launches import H100, check_steps

# The shapes of x and w, and the other arguments.
FORWARD = {
    "a vocoder's": ((3, 96, 700), (96, 96, 7), {"padding": 27, "dilation": 9}),
    "eleven taps": ((2, 32, 900), (32, 32, 11), {"padding": 25, "dilation": 5}),
    "one result": ((2, 32, 900), (1, 32, 7), {"padding": 3}),
    "causal": ((2, 40, 300), (70, 40, 4), {"padding": ((3, 0),)}),
    "rows shorter than the halo": ((9, 32, 6, 3), (32, 32, 3, 5), {"padding": (1, 6), "dilation": (1, 3)}),
    "strided down the height": ((3, 48, 19, 21), (40, 48, 3, 2), {"padding": (2, 0), "stride": (2, 1)}),
    "stride 2": ((3, 96, 19, 22), (40, 96, 3, 3), {"padding": 1, "stride": 2}),
    "stride 2, padded after": ((2, 32, 4, 9, 21), (64, 32, 3, 3, 3), {"padding": ((0, 1),) * 3, "stride": 2}),
    "a codec's, strided": ((2, 32, 903), (48, 32, 10), {"padding": 3, "stride": 5}),
    "strided, with unequal stages": ((2, 48, 6, 77), (48, 16, 2, 8), {"stride": (1, 3), "groups": 3}),
    "3-D, groups": ((2, 64, 4, 7, 9), (64, 32, 3, 3, 3), {"padding": ((2, 0), 1, 1), "groups": 2}),
}
TRANSPOSED = {
    "a vocoder's, transposed": ((2, 64, 101), (64, 48, 16), {"stride": 8, "padding": 4}),
    "phases of unequal taps": ((3, 32, 9, 13), (32, 32, 3, 5), {"stride": 2, "padding": 1}),
    "rows without a tap": ((3, 32, 9, 13), (32, 32, 1, 3), {"stride": (2, 1)}),
    "unstrided": ((2, 32, 9, 13), (32, 64, 3, 3), {"dilation": 2}),
}


def graph_of(method, x_shape, w_shape, options):
    graph = gcv.Graph()
    x = graph.input("x", x_shape, "float16", channels_last=True)
    graph.output(
        "y", method(graph, x, graph.constant("w", normal(w_shape, "float16", scale=0.05)), **options)
    )
    return graph


def check(gpu, method, case):
    graph, inputs = graph_of(method, *case), {"x": normal(case[0], "float16", channels_last=True)}
    plan = plan_for(graph, gpu, algorithm=ALGORITHMS["halo"])
    check_steps(plan._schedule.steps, H100)
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, 1e-3)


@simulated_and_real
@pytest.mark.parametrize("name", FORWARD | TRANSPOSED)
@pytest.mark.usefixtures("any_consumers")
def test_geometry(gpu, name):
    check(gpu, gcv.Graph.conv if name in FORWARD else gcv.Graph.conv_transpose, (FORWARD | TRANSPOSED)[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tile", [GemmTile(64, 128, 2, 256), GemmTile(192, 64, 2, 192), GemmTile(96, 32, 1, 128)], ids=str
)
@pytest.mark.parametrize("options", [{"dilation": 3}, {"stride": 2}], ids=str)
def test_a_tap_may_start_at_any_line_of_each_swizzle(monkeypatch, tile, options):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    check("cuda", gcv.Graph.conv, ((3, 160, 26, 8), (288, 160, 3, 3), {"padding": 3, **options}))


@pytest.mark.parametrize(
    ("w_shape", "options"),
    [
        ((32, 32, 3, 1), {}),
        ((32, 32, 3, 3), {"stride": 3}),
        ((32, 32, 3, 3), {"stride": 2, "dilation": 3}),
        ((32, 32, 1, 3), {"dilation": 200}),
    ],
    ids=["one tap", "windows apart", "strided and dilated", "taps far apart"],
)
def test_it_is_not_offered_where_taps_share_no_rows(w_shape, options):
    plan = gcv.plan(graph_of(gcv.Graph.conv, (1, 32, 8, 500), w_shape, options), device="h100")
    assert not any("halo" in offer.name for offer in plan._schedule.choices[0].request.offers)
