"""What is concatenated or padded is written where it belongs, and convolutions read it there."""

import pytest

import graphconv as gcv
from graphconv.planning.passes import concatenation
from tests.harness import normal
from tests.nodes.hopper.test_launches import H100, check_steps
from tests.planning.passes.test_passes import Net, checked_plan, run_kinds
from tests.planning.test_random_graphs import MODES
from tests.verification.simulation.test_graphs import assert_simulates


def filters(net, x, channels, size=3):
    rank = len(x.shape) - 2
    return net.random(channels, x.shape[1], *[size] * rank, scale=(size**rank * x.shape[1]) ** -0.5)


def layer(net, x, channels=32, padding=1, **options):
    return net.conv(x, filters(net, x, channels), padding=padding, **options)


def dense_blocks(net):
    x = layer(net, net.x)
    for _ in range(2):
        parts = [x]
        for _ in range(2):
            parts.append(layer(net, net.cat(parts, dim=1) if parts[1:] else x, activation="leaky_relu"))
        x = net.add(net.mul(layer(net, net.cat(parts, dim=1)), 0.2), x)
    return x


def skip_connection(net):
    skip = layer(net, net.x)
    return layer(net, net.cat([layer(net, layer(net, skip)), skip], dim=1))


def halves(net):
    both = layer(net, net.x, 64)
    return net.mul(layer(net, net.slice(both, 1, None, 32)), layer(net, net.slice(both, 1, 32)))


# The input's shape, and the network. None needs a copy.
SHARED = {
    "dense blocks": ((2, 32, 9, 10), dense_blocks),
    "a skip connection, in 3-D": ((2, 32, 3, 4, 5), skip_connection),
    "halves, in 1-D": ((2, 32, 50), halves),
}
READ_GAPS = ("implicit_gemm_fp16_wgmma", "winograd_fused", "winograd")


def network(name):
    shape, build = SHARED[name]
    net = Net(shape, "float16", channels_last=True)
    return net, build(net)


def copies(plan):
    return [
        node.name for node in plan._schedule.nodes if node.kind in ("elementwise", "pack", "transposing_copy")
    ]


@pytest.mark.parametrize("algorithm", READ_GAPS)
@pytest.mark.parametrize("name", SHARED)
def test_convolutions_read_their_part_where_it_lies(name, algorithm):
    net, y = network(name)
    net.output("y", y)
    plan = gcv.plan(net, device="h100", algorithm=algorithm)
    assert not copies(plan)
    check_steps([step for step in plan._schedule.steps if step.nodes[0].kind != "gemm"], H100)
    assert_simulates(net, plan, 3e-3)


@pytest.mark.parametrize("algorithm", [*READ_GAPS, "implicit_gemm_fp16_mma", "direct"])
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.gpu
def test_on_a_gpu(name, algorithm):
    checked_plan(*network(name), "cuda", algorithm=algorithm)


@pytest.mark.parametrize("name", SHARED)
def test_a_solver_that_needs_a_dense_source_gets_a_copy(name):
    net, y = network(name)
    net.output("y", y)
    plan = gcv.plan(net, device="h100", algorithm="direct")
    assert any(name.endswith("dense_elementwise") for name in copies(plan))
    assert_simulates(net, plan, 3e-3)


@pytest.mark.parametrize("algorithm", ["winograd", "implicit_gemm"])
@pytest.mark.parametrize("name", SHARED)
def test_the_cpu_reads_a_part_where_it_lies(name, algorithm):
    net, y = network(name)
    plan = checked_plan(net, y, algorithm=algorithm)
    assert not copies(plan)
    assert all(record.ok for record in plan.check({"x": normal(net.x.shape, "float16")}))


def test_the_choice_of_variant_counts_that_copy():
    def predicted(algorithm, *, shared):
        graph = gcv.Graph()
        x = graph.input("x", (8, 128 if shared else 64, 128, 128), "float16", channels_last=True)
        w = graph.constant("w", shape=(64, 64, 3, 3), dtype="float16")
        graph.output("y", graph.conv(graph.slice(x, 1, 0, 64), w, algorithm=algorithm))
        return gcv.plan(graph, device="h100")._schedule.choices[0].estimate.seconds

    assert predicted("direct", shared=True) > predicted("direct", shared=False) + 1e-5
    assert predicted("winograd_fused", shared=True) == predicted("winograd_fused", shared=False)


