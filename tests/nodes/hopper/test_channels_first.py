"""Channels-first tensors on the Hopper kernels: read in place, and stored in whole sectors."""

import itertools

import pytest

import graphconv as gcv
from graphconv.nodes.hopper.config import ResidentTile
from graphconv.planning.selection import estimates
from graphconv.solvers import turned
from graphconv.solvers.implicit_gemm.resident import ResidentVariant
from tests.harness import CLASSES, assert_matches_reference, conv_graph, normal
from tests.nodes.hopper.graphs import ALGORITHMS, outputs_of, plan_for, simulated_and_real, weights
from tests.nodes.hopper.test_launches import H100, check_steps

# The shapes of x and w, and the other arguments.
IN_PLACE = {
    "a volume": ((2, 32, 4, 11, 24), (32, 32, 3, 3, 3), {"padding": 1}),
    "an image": ((2, 40, 9, 72), (24, 40, 3, 3), {"padding": 1}),
    "unpadded": ((2, 16, 12, 16), (3, 16, 5, 5), {}),
    "dilated": ((2, 32, 11, 32), (48, 32, 3, 2), {"padding": (2, 11), "dilation": (2, 3)}),
    "pointwise, with short rows": ((3, 72, 12, 14), (40, 72, 1, 1), {}),
    "a vocoder's": ((2, 96, 304), (96, 96, 7), {"padding": 9, "dilation": 3}),
}


def convolve(gpu, case, algorithm, accuracy="fp16"):
    """The kinds of its nodes."""
    (x_shape, w_shape, options), (dtype, tolerance) = case, CLASSES[accuracy]
    inputs = {"x": normal(x_shape, dtype, channels_last=False)}
    graph = conv_graph(inputs["x"], normal(w_shape, dtype, scale=0.03), **options)
    plan = plan_for(graph, gpu, algorithm=algorithm, tolerance=tolerance)
    check_steps(plan._schedule.steps, H100)
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, tolerance)
    return [node.kind for node in plan._schedule.nodes]


@simulated_and_real
@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("form", ["fp16", "tf32"])
def test_a_thin_layer_is_one_kernel(gpu, name, form):
    assert convolve(gpu, IN_PLACE[name], f"implicit_gemm_{form}_resident", form) == ["implicit_gemm"]


@simulated_and_real
def test_rows_that_the_copy_engine_cannot_reach_are_copied_first(gpu):
    assert len(convolve(gpu, ((2, 32, 9, 20), (32, 32, 3, 3), {"padding": 1}), ALGORITHMS["resident"])) == 2


@simulated_and_real
@pytest.mark.parametrize(
    ("shape", "nodes"), [((2, 32, 12, 14), 1), ((2, 32, 1, 1), 1), ((1, 32, 12, 1), 2)], ids=str
)
def test_joined_rows_take_the_operands_that_can_be_joined_too(gpu, shape, nodes):
    graph, inputs = gcv.Graph(), {"x": (2, 64, 12, 14), "other": shape}
    x, other = (graph.input(name, each, "float16") for name, each in inputs.items())
    graph.output("y", graph.add(graph.conv(x, weights(graph, "w", (32, 64, 1, 1))), other))
    plan = plan_for(graph, gpu, algorithm=ALGORITHMS["resident"])
    assert len(plan._schedule.nodes) == nodes
    feed = {name: normal(each, "float16", channels_last=False) for name, each in inputs.items()}
    assert_matches_reference(graph, outputs_of(plan, feed), feed, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("line_bytes", "shape"),
    [
        *itertools.product((32, 64, 128), [(1, 64, 4), (1, 128, 2), (8, 64, 2)]),
        (32, (8, 128, 3)),
        (64, (8, 128, 2)),
    ],
    ids=str,
)
def test_each_tile_with_each_swizzle(monkeypatch, line_bytes, shape):
    """There are more strips than consumers, and more planes in each than its ring holds."""
    monkeypatch.setattr(ResidentVariant, "tile", ResidentTile(32, line_bytes, 1, *shape))
    case = (5, 48, 150, 136), (32, 48, 3, 3), {"padding": 1}
    algorithm = [ALGORITHMS["resident"], f"-{ALGORITHMS['resident']}_turned"]
    assert convolve("cuda", case, algorithm) == ["implicit_gemm"]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["implicit", "halo", "resident", "fused", "rows"])
