"""Fusion between a GPU's nodes: what is fused, seen on a preset, and that the results stay as they were."""

from unittest import mock

import numpy as np
import pytest

import graphconv as gcv
from graphconv.nodes.winograd import between
from graphconv.verification.measurement import measure_error
from tests.harness import assert_matches_reference, normal, run_poisoned
from tests.planning.passes.test_passes import Net

STAGED = {
    "float32": "winograd_4x4_split",
    "bfloat16": "winograd_4x4_fp16_m16",
    "float16": "winograd_2x2_fp16_m32",
}
TOLERANCES = {"float32": 1e-5, "bfloat16": 4e-3, "float16": 1e-3}


def normed(net, x):
    return net.group_norm(x, 4, net.random(x.shape[1]), net.random(x.shape[1]))


def diffusion_block(net):
    hidden = net.layer(net.silu(normed(net, net.x)), 40)
    return net.add(net.layer(net.silu(normed(net, hidden)), 24), net.x)


def tower(net, channels=None):
    x, width = net.x, net.x.shape[1]
    for _ in range(2):
        x = net.relu(net.add(net.layer(net.layer(x, channels or width, activation="relu"), width), x))
    return x


def wide_filter(net, x):
    weight = net.random(24, 24, 5, 3, scale=0.05)
    return net.conv(x, weight, padding=1, algorithm="winograd_1x4_fp16_m32", tolerance=4e-3)


IN, OUT, BETWEEN = "input_transform", "output_transform", "output_input_transform"
LARGE, NORM = (3, 24, 19, 22), ["moments", "coefficients"]

# The input's shape, the network, and its nodes.
CASES = {
    "diffusion block": (
        LARGE,
        diffusion_block,
        [*NORM, f"{IN}+norm+silu", "gemm", f"{OUT}+moments", "coefficients", f"{IN}+norm+silu", "gemm", OUT],
    ),
    "batch norm": (LARGE, lambda net: net.layer(net.normed(net.x)), [f"{IN}+norm", "gemm", OUT]),
    # sigmoid(0) is not 0, so this shows that the padding is left alone.
    "activation": (
        LARGE,
        lambda net: net.layer(net.sigmoid(net.x), padding=3),
        [f"{IN}+sigmoid", "gemm", OUT],
    ),
    "upsampling": (
        (3, 24, 7, 5),
        lambda net: net.layer(net.interpolate(net.relu(normed(net, net.x)), scale_factor=(2, 4))),
        [*NORM, f"{IN}+norm+relu+upsample", "gemm", OUT],
    ),
    "upsampling by three": (
        (3, 24, 7, 5),
        lambda net: net.layer(net.interpolate(net.x, scale_factor=3)),
        ["resample", IN, "gemm", OUT],
    ),
    "a norm that others read": (
        LARGE,
        lambda net: net.mul(net.layer(hidden := normed(net, net.x), 24), hidden),
        [*NORM, "elementwise", IN, "gemm", OUT],
    ),
    "shared input": (
        LARGE,
        lambda net: net.add(net.layer(hidden := net.silu(net.x)), net.layer(hidden, activation="relu")),
        [f"{IN}+silu", "gemm", OUT, "gemm", OUT],
    ),
    "peaks": (
        LARGE,
        lambda net: wide_filter(net, net.layer(net.x, 24)),
        [IN, "gemm", f"{OUT}+peaks", "range_scan", IN, "gemm", OUT],
    ),
    "small image": ((5, 24, 7, 7), lambda net: tower(net, 44), [IN, *["gemm", BETWEEN] * 3, "gemm", OUT]),
    "small image, in clusters": ((3, 328, 4, 8), tower, [IN, *["gemm", BETWEEN] * 3, "gemm", OUT]),
    "small image, many tiles": ((3, 16, 14, 14), tower, [IN, *["gemm", BETWEEN] * 3, "gemm", OUT]),
    "large image": (LARGE, lambda net: net.layer(net.layer(net.x)), [IN, "gemm", OUT] * 2),
}


class StagedNet(Net):
    def layer(self, x, channels=16, **options):
        return super().layer(x, channels, algorithm=STAGED[self.dtype], **options)


