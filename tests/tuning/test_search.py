"""The search and the planner's use of its results, with times and faults that the tests decide."""

import collections
import contextlib
import math
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest

import graphconv as gcv
from graphconv.api import plans
from graphconv.core.engines import Engine
from graphconv.core.errors import DeviceError, TuningWarning
from graphconv.numerics import convolution
from graphconv.planning.selection import choice, estimates, ranking
from graphconv.planning.selection.tuned import VariantId
from graphconv.runtime.benchmarker import Benchmarker
from graphconv.solvers.base import Variant
from graphconv.tuning import search, tuner
from graphconv.tuning.activations import convolution_sources
from graphconv.verification import reference
from tests.harness import conv_graph, normal, residual_tower
from tests.planning.test_random_graphs import RandomGraph

pytestmark = pytest.mark.filterwarnings("error::graphconv.core.errors.TuningWarning")

X, W = normal((2, 40, 24, 24), channels_last=True), normal((40, 40, 3, 3))
GRAPH = conv_graph(X, W, padding=1)


@dataclass
class Script:
    """`factor` scales a variant's predicted time, and `error` is relative. Compiling moves the clock."""

    factor: object = lambda variant: 1.0
    error: object = lambda variant, arrays: 0.0
    sag: float = 1.0  # of each sample's time over the one before
    compile_seconds: float = 0.0
    now: float = 0.0
    samples: int = 0
    mounted: list = field(default_factory=list)
    loaded: list = field(default_factory=list)

    @property
    def variants(self):
        return list(dict.fromkeys(schedule.choices[0].estimate.variant for schedule in self.mounted))


class ScriptedBenchmarker(Benchmarker):
    def __init__(self, script):
        self.script = script

    def load(self, schedule, arrays):
        self.arrays = arrays
        self.script.loaded.append(arrays)
        self.exact = convolution.convolve(schedule.choices[0].operation.problem, *arrays.values())

    def mount(self, schedule):
        script, option = self.script, schedule.choices[0].estimate
        script.now += script.compile_seconds * (option.variant not in script.variants)
        script.mounted.append(schedule)
        seconds = option.seconds * script.factor(option.variant)

        def sample():
            script.samples += 1
            script.now += seconds
            return seconds * script.sag**script.samples

        return SimpleNamespace(
            seconds=sample, result=lambda: self.exact * (1 + script.error(option.variant, self.arrays))
        )


@pytest.fixture
def script(monkeypatch):
    script = Script()
    monkeypatch.setattr(tuner, "make_benchmarker", lambda device: ScriptedBenchmarker(script))
    for module in (search, tuner, plans):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: script.now))
    return script


def plan_of(graph=GRAPH, **options):
    return gcv.plan(graph, device="cpu", threads=2, **options)


def winners(plan):
    return [row for row in plan.explain() if row.chosen]


def faster(wanted, factor=0.2):
    return lambda variant: factor if wanted(variant) else 1.0


def test_the_fastest_as_measured_wins_and_the_old_plan_is_unchanged(script):
    plan = plan_of()
    guess, runner_up = plan.explain()[:2]
    script.factor = faster(lambda variant: variant.name == runner_up.variant)
    tuned = plan.tune({"x": X})
    assert script.variants[0].name == guess.variant == plan.explain()[0].variant
    assert tuned.explain()[0].variant == runner_up.variant
    assert tuned.explain()[0].measured_seconds <= 0.2 * runner_up.seconds * 1.001
    assert all(1.15 * variant.error <= 1e-5 for variant in script.variants)
    assert len(script.variants) < len(plan.explain()) / 2


def test_another_setting_can_win_and_is_found_again(script):
    options = {"algorithm": "implicit_gemm"}
    *_, last = plan_of(**options)._schedule.choices[0].estimate.variant.alternatives()
    script.factor = faster(lambda variant: variant == last)
    for plan in (plan_of(**options).tune(), plan_of(**options)):
        assert plan._schedule.choices[0].estimate.variant == last
        assert plan.explain()[0].settings == last.settings


def test_a_clock_that_changes_does_not_unseat_the_cost_models_choice(script):
    plan = plan_of()
    guess = plan._schedule.choices[0].estimate
    script.factor = faster(lambda variant: variant == guess.variant, 0.97)
    script.sag = 0.995  # so every later candidate first looks faster
    tuned = plan.tune()
    assert min(row.measured_seconds or 1 for row in tuned.explain()[1:]) < 0.97 * guess.seconds
    assert tuned._schedule.choices[0].estimate == guess
    won, *lost = (row for row in tuned.explain() if row.measured_seconds)
    for row in lost:
        assert row.reason.endswith("but not a clear lead") == (row.measured_seconds < won.measured_seconds)


