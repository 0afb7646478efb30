"""The planner: limits on memory, the verifier, and the choice of variants. No GPU is needed."""

import itertools
import random
import re
from dataclasses import replace
from unittest import mock

import networkx as nx
import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.devices import PRESETS, describe_cpu
from graphconv.core.dtypes import DType
from graphconv.core.errors import DeviceError, LimitError, ScheduleError
from graphconv.core.tensors import TensorSpec
from graphconv.planning.dag import Dag
from graphconv.planning.selection.estimates import offers
from graphconv.planning.verifier import verify
from graphconv.solvers.variant_names import known_patterns
from tests.harness import assert_matches_reference, normal, residual_tower, run_poisoned
from tests.marks import quick
from tests.nodes.hopper.test_launches import in_each_direction, random_problems

TARGETS = {"cpu": {"device": "cpu", "threads": 3}, "h100": {"device": "h100"}}
both_targets = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
# Few variants, so that hundreds of plans are quick to make.
FEW = ["winograd_1x1", "winograd_2x2", "winograd_4x4"]


def random_graph(seed):
    """Branches that join again, filters that are shared, and several outputs. Returns its inputs too."""
    rng = np.random.default_rng(seed)

    def pick(items):
        return items[rng.integers(len(items))]

    graph = gcv.Graph()
    shape = (pick([1, 2]), pick([8, 24]), *map(int, rng.integers(8, 30, 2)))
    values = [graph.input("x", shape, channels_last=pick([True, False]))]
    weights = {}
    for _ in range(rng.integers(3, 8)):
        source = pick(values[-3:])
        if len(values) > 1 and rng.random() < 0.35:
            twin = pick([value for value in values if value.shape == source.shape])
            values.append(graph.relu(graph.add(source, twin)))
            continue
        size = (pick([8, 24]), source.shape[1], *pick([(3, 3), (3, 3), (1, 1)]))
        if size not in weights or rng.random() < 0.5:
            data = normal(size, scale=np.prod(size[1:]) ** -0.5, seed=len(values))
            weights[size] = graph.constant(f"w{len(values)}", data)
        values.append(graph.conv(source, weights[size], padding="same", activation=pick([None, "silu"])))
    for index, value in enumerate([values[1], values[-2], values[-1]]):
        graph.output(f"y{index}", value)
    return graph, {"x": normal(shape)}


def one_conv(shape=(8, 256, 28, 28), dtype="float32", **conv_options):
    graph = gcv.Graph()
    x = graph.input("x", shape, dtype, channels_last=True)
    w = graph.constant("w", shape=(shape[1], shape[1], 3, 3), dtype=dtype)
    graph.output("y", graph.conv(x, w, padding=1, name="stem", **conv_options))
    return graph


def chosen(plan):
    return [row for row in plan.explain() if row.chosen]


def assert_disjoint(blocks):
    """Each block is (start, end, offset, size)."""
    for (start, end, offset, size), (start2, end2, offset2, size2) in itertools.combinations(blocks, 2):
        assert end <= start2 or end2 <= start or offset + size <= offset2 or offset2 + size2 <= offset


def assert_sound(plan):
    """From what a user can see, without the verifier."""
    records = {record.name: record for record in plan.buffers}
    assert len(records) == len(plan.buffers)
    assert_disjoint([(r.start, r.end, r.offset, r.size) for r in records.values()])
    assert plan.workspace_bytes == max((r.offset + r.size for r in records.values()), default=0)
    for record in records.values():
        last = sum((size - 1) * stride for size, stride in zip(record.shape, record.strides, strict=True))
        assert record.offset % 256 == 0
        assert (last + 1) * np.dtype(record.dtype).itemsize <= record.size
    for writer, reader, names in plan.dag.edges(data="buffers"):
        for record in (records[name] for name in names if name in records):
            written, read = (plan.dag.nodes[node]["step"] for node in (writer, reader))
            is_overwritten = plan.dag.nodes[reader]["kind"] == "elementwise" and any(
                (result.start, result.offset, result.size) == (read, record.offset, record.size)
                for result in records.values()
            )
            assert record.start <= written <= read < record.end + is_overwritten