def network(name, dtype):
    shape, build, _ = CASES[name]
    net = StagedNet(shape, dtype, channels_last=True)
    net.output("y", build(net))
    return net


def plan_joining_any_batch(graph, **options):
    with mock.patch.object(between, "_FEWEST_WAVES", 0):
        return gcv.plan(graph, **options)


def plan_of(name, dtype, device, **options):
    return plan_joining_any_batch(network(name, dtype), device=device, **options)


def stages(plan):
    return [node.name.rpartition(".")[2] for node in plan._schedule.nodes]


@pytest.mark.parametrize("name", CASES)
def test_what_is_fused(name):
    assert sorted(stages(plan_of(name, "bfloat16", "h100"))) == sorted(CASES[name][2])


@pytest.mark.parametrize("device", ["h100", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_nothing_is_fused_when_that_is_switched_off(name, device):
    assert not any(
        "+" in stage or stage == BETWEEN for stage in stages(plan_of(name, "bfloat16", device, fuse=False))
    )


def test_a_small_image_is_written_only_where_a_residual_needs_it():
    plan = plan_of("small image", "bfloat16", "h100")
    assert [node.writes_y for node in plan._schedule.nodes if node.kind == BETWEEN] == [False, True, False]


def test_a_gpu_without_clusters_gives_a_block_all_the_channels():
    def clusters(device):
        nodes = plan_of("small image, in clusters", "bfloat16", device)._schedule.nodes
        return {node.cluster for node in nodes if node.kind == BETWEEN}

    assert (clusters("a100"), clusters("h100")) == ({1}, {3})


def test_a_small_batch_is_not_joined():
    net = StagedNet((64, 512, 8, 8), "bfloat16", channels_last=True)
    net.output("y", tower(net))
    assert stages(gcv.plan(net, device="h100")) == [IN, "gemm", OUT] * 4


def test_the_choice_of_variant_counts_what_fusion_saves():
    net = Net((512, 512, 8, 8), "bfloat16", channels_last=True)
    net.output("y", tower(net))
    assert stages(gcv.plan(net, device="h100")).count(BETWEEN) == 3


@pytest.mark.parametrize("algorithm", ["implicit_gemm_split", "implicit_gemm_fp16"])
def test_a_packed_operand_is_shared(algorithm):
    net = Net(LARGE)
    net.output("y", net.add(net.layer(net.x), net.layer(net.x, activation="relu")))
    found = stages(gcv.plan(net, device="a100", algorithm=algorithm, tolerance=1e-3))
    assert (found.count("x_pack"), found.count("x_pack_repair"), found.count("implicit_gemm")) == (1, 1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", STAGED)
@pytest.mark.parametrize("name", CASES)
def test_results(name, dtype):
    inputs = {"x": normal(CASES[name][0], dtype, channels_last=True)}
    results = run_poisoned(plan_of(name, dtype, "cuda"), inputs, "cuda")
    assert_matches_reference(
        network(name, dtype), results, inputs, 3 * (4e-3 if name == "peaks" else TOLERANCES[dtype])
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["peaks", "small image, in clusters"])
def test_each_sample_keeps_its_own_scale(name):
    x = normal(CASES[name][0], channels_last=True)
    factors = np.float32([2.0**-50, 1, 2.0**50]).reshape(3, 1, 1, 1)
    plan = plan_of(name, "float32", "cuda")
    scaled, plain = (run_poisoned(plan, {"x": array}, "cuda")["y"] for array in (x * factors, x))
    np.testing.assert_array_equal(scaled, plain * factors)


@pytest.mark.gpu
def test_gathered_moments_bear_a_large_mean():
    net = Net(LARGE, channels_last=True)
    y = net.conv(net.x, net.weight(24, 24), net.random(24, scale=0.1, shift=1000), padding=1)
    net.output("y", normed(net, y))
    inputs = {"x": normal(LARGE, channels_last=True)}
    plans = [gcv.plan(net, device="cuda", algorithm=STAGED["float32"], fuse=fuse) for fuse in (True, False)]
    assert f"{OUT}+moments" in stages(plans[0])
    fused, unfused = (run_poisoned(plan, inputs, "cuda")["y"] for plan in plans)
    assert measure_error(fused, unfused.astype(np.float64)).l2 < 2e-4
