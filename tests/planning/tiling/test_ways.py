"""Every way to run a stretch gives the untiled result, whether or not the cost model would choose it."""

import random
from dataclasses import replace

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.devices import PRESETS
from graphconv.core.errors import ScheduleError
from graphconv.graph import snapshot
from graphconv.nodes.pointwise.copying import TileMove
from graphconv.planning import passes
from graphconv.planning.limits.constants import fastest_schedule
from graphconv.planning.options import PlanOptions
from graphconv.planning.schedule import Arena
from graphconv.planning.tiling.costs import Costs
from graphconv.planning.tiling.halos import Halos
from graphconv.planning.tiling.preparing import variants
from graphconv.planning.tiling.rewriting import with_loops
from graphconv.planning.tiling.stretches import Stretch, Stretches
from graphconv.planning.tiling.ways import Budget, InWindows, Tiles
from graphconv.planning.tiling.windows import Windows
from graphconv.planning.verifier import verify
from graphconv.runtime.discovery import resolve_device
from graphconv.verification import reference
from graphconv.verification.simulation import simulate
from tests.marks import quick
from tests.planning.tiling.networks import KINDS, LOCAL_KINDS, RandomNetwork, assert_same_everywhere

SMALL = {1: (90, 200), 2: (30, 50), 3: (14, 22)}
WAYS = {
    "rolling": (LOCAL_KINDS, lambda tiles: tiles.roll),
    "in place": (KINDS, lambda tiles: tiles.overwriting),
    "around": (
        ("wrapped", "wrapped", "mixed"),
        lambda tiles: any(each.extent.margin for each in tiles.windows),
    ),
    "windows": (KINDS, lambda tiles: not tiles.roll),
}


def scheduled(program, device):
    prepared = passes.prepare(program, fuse=True, skipping=[passes.drop_duplicates])
    return fastest_schedule(prepared, device, PlanOptions())


def forced(graph, is_wanted, seed, device=PRESETS["h100"]):
    """The schedule with one long stretch in tiles of that kind."""
    draw, program = random.Random(seed), next(variants(snapshot(graph), streams=False))
    stretches = Stretches(program, Costs.of(scheduled(program, device)), streams=False)
    options = [option for option in stretches._options if isinstance(option.way, InWindows)]
    for start, stop, way in sorted(options, key=lambda each: (each.start - each.stop) * draw.uniform(1, 2)):
        for share in draw.sample([0.8, 0.5, 0.3, 0.15], 4):
            priced = way.priced(Budget.of(way.kept_bytes + share * way.tile_bytes))
            if priced and priced.tiles and is_wanted(priced.tiles):
                stretch = Stretch(stretches.operations[start:stop], priced.tiles)
                return scheduled(with_loops(program, stretches.grid, [stretch]), device)
    raise AssertionError("no stretch can run in that way")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", quick(1, range(1, 6)))
def test_in_simulation(way, seed):
    kinds, is_wanted = WAYS[way]
    network = RandomNetwork(seed, kinds=kinds, sides=SMALL)
    schedule = forced(network.graph, is_wanted, seed)
    verify(schedule)
    expected = reference.evaluate(snapshot(network.graph), network.inputs)["y"]
    assert_same_everywhere(reference.evaluate(schedule.program, network.inputs)["y"], expected, 1e-6)
    assert_same_everywhere(simulate(schedule, network.inputs)["y"], expected)


def moved(schedule, changes):
    records = {
        buffer: replace(record, offset=changes.get(buffer, record.offset))
        for buffer, record in schedule.workspace.records.items()
    }
    return replace(schedule, workspace=Arena(records, 2 * schedule.workspace.size))


def tile_moves(schedule):
    return [node for node in schedule.nodes if isinstance(node, TileMove)]


