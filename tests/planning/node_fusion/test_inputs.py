"""Convolutions read their input as it was before a norm, an activation or a pad."""

import pytest

from graphconv.graph import snapshot
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import FusedTile, ResidentTile
from graphconv.planning.passes import concatenation
from graphconv.planning.probing.excerpts import inside_border
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from graphconv.verification.measurement import measure_error
from graphconv.verification.reference import evaluate
from tests.harness import assert_matches_reference, normal
from tests.nodes.hopper.graphs import ALGORITHMS, outputs_of, plan_for, simulated_and_real
from tests.planning.passes.test_cached_frames import checked_on
from tests.planning.passes.test_in_place import layer
from tests.planning.passes.test_passes import Net, run_kinds
from tests.planning.probing.simulated import simulate_gpus
from tests.planning.probing.test_probes import assert_samples_are_the_operands

FUSED, RESIDENT, STAGED, FOLDED = (
    ALGORITHMS["fused"],
    ALGORITHMS["resident"],
    ALGORITHMS["staged"],
    "winograd_1x2x2_fp16_m32_folded",
)
ROWS = ALGORITHMS["rows"]
SHAPES = {"1-D": (2, 64, 301), "2-D": (3, 40, 23, 70), "3-D": (2, 32, 5, 17, 10)}


@pytest.fixture(autouse=True)
def free_prologues(monkeypatch):
    """Whether one pays depends on the GPU."""
    monkeypatch.setattr(cost, "prologue_steps", lambda _: 0)


def start(rank):
    return Net(SHAPES[rank], "float16", channels_last=True)


def activated(net):
    """Its value at zero is far from zero, and differs from sample to sample."""
    channels = net.x.shape[1]
    gates = net.random(*net.x.shape[:2], *[1] * (len(net.x.shape) - 2))
    return net.silu(
        net.group_norm(net.add(net.x, gates), 8, net.random(channels), net.random(channels, shift=1))
    )


@simulated_and_real
@pytest.mark.parametrize("algorithm", [FUSED, RESIDENT])
@pytest.mark.parametrize("rank", SHAPES)
def test_a_norm_is_a_prologue_and_the_padding_stays_zero(gpu, algorithm, rank):
    net = start(rank)
    kinds = run_kinds(checked_on(gpu, net, layer(net, activated(net)), algorithm))
    assert kinds[:-1] == ["moments", "coefficients"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tile",
    [
        FusedTile(128, 128, 2, 16),
        FusedTile(64, 64, 1, 8),
        ResidentTile(32, 32, 1, 16, 128, 3),
        ResidentTile(32, 128, 1, 1, 64, 2),
    ],
    ids=str,
)
def test_a_prologue_and_a_border_in_many_tiles(monkeypatch, tile):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    net, is_fused = Net((2, 72, 160, 144), "float16", channels_last=True), isinstance(tile, FusedTile)
    y = layer(net, net.pad(activated(net), (1,) * 4, mode="reflect"), 128 if is_fused else 32, padding=0)
    assert len(run_kinds(checked_on("cuda", net, y, FUSED if is_fused else RESIDENT))) == 3


@simulated_and_real
def test_a_prologue_is_applied_again_where_v_overflows(gpu):
    net = start("2-D")
    net.output(
        "y", net.conv(net.mul(net.tanh(net.x), 60000.0), net.random(32, 40, 3, 3, scale=0.002), padding=1)
    )
    plan, inputs = (
        plan_for(net, gpu, algorithm=FUSED),
        {"x": normal(net.x.shape, "float16", channels_last=True)},
    )
    assert run_kinds(plan) == ["fused_winograd"]
    assert_matches_reference(net, outputs_of(plan, inputs), inputs, 2e-3)


@simulated_and_real
@pytest.mark.parametrize("rank", ["2-D", "3-D"])
def test_a_prologue_is_applied_again_where_the_guessed_scale_misses(gpu, rank):
    net = start(rank)
    net.output("y", layer(net, net.silu(net.add(net.x, net.random(net.x.shape[1], *[1] * int(rank[0]))))))
    plan, x = plan_for(net, gpu, algorithm=ROWS), normal(net.x.shape, "float16", channels_last=True)
    x[1, 7, ..., 3, 4] = 3000
    assert run_kinds(plan) == ["input_transform", "transform_repair", "fused_winograd"]
    found, expected = outputs_of(plan, {"x": x})["y"], evaluate(snapshot(net), {"x": x})["y"]
    assert measure_error(found, expected).l2 <= 1e-3