def stated_smallest(graph, option, limit, **options):
    with pytest.raises(LimitError, match=f"smallest that would do is {option}=") as caught:
        gcv.plan(graph, **{option: limit}, **options)
    return int(re.search(rf"{option}=(\d+)", str(caught.value))[1])


def smallest_untiled(graph, **options):
    """The limit under which all the other remedies do their utmost."""
    with mock.patch("graphconv.planning.planner.tile", return_value=None):
        return stated_smallest(graph, "workspace_limit", 0, **options)


@both_targets
@pytest.mark.parametrize("seed", range(8))
def test_buffers_are_aligned_and_never_overlap(target, seed):
    assert_sound(gcv.plan(random_graph(seed)[0], fuse=seed % 2 == 0, **target))


@both_targets
def test_the_workspace_does_not_grow_with_depth(target):
    shallow, deep = (gcv.plan(residual_tower(blocks, data=False), **target) for blocks in (3, 30))
    assert 0 < deep.workspace_bytes == shallow.workspace_bytes
    assert deep.constant_bytes == 10 * shallow.constant_bytes


def test_the_dag_is_frozen_and_holds_the_stages():
    dag = gcv.plan(one_conv(), device="h100", algorithm="winograd_4x4_fp32").dag
    assert {(a, b): names for a, b, names in dag.edges(data="buffers")} == {
        ("stem.filter_transform", "stem.gemm"): ("stem.U",),
        ("stem.input_transform", "stem.gemm"): ("stem.V",),
        ("stem.gemm", "stem.output_transform"): ("stem.M",),
    }
    assert dag.nodes["stem.gemm"]["flops"] == 2 * 36 * (8 * 7 * 7) * 256 * 256
    with pytest.raises(nx.NetworkXError, match="Frozen"):
        dag.add_node("another")


@both_targets
def test_constant_filters_are_transformed_once_and_their_source_is_not_kept(target):
    plan = gcv.plan(one_conv(), algorithm="winograd_4x4_fp32", **target)
    assert plan.dag.nodes["stem.filter_transform"]["step"] is None
    assert plan.constant_bytes == pytest.approx(36 * 256 * 256 * 4, abs=36 * 64)  # the CPU pads each matrix
    assert "stem.U" not in [record.name for record in plan.buffers]


