"""Whole GPU plans, simulated: fusion, views and the reuse of memory leave the results as they were."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.digests import CUDA_KERNELS
from graphconv.nodes.launch.launches import KernelLaunch
from graphconv.runtime.executor import random_array
from graphconv.verification.simulation import simulate
from tests.graph import operation_cases
from tests.harness import assert_matches_reference, normal, other_operations
from tests.planning import test_random_graphs as random_graphs
from tests.planning.memory.test_memory_reuse import ACTIVATION, diffusion_block, narrowing_network
from tests.planning.node_fusion import test_node_fusion as fusion
from tests.planning.passes.test_passes import Net
from tests.planning.probing.simulated import watched_steps
from tests.planning.test_planning import smallest_untiled

PRESETS = ("h100", "a100")


def assert_simulates(graph, plan, tolerance):
    inputs = {name: random_array(buffer.spec) for name, buffer in plan._schedule.inputs.items()}
    assert_matches_reference(graph, simulate(plan._schedule, inputs), inputs, tolerance)


# Clusters change nothing that a reference sees, and their case is slow to simulate.
@pytest.mark.parametrize("name", [name for name in fusion.CASES if "clusters" not in name])
def test_fusion_between_nodes(name):
    """The cases take the types and the devices in turn."""
    turn = list(fusion.CASES).index(name)
    dtype, device = list(fusion.STAGED)[turn % 3], PRESETS[turn % 2]
    graph = fusion.network(name, dtype)
    plan = fusion.plan_joining_any_batch(graph, device=device)
    assert_simulates(graph, plan, 3 * (4e-3 if name == "peaks" else fusion.TOLERANCES[dtype]))


@pytest.mark.parametrize("name", ["peaks", "small image"])
def test_each_sample_keeps_its_own_scale_between_layers(name):
    schedule, x = fusion.plan_of(name, "float32", "h100")._schedule, normal(fusion.CASES[name][0])
    factors = np.ldexp(np.float32(1), 25 * np.arange(len(x)) - 50).reshape(-1, 1, 1, 1)
    scaled, plain = (simulate(schedule, {"x": array})["y"] for array in (x * factors, x))
    assert np.isfinite(plain).all()
    np.testing.assert_array_equal(scaled, plain * factors)


@pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("algorithm", "groups"),
    [
        ("winograd_4x4_split", 2),
        ("winograd_fused", 1),
        ("implicit_gemm_split_mma", 1),
        ("implicit_gemm_split_wgmma", 1),
        ("direct", 2),
        ("direct", 64),
    ],
)
def test_epilogues_into_a_concatenation(algorithm, groups, channels_last):
    """So the result has gaps between its rows, and the residual other strides than the result."""
    net, tolerance = Net((2, 64, 6, 7), channels_last=channels_last), 1e-3 if "fused" in algorithm else 1e-5
    weight, bias = net.weight(64, 64 // groups), net.random(64)
    y = net.conv(net.x, weight, bias, padding=1, groups=groups, activation="gelu", algorithm=algorithm)
    y = net.silu(net.add(y, net.input("residual", y.shape, channels_last=not channels_last)))
    net.output("y", net.cat([net.x, y], dim=1))
    assert_simulates(net, gcv.plan(net, device="h100", tolerance=tolerance), tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed):
    graph = random_graphs.RandomGraph(seed).g
    plan = fusion.plan_joining_any_batch(graph, device=PRESETS[seed % 2], fuse=seed % 6 != 5)
    assert_simulates(graph, plan, random_graphs.TOLERANCE)


class StagedGraph(random_graphs.RandomGraph):
    """Channels-last and in staged Winograd, whose nodes fuse in the most ways."""

    def input(self, channels):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = None
        return self.g.input(name, (self.batch, channels, *self.space), channels_last=True)

    def make_conv(self, x):
        rank = len(self.space)
        shape = (self.random.choice([8, 16, 6]), x.shape[1], *[3] * rank)
        weight = self.constant(*shape, scale=(x.shape[1] * 3**rank) ** -0.5)
        return self.g.conv(x, weight, padding=1, algorithm=f"winograd_{'x'.join('2' * rank)}_split")

    def make_block(self, x):
        return self.make_conv(self.make_activation(self.make_group_norm(self.make_conv(x))))

    def make_two_layers(self, x):
        return self.make_conv(self.make_formula(self.make_conv(x)))

    def make_upsampling(self, x):
        small = self.make_per_channel(self.g.avg_pool(x, 2))
        return self.make_conv(self.g.interpolate(small, scale_factor=2))


def test_random_graphs_whose_nodes_fuse():
    names = []
    for seed in range(12):
        graph = StagedGraph(seed, steps=10).g
        plan = fusion.plan_joining_any_batch(graph, device=PRESETS[seed % 2])
        assert_simulates(graph, plan, random_graphs.TOLERANCE)
        names += [node.name for node in plan._schedule.nodes]
    for fused in ("input_transform+", "+upsample", "+moments", "output_input_transform"):
        assert any(fused in name for name in names), fused


@pytest.mark.parametrize("seed", range(2))
def test_random_graphs_in_their_smallest_workspace(seed):
    graph, device = StagedGraph(seed, steps=9).g, PRESETS[seed % 2]
    smallest = smallest_untiled(graph, device=device)
    assert_simulates(graph, gcv.plan(graph, device=device, workspace_limit=smallest), random_graphs.TOLERANCE)


def test_an_activation_that_lies_in_the_output():
    graph = diffusion_block((1, 16, 48, 48))
    plan = gcv.plan(graph, device="h100", algorithm="direct", workspace_limit=ACTIVATION * 3 // 2)
    assert plan.workspace_bytes < 2 * ACTIVATION  # a convolution's operand and result do not both fit
    assert_simulates(graph, plan, random_graphs.TOLERANCE)


def test_a_batch_in_slices():
    graph = narrowing_network((5, 16, 24, 24))
    plan = gcv.plan(graph, device="h100", algorithm="winograd_4x4_split", workspace_limit=ACTIVATION * 3 // 2)
    assert len(plan._schedule.choices) > 4
    assert_simulates(graph, plan, random_graphs.TOLERANCE)


@pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
def test_the_operations_around_convolutions(channels_last):
    """The cases are shared with the tests against PyTorch, and here meet the float64 oracle."""
    for name, case in operation_cases.CASES.items():
        graph = gcv.Graph()
        shapes = enumerate(case.shapes)
        values = [graph.input(f"x{index}", shape, channels_last=channels_last) for index, shape in shapes]
        graph.output("y", case.build(graph, *values))
        assert_simulates(graph, gcv.plan(graph, device="h100"), 1e-5 if "linear" in name else 1e-6)


def training_step(algorithm, channels_last, *, channels=16, groups=1, for_weights=None):
    net = Net((2, channels, 9, 8), channels_last=channels_last)
    w, options = net.weight(channels, channels // groups), {"padding": 1, "groups": groups}
    y = net.conv(net.x, w, algorithm=algorithm, **options)
    net.output("dx", net.conv_backward_data(y, w, net.x.shape, algorithm=algorithm, **options))
    net.output(
        "dw", net.conv_backward_weights(net.x, y, w.shape, algorithm=for_weights or algorithm, **options)
    )
    return net


def first_layer(kernel):
    net = Net((2, 3, 9, 8), "float16")
    net.output("y", net.layer(net.x, algorithm=f"packed_taps_fp16_{kernel}", out_dtype="float32"))
    return net


# A graph, its plan's options, and its tolerance. A new kernel needs a row here whose plan launches it.
EVERY_KERNEL = {
    "staged": (training_step("winograd_2x2_split", False), {}, 1e-5),
    "shared": (
        training_step("winograd_2x2_fp16_m32", True, for_weights="winograd_2x2_fp16_m32_dy"),
        {},
        2e-3,
    ),
    "scikit-cuda": (training_step("winograd_2x2_fp32", True), {"gemm": "skcuda"}, 1e-5),
    "small image": (fusion.network("small image", "float32"), {}, 3e-5),
    "mma": (training_step("implicit_gemm_split_mma", True), {}, 1e-5),
    "wgmma": (training_step("implicit_gemm_split_wgmma", False, channels=64), {}, 1e-5),
    "fused": (training_step("winograd_fused", True, channels=32, for_weights="direct"), {}, 2e-3),
    "rows": (training_step("winograd_rows_split", False, channels=32, for_weights="direct"), {}, 1e-5),
    "thin": (
        training_step("implicit_gemm_tf32_resident", True, for_weights="implicit_gemm_fp16_patches"),
        {},
        1e-3,
    ),
    "packed taps": (first_layer("resident"), {}, 1e-3),
    "stem": (first_layer("mma"), {}, 1e-3),
    "grouped": (training_step("grouped_split", False, groups=2, for_weights="direct"), {}, 1e-5),
    "direct": (training_step("direct", False, groups=2), {}, 1e-5),
    "sliding": (training_step("direct_fp32_sliding", True, groups=16, for_weights="direct"), {}, 1e-5),
    "around": (other_operations("float32", True), {}, 1e-6),
}


def plan_of(name, device):
    graph, options, tolerance = EVERY_KERNEL[name]
    return fusion.plan_joining_any_batch(graph, device=device, tolerance=tolerance, **options)


def test_every_kernel_has_a_node_that_is_simulated():
    reached = set()
    for name, (graph, _, tolerance) in EVERY_KERNEL.items():
        plan = plan_of(name, "h100")
        assert_simulates(graph, plan, tolerance)
        for step in (*plan._schedule.setup, *watched_steps(plan._schedule)):
            launches = (node.cuda_launch(next(step.spans())) for node in step.nodes)
            reached |= {launch.kernel.name for launch in launches if isinstance(launch, KernelLaunch)}
    assert reached == {path.stem for path in CUDA_KERNELS.rglob("*.cu")}
