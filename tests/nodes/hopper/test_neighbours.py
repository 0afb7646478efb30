"""The Hopper convolutions take over work of their neighbours: second results, and a norm's moments."""

import numpy as np
import pytest

from graphconv.nodes.hopper import convolution
from graphconv.nodes.hopper.config import FusedTile, GemmTile, RowsTile
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from tests.harness import assert_matches_reference, normal
from tests.nodes.hopper.graphs import ALGORITHMS, outputs_of, plan_for, simulated_and_real
from tests.planning.passes.test_in_place import layer
from tests.planning.passes.test_passes import Net, run_kinds

pytestmark = simulated_and_real

KERNELS = {name: ALGORITHMS[name] for name in ("implicit", "halo", "resident", "fused", "rows")}
each_kernel = pytest.mark.parametrize("algorithm", KERNELS.values(), ids=KERNELS)


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(convolution, "FEWEST_POINTS_PER_PART", 0)


def checked_kinds(net, y, gpu, algorithm, x=None):
    net.output("y", y)
    plan = plan_for(net, gpu, algorithm=algorithm)
    inputs = {"x": normal(net.x.shape, net.dtype, channels_last=True) if x is None else x}
    assert_matches_reference(net, outputs_of(plan, inputs), inputs, 2e-3)
    return run_kinds(plan)


def snake(net, x):
    return net.snake(x, net.random(x.shape[1], 1, scale=0.1, shift=1))


@each_kernel
@pytest.mark.parametrize("channels", [64, 40])
def test_a_residual_stream_is_stored_with_its_activation(gpu, algorithm, channels):
    net = Net((3, 32, 19, 9), "float16", channels_last=True)
    stream = layer(net, net.x, channels)
    for _ in range(2):
        stream = net.add(stream, layer(net, net.leaky_relu(stream), channels))
    assert "elementwise" not in checked_kinds(net, stream, gpu, algorithm)


@pytest.mark.parametrize("algorithm", [KERNELS["implicit"], KERNELS["halo"]])
def test_a_vocoder_is_only_its_convolutions(gpu, algorithm):
    net = Net((2, 64, 75), "float16", channels_last=True)
    stream = net.conv_transpose(net.x, net.random(64, 32, 8, scale=0.09), stride=4, padding=2)
    for dilation in (1, 9):
        hidden = layer(net, snake(net, stream), padding=dilation, dilation=dilation)
        stream = net.add(stream, layer(net, snake(net, hidden)))
    assert checked_kinds(net, stream, gpu, algorithm) == ["implicit_gemm"] * 5


@each_kernel
def test_an_operand_that_is_not_yet_written_keeps_its_node(gpu, algorithm):
    net = Net((1, 32, 9, 9), "float16", channels_last=True)
    first = layer(net, net.x)
    gates = net.sigmoid(net.adaptive_avg_pool(first, 1))
    assert "elementwise" in checked_kinds(net, layer(net, net.mul(first, gates)), gpu, algorithm)


# The input's shape, the result's channels, and the convolution's groups.
NORMED = {
    "several samples in a warp": ((37, 32, 3, 2), 32, 1),
    "many tiles in a block": ((2, 32, 190, 181), 32, 1),
    "columns that fill no tile": ((3, 32, 17, 15), 296, 1),
    "fewer columns than a tile": ((2, 32, 17, 15), 24, 1),
    "groups, in 3-D": ((2, 64, 3, 9, 10), 128, 2),
}


@each_kernel
@pytest.mark.parametrize("case", NORMED)
@pytest.mark.usefixtures("small_samples")
@pytest.mark.sampled
@pytest.mark.usefixtures("any_consumers")
def test_moments(gpu, algorithm, case):
    shape, channels, groups = NORMED[case]
    if groups > 1 and algorithm in (KERNELS["resident"], KERNELS["rows"]):
        shape, groups = (2, 32, *shape[2:]), 1
    net = Net(shape, "float16", channels_last=True)
    w = net.random(channels, 32, *[3] * len(shape[2:]), scale=0.05)
    y = net.conv(net.x, w, net.random(channels), padding=1, groups=groups)
    assert "moments" not in checked_kinds(net, net.group_norm(y, 8), gpu, algorithm)


@pytest.mark.parametrize(
    ("kernel", "tile"),
    [
        ("implicit", GemmTile(128, 64, 2, 192)),
        ("halo", GemmTile(192, 64, 2, 256)),
        ("implicit", GemmTile(80, 64, 1, 64)),
        ("fused", FusedTile(128, 64, 2, 8)),
        ("rows", RowsTile(128, 64, 1, 128)),
    ],
    ids=str,
)
@pytest.mark.usefixtures("small_samples")
def test_moments_in_large_tiles(gpu, monkeypatch, kernel, tile):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    net = Net((3, 32, 26, 8), "float16", channels_last=True)
    assert "moments" not in checked_kinds(
        net, net.instance_norm(layer(net, net.x, 288)), gpu, KERNELS[kernel]
    )


@pytest.mark.usefixtures("small_samples")
def test_moments_of_a_transposed_convolution(gpu):
    net = Net((2, 32, 9, 11), "float16", channels_last=True)
    y = net.conv_transpose(net.x, net.random(32, 64, 3, 3, scale=0.1), stride=2, padding=1)
    assert "moments" not in checked_kinds(net, net.instance_norm(y), gpu, KERNELS["implicit"])


@each_kernel
@pytest.mark.usefixtures("small_samples")
def test_moments_are_those_of_the_stored_values_however_large_their_mean(gpu, algorithm):
    net = Net((2, 32, 40, 40), "float16", channels_last=True)
    y = net.conv(net.x, net.weight(32, 32), net.random(32, shift=200), padding=1)
    net.output("convolved", y)
    net.output("y", net.instance_norm(y))
    plan = plan_for(net, gpu, algorithm=algorithm)
    assert "moments" not in run_kinds(plan)
    outputs = outputs_of(plan, {"x": normal(net.x.shape, "float16", channels_last=True)})
    stored = outputs["convolved"].astype(np.float64)
    expected = (stored - stored.mean((2, 3), keepdims=True)) / stored.std((2, 3), keepdims=True)
    assert np.linalg.norm(outputs["y"] - expected) <= 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("kernel", ["implicit", "halo"])
@pytest.mark.slow
def test_moments_where_a_block_comes_back_to_its_columns(gpu, kernel, monkeypatch):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: GemmTile(64, 64, 2, 128)))
    net = Net((1, 32, 100, 120), "float16", channels_last=True)
    y = layer(net, net.interpolate(net.x, scale_factor=2), 256)
    assert "moments" not in checked_kinds(net, net.group_norm(y, 8), gpu, f"subpixel_{KERNELS[kernel]}")


def test_small_samples_get_a_pass_of_their_own(gpu):
    net = Net((4, 32, 8, 8), "float16", channels_last=True)
    assert "moments" in checked_kinds(net, net.instance_norm(layer(net, net.x)), gpu, KERNELS["implicit"])