@pytest.mark.parametrize("widths", [(8, 8, 8), (16, 8, 8), (8, 8, 24)], ids=["alike", "shrinking", "growing"])
def test_a_result_is_stored_over_its_source(widths):
    network = RandomNetwork(0)
    g, network.rank = gcv.Graph(), 2
    network.graph, x = g, g.input("x", (1, 2, 61, 20))
    for width in (*widths, 2):
        x = g.relu(network.conv(x, width))
    g.output("y", x)
    inputs = {"x": network.rng.standard_normal((1, 2, 61, 20), np.float32)}

    def is_wanted(tiles):
        channels = tuple(value.shape[1] for value in tiles.overwriting or ())
        return channels == widths[::2] and tiles.windows[0].tiles > 3

    schedule = forced(g, is_wanted, 0)
    load, *_, store = tile_moves(schedule)
    records = schedule.workspace.records
    assert records[load.source].offset == records[store.target].offset
    assert_same_everywhere(simulate(schedule, inputs)["y"], reference.evaluate(snapshot(g), inputs)["y"])
    with pytest.raises(ScheduleError, match="not yet loaded"):
        verify(moved(schedule, {store.target: records[load.source].offset + 256}))


def test_the_verifier_sees_carried_rows_that_are_overwritten():
    schedule = forced(RandomNetwork(1, kinds=["residual"], sides=SMALL).graph, WAYS["rolling"][1], 0)
    first, second, *_ = (node.target for node in tile_moves(schedule) if node.carries)
    with pytest.raises(ScheduleError, match=r"kept, which is not yet written or was overwritten"):
        verify(moved(schedule, {first: schedule.workspace.records[second].offset}))


@pytest.mark.parametrize("way", WAYS)
def test_on_the_device(way, device):
    kinds, is_wanted = WAYS[way]
    network = RandomNetwork(7, kinds=kinds, sides=SMALL)
    plan = gcv.Plan(forced(network.graph, is_wanted, 7, resolve_device(device, None, "test")))
    expected = reference.evaluate(snapshot(network.graph), network.inputs)["y"]
    for _ in range(2):  # what the first run leaves behind must not reach the second
        assert_same_everywhere(plan.run(network.inputs)["y"], expected, 1e-4)


def test_pooling_rolls_with_its_own_padding():
    g = gcv.Graph()
    x = g.max_pool(g.sub(g.input("x", (1, 3, 203)), 9.0), 3, stride=2, padding=1)
    g.output("y", g.pad(g.pad(x, [2, 3], value=7.0), [3, 9], mode="replicate"))
    inputs = {"x": np.random.default_rng(0).standard_normal((1, 3, 203), np.float32)}
    schedule = forced(g, WAYS["rolling"][1], 0)
    assert_same_everywhere(simulate(schedule, inputs)["y"], reference.evaluate(snapshot(g), inputs)["y"])


def test_a_statistic_is_not_taken_to_wrap_around_like_the_picture():
    """Between two loops it is a whole tensor, here two columns wider than the picture's period."""
    network = RandomNetwork(0)
    network.graph = g = gcv.Graph()
    y = x = g.input("x", (1, 2, 6, 40))
    for _ in range(2):
        y = g.mean(g.pad(y, [1, 1, 0, 0], mode="circular"), 2, True)
        y = g.conv(y, network.weight(2, 2, 1, 3))
    g.output("y", g.mul(x, y))
    program, device = snapshot(g), PRESETS["h100"]
    stretches = Stretches(program, Costs.of(scheduled(program, device)), streams=False)
    halos = Halos(stretches.grid)
    for operation in stretches.operations:
        halos.add(operation)
    windows = tuple(Windows(extent, extent.room // 2) for extent in halos.extents())
    tiled = with_loops(program, stretches.grid, [Stretch(stretches.operations, Tiles(windows))])
    inputs = {"x": network.rng.standard_normal(x.shape, np.float32)}
    assert_same_everywhere(reference.evaluate(tiled, inputs)["y"], reference.evaluate(program, inputs)["y"])
