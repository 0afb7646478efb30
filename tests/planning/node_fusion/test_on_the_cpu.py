"""The CPU's convolutions apply the norm before them, and gather the moments for the one after."""

import pytest

import graphconv as gcv
from graphconv.nodes import cost
from tests.harness import normal
from tests.planning.node_fusion.test_inputs import activated
from tests.planning.passes.test_in_place import layer
from tests.planning.passes.test_passes import Net, checked_plan, run_kinds

# The input's shape, and Winograd's tile. Neither the tiles nor the vectors divide the result.
SHAPES = {"2-D": ((3, 40, 23, 17), "winograd_6x6_fp32"), "3-D": ((2, 24, 7, 11, 14), "winograd_1x4x4_fp32")}


def block(shape, dtype="float32", channels_last=True):
    net = Net(shape, dtype, channels_last)
    y = net.add(layer(net, activated(net), 136), net.random(136, *[1] * (len(shape) - 2), shift=30))
    return net, net.group_norm(y, 8)


@pytest.mark.parametrize("limit", [None, "400KiB"])
def test_winograd_takes_over_both(limit):
    shape, algorithm = SHAPES["2-D"]
    net = Net(shape, "float32", channels_last=True)
    plan = checked_plan(
        net, net.group_norm(layer(net, activated(net)), 8), algorithm=algorithm, workspace_limit=limit
    )
    assert run_kinds(plan)[2:] == [
        "input_transform",
        "gemm",
        "output_transform",
        "coefficients",
        "elementwise",
    ]


@pytest.mark.parametrize("rank", SHAPES)
def test_moments_beside_a_large_mean_have_the_same_bits_on_any_threads(monkeypatch, rank):
    monkeypatch.setattr(cost, "useful_threads", lambda seconds, device: device.processors)
    (shape, algorithm), (net, y) = SHAPES[rank], block(SHAPES[rank][0])
    plan, x = checked_plan(net, y, algorithm=algorithm, threads=1), normal(shape, channels_last=True)
    assert run_kinds(plan).count("moments") == 1
    shared = gcv.plan(net, device="cpu", algorithm=algorithm, threads=5)
    assert shared.run({"x": x})["y"].tobytes() == plan.run({"x": x})["y"].tobytes()


@pytest.mark.parametrize(
    ("algorithm", "groups", "dtype", "channels_last"),
    [
        ("implicit_gemm", 1, "bfloat16", True),
        ("implicit_gemm", 1, "float32", False),
        ("direct", 40, "float32", True),
    ],
)
def test_patches_are_staged_through_a_prologue(algorithm, groups, dtype, channels_last):
    net = Net((2, 40, 23, 37), dtype, channels_last)
    y = net.conv(activated(net), net.random(40, 40 // groups, 3, 3, scale=0.1), padding=1, groups=groups)
    assert len(run_kinds(checked_plan(net, y, algorithm=algorithm, threads=1))) == 3


def test_a_source_that_is_read_in_place_keeps_its_pass():
    net = Net((2, 40, 9, 9), "float32", channels_last=True)
    plan = checked_plan(net, layer(net, activated(net), padding=0), algorithm="implicit_gemm")
    assert "elementwise" in run_kinds(plan)
