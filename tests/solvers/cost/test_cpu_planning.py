"""How convolutions are arranged and costed for the CPU. Nothing here runs."""

import pytest

import graphconv as gcv
from graphconv.planning.selection.estimates import estimate_at
from tests.marks import quick


def make_plan(x_shape, filters, dtype="float32", groups=1, **options):
    g = gcv.Graph()
    w = g.constant("w", shape=(filters, x_shape[1] // groups, 3, 3), dtype=dtype)
    g.output("y", g.conv(g.input("x", x_shape, dtype, channels_last=True), w, padding=1, groups=groups))
    return gcv.plan(g, device="cpu", **options)


LAYERS = [((1, 1, 3, 3), 1), ((1, 3, 30, 45), 16), ((2, 64, 19, 19), 72), ((1, 512, 7, 7), 512)]


@pytest.mark.parametrize("threads", [1, 3, 32])
@pytest.mark.parametrize("variant", ["2x2_fp32", "4x6_fp32", "4x4_split", "4x4_fp16_m16"])
@pytest.mark.parametrize(("x_shape", "filters"), LAYERS)
def test_the_workspace_never_shrinks_as_more_tiles_are_in_flight(x_shape, filters, variant, threads):
    plan = make_plan(x_shape, filters, algorithm=f"winograd_{variant}", tolerance=1.0, threads=threads)
    (choice,) = plan._schedule.choices
    task, chosen = choice.request.task, choice.estimate.variant
    counts = sorted({*range(1, min(chosen.units, 40)), *range(max(1, chosen.units - 8), chosen.units + 1)})
    sizes = [estimate_at(task, chosen, threads == 3, in_flight).workspace_bytes for in_flight in counts]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("threads", quick(1, [2, 1, 64]))
@pytest.mark.parametrize(("x_shape", "filters"), [*LAYERS, ((32, 256, 112, 112), 256)])
def test_an_fp16_domain_is_never_the_cheaper(x_shape, filters, threads):
    rows = make_plan(x_shape, filters, "float16", tolerance=1.0, threads=threads).explain()
    seconds = {row.variant: row.seconds for row in rows if row.variant.startswith("winograd") and row.engine}
    assert len(seconds) > 4
    for name, time in seconds.items():
        solver, tile, domain = name.split("_", 2)
        assert domain == "fp32" or time > seconds[f"{solver}_{tile}_fp32"]


def tile_outputs(plan):
    return plan._schedule.nodes[0].tiling.tile_outputs


def test_large_images_get_large_tiles_and_large_filters_small_ones():
    assert tile_outputs(make_plan((4, 256, 96, 96), 256, threads=2)) == 36
    assert tile_outputs(make_plan((1, 1024, 4, 4), 1024, threads=2, algorithm="winograd")) <= 4


def test_small_work_wakes_no_thread_and_large_work_all():
    assert [step.workers for step in make_plan((1, 8, 8, 8), 8, threads=16)._schedule.steps] == [1]
    assert [step.workers for step in make_plan((32, 64, 112, 112), 64, threads=16)._schedule.steps] == [16]


def test_the_workspace_stops_growing_with_the_batch():
    small, large = (make_plan((batch, 64, 56, 56), 64, threads=2).workspace_bytes for batch in (16, 1024))
    assert large < 1.2 * small
