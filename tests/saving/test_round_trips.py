"""A plan that is saved, pickled or copied comes back with the same nodes and the same bits."""

import copy
import multiprocessing
import pickle
from dataclasses import replace

import numpy as np
import pytest

import graphconv as gcv
from graphconv import reports
from graphconv.api import saved_plans
from graphconv.api.plans import replanned
from graphconv.core.devices import PRESETS
from graphconv.core.errors import AccuracyWarning, DeviceError, ScheduleError, TuningWarning
from graphconv.graph import snapshot
from graphconv.planning.selection.estimates import offers
from graphconv.planning.selection.moves import Move
from graphconv.planning.selection.tuned import VariantId
from graphconv.saving import container, decisions
from graphconv.saving.graphs import describe_graph, restore_graph
from graphconv.tuning import store
from tests.compatibility.graphs import block, every_operation
from tests.graph.operation_cases import CASES, prepared
from tests.harness import assert_matches_reference, normal, residual_tower
from tests.marks import quick
from tests.planning.test_random_graphs import RandomGraph
from tests.planning.tiling.networks import RandomNetwork

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def reloaded(tmp_path):
    def reloaded(plan, **arguments):
        plan.save(tmp_path / "plan.gcv")
        return gcv.load_plan(tmp_path / "plan.gcv", **arguments)

    return reloaded


def methods(plan):
    options = (choice.estimate for choice in plan._schedule.choices)
    return [(VariantId.of(each.variant), each.in_flight, each.keeps_filters) for each in options]


def assert_same_plan(copied, plan):
    assert methods(copied) == methods(plan)
    assert reports.plan_data(copied._schedule) == reports.plan_data(plan._schedule)


def assert_same_bits(copied, plan):
    inputs = plan._random_inputs()
    for ours, theirs in zip(copied.run(inputs).items(), plan.run(inputs).items(), strict=True):
        assert (ours[0], ours[1].strides, ours[1].tobytes()) == (
            theirs[0],
            theirs[1].strides,
            theirs[1].tobytes(),
        )


def edited_choices(monkeypatch, **changes):
    saved_choice = decisions._saved_choice
    monkeypatch.setattr(decisions, "_saved_choice", lambda choice: replace(saved_choice(choice), **changes))


def moved(plan, *safe):
    (first, *_) = plan._schedule.choices
    errors = {first.variant: 1.0} | dict.fromkeys(safe, 1e-6)
    move = Move(first.variant, 1e-3, errors, frozenset(safe))
    return replanned(plan, replace(plan._options, moves={first.operation.name: move}))


def test_every_operation_is_described_whole():
    for name, case in CASES.items():
        program, data = snapshot(prepared(case)[0]), container.DataSection()
        restored = restore_graph(
            describe_graph(program, data), np.concatenate([np.empty(0, "u1"), *data.parts])
        )
        assert repr(restored.operations) == repr(program.operations), name


def test_a_field_that_the_format_lacks_is_not_dropped_in_silence():
    program = snapshot(block())
    changed = replace(program, operations=(replace(program.operations[0], shares_filters=True),))
    with pytest.raises(ScheduleError, match=r"no place for Convolution\.shares_filters"):
        describe_graph(changed, container.DataSection())


@pytest.mark.parametrize("seed", quick(3, range(8)))
def test_random_graphs_keep_their_nodes_and_offsets(seed, reloaded):
    plan = gcv.plan(RandomGraph(seed).g, device="h100" if seed % 2 else "cpu", fuse=seed < 6)
    assert_same_plan(reloaded(plan, device="h100" if seed % 2 else None), plan)


@pytest.mark.parametrize("graph", [every_operation, lambda: block(dtype="float16")])
def test_a_loaded_plan_gives_the_same_bits(graph, device, reloaded):
    plan = gcv.plan(graph(), device=device)
    loaded = reloaded(plan)
    assert loaded._schedule.device == plan._schedule.device
    assert_same_bits(loaded, plan)


def test_tuned_choices_come_back_without_the_store(device, reloaded, default_store):
    plan = gcv.plan(block(), device=device).tune(trials=2)
    default_store.unlink()
    loaded = reloaded(reloaded(plan))
    assert methods(loaded) == methods(plan)
    assert_same_bits(loaded, plan)
    ours, theirs = (each.explain()[0] for each in (loaded, plan))
    assert (ours.reason, ours.measured_seconds) == ("as tuned and saved", theirs.measured_seconds)


@pytest.mark.parametrize("share", quick(1, [0.12, 0.3, 0.6]))
@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_what_a_workspace_limit_cut_is_cut_alike(share, target, reloaded):
    graph = residual_tower(2, (8, 32, 40, 40))
    options = {"device": target, "algorithm": "winograd_4x4"}
    limit = int(share * gcv.plan(graph, **options).workspace_bytes)
    plan = gcv.plan(graph, workspace_limit=limit, **options)
    assert_same_plan(reloaded(plan, device=target), plan)


