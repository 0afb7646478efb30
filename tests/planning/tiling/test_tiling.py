"""Under a cap that the whole tensors do not fit, a plan runs in tiles and gives the untiled result."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import graphconv as gcv
import graphconv.torch as gct
from graphconv.core.errors import LimitError
from graphconv.runtime import free_memory, itinerary
from graphconv.runtime.discovery import resolve_device
from graphconv.runtime.itinerary import touched_only_in_tiles
from graphconv.torch.backend import compile_graph
from graphconv.tuning import tiles
from graphconv.verification.simulation import simulate
from tests.marks import quick
from tests.planning.tiling.networks import RandomNetwork, assert_same_everywhere


def loops_of(plan):
    return list(dict.fromkeys(filter(None, plan._schedule.program.loops)))


@pytest.mark.parametrize("seed", quick(3, range(2, 12)))
def test_a_random_network_keeps_its_cap_and_its_result(seed, device):
    network = RandomNetwork(seed)
    whole = gcv.plan(network.graph, device=device)
    expected = whole.run(network.inputs)["y"]
    for share in (2, 5, 20)[seed % 2 :: 2]:
        plan = gcv.plan(network.graph, device=device, workspace_limit=whole.workspace_bytes // share)
        assert plan.workspace_bytes <= whole.workspace_bytes // share
        assert loops_of(plan) or share < 20
        assert_same_everywhere(plan.run(network.inputs)["y"], expected)


@pytest.mark.parametrize(("seed", "dtype"), [(3, "float16"), (4, "bfloat16"), (6, "float32")])
def test_a_gpus_tiles_are_right_in_simulation(seed, dtype):
    network = RandomNetwork(seed, dtype)
    whole = gcv.plan(network.graph, device="h100")
    plan = gcv.plan(network.graph, device="h100", workspace_limit=whole.workspace_bytes // 6)
    result, expected = (simulate(each._schedule, network.inputs)["y"] for each in (plan, whole))
    assert loops_of(plan)
    assert_same_everywhere(result, expected, 2e-5 if dtype == "float32" else 3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_wide_half_precision_layers_in_tiles(dtype):
    graph, inputs = chain(301, channels=64, dtype=dtype, norms=True)
    whole = gcv.plan(graph, device="cuda")
    plan = gcv.plan(graph, device="cuda", workspace_limit=whole.workspace_bytes // 6)
    assert loops_of(plan)
    assert_same_everywhere(plan.run(inputs)["y"], whole.run(inputs)["y"], 3e-2)


def chain(side, *, channels=8, layers=3, dtype="float32", norms=False, pad=None):
    g, rng = gcv.Graph(), np.random.default_rng(0)
    x = g.input("x", (1, 2, side, side), dtype, channels_last=True)
    inputs = {"x": np.resize(rng.standard_normal(10007), x.shape).astype(x.dtype.numpy)} if side < 999 else {}
    for index, width in enumerate([channels] * layers + [2]):
        x = g.pad(x, pad, mode="circular") if pad else x
        weight = g.constant(
            f"w{index}", rng.standard_normal((width, x.shape[1], 3, 3)) / x.shape[1] ** 0.5 / 2, dtype=dtype
        )
        x = g.conv(x, weight, padding=0 if pad else 1, name=f"layer{index}")
        x = g.relu(g.group_norm(x, 2) if norms and index < layers else x)
    g.output("y", x)
    return g, inputs


def smallest_limit(graph, device="cpu"):
    with pytest.raises(LimitError, match=r"which '.+' needs") as caught:
        gcv.plan(graph, device=device, workspace_limit=1)
    return int(re.search(r"workspace_limit=(\d+)", str(caught.value))[1])


def test_the_error_names_the_smallest_cap_that_works():
    graph, inputs = chain(30, layers=2)
    least = smallest_limit(graph)
    plan = gcv.plan(graph, device="cpu", workspace_limit=least)
    assert_same_everywhere(plan.run(inputs)["y"], gcv.plan(graph, device="cpu").run(inputs)["y"])
    with pytest.raises(LimitError, match=f"workspace_limit={least} "):
        gcv.plan(graph, device="cpu", workspace_limit=least - 1)


@pytest.mark.parametrize(("sides", "limit"), [((32, 40, 36), 1_050_000), ((16, 26, 17), 300_000)])
def test_scratch_that_does_not_shrink_with_the_tiles_does_not_force_the_smallest(sides, limit):
    def seconds(**options):
        g = gcv.Graph()
        a, b, c = (g.constant(name, shape=(24, 24, 3, 3, 3), dtype="float32") for name in "abc")
        x = g.conv(g.input("x", (1, 24, *sides)), a, padding=1)
        x = g.conv(g.silu(g.group_norm(x, 4)), b, padding=1)
        g.output("y", g.conv(g.silu(x), c, padding=1))
        return gcv.plan(g, device="cpu", threads=2, workspace_limit=limit, **options)._schedule.seconds

    assert seconds() < 2 * seconds(algorithm="implicit_gemm")


def test_a_larger_picture_has_more_tiles_and_no_more_steps():
    small, large = (gcv.plan(chain(side)[0], device="h100", workspace_limit="8MiB") for side in (1500, 6000))
    assert len(small.dag) == len(large.dag)
    assert loops_of(large)[0].tiles > 10 * loops_of(small)[0].tiles


def test_a_tensor_is_kept_where_that_fits_and_else_computed_again():
    graph, _ = chain(400, layers=5, norms=True)
    one_tensor = 8 * 400 * 400 * 4
    roomy, tight = (
        gcv.plan(graph, device="h100", workspace_limit=int(one_tensor * share)) for share in (1.6, 0.5)
    )
    fewer, more = (sum(loop.gathers_statistics for loop in loops_of(plan)) for plan in (roomy, tight))
    assert fewer < more == 5
    assert max(buffer.size for buffer in roomy.buffers) == one_tensor


def test_statistics_keep_their_digits_on_offset_data():
    g, rng = gcv.Graph(), np.random.default_rng(0)
    x = g.input("x", (1, 1, 9000))
    wide = g.conv(x, g.constant("w", np.ones((8, 1, 1), np.float32)))
    g.output("y", g.conv(g.instance_norm(wide), g.constant("v", np.ones((1, 8, 1), np.float32) / 8)))
    data = (1000 + rng.standard_normal(x.shape)).astype(np.float32)
    plan = gcv.plan(g, device="cpu", workspace_limit="40KiB")
    exact = data.astype(np.float64)
    assert loops_of(plan)
    assert_same_everywhere(plan.run({"x": data})["y"], (exact - exact.mean()) / exact.std(), 1e-4)


@pytest.mark.slow
def test_a_skip_connection_that_does_not_fit_is_computed_again():
    network = RandomNetwork(0)
    g = network.graph = gcv.Graph()
    network.rank, x = 2, g.input("x", (1, 2, 128, 128))
    skip = g.relu(g.instance_norm(network.conv(x)))
    low = network.conv(network.conv(g.max_pool(skip, 8)))
    # Its mixing of all positions leaves no halo that a window could have.
    low = g.flip(g.permute(low, (0, 1, 3, 2)), [2, 3])
    g.output("y", network.conv(g.add(skip, g.interpolate(low, scale_factor=8)), 2))
    inputs = {"x": network.rng.standard_normal(x.shape, np.float32)}
    plan = gcv.plan(g, device="cpu", workspace_limit=skip.spec.nbytes // 2)
    assert any("[again]" in row.operation for row in plan.explain())
    assert_same_everywhere(plan.run(inputs)["y"], gcv.plan(g, device="cpu").run(inputs)["y"])


def test_windows_reach_around_a_picture_that_wraps():
    graph, inputs = chain(100, pad=(1, 1, 1, 1))
    whole = gcv.plan(graph, device="cpu")
    plan = gcv.plan(graph, device="cpu", workspace_limit=whole.workspace_bytes // 5)
    assert_same_everywhere(plan.run(inputs)["y"], whole.run(inputs)["y"])


def causal_video(frames):
    g = gcv.Graph()
    x = g.input("x", (1, 8, frames, 24, 24), "float16", channels_last=True)
    for index in range(12):
        weight = g.constant(f"w{index}", shape=(128, x.shape[1], 3, 3, 3), dtype="float16")
        x = g.silu(g.conv(g.pad(x, [1, 1, 1, 1, 2, 0]), weight))
    g.output("y", g.slice(x, 1, 0, 3))
    return g


def test_a_causal_video_streams_in_the_same_memory_however_long():
    for frames in (200, 2000):
        plan = gcv.plan(causal_video(frames), device="h100", workspace_limit="6MiB")
        (loop,) = loops_of(plan)
        assert loop.rolls
        assert loop.tiles * loop.window[-1] < frames + loop.tiles, "no frame is computed twice"
    assert re.search(r"Tiles .*rolling along the last axis", repr(plan.explain()))


def test_a_tensor_that_fits_only_once_is_worked_on_in_place():
    graph, _ = chain(600, channels=32, layers=4, norms=True)
    plan = gcv.plan(graph, device="h100", workspace_limit=int(32 * 600 * 600 * 4 * 1.5))
    assert not any(loop.gathers_statistics for loop in loops_of(plan))
    assert "in place" in str(plan)


def test_a_volume_that_no_kernel_could_take_whole():
    g = gcv.Graph()
    x = g.input("x", (1, 1, 4096, 4096, 4096), "float16")
    x = g.instance_norm(g.conv(x, g.constant("w", shape=(32, 1, 3, 3, 3), dtype="float16"), padding=1))
    g.output("y", g.conv(x, g.constant("v", shape=(2, 32, 1, 1, 1), dtype="float16")))
    with pytest.raises(LimitError, match="give a workspace_limit"):
        gcv.plan(g, device="h100")
    plan = gcv.plan(g, device="h100", workspace_limit="8GiB")
    assert len(touched_only_in_tiles(plan._schedule)) == 2


def test_memory_mapped_files_are_read_and_written_where_they_lie(device, tmp_path):
    graph, inputs = chain(150, norms=True)
    plan = gcv.plan(graph, device=device, workspace_limit="200KiB")
    np.save(tmp_path / "x.npy", np.ascontiguousarray(inputs["x"].transpose(0, 2, 3, 1)))
    x = np.load(tmp_path / "x.npy", mmap_mode="r").transpose(0, 3, 1, 2)
    y = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (1, 150, 150, 2))
    plan.run({"x": x}, out={"y": y.transpose(0, 3, 1, 2)})
    y.flush()
    expected = gcv.plan(graph, device=device).run(inputs)["y"]
    assert_same_everywhere(np.load(tmp_path / "y.npy").transpose(0, 3, 1, 2), expected)


def test_a_long_run_shows_its_progress_on_a_terminal(device, capsys, monkeypatch):
    graph, inputs = chain(100)
    monkeypatch.setattr(itinerary, "LONG_SECONDS", 0)
    plan = gcv.plan(graph, device=device, workspace_limit="100KiB")
    quiet = plan.run(inputs)["y"]
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert np.array_equal(plan.run(inputs)["y"], quiet)
    assert "Running" in capsys.readouterr().err


@pytest.mark.parametrize("gain", [1.02, 1.3])
@pytest.mark.slow
def test_tuning_takes_tiles_only_if_they_are_faster(gain, monkeypatch, tmp_path):
    graph, inputs = chain(400, channels=16, layers=2)
    plan, measured = gcv.plan(graph, device="cpu", threads=1, tuning_store=False), tiles._gain
    monkeypatch.setattr(tiles, "_gain", lambda *rivals: measured(*rivals) * 0 + gain)
    tuned = plan.tune(inputs, trials=1)
    assert (tuned.workspace_bytes <= plan.workspace_bytes / 4) == (gain > 1.05)
    assert_same_everywhere(tuned.run(inputs)["y"], plan.run(inputs)["y"])
    tuned.save(tmp_path / "tuned.gcv")
    assert np.array_equal(gcv.load_plan(tmp_path / "tuned.gcv").run(inputs)["y"], tuned.run(inputs)["y"])


def test_a_tiled_plan_is_checked_tuned_profiled_and_shown(device, tmp_path):
    graph, inputs = chain(90, layers=1, norms=True)
    whole = gcv.plan(graph, device=device)
    limit = 8 * 90 * 90 * 4 // 2
    plan = gcv.plan(graph, device=device, workspace_limit=limit, example=inputs, tuning_store=False)
    assert [row.ok for row in plan.check(inputs)] == [True] * 3
    tuned = plan.tune(inputs, trials=1)
    assert tuned.workspace_bytes <= limit
    assert_same_everywhere(tuned.run(inputs)["y"], whole.run(inputs)["y"])

    tuned.save(tmp_path / "tiled.plan")
    assert np.array_equal(gcv.load_plan(tmp_path / "tiled.plan").run(inputs)["y"], tuned.run(inputs)["y"])

    tiles = loops_of(plan)[0].tiles
    assert re.search(r"Tiles .* windows of .* on 90.*halo 2.*more work, and 1 loop for statistics", str(plan))
    assert f"{tiles} tiles" in plan._repr_mimebundle_()["text/html"]
    plan.profile(repeats=2).save(tmp_path / "profile.json")
    nodes = [node for node in gcv.load_profile(tmp_path / "profile.json").nodes if node.operation == "layer1"]
    assert sum(node.tflops_per_second * 1e12 * node.median_seconds for node in nodes) >= 2 * 8 * 90 * 90 * 2


def test_with_no_cap_a_plan_that_does_not_fit_tiles_itself(monkeypatch):
    graph, inputs = chain(200)
    whole = gcv.plan(graph, device="cpu")
    monkeypatch.setattr(free_memory, "LEAST_WORTH_ASKING", 0)
    monkeypatch.setattr(free_memory, "free_and_total", lambda device: (whole.workspace_bytes // 2, 2**40))
    with pytest.warns(UserWarning, match="has left free.*workspace_limit="):
        plan = gcv.plan(graph, device="cpu")
    assert plan.workspace_bytes < whole.workspace_bytes // 2
    assert_same_everywhere(plan.run(inputs)["y"], whole.run(inputs)["y"])


@pytest.mark.gpu
def test_a_gpu_says_how_much_is_free():
    free, total = free_memory.free_and_total(resolve_device("cuda", None, "test"))
    assert 0 < free < total < 2**40


def test_the_back_end_tiles_under_its_cap():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2)]
    model, x = nn.Sequential(*layers, nn.Conv2d(8, 2, 3, padding=1)), torch.randn(1, 2, 70, 70)
    fast = torch.compile(model, backend=compile_graph, options={"workspace_limit": "100KiB"})
    with torch.no_grad():
        assert_same_everywhere(fast(x).numpy(), model(x).numpy())
    assert "windows of" in repr(gct.explain(fast, x))


def test_a_stem_is_computed_again_and_not_kept_beside_a_trunk():
    network = RandomNetwork(0)
    g = network.graph = gcv.Graph()
    network.rank, x = 2, g.input("x", (1, 1, 70, 70))
    trunk = stem = network.conv(x, 16, taps=1)
    for _ in range(3):
        trunk = g.relu(network.conv(trunk, 16))
    g.output("y", network.conv(g.add(stem, trunk), 1, taps=1))
    inputs = {"x": network.rng.standard_normal(x.shape, np.float32)}
    plan = gcv.plan(g, device="cpu", workspace_limit=stem.spec.nbytes)
    assert sum("[again]" in row.operation for row in plan.explain() if row.chosen) == 1
    assert_same_everywhere(plan.run(inputs)["y"], gcv.plan(g, device="cpu").run(inputs)["y"])
