"""The implicit GEMM whose whole filter stays in shared memory."""

import pytest

import graphconv as gcv
from graphconv.nodes.hopper.config import ResidentTile
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from tests.harness import CLASSES, assert_matches_reference, assert_within, normal, problem_error
from tests.nodes.hopper.graphs import ALGORITHMS, outputs_of, plan_for, simulated_and_real
from tests.nodes.hopper.test_halo import graph_of
from tests.nodes.hopper.test_launches import H100, check_steps

# The shapes of x and w, and the other arguments.
GEOMETRIES = {
    "a volume": ((2, 32, 7, 19, 11), (32, 32, 3, 3, 3), {"padding": 1}),
    "causal, to three channels": ((1, 96, 4, 9, 20), (3, 96, 3, 3, 3), {"padding": ((2, 0), 1, 1)}),
    "planes of nothing but padding": ((1, 16, 2, 5, 9), (8, 16, 2, 1, 2), {"padding": (4, 2, 0)}),
    "an image": ((3, 40, 21, 70), (24, 40, 3, 3), {"padding": 1}),
    "five taps, unpadded": ((2, 16, 30, 13), (16, 16, 5, 5), {}),
    "dilated": ((2, 32, 19, 17), (48, 32, 3, 2), {"padding": (2, 5), "dilation": (2, 3)}),
    "pointwise": ((3, 144, 9, 15), (40, 144, 1, 1), {}),
    "a vocoder's": ((3, 96, 700), (96, 96, 7), {"padding": 27, "dilation": 9}),
    "one result": ((2, 32, 900), (1, 32, 7), {"padding": 3}),
    "blocks of columns": ((2, 136, 9, 13), (100, 136, 3, 3), {"padding": 1}),
}


def check(gpu, case, method=gcv.Graph.conv):
    graph, inputs = graph_of(method, *case), {"x": normal(case[0], "float16", channels_last=True)}
    plan = plan_for(graph, gpu, algorithm=ALGORITHMS["resident"])
    check_steps(plan._schedule.steps, H100)
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, 1e-3)


@simulated_and_real
@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometry(gpu, name):
    check(gpu, GEOMETRIES[name])


@simulated_and_real
def test_transposed(gpu):
    check(gpu, ((2, 32, 9, 13), (32, 64, 3, 3), {"padding": 3}), gcv.Graph.conv_transpose)


@pytest.mark.gpu
@pytest.mark.parametrize("line_bytes", [32, 64, 128])
@pytest.mark.parametrize("shape", [(1, 64, 4), (1, 128, 3), (8, 64, 4), (16, 128, 2)], ids=str)
def test_each_tile_with_each_swizzle(monkeypatch, line_bytes, shape):
    """There are more strips than consumers, and more planes in each than its ring holds."""
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: ResidentTile(32, line_bytes, 1, *shape)))
    check("cuda", ((5, 48, 150, 139), (32, 48, 3, 3), {"padding": 1}))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward_data"])
@pytest.mark.parametrize(
    ("form", "name"), [("split", "fp32"), ("tf32", "tf32"), ("fp16", "tf32"), ("bf16", "bf16")]
)
def test_each_form_errs_as_predicted(direction, form, name):
    dtype, tolerance = CLASSES[name]
    plan_for(graph_of(gcv.Graph.conv, *GEOMETRIES["an image"]), "cuda")  # which skips on other GPUs
    error, choice = problem_error(
        direction, (2, 32, 9, 20, 21), (32, 32, 3, 3, 3), dtype, "cuda", channels_last=True,
        geometry={"padding": 1}, algorithm=f"implicit_gemm_{form}_resident", tolerance=tolerance,
    )  # fmt: skip
    assert_within(error, tolerance)
    assert 0.3 < error.l2 / choice.estimate.variant.error < 1.1


@pytest.mark.parametrize(
    ("w_shape", "options"),
    [((32, 64, 3, 3), {"stride": 2}), ((32, 32, 3, 3), {"groups": 2}), ((512, 64, 7, 7), {})],
    ids=["strided", "groups", "too large a filter"],
)
def test_where_it_is_not_offered(w_shape, options):
    plan = gcv.plan(graph_of(gcv.Graph.conv, (1, 64, 8, 50), w_shape, options), device="h100")
    assert not any("resident" in offer.name for offer in plan._schedule.choices[0].request.offers)


@pytest.mark.parametrize(("channels", "is_fused"), [(32, True), (256, False)])
def test_a_norm_is_a_prologue_only_where_that_pays(channels, is_fused):
    graph = gcv.Graph()
    x = graph.input("x", (1, channels, 512, 512), "bfloat16", channels_last=True)
    w = graph.constant("w", shape=(channels, channels, 3, 3), dtype="bfloat16")
    graph.output("y", graph.conv(graph.silu(graph.group_norm(x, 8, name="norm")), w, padding=1))
    dag = gcv.plan(graph, device="h100", algorithm=["implicit_gemm", "winograd_fused"]).dag
    assert ("norm.elementwise" not in dag) == is_fused