@both_targets
@pytest.mark.parametrize("seed", quick(2, range(6)))
def test_workspace_limit(target, seed):
    graph, options = random_graph(seed)[0], {"algorithm": FEW, **target}
    free = gcv.plan(graph, **options)
    smallest = stated_smallest(graph, "workspace_limit", 0, **options)
    assert smallest < free.workspace_bytes
    assert stated_smallest(graph, "workspace_limit", smallest - 1, **options) == smallest
    for limit in (smallest, (smallest + free.workspace_bytes) // 2, free.workspace_bytes - 1):
        plan = gcv.plan(graph, workspace_limit=limit, **options)
        assert plan.workspace_bytes <= limit
        assert_sound(plan)
    ample = gcv.plan(graph, workspace_limit=free.workspace_bytes, **options)
    assert list(ample.buffers) == list(free.buffers)


@both_targets
@pytest.mark.parametrize("tolerance", [1e-5, 1e-2])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled
def test_constant_limit(target, seed, tolerance):
    graph, options = random_graph(seed)[0], {"algorithm": FEW, "tolerance": tolerance, **target}
    free = gcv.plan(graph, **options).constant_bytes
    smallest = stated_smallest(graph, "constant_limit", 0, **options)
    assert smallest <= free
    assert stated_smallest(graph, "constant_limit", smallest - 1, **options) == smallest
    for limit in (smallest, (smallest + free) // 2):
        assert gcv.plan(graph, constant_limit=limit, **options).constant_bytes <= limit


@pytest.mark.parametrize("seed", quick(1, range(4)))
def test_plans_at_both_smallest_limits_compute_the_same(device, seed):
    graph, inputs = random_graph(seed)
    options = {"device": device, "algorithm": FEW, "threads": 2}
    for option in ("constant_limit", "workspace_limit"):
        options[option] = stated_smallest(graph, option, 0, **options)
    plan = gcv.plan(graph, **options)
    assert plan.workspace_bytes <= options["workspace_limit"]
    assert plan.constant_bytes <= options["constant_limit"]
    assert_matches_reference(graph, run_poisoned(plan, inputs, device), inputs, 1e-5)


def test_a_limit_is_met_by_slices_that_use_most_of_it():
    plan = gcv.plan(one_conv((1, 64, 512, 512)), device="h100", algorithm="winograd", workspace_limit="32MiB")
    assert 24 << 20 < plan.workspace_bytes <= 32 << 20
    assert "sliced for workspace_limit" in chosen(plan)[0].reason


def test_under_the_smallest_constant_limit_filters_are_transformed_on_each_run():
    source_bytes = 9 * 256 * 256 * 4
    plan = gcv.plan(one_conv(), device="h100", algorithm="winograd_4x4", constant_limit=source_bytes)
    assert plan.constant_bytes == source_bytes
    assert plan.dag.nodes["stem.filter_transform"]["step"] is not None
    assert "on each run for constant_limit" in chosen(plan)[0].reason


@both_targets
@pytest.mark.parametrize("workspace_limit", [None, 0])
def test_tied_weights_need_be_kept_only_once(target, workspace_limit):
    """In fp16 each U is half the size of the weights, but three of them are more."""
    graph = gcv.Graph()
    x, w = graph.input("x", (1, 64, 8, 8)), graph.constant("w", shape=(64, 64, 1, 1))
    for name in "abc":
        graph.output(name, graph.conv(x, w))
    options = {"algorithm": "winograd_1x1_fp16", "tolerance": 1e-2, "fuse": False, **target}
    assert stated_smallest(graph, "constant_limit", 0, **options) == 64 * 64 * 4
    options["constant_limit"] = 64 * 64 * 4
    if workspace_limit == 0:
        workspace_limit = stated_smallest(graph, "workspace_limit", 0, **options)
    assert gcv.plan(graph, workspace_limit=workspace_limit, **options).constant_bytes == 64 * 64 * 4


def moved(schedule, arena_name, name, offset):
    arena = getattr(schedule, arena_name)
    if isinstance(offset, str):
        offset = next(record.offset for record in arena.records.values() if record.name == offset)
    records = {b: replace(r, offset=offset) if r.name == name else r for b, r in arena.records.items()}
    return replace(schedule, **{arena_name: replace(arena, records=records, size=2 * arena.size)})


def without(arena, name):
    return replace(arena, records={b: r for b, r in arena.records.items() if r.name != name})


def with_dag(schedule, change):
    dag = nx.DiGraph(schedule.dag.graph)
    change(dag)
    return replace(schedule, dag=Dag(dict(dag.nodes), dict.fromkeys(dag.edges, ())))


def first_step(schedule, **changes):
    return replace(schedule, steps=(replace(schedule.steps[0], **changes), *schedule.steps[1:]))


def in_one_loop(schedule, workers=1):
    """The first convolution's three stages as one step."""
    nodes = tuple(step.nodes[0] for step in schedule.steps[:3])
    return replace(
        schedule, steps=(replace(schedule.steps[0], nodes=nodes, workers=workers), *schedule.steps[3:])
    )


CORRUPTIONS = {
    "misaligned": (lambda s: moved(s, "workspace", "conv1.V", 128), "misaligned or outside"),
    "negative": (lambda s: moved(s, "workspace", "conv1.V", -256), "misaligned or outside"),
    "past the end": (lambda s: moved(s, "workspace", "conv1.V", 1 << 40), "misaligned or outside"),
    "over an operand": (lambda s: moved(s, "workspace", "conv1.M", "conv1.V"), "conv1.gemm needs conv1.V"),
    "over a residual": (
        lambda s: moved(s, "workspace", "conv3", "relu1"),
        "conv4.output_transform needs relu1",
    ),
    "constants overlap": (lambda s: moved(s, "persistent", "conv2.U", "conv1.U"), "needs conv1.U"),
    "weights overlap": (lambda s: moved(s, "setup_scratch", "w1", "w0"), "needs w0"),
    "no place": (
        lambda s: replace(s, workspace=without(s.workspace, "conv1.M")),
        "conv1.M .* no single place",
    ),
    "no setup": (lambda s: replace(s, setup=()), "needs conv1.U"),
    "setup on each run": (lambda s: replace(s, setup=(), steps=s.setup + s.steps), "needs w0"),
    "reversed": (lambda s: replace(s, steps=s.steps[::-1]), "not yet written"),
    "output unwritten": (lambda s: replace(s, steps=s.steps[:-1]), "the caller needs"),
    "extents differ": (
        lambda s: first_step(s, nodes=s.steps[0].nodes + s.setup[0].nodes),
        "differ in extent",
    ),
    "threads share": (lambda s: in_one_loop(s, workers=2), "2 threads share 1 copies"),
    "reused inside a loop": (
        lambda s: moved(in_one_loop(s), "workspace", "conv1", "conv1.V"),
        "needs conv1.V",
    ),
    "no slices": (lambda s: first_step(s, slice_length=-1), "does no work"),
    "no workers": (lambda s: first_step(s, workers=0), "does no work"),
    "node missing": (lambda s: with_dag(s, lambda d: d.remove_node("conv1.gemm")), "different nodes"),
    "edge backwards": (
        lambda s: with_dag(s, lambda d: d.add_edge("conv2.gemm", "conv1.gemm")),
        "runs before",
    ),
    "edge missing": (
        lambda s: with_dag(s, lambda d: d.remove_edge("conv1.gemm", "conv1.output_transform")),
        "no edge for conv1.M",
    ),
}


@pytest.mark.parametrize(("corrupt", "message"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_the_verifier_rejects(corrupt, message):
    schedule = gcv.plan(residual_tower(data=False), device="h100", algorithm="winograd_2x2_fp32")._schedule
    with pytest.raises(ScheduleError, match=message):
        verify(corrupt(schedule))


@pytest.mark.parametrize(
    ("algorithm", "allowed"),
    [
        ("auto", ".*"),
        ("winograd", "winograd_.*"),
        (" Winograd_4x4", "winograd_4x4_.*"),
        ("winograd_4x4_fp16", "winograd_4x4_fp16_.*"),
        (["winograd_2x2_split", "winograd_3x3"], "winograd_(2x2_split|3x3_.*)"),
        ("-winograd_4x4", "(?!winograd_4x4_).*"),
        (("winograd_2x2", "-winograd_2x2_fp16"), "winograd_2x2_(?!fp16).*"),
    ],
    ids=str,
)
def test_algorithm_patterns(algorithm, allowed):
    plan = gcv.plan(one_conv(), device="h100", algorithm=algorithm, tolerance=1)
    assert re.fullmatch(allowed, chosen(plan)[0].variant)
    for row in plan.explain():
        if row.error is not None:
            assert ("left out" not in row.reason) == bool(re.fullmatch(allowed, row.variant))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"algorithm": "winogard"}, ValueError, "'winogard' is unknown.*winograd"),
        ({"algorithm": ["winograd", "-winogard"]}, ValueError, "'-winogard' is unknown"),
        ({"algorithm": "-winograd_4x4_fp61"}, ValueError, "unknown: did you mean '-winograd_4x4_fp16'"),
        ({"algorithm": ["direct", "implicit_gem"]}, ValueError, "did you mean 'implicit_gemm'"),
        ({"algorithm": "-winograd_44"}, ValueError, "did you mean '-winograd_4x4'"),
        ({"algorithm": "-direct_wgmma"}, ValueError, "'-direct_wgmma' is unknown"),
        ({"algorithm": "-auto"}, ValueError, "'-auto' is unknown: use 'auto'"),
        ({"algorithm": "implicit_gemm_im2col"}, ValueError, "selects none.*such as implicit_gemm_"),
        ({"algorithm": "winograd_4"}, ValueError, "conv 'stem'.*selects none"),
        ({"algorithm": ["winograd", "-winograd"]}, ValueError, "selects none"),
        ({"algorithm": []}, ValueError, "empty list"),
        ({"algorithm": None}, TypeError, "algorithm must be a name"),
        ({"tolerance": -1e-3}, ValueError, "above zero"),
        ({"tolerance": np.nan}, ValueError, "above zero, not nan"),
        ({"tolerance": np.inf}, ValueError, "finite and above zero, not inf"),
        ({"tolerance": "1e-3"}, TypeError, "tolerance must be a number"),
        ({"workspace_limit": "lots"}, ValueError, "workspace_limit='lots' is not a size"),
        ({"constant_limit": -1}, ValueError, "constant_limit must be at least 0"),
        ({"fuse": "no"}, TypeError, "fuse must be True or False"),
        ({"threads": 0}, ValueError, "threads must be at least 1"),
        ({"device": "gpu"}, ValueError, "'gpu' is unknown.*h100"),
        ({"device": "cuda:-1"}, ValueError, "'cuda:-1' is unknown"),
        ({"device": 0}, TypeError, "device must be text"),
    ],
    ids=str,
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        gcv.plan(one_conv(), **{"device": "h100", **options})
    assert isinstance(caught.value, gcv.GraphConvError)


def test_a_convolutions_own_options_override_the_plans():
    graph = one_conv(algorithm="winograd_6x6_fp16_m16", tolerance=0.02)
    (row,) = chosen(gcv.plan(graph, device="h100", algorithm="winograd_2x2", tolerance=1e-5))
    assert row.variant == "winograd_6x6_fp16_m16"


@both_targets
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-3), ("bfloat16", 4e-3)])
def test_explain_shows_that_the_fastest_within_the_default_tolerance_won(target, dtype, tolerance):
    plan = gcv.plan(one_conv(dtype=dtype), **target)
    rows = [row for row in plan.explain() if row.error is not None]
    winner, *_ = rows
    assert chosen(plan) == [winner]
    assert len({(row.variant, row.engine) for row in rows}) == len(rows) >= 25 * 4
    rows = [row for row in rows if row.engine != "skcuda"]
    assert winner.seconds == min(row.seconds for row in rows if 1.15 * row.error <= tolerance) > 0
    assert winner.constant_bytes == plan.constant_bytes
    assert winner.workspace_bytes >= plan.workspace_bytes
    for row in rows[1:]:
        assert row.reason.startswith("slower" if 1.15 * row.error <= tolerance else "needs tolerance=")


