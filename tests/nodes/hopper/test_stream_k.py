"""Blocks that share the tiles of a last wave."""

import itertools

import numpy as np
import pytest

import graphconv as gcv
from graphconv.nodes.hopper.config import StreamKTile
from graphconv.nodes.hopper.stream_k import Shares
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from tests.harness import CLASSES, assert_matches_reference, conv_graph, normal
from tests.nodes.hopper.graphs import outputs_of, plan_for, simulated_and_real
from tests.nodes.hopper.test_launches import H100, check_steps


def test_the_shares_cover_the_last_wave_and_no_tile_has_more_givers_than_stated():
    for tiles, stages, splits, cluster in itertools.product(
        (1, 5, 69, 131, 270), (2, 7, 32), (2, 16), (1, 2)
    ):
        shares = Shares.of(StreamKTile(64, 128, cluster, 128, splits), tiles, stages, 132)
        clusters = shares.blocks // cluster
        owners = (
            np.arange((tiles - shares.whole_waves * clusters) * stages).reshape(-1, stages) // shares.share
        )
        assert shares.share <= stages
        assert owners.max() < clusters <= 132 // cluster
        assert np.ptp(owners, axis=1).max() <= shares.most_givers <= splits


def test_a_long_sum_with_few_tiles_is_spread_over_the_gpu():
    x = normal((1, 1024, 8, 8), "float16", channels_last=True)
    graph = conv_graph(x, np.zeros((256, 1024, 3, 3), "float16"), padding=1, stride=2)
    (node,) = gcv.plan(graph, device="h100", algorithm="implicit_gemm_fp16_wgmma")._schedule.nodes
    assert node.blocks >= 4 * node.stack.shape.tiles(node.tile)


@simulated_and_real
@pytest.mark.parametrize(
    ("algorithm", "accuracy", "tile", "samples"),
    [
        ("fp16_wgmma", "fp16", StreamKTile(64, 128, 1, 128, 16), 1),
        ("bf16_halo", "bf16", StreamKTile(128, 64, 2, 256, 4), 30),
        ("split_wgmma", "fp32", StreamKTile(64, 128, 1, 192, 2), 3),
        ("tf32_wgmma", "tf32", StreamKTile(96, 128, 1, 128, 8), 77),
    ],
)
def test_shared_tiles_give_the_same_bits_in_each_run(gpu, monkeypatch, algorithm, accuracy, tile, samples):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    dtype, tolerance = CLASSES[accuracy]
    x = normal((samples if gpu == "cuda" else 1, 320, 11, 13), dtype, channels_last=True)
    graph = conv_graph(x, normal((136, 320, 3, 3), dtype, scale=0.02), padding=2, dilation=2)
    plan = plan_for(graph, gpu, algorithm=f"implicit_gemm_{algorithm}_streamk", tolerance=tolerance)
    check_steps(plan._schedule.steps, H100)
    first = outputs_of(plan, {"x": x})
    assert_matches_reference(graph, first, {"x": x}, tolerance)
    if gpu == "cuda":  # a flag that stayed raised would hand over the other input's sums
        plan.run({"x": -x})
        np.testing.assert_array_equal(plan.run({"x": x})["y"], first["y"])


@simulated_and_real
def test_phases_share_tiles_and_the_block_that_stores_one_applies_the_epilogue(gpu):
    graph, x = gcv.Graph(), normal((2, 512, 5, 6), "float16", channels_last=True)
    source = graph.input("x", x.shape, "float16", channels_last=True)
    w, bias = normal((512, 48, 3, 3), "float16", scale=0.03), normal((48,), "float16")
    y = graph.conv_transpose(source, graph.constant("w", w), graph.constant("bias", bias), stride=2)
    graph.output("y", graph.relu(y))
    plan = plan_for(graph, gpu, algorithm="implicit_gemm_fp16_wgmma_streamk")
    assert len(plan._schedule.nodes) == 1
    assert_matches_reference(graph, outputs_of(plan, {"x": x}), {"x": x}, 1e-3)