@simulated_and_real
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize(
    ("algorithm", "rank"),
    [
        (FUSED, "2-D"),
        (FUSED, "3-D"),
        *((RESIDENT, rank) for rank in SHAPES),
        (STAGED, "2-D"),
        (FOLDED, "3-D"),
        (ROWS, "2-D"),
        (ROWS, "3-D"),
    ],
)
def test_a_border_is_read_in_the_kernel(gpu, algorithm, rank, mode):
    net = start(rank)
    y = layer(net, net.pad(net.x, (1, 1) * int(rank[0]), mode=mode), padding=0)
    assert "resample" not in run_kinds(checked_on(gpu, net, y, algorithm))


@simulated_and_real
@pytest.mark.parametrize("algorithm", [FUSED, RESIDENT, FOLDED, ROWS])
def test_repeated_frames_beside_zeros(gpu, algorithm):
    net = start("3-D")
    y = layer(net, net.pad(net.x, (0, 0, 0, 0, 2, 0), mode="replicate"), padding=(0, 1, 1))
    assert "resample" not in run_kinds(checked_on(gpu, net, y, algorithm))


@simulated_and_real
@pytest.mark.parametrize("algorithm", [STAGED, ROWS])
def test_the_input_transform_reads_any_border_of_an_upsampled_tensor(gpu, algorithm):
    net = start("2-D")
    padded = net.pad(net.interpolate(activated(net), scale_factor=2), (5, 0, 2, 3), mode="circular")
    kinds = run_kinds(checked_on(gpu, net, layer(net, padded), algorithm))
    assert kinds[:3] == ["moments", "coefficients", "input_transform"]


@pytest.mark.parametrize(
    ("amounts", "mode", "padding"),
    [
        ((1, 1, 1, 1), "circular", 0),
        ((2, 0, 0, 0), "reflect", 0),
        ((0, 0, 3, 0), "replicate", 0),
        ((1, 1, 1, 1), "reflect", 1),
    ],
)
@pytest.mark.parametrize("algorithm", [FUSED, RESIDENT])
def test_a_border_that_a_patch_lacks_is_copied(algorithm, amounts, mode, padding):
    net = start("2-D")
    plan = checked_on(
        "h100", net, layer(net, net.pad(net.x, amounts, mode=mode, name="pad"), padding=padding), algorithm
    )
    assert "border" in plan.dag.nodes["pad.resample"]["not_fused"]


@pytest.mark.parametrize(("algorithm", "nodes"), [(FUSED, 3), (STAGED, 5), (ALGORITHMS["implicit"], 6)])
def test_a_tensor_is_padded_in_place_only_for_a_kernel_that_needs_it(monkeypatch, algorithm, nodes):
    monkeypatch.setattr(concatenation, "BYTES_PER_NODE", 0)
    net = start("2-D")
    y = layer(net, net.pad(activated(net), (1,) * 4, mode="reflect"), padding=0)
    kinds = run_kinds(checked_on("h100", net, y, algorithm))
    assert (len(kinds), "resample" in kinds) == (nodes, False)


@pytest.mark.parametrize("algorithm", [FUSED, STAGED, ROWS])
def test_probes_look_inside_the_border(monkeypatch, algorithm):
    simulate_gpus(monkeypatch)
    net = start("2-D")
    y = layer(net, net.pad(activated(net), (1,) * 4, mode="replicate"), padding=0)
    assert assert_samples_are_the_operands(checked_on("h100", net, y, algorithm), 2e-3)


@pytest.mark.parametrize("size", [3, 4])
def test_probes_inside_a_border_that_a_transposed_convolution_crops(size):
    net = Net((2, 16, size, size), "float16", channels_last=True)
    y = net.conv_transpose(net.pad(net.x, (1,) * 4, mode="reflect"), net.weight(), padding=3)
    ((conv, (origin, _)),) = checked_on("h100", net, y, "winograd")._schedule.origins.items()
    inside = inside_border(conv.problem, origin.border)
    assert (inside.y.shape, inside.x.shape[2:]) == (net.x.shape, (size + 2,) * 2)