def test_the_tolerance_that_explain_asks_for_is_enough_and_not_much_more():
    rows = [row for row in gcv.plan(one_conv(), device="h100").explain() if "needs tolerance" in row.reason]
    assert len(rows) >= 50
    for row in rows:
        tolerance = float(row.reason.partition("=")[2])
        assert 1.15 * row.error <= tolerance <= 1.27 * row.error


def test_following_the_advice_on_a_tolerance_that_cannot_be_kept():
    with pytest.raises(ValueError, match=r"conv 'stem'.*keeps tolerance=1e-05") as caught:
        gcv.plan(one_conv(), device="h100", algorithm="winograd_6x6_fp16")
    tolerance, algorithm = re.search(r"Use tolerance=(\S+), or algorithm='(\w+)'", str(caught.value)).groups()
    looser = gcv.plan(one_conv(), device="h100", algorithm="winograd_6x6_fp16", tolerance=float(tolerance))
    assert chosen(looser)[0].variant.startswith("winograd_6x6_fp16")
    assert chosen(gcv.plan(one_conv(), device="h100", algorithm=algorithm))[0].variant == algorithm


def test_no_variant_beats_the_rounding_of_its_result():
    with pytest.raises(ValueError, match=r"predicted error of 0\.0017\. Use tolerance=[\d.e-]+$"):
        gcv.plan(one_conv(dtype="bfloat16"), device="h100", tolerance=1e-3)