@pytest.mark.parametrize(("width", "filters"), [(64, 40), (24, 3), (20, 96), (14, 33), (9, 64)])
@pytest.mark.parametrize("accuracy", ["fp16", "tf32"])
@pytest.mark.usefixtures("any_consumers")
def test_results_are_stored_in_runs_of_each_length(kernel, width, filters, accuracy):
    convolve("cuda", ((3, 32, 7, width), (filters, 32, 3, 3), {"padding": 1}), ALGORITHMS[kernel], accuracy)


@simulated_and_real
def test_a_run_of_points_is_redone_if_any_of_them_overflows(gpu):
    x = normal((2, 32, 8, 16), "float16", channels_last=False)
    x[1, 3, 2:6, 5] = 6e4
    graph = gcv.Graph()
    w, bias = weights(graph, "w", (32, 32, 3, 3)), weights(graph, "bias", (32,))
    graph.output("y", graph.conv(graph.input("x", x.shape, "float16"), w, bias, padding=1))
    plan = plan_for(graph, gpu, algorithm=ALGORITHMS["fused"])
    assert_matches_reference(graph, outputs_of(plan, {"x": x}), {"x": x}, 1e-3)


@simulated_and_real
def test_a_large_operand_is_packed_in_sets_of_points(gpu):
    case = (2, 40, 33, 35), (8, 40, 1, 1), {}
    assert "pack" in convolve(gpu, case, "implicit_gemm_split_mma", "fp32")


@pytest.fixture
def small_results_turn(monkeypatch):
    monkeypatch.setattr(turned, "SMALLEST_RESULT_BYTES", 0)
    yield
    estimates.offers.cache_clear()


@simulated_and_real
@pytest.mark.usefixtures("small_results_turn")
@pytest.mark.parametrize(
    "algorithm", ["implicit_gemm_fp16_wgmma", "winograd_fused_fp16", "winograd_rows_fp16_4"]
)
def test_a_turned_result_keeps_its_epilogue_in_the_kernel(gpu, algorithm):
    graph, shape = gcv.Graph(), (2, 64, 21, 17)
    x, w = graph.input("x", shape, "float16"), weights(graph, "w", (64, 64, 3, 3))
    graph.output("y", graph.relu(graph.add(graph.conv(x, w, weights(graph, "bias", (64,)), padding=1), x)))
    plan = plan_for(graph, gpu, algorithm=f"{algorithm}_turned")
    *_, kernel, turn = plan._schedule.nodes
    assert (len(kernel.writer.epilogue.operands), turn.label) == (2, "turn")
    inputs = {"x": normal(shape, "float16", channels_last=False)}
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, 1e-3)


@pytest.mark.parametrize("stride", [1, 8])
def test_a_result_is_turned_where_many_phases_would_split_its_sectors(stride):
    graph = gcv.Graph()
    x, w = graph.input("x", (8, 256, 8192), "float16"), weights(graph, "w", (256, 128, 16))
    graph.output("y", graph.conv_transpose(x, w, stride=stride, padding=4))
    (choice,) = gcv.plan(graph, device="h100")._schedule.choices
    assert choice.variant.endswith("turned") == (stride == 8)


@simulated_and_real
@pytest.mark.parametrize(
    ("accuracy", "x_shape", "filters", "points"),
    [
        ("fp16", (3, 200, 8, 13), 72, 8),
        ("bf16", (5, 67, 14, 14), 256, 4),
        ("fp16", (2, 20, 3, 5, 6), 7, 2),
        ("tf32", (3, 72, 100), 96, 4),
        ("tf32", (7, 40, 7, 7), 160, 1),
        ("fp16", (2, 1024, 6, 6), 64, 4),
    ],
)
@pytest.mark.usefixtures("any_consumers")
def test_a_pointwise_layer_reads_planes_in_place(gpu, accuracy, x_shape, filters, points):
    dtype, tolerance = CLASSES[accuracy]
    x = normal((x_shape[0] * (40 if gpu == "cuda" and filters > 64 else 1), *x_shape[1:]), dtype)
    graph = conv_graph(x, normal((filters, x_shape[1], *[1] * (x.ndim - 2)), dtype, scale=0.1))
    algorithm = f"implicit_gemm_{accuracy}_planar{'_streamk' * (x_shape[1] >= 1024)}"
    plan = plan_for(graph, gpu, algorithm=algorithm, tolerance=tolerance)
    check_steps(plan._schedule.steps, H100)
    gemm = plan._schedule.nodes[0]
    assert (gemm.left.packed.name, gemm.stack.shape.copied_points) == ("x", points)
    assert_matches_reference(graph, outputs_of(plan, {"x": x}), {"x": x}, tolerance)
