"""A causal convolution reads the cached frames where they lie, and the next ones are written only once."""

import pytest

import graphconv as gcv
from graphconv.ir.operations import Elementwise
from graphconv.nodes.hopper import fused_grid
from graphconv.planning.passes import concatenation
from graphconv.runtime.executor import random_array
from graphconv.solvers.cost import hopper_tiles
from tests.harness import assert_matches_reference
from tests.nodes.hopper.graphs import outputs_of, plan_for, simulated_and_real
from tests.nodes.hopper.test_launches import H100, check_steps
from tests.planning.passes.test_in_place import layer
from tests.planning.passes.test_passes import Net, checked_plan, run_kinds
from tests.planning.probing.simulated import simulate_gpus
from tests.planning.probing.test_probes import assert_samples_are_the_operands


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setattr(concatenation, "BYTES_PER_NODE", 0)
    monkeypatch.setattr(fused_grid, "LARGE_PLANE_BYTES", 0)
    caches = hopper_tiles.fused_grids, hopper_tiles.fused_tiles
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def causal(shape, *, padding=0, cache_channels_last=True):
    net = Net(shape, "float16", channels_last=True)
    cache = net.input("cache", (*shape[:2], 2, *shape[3:]), "float16", channels_last=cache_channels_last)
    frames = net.silu(net.mul(net.normalize(net.x, dim=1), net.random(shape[1], 1, 1, 1, shift=5)))
    net.output("next_cache", net.slice(frames, 2, -2))
    return net, layer(
        net, net.pad(net.cat([cache, frames], dim=2), (1, 1, 1, 1, padding, padding)), padding=0
    )


def checked_on(gpu, net, y, algorithm="winograd_fused"):
    net.output("y", y)
    plan = plan_for(net, gpu, algorithm=algorithm, gemm="graphconv")
    inputs = {name: random_array(buffer.spec) for name, buffer in plan._schedule.inputs.items()}
    check_steps(plan._schedule.steps, H100)
    assert_matches_reference(net, outputs_of(plan, inputs), inputs, 2e-3)
    return plan


@simulated_and_real
@pytest.mark.parametrize(("batch", "frames", "padding"), [(1, 4, 0), (3, 5, 0), (2, 3, 1)])
@pytest.mark.usefixtures("small_frames")
def test_no_frame_is_copied(gpu, batch, frames, padding):
    plan = checked_on(gpu, *causal((batch, 32, frames, 37, 21), padding=padding))
    assert run_kinds(plan) == ["reduction", "reduction", "fused_winograd"]


@simulated_and_real
@pytest.mark.parametrize(
    "algorithm",
    [
        "implicit_gemm_fp16_resident",
        "winograd_1x2x2_fp16_m32_folded",
        "winograd_2x2x2_fp16_m32",
        "winograd_rows",
    ],
)
@pytest.mark.parametrize(("batch", "frames", "padding"), [(3, 5, 0), (2, 3, 1)])
@pytest.mark.usefixtures("small_frames")
def test_other_kernels_read_the_frames_in_place_too(gpu, algorithm, batch, frames, padding):
    plan = checked_on(gpu, *causal((batch, 32, frames, 11, 9), padding=padding), algorithm)
    assert "elementwise" not in run_kinds(plan)


@simulated_and_real
@pytest.mark.usefixtures("small_frames")
def test_a_concatenation_of_two_inputs_is_never_stored(gpu):
    net = Net((2, 32, 3, 9, 10), "float16", channels_last=True)
    cache = net.input("cache", (2, 32, 1, 9, 10), "float16", channels_last=True)
    plan = checked_on(gpu, net, layer(net, net.cat([cache, net.x], dim=2)))
    assert run_kinds(plan) == ["fused_winograd"]
    assert plan.workspace_bytes < net.x.spec.nbytes


@simulated_and_real
@pytest.mark.parametrize("padding", [0, 2])
def test_a_weight_gradient_finds_the_last_frames_of_dy(gpu, padding):
    """dy has fewer planes than x, or more."""
    net, size = Net((2, 16, 5, 5, 5), "float16", channels_last=True), 3 + 2 * padding
    parts = [
        net.input(name, (2, 16, planes, size, size), "float16", channels_last=True)
        for name, planes in (("front", size - 1), ("back", 1))
    ]
    dw = net.conv_backward_weights(net.x, net.cat(parts, dim=2), (16, 16, 3, 3, 3), padding=padding)
    net.output("dw", dw)
    plan = plan_for(net, gpu, algorithm="winograd_2x2x2_fp32")
    (step,) = (step for step in plan._schedule.steps if any(getattr(step.nodes[0], "ends", ())))
    assert list(step.nodes[0].cuda_launch(next(step.spans())).arguments.inner_size) == [size] * 3
    inputs = {name: random_array(buffer.spec) for name, buffer in plan._schedule.inputs.items()}
    assert_matches_reference(net, outputs_of(plan, inputs), inputs, 2e-3)


@pytest.mark.usefixtures("small_frames")
def test_the_frames_may_reach_their_output_through_a_copy():
    net = Net((1, 32, 4, 6, 7), "float16", channels_last=True)
    cache, frames = net.input("cache", (1, 32, 2, 6, 7), "float16", channels_last=True), net.silu(net.x)
    kept = net._result("copy", "kept", cache.spec)
    net.output("next_cache", net._append(Elementwise(kept.name, (net.slice(frames, 2, -2),), kept)))
    plan = checked_on("h100", net, layer(net, net.cat([cache, frames], dim=2)))
    assert run_kinds(plan) == ["elementwise", "elementwise", "fused_winograd"]


@pytest.mark.usefixtures("small_frames")
def test_a_channels_first_cache_is_copied():
    plan = checked_on("h100", *causal((1, 32, 4, 6, 7), cache_channels_last=False))
    assert len(run_kinds(plan)) == 4


@pytest.mark.usefixtures("small_frames")
def test_a_reader_that_needs_the_whole_keeps_the_copies():
    net = Net((1, 32, 3, 9, 10), "float16", channels_last=True)
    joined = net.cat([net.input("cache", (1, 32, 2, 9, 10), "float16", channels_last=True), net.x], dim=2)
    net.output("peaks", net.max_pool(joined, 2))
    assert run_kinds(checked_on("h100", net, layer(net, joined))).count("elementwise") == 2


@pytest.mark.usefixtures("small_frames")
def test_on_the_cpu():
    assert run_kinds(checked_plan(*causal((2, 16, 5, 6, 7)))).count("reduction") == 2


@pytest.mark.parametrize("frames", [4, 14])
@pytest.mark.usefixtures("small_frames")
def test_probes_find_the_frames(monkeypatch, frames):
    simulate_gpus(monkeypatch)
    plan = checked_on("h100", *causal((2, 32, frames, 18, 5)))
    assert assert_samples_are_the_operands(plan, 2e-3)


def test_the_choice_of_variant_counts_the_copies():
    net, y = causal((1, 192, 4, 240, 416))
    net.output("y", y)
    assert run_kinds(gcv.plan(net, device="h100")) == ["reduction", "reduction", "fused_winograd"]