def test_a_winner_without_a_rival_says_so(script):
    reasons = [plan_of(tuning_store=False).tune(trials=trials).explain()[0].reason for trials in (1, 2)]
    assert reasons == ["tuned: no other was tried", "tuned: none was clearly faster"]


def test_a_short_search_does_not_lose_what_a_long_one_stored(script):
    early = plan_of()
    best = early.explain()[3].variant
    script.factor = faster(lambda variant: variant.name == best)
    early.tune()
    assert early.tune(trials=1).explain()[0].variant == plan_of().explain()[0].variant == best


@pytest.mark.parametrize("trials", [1, 2, 7])
def test_trials_count_the_candidates(script, trials):
    script.compile_seconds = 100
    plan_of().tune(trials=trials)
    assert len(script.variants) == trials


@pytest.mark.parametrize(("seconds", "limit"), [(None, 8), (3, 3)])
def test_the_time_is_kept_to_and_used(script, seconds, limit):
    script.compile_seconds = 0.7
    plan_of().tune(seconds=seconds)
    assert limit - 2 * 0.7 < script.now <= limit


def two_layers():
    graph = gcv.Graph()
    value = graph.input("x", X.shape, channels_last=True)
    for name, padding in (("first", 1), ("second", 0)):
        value = graph.conv(value, graph.constant(f"w_{name}", W), padding=padding, name=name)
    graph.output("y", value)
    return graph


def test_layers_that_the_time_does_not_reach_are_named(script):
    script.compile_seconds = 5
    with pytest.warns(TuningWarning, match="before 1 of 2 distinct convolutions, from 'second' on"):
        tuned = plan_of(two_layers(), algorithm="implicit_gemm").tune(seconds=1)
    assert [row.measured_seconds is not None for row in winners(tuned)] == [True, False]


def test_an_interruption_keeps_the_layers_that_were_finished(script):
    def factor(variant):
        if len(script.loaded) == 2:
            raise KeyboardInterrupt
        return 1.0

    script.factor = factor
    with pytest.raises(KeyboardInterrupt):
        plan_of(two_layers(), algorithm="implicit_gemm").tune()
    reasons = [row.reason for row in winners(plan_of(two_layers(), algorithm="implicit_gemm"))]
    assert reasons == ["from the tuning store", "the fastest that fits"]


def test_a_fast_candidate_that_errs_or_fails_is_passed_over(script):
    guess, wrong, broken = (row.variant for row in plan_of().explain()[:3])

    def factor(variant):
        if variant.name == broken:
            raise RuntimeError("too many registers\nand a long log")
        return 0.1 if variant.name == wrong else 1.0

    script.factor, script.error = factor, lambda variant, _: 2e-5 * (variant.name == wrong)
    rows = plan_of().tune().explain()
    reasons = {row.variant: row.reason for row in rows}
    assert rows[0].variant == guess
    assert reasons[wrong] == "its error on the tuning data is 2.0e-05, over tolerance=1e-05"
    assert reasons[broken] == "failed to run: too many registers"


def test_a_guess_that_errs_gives_way_whatever_the_budget(script):
    script.error = lambda variant, _: 1e-3 * variant.name.startswith("winograd")
    with pytest.warns(TuningWarning, match=r"takes direct_channels instead of winograd.*1\.0e-03"):
        assert plan_of().tune(trials=1).explain()[0].variant == "direct_channels"


def test_a_device_that_dies_is_an_error_and_nothing_is_stored(script, default_store):
    def factor(variant):
        if len(script.mounted) > 1:
            raise DeviceError("illegal address")
        return 1.0

    script.factor = factor
    with pytest.raises(DeviceError, match=r"tune: conv 'conv1': winograd\w+ failed to run: illegal address"):
        plan_of().tune()
    assert not default_store.exists()


def test_equal_layers_are_timed_once_and_each_is_checked_on_its_own_data(script):
    graph, options = residual_tower(shape=X.shape), {"algorithm": "implicit_gemm"}
    plan = plan_of(graph, **options)
    first, second, *_ = plan._schedule.choices[0].estimate.variant.alternatives()
    script.factor = lambda variant: {first: 0.1, second: 0.2}.get(variant, 1.0)
    tuned = plan.tune({"x": X})
    assert [choice.estimate.variant for choice in tuned._schedule.choices] == [first] * 4
    assert collections.Counter(s.choices[0].estimate.variant for s in script.mounted)[second] <= 2

    values = reference.initial_values(plan._schedule.program, {"x": X})
    for conv, arrays in zip(plan._schedule.program.operations, script.loaded, strict=True):
        np.testing.assert_allclose(arrays["first"], values[conv.first], atol=1e-4)
        np.testing.assert_array_equal(arrays["second"], conv.second.data)
        values[conv.result] = reference.evaluate_operation(conv, values)

    third_weights = script.loaded[2]["second"]
    script.error = lambda variant, arrays: float(variant == first and arrays["second"] is third_weights)
    for again in (plan.tune({"x": X}), plan_of(graph, **options)):
        assert [choice.estimate.variant for choice in again._schedule.choices] == [second] * 4


