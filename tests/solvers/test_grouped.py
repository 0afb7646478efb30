"""Small groups on the tensor cores."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.nodes.base import Span
from graphconv.nodes.direct.words import BlockTile
from graphconv.solvers.direct import words
from tests.harness import assert_matches_reference, conv_graph, normal, run_poisoned
from tests.nodes.hopper.graphs import outputs_of, simulated_and_real
from tests.solvers.test_stems import FORMS

# x's shape, a group's channels, the filter's size, the other arguments, and the tile.
CASES = {
    "a large filter": ((2, 40, 17, 30), 2, (5, 4), {"padding": 2}, (7, 16, 32)),
    "pairs": ((3, 24, 9, 7), 2, (3, 3), {"padding": ((0, 3), (1, 0))}, (4, 8, 16)),
    "fours, strided": ((2, 72, 21, 40), 4, (3, 3), {"padding": 1, "stride": 2}, (4, 32, 24)),
    "eights": ((2, 72, 15, 12), 8, (3, 3), {"padding": 1}, (14, 8, 64)),
    "sixteens": ((1, 80, 10, 69), 16, (2, 3), {"stride": (3, 1)}, (4, 64, 48)),
    "three chunks": ((2, 72, 6, 20), 24, (1, 3), {"padding": (0, 3)}, (8, 16, 48)),
    "one tap": ((2, 64, 5, 6), 32, (1, 1), {}, (8, 8, 32)),
}


def algorithm(form):
    return [f"grouped_{form}", f"grouped_merged_{form}"]


def check(monkeypatch, gpu, name, form, channels_last):
    (shape, group, taps, options, tile), dtype = CASES[name], FORMS[form]
    monkeypatch.setattr(words, "_ranked_tiles", lambda *_: [BlockTile(*tile)])
    graph, channels = gcv.Graph(), shape[1]
    x = graph.input("x", shape, dtype, channels_last=channels_last)
    w, bias = (
        graph.constant("w", normal((channels, group, *taps), dtype)),
        graph.constant("b", normal((channels,), dtype)),
    )
    y = graph.conv(x, w, bias, groups=channels // group, **options)
    graph.output("y", graph.add(y, graph.input("skip", y.shape, dtype, channels_last=channels_last)))
    inputs = {
        "x": normal(shape, dtype, channels_last=channels_last),
        "skip": normal(y.shape, dtype, seed=1, channels_last=channels_last),
    }
    plan = gcv.plan(graph, device=gpu, algorithm=algorithm(form), tolerance=4e-3)
    (node,) = plan._schedule.nodes
    assert node.tile == tile
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, plan._schedule.choices[0].error * 1.3)


@simulated_and_real
@pytest.mark.parametrize("form", FORMS)
def test_forms(monkeypatch, gpu, form):
    check(monkeypatch, gpu, "pairs", form, channels_last=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "channels_last"), [("fp16", True), ("bf16", False), ("tf32", False), ("split", True)]
)
@pytest.mark.parametrize("name", CASES)
def test_geometry(monkeypatch, name, form, channels_last):
    check(monkeypatch, "cuda", name, form, channels_last)


@simulated_and_real
def test_the_data_gradient(gpu):
    graph, inputs = gcv.Graph(), {"dy": normal((2, 32, 11, 13), channels_last=True)}
    dy, w = graph.input("dy", (2, 32, 11, 13), channels_last=True), graph.constant("w", normal((32, 8, 3, 2)))
    graph.output("dx", graph.conv_backward_data(dy, w, (2, 32, 9, 14), padding=(2, 0), groups=4))
    plan = gcv.plan(graph, device=gpu, algorithm="grouped_split")
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, 1e-6)


@simulated_and_real
@pytest.mark.parametrize(("channels", "copies_chunks"), [(40, "true"), (35, "false")])
def test_a_slice_is_copied_in_chunks_only_if_its_points_are_aligned(gpu, channels, copies_chunks):
    graph, inputs = gcv.Graph(), {"x": normal((2, channels, 7, 9), "float16", channels_last=True)}
    x = graph.slice(graph.input("x", inputs["x"].shape, "float16", channels_last=True), 1, 0, 32)
    graph.output("y", graph.conv(x, graph.constant("w", normal((32, 8, 3, 3), "float16")), groups=4))
    plan = gcv.plan(graph, device=gpu, algorithm="grouped")
    (node,) = plan._schedule.nodes
    assert f"COPIES_CHUNKS = {copies_chunks}" in node.cuda_launch(Span(0, 1)).kernel.constants
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("group", [2, 8])
def test_a_nan_reaches_only_its_window_in_8_channels(group, form):
    x = normal((2, 16, 9, 10), FORMS[form], channels_last=True)
    x[1, 11, 4, 3] = np.nan
    graph = conv_graph(x, normal((16, group, 3, 3), FORMS[form]), padding=1, groups=16 // group)
    plan = gcv.plan(graph, device="cuda", algorithm=algorithm(form), tolerance=4e-3)
    expected = np.zeros(x.shape, bool)
    expected[1, 8:, 3:6, 2:5] = True
    np.testing.assert_array_equal(np.isnan(run_poisoned(plan, {"x": x}, "cuda")["y"]), expected)


def layer(shape=(64, 256, 28, 28), filters=(256, 8, 3, 3), dtype="float32", **options):
    graph = gcv.Graph()
    x, w = graph.input("x", shape, dtype, channels_last=True), graph.constant("w", shape=filters, dtype=dtype)
    graph.output("y", graph.conv(x, w, groups=shape[1] // filters[1], **options))
    return graph


def test_it_is_chosen_by_its_cost():
    assert gcv.plan(layer(), device="h100")._schedule.choices[0].variant == "grouped_split_mma"


@pytest.mark.parametrize(
    ("patterns", "merges"),
    [
        ("-winograd_4x4", True),
        ("-winograd_fused_merged", False),
        (["auto", "-winograd"], False),
        (["grouped", "direct", "-winograd"], True),
    ],
    ids=str,
)
def test_what_rules_out_winograd_on_merged_groups_rules_out_these_too(patterns, merges):
    (choice,) = gcv.plan(layer(filters=(256, 4, 3, 3)), device="h100", algorithm=patterns)._schedule.choices
    assert ("merged" in choice.variant) == merges


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"filters": (128, 8, 3, 3)}, "as many outputs as inputs"),
        ({"shape": (1, 12, 8, 8), "filters": (12, 4, 3, 3)}, "multiples of 8"),
        ({"dilation": 2}, "no dilation"),
        ({"dtype": "int8"}, "floats"),
        ({"filters": (256, 32, 9, 9)}, "fit on chip"),
    ],
    ids=str,
)
def test_refusals(options, reason):
    with pytest.raises(gcv.GraphConvError, match=reason):
        gcv.plan(layer(**options), device="h100", algorithm="grouped")