@pytest.mark.parametrize("preset", [*(preset for preset in PRESETS if preset != "t4"), "RTX 4090"])
@pytest.mark.sampled
def test_every_preset_plans_and_refuses_to_run(preset):
    plan = gcv.plan(residual_tower(), device=preset)
    assert len(chosen(plan)) == 4
    assert preset.upper().replace(" ", "") in repr(plan).replace(" ", "")
    for action in (plan.run, plan.check, plan.profile):
        with pytest.raises(DeviceError, match=r'\(preset\).*plan with device="cuda"'):
            action({"x": normal((2, 16, 12, 12))})


def test_a_tensor_past_the_kernels_limits_is_a_memory_error():
    graph = gcv.Graph()
    x, w = graph.input("x", (2, 4, 8, 8)), graph.constant("w", shape=(4, 4, 3, 3))
    graph.output("y", graph.conv(x, w, padding=2_000_000))
    with pytest.raises(MemoryError, match=r"TiB is too large: .* use a smaller batch"):
        gcv.plan(graph, device="h100")


@pytest.mark.parametrize(
    "absent", ["winograd_4", "winograd_1x4x4_split_folded", "winograd_fused_merged", "direct_fp32_sliding"]
)
@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_a_variant_that_this_layer_lacks_may_be_excluded_or_listed(target, absent):
    def variant(algorithm):
        return chosen(gcv.plan(one_conv(), device=target, algorithm=algorithm))[0].variant

    assert variant(f"-{absent}") == variant("auto")
    assert variant([absent, "implicit_gemm"]) == variant("implicit_gemm")


