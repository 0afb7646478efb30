"""The tuning store: what its key holds, and what becomes of a file in any state."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import graphconv as gcv
from graphconv.api import functional
from graphconv.core.devices import PRESETS
from graphconv.core.errors import TuningWarning
from graphconv.planning.selection.tuned import TunedChoice, VariantId
from graphconv.tuning import store
from tests import ROOT
from tests.harness import normal

pytestmark = pytest.mark.filterwarnings("error::graphconv.core.errors.TuningWarning")

FIXTURE = ROOT / "tests" / "fixtures" / "tuning_store_v1.json"
H100 = PRESETS["h100"]
CHOICE = TunedChoice(VariantId("winograd_2x2_fp32", "cublaslt", (("heuristic", 2),)), None, True, 1.5e-4)
UNLIKELY_SETTINGS = {
    "implicit_gemm_fp16_mma": {
        "block_rows": 128,
        "block_columns": 16,
        "warp_rows": 32,
        "warp_columns": 16,
        "stages": 3,
        "splits": 5,
        "stages_per_promotion": 0,
    },
    "implicit_gemm_fp16_wgmma": {"block_columns": 64, "block_rows": 256, "cluster": 2, "line_bytes": 64},
    "winograd_fused_fp16": {"block_columns": 64, "block_width": 2, "cluster": 1, "line_bytes": 64},
}


def layer(batch=8, dtype="float32", channels_last=True, constant=True, name=None, **geometry):
    graph = gcv.Graph()
    x = graph.input("x", (batch, 64, 28, 28), dtype, channels_last=channels_last)
    w = (graph.constant if constant else graph.input)("w", shape=(64, 64, 3, 3), dtype=dtype)
    graph.output("y", graph.conv(x, w, name=name, **{"padding": 1, **geometry}))
    return graph


def winner(graph=None, **options):
    return gcv.plan(graph or layer(), **{"device": "h100", **options}).explain()[0]


def remember(path, choice=CHOICE, **options):
    plan = gcv.plan(layer(), device="h100", tuning_store=False, **options)
    return store.save(path, H100, plan._schedule.choices[0].request.key(plan._options), choice)


def only_warning(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
        action()
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


def test_version_1_still_gives_its_choices(default_store, monkeypatch):
    monkeypatch.setattr(store, "kernel_version", lambda device: "0123456789abcdef")
    default_store.parent.mkdir()
    default_store.write_bytes(FIXTURE.read_bytes())
    row = winner()
    assert (row.variant, row.engine, row.settings) == ("winograd_2x2_fp32", "cublaslt", {"heuristic": 2})
    assert (row.measured_seconds, row.reason) == (1.5e-4, "from the tuning store")
    assert winner(workspace_limit="8MiB").reason == "from the tuning store; sliced for workspace_limit"

    remember(default_store, tolerance=1e-4)
    assert json.loads(default_store.read_text())["entries"][:-1] == json.loads(FIXTURE.read_text())["entries"]


@pytest.mark.parametrize(
    "name", ["implicit_gemm_fp16_mma", "implicit_gemm_fp16_wgmma", "winograd_fused_fp16"]
)
@pytest.mark.parametrize("is_gradient", [False, True])
def test_a_choice_outlasts_the_cost_model_that_ranked_its_settings(default_store, name, is_gradient):
    graph = gcv.Graph()
    x = graph.input("x", (8, 128, 28, 28), "float16")
    w = graph.constant("w", shape=(128, 128, 3, 3), dtype="float16")
    graph.output("y", (graph.conv_transpose if is_gradient else graph.conv)(x, w, padding=1))
    plan = gcv.plan(graph, device="h100", algorithm=name)
    (choice,) = plan._schedule.choices
    offered = choice.estimate.variant
    settings = UNLIKELY_SETTINGS[name]
    assert all(each.settings != settings for each in (offered, *offered.alternatives()))

    def followed(settings):
        variant = VariantId(name, offered.engine.value, tuple(sorted(settings.items())))
        store.save(default_store, H100, choice.request.key(plan._options), replace(CHOICE, variant=variant))
        return winner(graph, algorithm=name).settings

    assert followed(settings) == settings
    assert followed(settings | {"block_columns": 24}) == offered.settings


def test_a_choice_is_for_its_problem_options_and_device(default_store):
    remember(default_store)
    same = [winner(layer(name="other", activation="relu")), winner(tolerance=1e-5, fuse=False)]
    assert all(row.reason == "from the tuning store" for row in same)
    problems = [
        {"batch": 4},
        {"dtype": "float16"},
        {"channels_last": False},
        {"constant": False},
        {"padding": 0},
    ]
    options = [
        {"tolerance": 1e-3}, {"algorithm": "winograd"}, {"gemm": "cublaslt"}, {"workspace_limit": "1GiB"},
        {"constant_limit": "1GiB"}, {"device": "h200"}, {"tuning_store": False},
    ]  # fmt: skip
    others = [*(winner(layer(**change)) for change in problems), *(winner(**change) for change in options)]
    assert {row.reason for row in others} == {"the fastest that fits"}


def test_a_choice_for_other_kernels_is_followed_with_one_warning(default_store, monkeypatch):
    remember(default_store)
    monkeypatch.setattr(store, "kernel_version", lambda device: "later")
    assert winner(layer(batch=4)).reason == "the fastest that fits"  # no warning: it would not have used it
    message = only_warning(winner)
    assert all(part in message for part in (str(default_store), "other kernels", "follows 1", "plan.tune()"))
    remember(default_store, tolerance=1e-4)  # a change to the file brings no second warning
    row = winner()
    assert (row.variant, row.settings) == (CHOICE.variant.name, {"heuristic": 2})
    assert row.reason == "from the tuning store, but timed with other kernels"


@pytest.mark.parametrize("name", ["winograd_9x9_fp32", "winograd_6x6_fp16_m16"], ids=["gone", "inaccurate"])
def test_a_choice_for_other_kernels_that_no_longer_applies_is_named(default_store, monkeypatch, name):
    remember(default_store, replace(CHOICE, variant=CHOICE.variant._replace(name=name)))
    monkeypatch.setattr(store, "kernel_version", lambda device: "later")
    assert "follows 0" in only_warning(winner)
    row = winner()
    assert f"{name}, was timed with other kernels and no longer exists or fits" in row.reason
    assert replace(row, reason="") == replace(winner(tuning_store=False), reason="")


def test_each_version_of_the_kernels_keeps_its_own_choice(default_store, monkeypatch):
    times = {"first": 1.0, "second": 2.0}
    for version, seconds in times.items():
        monkeypatch.setattr(store, "kernel_version", lambda device, version=version: version)
        remember(default_store, replace(CHOICE, seconds=9.0))
        remember(default_store, replace(CHOICE, seconds=seconds))
    assert len(json.loads(default_store.read_text())["entries"]) == 2
    for version, seconds in times.items():
        monkeypatch.setattr(store, "kernel_version", lambda device, version=version: version)
        assert (winner().measured_seconds, winner().reason) == (seconds, "from the tuning store")
    monkeypatch.setattr(store, "kernel_version", lambda device: "third")
    with pytest.warns(TuningWarning, match="other kernels"):
        assert winner().measured_seconds == times["second"]


def test_a_later_algorithm_of_cublaslt_is_for_its_version_alone(default_store, monkeypatch):
    monkeypatch.setattr(store, "_cublas_version", lambda: "13.0")
    remember(default_store)
    assert winner().reason == "from the tuning store"
    monkeypatch.setattr(store, "_cublas_version", lambda: "13.1")
    remember(default_store, tolerance=1e-4)
    assert "timed with cuBLAS 13.0. The plan follows 0" in only_warning(winner)
    assert winner().reason == "the fastest that fits; the tuned choice, winograd_2x2_fp32, is for cuBLAS 13.0"

    remember(default_store, replace(CHOICE, seconds=1.0))
    assert winner().measured_seconds == 1.0
    monkeypatch.setattr(store, "_cublas_version", lambda: "13.0")
    store._choices.cache_clear()  # as in another process
    assert winner().measured_seconds == CHOICE.seconds


def test_a_copy_serves_the_same_model_in_another_slot(default_store, tmp_path):
    remember(default_store)
    (tmp_path / "tuning.json").write_bytes(default_store.read_bytes())
    assert list(store.load(tmp_path / "tuning.json", replace(H100, index=3)).values()) == [CHOICE]
    default_store.unlink()
    assert winner(tuning_store=tmp_path).variant == CHOICE.variant.name


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({"variant": VariantId("winograd_9x9_fp32", "cublaslt", ())}, {}),
        ({"variant": CHOICE.variant._replace(engine="later")}, {}),
        ({"variant": CHOICE.variant._replace(settings=(("heuristic", 99),))}, {}),
        ({"variant": CHOICE.variant._replace(name="winograd_6x6_fp16_m16")}, {}),
        ({"in_flight": -1}, {}),
        ({}, {"algorithm": "implicit_gemm"}),
        ({}, {"workspace_limit": "4MiB"}),
        ({}, {"constant_limit": "200kB"}),
    ],
)
def test_a_choice_that_is_gone_or_does_not_fit_is_ignored(default_store, change, options):
    remember(default_store, replace(CHOICE, **change), **options)
    row, usual = winner(**options), winner(tuning_store=False, **options)
    assert "no longer exists or fits" in row.reason
    assert replace(row, reason="") == replace(usual, reason="")


def test_views_and_saved_profiles_say_where_a_choice_came_from(tmp_path):
    options = {"device": "cpu", "algorithm": "implicit_gemm"}
    assert "chosen by" not in str(gcv.plan(layer(batch=1), **options))
    assert "  tuning\n" in str(gcv.plan(layer(batch=1), **options).tune(trials=1))
    plan = gcv.plan(layer(batch=1), **options)
    assert "blas" not in f"{plan}{plan.explain()}"
    assert "  tuning store\n" in str(plan)
    plan.profile(repeats=1).save(tmp_path / "trace.json")
    profile = gcv.load_profile(tmp_path / "trace.json")
    assert "tuning store for 1 convolution" in str(profile)
    other = gcv.plan(layer(batch=1), device="cpu", algorithm="direct").profile(repeats=1)
    assert f"implicit_gemm_im2col (box={plan.explain()[0].settings['box']} " in str(profile.compare(other))


def test_one_call_functions_follow_a_choice_tuned_since_their_last_call(monkeypatch):
    plans, plan_graph = [], functional.plan_graph
    monkeypatch.setattr(
        functional, "plan_graph", lambda *a, **k: plans.append(plan_graph(*a, **k)) or plans[-1]
    )
    x, w, options = normal((3, 64, 28, 28)), normal((64, 64, 3, 3)), {"algorithm": "implicit_gemm"}
    gcv.conv(x, w, padding=1, **options)
    gcv.plan(layer(3, channels_last=False, constant=False), device="cpu", **options).tune(trials=1)
    gcv.conv(x, w, padding=1, **options)
    gcv.conv(x, w, padding=1, **options, tuning_store=False)
    assert [plan.explain()[0].measured_seconds is not None for plan in plans] == [False, True, False]


def test_planning_creates_nothing(default_store):
    winner()
    gcv.plan(layer(batch=1), device="cpu", algorithm="implicit_gemm", tuning_store=False).tune(trials=1)
    assert not default_store.parent.exists()


DAMAGE = {
    "cut short": lambda text: text[:-40],
    "zeros": lambda text: "\0" * len(text),
    "nested": lambda text: "[" * 100_000,
    "no version": lambda text: text.replace('"version": 1', '"version": "1"'),
    "no entries": lambda text: text.replace('"entries"', '"entires"'),
    "no variant": lambda text: text.replace('"variant"', '"varient"'),
    "a wrong setting": lambda text: text.replace('"heuristic": 2', '"heuristic": [2]'),
    "no time": lambda text: text.replace("0.00015", "NaN"),
    "a time of zero": lambda text: text.replace("0.00015", "0"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_store_gives_one_warning_and_is_set_aside(default_store, damage):
    for number in (1, 2):
        remember(default_store)
        damaged = DAMAGE[damage](default_store.read_text())
        default_store.write_text(damaged)
        aside = Path(f"{default_store}.damaged-{number}")
        assert f"It is now {aside}" in only_warning(winner)
        assert aside.read_text() == damaged
        assert not default_store.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": "graphconv tuning store", "version": 2, "rows": 1}', "format version 2.*upgrade"),
     ('[{"x": [1, 1, 8], "w": [1, 1, 3]}]', "not a tuning store")],
)  # fmt: skip
def test_a_later_store_or_another_file_is_left_as_it_is(tmp_path, content, message):
    path = tmp_path / "store.json"
    path.write_text(content)
    assert "left as it is" in only_warning(lambda: winner(tuning_store=path))
    with pytest.warns(TuningWarning, match=f"nothing is saved.*{message}"):
        assert not remember(path)
    assert path.read_text() == content


@pytest.mark.parametrize("content", [b"Buy milk\n", b"{", b"\x89PNG\xff"])
def test_an_unrelated_file_is_left_alone_with_nothing_beside_it(tmp_path, content):
    (path := tmp_path / "notes.txt").write_bytes(content)
    assert "left as it is: it is not a tuning store" in only_warning(lambda: winner(tuning_store=path))
    with pytest.warns(TuningWarning, match="nothing is saved.*not a tuning store"):
        assert not remember(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], content)


def test_a_cut_store_is_known_anywhere_and_set_aside_unless_it_is_read_only(tmp_path):
    (path := tmp_path / "store.json").write_bytes(FIXTURE.read_bytes()[:-40])
    path.chmod(0o444)
    assert "cannot be moved (it is read-only)" in only_warning(lambda: winner(tuning_store=path))
    path.chmod(0o644)
    path.write_bytes(FIXTURE.read_bytes()[:-41])
    assert "It is now" in only_warning(lambda: winner(tuning_store=path))


def test_a_read_only_store_is_followed_and_not_replaced(tmp_path):
    remember(path := tmp_path / "store.json")
    path.chmod(0o444)
    content = path.read_bytes()
    with pytest.warns(TuningWarning, match="nothing is saved.*read-only"):
        assert not remember(path, tolerance=1e-4)
    assert (path.read_bytes(), winner(tuning_store=path).reason) == (content, "from the tuning store")


def test_a_huge_file_is_not_read(tmp_path):
    path = tmp_path / "weights.bin"
    with path.open("wb") as file:
        file.truncate(1 << 30)
    assert "at most 64.0 MiB" in only_warning(lambda: winner(tuning_store=path))
    assert path.stat().st_size == 1 << 30


def test_a_store_that_cannot_be_written_does_not_cost_the_plan(tmp_path):
    (tmp_path / "file").touch()
    plan = gcv.plan(
        layer(1), device="cpu", algorithm="implicit_gemm", tuning_store=tmp_path / "file" / "store"
    )
    with pytest.warns(TuningWarning, match="nothing is saved"):
        assert plan.tune(trials=1).explain()[0].reason.startswith("tuned")


def test_a_link_to_an_empty_file_stays_a_link_with_its_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    gcv.plan(layer(1), device="cpu", algorithm="implicit_gemm", tuning_store=link).tune(trials=1)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert len(json.loads(target.read_text())["entries"]) == 1


@pytest.mark.parametrize("path", ["", "a\0b", os.devnull, 0, ["a"]])
def test_what_is_not_a_path_is_refused(path):
    with pytest.raises(gcv.GraphConvError, match=r"plan: tuning_store.*False"):
        winner(tuning_store=path)


WRITER = """
import os, signal, sys
from pathlib import Path
from graphconv.core.devices import PRESETS
from graphconv.planning.selection.tuned import TunedChoice, VariantId
from graphconv.tuning import store

path, name = Path(sys.argv[1]), sys.argv[2]
print(flush=True)
sys.stdin.read()
for index in range(15):
    if name == "killed" and index == 5:  # with the lock held, and half of the draft written
        os.fsync = lambda file: (os.ftruncate(file, 100), os.kill(os.getpid(), signal.SIGKILL))
    choice = TunedChoice(VariantId("v", None, ()), None, True, 1)
    assert store.save(path, PRESETS["h100"], f"{name} {index}", choice)
"""


def test_writers_side_by_side_lose_nothing_though_one_is_killed(default_store):
    counts = {"first": 15, "second": 15, "killed": 5}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, default_store, name], **pipes) for name in counts
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    while any(writer.poll() is None for writer in writers):
        store.load(default_store, H100)  # which would warn of a file half written
    assert [writer.returncode for writer in writers] == [0, 0, -9]
    assert store.save(default_store, H100, "last 0", CHOICE)
    expected = {f"{name} {index}" for name, count in (counts | {"last": 1}).items() for index in range(count)}
    assert store.load(default_store, H100).keys() == expected