def test_a_skip_connection_keeps_its_statistics_and_its_prologue():
    net = Net((2, 32, 19, 22), "bfloat16", channels_last=True)
    skip = layer(net, net.x)
    net.output("y", layer(net, net.cat([layer(net, net.silu(net.group_norm(skip, 4))), skip], dim=1)))
    plan = gcv.plan(net, device="h100", algorithm="winograd_4x4_fp16_m16")
    assert {"moments", "elementwise"}.isdisjoint(run_kinds(plan))
    assert_simulates(net, plan, 1.2e-2)


@pytest.mark.parametrize("batch", [1, 2])
def test_only_the_cached_frames_of_a_causal_convolution_are_copied(batch, device):
    net = Net((batch, 16, 6, 5, 4), "bfloat16", channels_last=True)
    cache = net.input("cache", (batch, 16, 2, 5, 4), "bfloat16", channels_last=True)
    frames = net.silu(net.x)
    net.output("next_cache", net.slice(frames, 2, -2))
    padded = net.pad(net.cat([cache, frames], dim=2), (1, 1, 1, 1))
    plan = checked_plan(net, layer(net, padded, padding=0), device, algorithm="implicit_gemm")
    moved = [node.y.spec.shape[2] for node in plan._schedule.nodes if node.kind == "elementwise"]
    assert sorted(moved) == [2, 2, 6]


def chunks_of_a_video(count, depth):
    """One frame, and then four at a time. Each layer keeps its last two for the next chunk."""
    net = Net((1, 16, 4 * count - 3, 8, 8), "bfloat16", channels_last=True)
    weights, kept = [filters(net, net.x, 16) for _ in range(depth)], {}
    for chunk in range(count):
        x = net.slice(net.x, 2, max(4 * chunk - 3, 0), 4 * chunk + 1)
        for index, w in enumerate(weights):
            frames = net.silu(net.normalize(x, dim=1))
            joined = net.cat([kept[index], frames], dim=2) if chunk else frames
            kept[index] = net.slice(frames, 2, -2) if chunk else frames
            x = net.conv(joined, w, padding=((2 + x.shape[2] - joined.shape[2], 0), (1, 1), (1, 1)))
        net.output(f"y{chunk}", x)
    return net


def test_the_workspace_does_not_grow_with_a_videos_chunks(monkeypatch, device):
    monkeypatch.setattr(concatenation, "BYTES_PER_NODE", 0)
    short, long = (
        gcv.plan(chunks_of_a_video(count, 5), device="h100", algorithm="implicit_gemm") for count in (6, 10)
    )
    assert long.workspace_bytes == short.workspace_bytes
    net = chunks_of_a_video(3, 2)
    checked_plan(net, net.relu(net.x), device, algorithm="implicit_gemm")


@pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("mode", MODES)
def test_only_the_border_of_a_padded_tensor_is_copied(mode, channels_last, device, monkeypatch):
    monkeypatch.setattr(concatenation, "BYTES_PER_NODE", 0)
    net = Net((2, 16, 4, 5, 6), "float16", channels_last)
    options = {"mode": mode, "value": 1.5 if mode == "constant" else None}
    net.output("convolved", layer(net, net.pad(layer(net, net.x), (1, 1, 2, 2, 2, 0), **options), padding=0))
    plan = checked_plan(net, net.pad(net.group_norm(net.x, 2), (3, 1, 0, 2), **options), device)
    assert "resample" not in run_kinds(plan)


def test_a_small_tensor_is_padded_by_one_node():
    net = Net(channels_last=True)
    plan = checked_plan(net, net.pad(net.relu(net.x), (1, 1, 1, 1), mode="reflect"))
    assert run_kinds(plan) == ["elementwise", "resample"]