@pytest.mark.parametrize("target", quick(1, ["cpu", "h100"]))
def test_a_plan_in_tiles_keeps_its_tiles(target, reloaded):
    graph = RandomNetwork(3).graph
    plan = gcv.plan(graph, device=target, workspace_limit=gcv.plan(graph, device=target).workspace_bytes // 8)
    assert any(plan._schedule.program.loops)
    assert_same_plan(reloaded(plan, device=target), plan)


def test_filters_that_a_constant_limit_left_untransformed_stay_so(reloaded):
    plan = gcv.plan(residual_tower(), device="h100", algorithm="winograd_4x4", constant_limit="64KiB")
    assert not all(keeps for *_, keeps in methods(plan))
    assert_same_plan(reloaded(plan, device="h100"), plan)


def test_stand_in_constants_stay_without_data(reloaded):
    plan = gcv.plan(residual_tower(dtype="bfloat16", data=False), device="h100")
    loaded = reloaded(plan, device="h100")
    assert_same_plan(loaded, plan)
    assert loaded._stand_ins == plan._stand_ins != []


def test_a_saved_variant_is_followed_whatever_the_cost_model_prefers(monkeypatch, reloaded):
    plan = gcv.plan(residual_tower(1), device="h100")
    problem = plan._schedule.choices[0].request.task.problem
    other = next(
        each.variant for each in offers(problem, PRESETS["h100"]) if each.name == "winograd_2x2_fp32"
    )
    assert other.name != plan._schedule.choices[0].variant
    edited_choices(monkeypatch, variant=VariantId.of(other), name="as an earlier release named it")
    rows = reloaded(plan, device="h100").explain()
    assert [(row.variant, row.reason) for row in rows if row.chosen] == [(other.name, "as saved")] * 2
    assert "the saved choice comes first" in [row.reason for row in rows]


def test_a_variant_that_is_gone_is_replaced_with_a_warning(monkeypatch, reloaded):
    plan = gcv.plan(block(), device="h100")
    edited_choices(monkeypatch, variant=VariantId("fft", None, ()))
    with pytest.warns(TuningWarning, match="2 of its 2 convolutions.*cannot take their saved variants"):
        assert methods(reloaded(plan, device="h100")) == methods(plan)


def test_settings_for_another_cublas_are_not_followed(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "cublas_of", lambda variant: "13.1")
    gcv.plan(block(), device="h100").save(tmp_path / "plan.gcv")
    gcv.load_plan(tmp_path / "plan.gcv", device="h100")
    monkeypatch.setattr(store, "cublas_of", lambda variant: "14.0")
    with pytest.warns(TuningWarning, match="cannot take their saved variants"):
        gcv.load_plan(tmp_path / "plan.gcv", device="h100")


def test_variants_that_no_longer_fit_give_way_to_the_limit(monkeypatch, reloaded):
    plan = gcv.plan(residual_tower(), device="h100", algorithm="winograd_4x4", constant_limit="64KiB")
    edited_choices(monkeypatch, keeps_filters=True)
    with pytest.warns(TuningWarning, match="no longer fit its limits"):
        assert reloaded(plan, device="h100").constant_bytes <= 64 << 10


def test_another_model_of_gpu_is_planned_for_with_the_moves(reloaded):
    plan = moved(gcv.plan(block(), device="h100"), "winograd_2x2_fp32")
    assert_same_plan(reloaded(plan, device="h100"), plan)
    with pytest.warns(TuningWarning, match="made for NVIDIA H100, and is planned again for NVIDIA A100"):
        loaded = reloaded(plan, device="a100")
    assert loaded._schedule.device == PRESETS["a100"]
    assert loaded._schedule.choices[0].variant == "winograd_2x2_fp32"
    assert "moved from" in loaded.explain()[0].reason


def test_a_gpus_plan_runs_on_the_cpu_and_names_a_move_that_is_lost(reloaded):
    graph = block(dtype="float16")
    plan = gcv.plan(graph, device="h100", gemm="graphconv")
    cpu_names = {row.variant for row in gcv.plan(graph, device="cpu").explain()}
    rows = (row for row in plan.explain() if row.variant not in cpu_names and row.reason.startswith("slower"))
    plan = moved(plan, next(rows).variant)
    with pytest.warns(TuningWarning, match="again for cpu"), pytest.warns(AccuracyWarning, match="had moved"):
        loaded = reloaded(plan, device="cpu")
    inputs = loaded._random_inputs()
    assert_matches_reference(graph, loaded.run(inputs), inputs, 2e-3)


def test_the_default_device_is_of_the_saved_kind(monkeypatch, reloaded):
    real = replace(PRESETS["h100"], name="NVIDIA H100 80GB HBM3", index=0)
    monkeypatch.setattr(saved_plans, "find_gpu", lambda index: real)
    on_a_gpu = reloaded(gcv.plan(block(), device="h100"))
    assert on_a_gpu._schedule.device is real
    on_the_cpu = gcv.plan(block(), device="cpu", threads=3)
    assert reloaded(on_the_cpu)._schedule.device == on_the_cpu._schedule.device
    with pytest.warns(TuningWarning, match="3 threads.*again for.*1 thread"):
        reloaded(on_the_cpu, threads=1)

    def no_gpu(index):
        raise DeviceError('there is none: use device="cpu"')

    monkeypatch.setattr(saved_plans, "find_gpu", no_gpu)
    assert reloaded(gcv.plan(block(), device="h100"))._schedule.device is PRESETS["h100"]
    with pytest.raises(DeviceError, match="for the GPU NVIDIA H100 80GB HBM3, but there is none"):
        reloaded(on_a_gpu)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda plan: pickle.loads(pickle.dumps(plan))])
def test_a_plan_that_has_run_is_copied(duplicate, device, tmp_path):
    plan = gcv.plan(block(), device=device, tuning_store=tmp_path / "own.json")
    plan.run(plan._random_inputs())
    copied = duplicate(plan)
    assert (copied._executor, copied._options.tuning_store) == (None, tmp_path / "own.json")
    assert_same_bits(copied, plan)
    assert copy.copy(plan)._executor is plan._executor


def test_a_plan_goes_to_a_worker_process():
    plan, inputs = gcv.plan(block(), device="cpu"), {"x": normal((1, 32, 28, 28))}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(gcv.Plan.run, (plan, inputs)).get(timeout=120)
    assert np.array_equal(result["y"], plan.run(inputs)["y"])