def test_the_guess_for_each_of_two_equal_layers_is_timed(script, monkeypatch):
    """Here a residual makes Winograd look slow."""

    def biased(task, variant, *rest):
        option = estimates.estimate(task, variant, *rest)
        is_slowed = task.neighbourhood.conv.epilogue_operands and variant.name.startswith("winograd")
        return replace(option, seconds=1.0) if is_slowed else option

    monkeypatch.setattr(ranking, "estimate", biased)
    monkeypatch.setattr(choice, "_cheapest", choice._cheapest.__wrapped__)
    plan = plan_of(residual_tower(1, X.shape), algorithm=["winograd_4x4", "implicit_gemm"])
    plan.tune({"x": X}, trials=1)
    names = ["winograd_4x4_fp32", "implicit_gemm_im2col"]
    assert [variant.name for variant in script.variants] == [row.variant for row in winners(plan)] == names


def test_zeros_are_replaced(script):
    plan_of().tune({"x": np.zeros_like(X)}, trials=1)
    assert script.loaded[0]["first"].std() == pytest.approx(1, rel=0.05)
    np.testing.assert_array_equal(script.loaded[0]["second"], W)


def test_an_empty_batch_has_nothing_to_tune(script):
    assert plan_of(conv_graph(X[:0], W)).tune().run({"x": X[:0]})["y"].shape == (0, 40, 22, 22)
    assert script.mounted == []


@pytest.mark.parametrize("limit", [100_000, 400_000])
def test_every_candidate_keeps_the_workspace_limit(script, limit):
    script.factor = lambda variant: variant.error * 1e6
    tuned = plan_of(workspace_limit=limit).tune()
    assert len(script.variants) > 3
    assert max(schedule.workspace.size for schedule in script.mounted) <= limit
    assert tuned.workspace_bytes <= limit
    assert tuned.explain()[0].reason.startswith("tuned")
    assert plan_of(workspace_limit=limit).buffers == tuned.buffers


def test_the_winners_keep_the_constant_limit_together(script):
    graph, limit = residual_tower(shape=X.shape), 4 * 250_000
    options = {"algorithm": ["winograd_2x2", "winograd_4x4", "winograd_6x6"]}
    script.factor = lambda variant: 1e-6 if "6x6" in variant.name else 1.0
    assert plan_of(graph, **options).tune({"x": X}).constant_bytes > limit
    tuned = plan_of(graph, constant_limit=limit, **options).tune({"x": X})
    assert tuned.constant_bytes <= limit
    assert all(row.reason.startswith("tuned") for row in winners(tuned))


@pytest.mark.parametrize(
    ("budget", "message"),
    [({"seconds": 0}, "above zero"), ({"seconds": math.nan}, "above zero"), ({"seconds": "8"}, "a number"),
     ({"trials": 0}, "at least 1"), ({"trials": 2.5}, "whole number"), ({"trials": True}, "whole number")],
)  # fmt: skip
def test_a_wrong_budget_is_refused(budget, message):
    with pytest.raises(gcv.GraphConvError, match=f"tune: {next(iter(budget))} must be .*{message}"):
        plan_of().tune({"x": X}, **budget)


def test_a_preset_and_wrong_inputs_are_refused():
    with pytest.raises(DeviceError, match="draws and explains only"):
        gcv.plan(GRAPH, device="h100").tune({"x": X})
    with pytest.raises(ValueError, match="input 'x' has shape"):
        plan_of().tune({"x": X[:1]})


def test_the_progress_bar_shows_on_a_terminal_only(script, capsys, monkeypatch):
    plan = plan_of(conv_graph(X, W, name="[red]stem"))
    plan.tune(trials=2)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    plan.tune(trials=2)
    assert "Tuning [red]stem" in capsys.readouterr().err


@dataclass(frozen=True)
class OtherEngine(Variant):
    """A variant again, under another engine."""

    original: Variant
    engine: Engine = None
    name = property(lambda self: self.original.name)
    error = property(lambda self: self.original.error)
    units = property(lambda self: self.original.units)

    def lower(self, buffers, in_flight):
        return self.original.lower(buffers, in_flight)


