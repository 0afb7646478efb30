"""The transforms that transpose a channels-first tensor on a GPU."""

import numpy as np
import pytest

import graphconv as gcv
from tests.harness import assert_matches_reference, conv_graph, normal
from tests.nodes.hopper.graphs import outputs_of, plan_for, simulated_and_real

# The type, x's shape, the tile, the other arguments, and the points that a thread stores at once.
CASES = {
    "one block": ("float16", (3, 40, 9, 12), "4x4", {}, 4),
    "a cluster": ("bfloat16", (2, 200, 7, 7), "4x4", {}, 1),
    "the largest cluster": ("bfloat16", (1, 499, 6, 40), "4x4", {}, 4),
    "small tiles": ("float16", (2, 270, 5, 14), "2x2", {}, 2),
    "groups": ("float32", (2, 78, 8, 18), "2x6", {"groups": 3}, 2),
    "dilation": ("float32", (2, 48, 12, 16), "3x4", {"dilation": 2}, 1),
    "1-D": ("bfloat16", (3, 144, 100), "4", {}, 4),
}


@simulated_and_real
@pytest.mark.parametrize("name", CASES)
def test_a_tile_finds_its_scale_in_any_channel(gpu, name):
    dtype, shape, tile, options, run = CASES[name]
    x = normal(shape, dtype, scale=1e-2)
    columns = np.arange(0, shape[-1], 5)
    x[:, np.linspace(shape[1] - 1, 0, len(columns), dtype=int), ..., columns] = 300
    w = normal((72, shape[1] // options.get("groups", 1), *[3] * (len(shape) - 2)), dtype, scale=0.1)
    graph = gcv.Graph()
    y = graph.conv(graph.input("x", shape, dtype), graph.constant("w", w), padding="same", **options)
    graph.output("y", graph.add(y, graph.input("skip", y.shape, dtype)))
    plan = plan_for(graph, gpu, algorithm=f"winograd_{tile}_fp16_m32", tolerance=1e-2)
    first, _, last = plan._schedule.nodes
    assert (first.transposes, last.run) == (True, run)
    inputs = {"x": x, "skip": normal(y.shape, dtype, scale=30)}
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, 2 * plan._schedule.choices[0].error)


@pytest.mark.parametrize(
    ("device", "channels", "scans"),
    [("h100", 512, False), ("h100", 544, True), ("l4", 64, False), ("l4", 72, True)],
)
def test_x_is_scanned_where_no_cluster_holds_a_tile(device, channels, scans):
    graph = conv_graph(normal((1, channels, 8, 8), "bfloat16"), normal((8, channels, 3, 3), "bfloat16"))
    plan = gcv.plan(graph, device=device, algorithm="winograd_4x4_fp16_m32")
    assert (plan._schedule.nodes[0].kind == "range_scan") == scans