def test_every_name_that_is_offered_is_known():
    rng, names, targets = random.Random(0), set(), (PRESETS["h100"], describe_cpu(2))
    for _ in range(12):
        for problem, target in itertools.product(random_problems(rng), targets):
            names |= {offer.name for offer in offers(problem, target)}
    for dtype, groups in itertools.product((DType.INT8, DType.FLOAT16), (1, 8, 64)):
        shapes = (8, 64, 30, 30), (64, 64 // groups, 3, 5)
        for last in (True, False):
            x, w = (TensorSpec.activations(shape, dtype, channels_last=last) for shape in shapes)
            for problem, target in itertools.product(in_each_direction(x, w, groups=groups), targets):
                names |= {offer.name for offer in offers(problem, target)}
    endings = {name.rpartition("_")[2] for name in names}
    assert endings >= {"folded", "pieces", "sliding", "repacked", "wgmma", "rows"}
    assert names <= known_patterns()


def test_a_refusal_names_the_solver_that_was_asked_for_alone():
    graph = gcv.Graph()
    graph.output("y", graph.conv(graph.input("x", (1, 32, 9, 9)), graph.input("w", (32, 32, 3, 3)), stride=2))
    with pytest.raises(ValueError, match=r"apply: winograd_fused needs stride 1, not \(2, 2\)\. Use"):
        gcv.plan(graph, device="h100", algorithm="winograd_fused")