@pytest.fixture
def twins(monkeypatch):
    """Each variant comes first under scikit-cuda, which would win a tie, and last under a third engine."""

    def offers(problem, device):
        real = [offer for offer in estimates.offers(problem, device) if offer.variant]
        first, last = (
            [replace(offer, variant=OtherEngine(offer.variant, engine)) for offer in real]
            for engine in (Engine.SKCUDA, Engine.OWN)
        )
        return (*first, *real, *last)

    monkeypatch.setattr(choice, "offers", offers)
    with contextlib.ExitStack() as stack:
        for cached in (choice._options, choice._find_variant):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        yield


@pytest.mark.usefixtures("twins")
def test_variants_of_one_name_are_told_apart_and_skcuda_is_never_tried(script):
    options = {"algorithm": "winograd_4x4_fp32"}
    rows = [row for row in plan_of(**options).explain() if row.variant == "winograd_4x4_fp32"]
    assert [(row.engine, row.chosen) for row in rows] == [
        ("blas", True),
        ("graphconv", False),
        ("skcuda", False),
    ]
    assert rows[-1].reason == "only with gemm='skcuda'"

    script.factor = lambda variant: {Engine.SKCUDA: 0.1, Engine.OWN: 0.5}.get(variant.engine, 1.0)
    assert (
        plan_of(**options).tune().explain()[0].engine == plan_of(**options).explain()[0].engine == "graphconv"
    )
    assert Engine.SKCUDA not in {variant.engine for variant in script.variants}
    assert plan_of(gemm="blas", **options).tune().explain()[0].engine == "blas"


@pytest.mark.parametrize("device", ["cpu", "h100"])
@pytest.mark.parametrize("geometry", [{"padding": 1}, {"stride": 2}])
def test_every_candidate_has_an_identity_of_its_own(device, geometry):
    (chosen,) = gcv.plan(conv_graph(X, W, **geometry), device=device, threads=4)._schedule.choices
    offered = [offer.variant for offer in chosen.request.offers if offer.variant]
    variants = [*offered, *(other for variant in offered for other in variant.alternatives())]
    assert len(set(map(VariantId.of, variants))) == len(variants)


def test_gemm_narrows_the_choice_only_where_it_can():
    def explain(gemm, **geometry):
        return gcv.plan(conv_graph(X, W, **geometry), device="h100", gemm=gemm).explain()

    rows = explain("cuBLASLt")
    assert rows[0].engine == "cublaslt"
    assert {row.engine for row in rows if row.reason.startswith("slower")} == {"cublaslt"}
    assert any(row.reason == "left out by gemm=" for row in rows)

    strided, usual = explain("cublaslt", stride=2)[0], explain("auto", stride=2)[0]
    assert strided == replace(usual, reason=f"{usual.reason}; no permitted variant has gemm='cublaslt'")


@pytest.mark.parametrize(
    ("device", "gemm", "message"),
    [("cpu", "cublaslt", "is not an engine of cpu.*use 'auto' or 'blas'"), ("h100", "blas", "not an engine"),
     ("h100", "cublas", "is unknown: use 'auto' or 'cublaslt' or"), ("cpu", 1, "must be 'auto' or 'blas'")],
)  # fmt: skip
def test_an_engine_that_the_device_lacks_is_refused(device, gemm, message):
    with pytest.raises(gcv.GraphConvError, match=f"plan: gemm.*{message}"):
        gcv.plan(GRAPH, device=device, gemm=gemm)
    with pytest.raises(gcv.GraphConvError, match=f"conv: gemm.*{message}"):
        gcv.conv(X, W, device=device, gemm=gemm)


@pytest.mark.parametrize("seed", range(8))
def test_each_convolution_of_a_random_graph_is_given_its_own_sources(seed):
    case = RandomGraph(seed)
    schedule = plan_of(case.g, algorithm="implicit_gemm")._schedule
    choices = {chosen.operation: chosen for chosen in schedule.choices}
    values = reference.initial_values(schedule.program, case.inputs)
    for operation in schedule.program.operations:
        values[operation.result] = reference.evaluate_operation(operation, values)
    found = dict(convolution_sources(schedule, case.inputs, choices.__getitem__))
    assert list(found) == list(choices)
    for conv, sources in found.items():
        for source, expected in zip(sources, reference.sources_of(conv, values), strict=True):
            np.testing.assert_allclose(source, expected, rtol=1e-4, atol=1e-4)
