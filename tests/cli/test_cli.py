import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import graphconv as gcv
from graphconv import cli
from graphconv.cli import info
from graphconv.core.devices import PRESETS
from graphconv.core.errors import DeviceError
from graphconv.reports import load_profile
from graphconv.runtime import cuda, discovery
from graphconv.runtime.cuda import inquiry

SHAPES = {"x": [2, 16, 12, 12], "w": [16, 16, 3, 3]}
CONV = "--x 2,16,12,12 --w 16,16,3,3"
ON_THE_CPU = "--device cpu --algorithm winograd_4x4_fp32 --channels-last --repeats 2"


def write_records(*records):
    Path("layers.json").write_text(json.dumps([SHAPES | record for record in records]))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records({"name": "stem"}, {"name": "a", "set": "body"}, {"name": "b", "set": "body"})
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(line, code=0):
        returned = cli.main(shlex.split(line))
        captured = capsys.readouterr()
        assert returned == code, captured.err
        return captured

    return run


@pytest.fixture
def data(run):
    return lambda line, code=0: json.loads(run(f"{line} --json", code).out)


def output_of(plan):
    return next(tensor for tensor in plan["tensors"] if tensor["region"] == "output")


def test_plan_prints_what_the_library_plans(run):
    graph = gcv.Graph()
    x = graph.input("x", SHAPES["x"], "bfloat16", channels_last=True)
    graph.output("y", graph.conv(x, graph.constant("w", shape=SHAPES["w"], dtype="bfloat16"), padding=1))
    printed = run(f"plan {CONV} --padding 1 --dtype bfloat16 --channels-last --device h100").out
    assert str(gcv.plan(graph, device="h100")) in printed


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        (f"{CONV} --padding same", [2, 16, 12, 12]),
        (f"{CONV} --padding '(1, 2)'", [2, 16, 12, 14]),
        (f"{CONV} --padding 0:1,2:3", [2, 16, 11, 15]),
        (f"{CONV} --dilation 2,1", [2, 16, 8, 10]),
        ("--x 2x16x12 --w '(8, 4, 3)' --groups 4", [2, 8, 10]),
    ],
)
def test_flags_give_the_geometry(data, flags, shape):
    (entry,) = data(f"plan {flags}")
    assert output_of(entry["plan"])["shape"] == shape


def test_options_reach_the_planner(data):
    def plan(flags):
        return data(f"plan --x 8,64,56,56 --w 64,64,3,3 {flags}")[0]["plan"]

    choice = plan("--algorithm=-winograd_4x4_fp16_m16,winograd_4x4_fp16 --tolerance 2e-3")["operations"][0][
        "choice"
    ]
    assert (choice["variant"], choice["tolerance"]) == ("winograd_4x4_fp16_m32", 2e-3)
    winograd = "--device h100 --algorithm winograd,-winograd_rows"
    free = plan(winograd)
    assert plan(f"{winograd} --workspace-limit 1MiB")["workspace_bytes"] <= 2**20 < free["workspace_bytes"]
    assert plan(f"{winograd} --constant-limit 300kB")["constant_bytes"] <= 300_000 < free["constant_bytes"]
    assert plan("--device cpu --threads 7")["device"]["processors"] == 7


def test_explain_lists_every_candidate(run, data):
    candidates = data(f"plan {CONV} --explain")[0]["candidates"]
    assert [candidate["chosen"] for candidate in candidates[:2]] == [True, False]
    printed = run(f"plan {CONV} --explain").out
    assert all(candidate["variant"] in printed for candidate in candidates)


@pytest.mark.parametrize(
    ("flags", "names"),
    [("", ["stem", "a", "b"]), ("--set body", ["a", "b"]), ("--name b --name stem", ["stem", "b"]),
     ("--set body --name stem", ["stem", "a", "b"])],
)  # fmt: skip
def test_records_are_selected_by_name_or_set(data, flags, names):
    assert [entry["name"] for entry in data(f"plan layers.json {flags}")] == names


def test_the_dtype_flag_overrides_the_record(data):
    write_records({"dtype": "float16"})
    assert output_of(data("plan layers.json")[0]["plan"])["dtype"] == "float16"
    assert output_of(data("plan layers.json --dtype bfloat16")[0]["plan"])["dtype"] == "bfloat16"


def test_a_record_that_fails_is_reported_and_the_rest_go_on(run, data):
    write_records({"name": "first"}, {"name": "tight", "dtype": "bfloat16"}, {"name": "last"})
    out, err = run("plan layers.json --tolerance 1e-4", code=1)
    assert [line.split()[0] for line in out.partition("== Summary\n")[2].splitlines()[2:]] == [
        "first",
        "last",
    ]
    cause, count = err.splitlines()
    assert cause.startswith("graphconv: error: layers.json: record 'tight': ")
    assert count == "graphconv: error: 1 of 3 records failed"
    first, tight, last = data("plan layers.json --tolerance 1e-4", code=1)
    assert first["plan"] == last["plan"] | {"model": "first"}
    assert cause.endswith(tight["error"])


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("", 2, "required: COMMAND"),
        ("plan", 2, "give a problem file, a model, or both --x and --w (see `graphconv plan --help`)"),
        ("plan --x 2,16,a --w 1", 2, "'2,16,a' must be whole numbers"),
        ("plan --x 2,8,12,12 --w 16,16,3,3", 2, "has 8 channels"),
        (f"plan {CONV} --padding 1:", 2, "'1:' must be a number"),
        (f"plan {CONV} --name stem", 2, "no file is given"),
        ("plan layers.json --padding 0", 2, "--padding does not go with a file"),
        ("plan layers.json --dev=cpu", 2, "unrecognized arguments: --dev"),
        ("plan layers.json --tolerance inf", 2, "--tolerance must be finite"),
        ("plan layers.json --device tpu", 2, "device 'tpu' is unknown"),
        ("plan layers.json --workspace-limit lots", 2, "'lots' is not a size"),
        ("plan layers.json --device cuda:99", 1, 'device="cpu"'),
        ("plan layers.json --set bdy", 1, "did you mean 'body'?"),
        ("plan absent.json", 1, "absent.json: cannot be read"),
        (f"plan {CONV} --workspace-limit 1", 1, "The smallest that would do"),
        ("profile layers.json --device h100", 2, "cannot run"),
        ("profile layers.json --repeats 0", 2, "--repeats must be at least 1"),
        ("profile layers.json --save trace.json", 2, "{name}"),
        ("profile layers.json --name a --save layers.json", 2, "would overwrite the file being read"),
        (f"profile {CONV} --save trace.txt", 2, "must end in one of .json, .csv, .html"),
        (f"profile {CONV} --save absent/trace.json", 2, "the folder absent does not exist"),
        ("show layers.json", 1, "layers.json"),
        ("show a.json b.json --save both.json", 2, "must end in one of .html, .csv"),
        ("show a.json --labels old new", 2, "one file is given"),
        (f"plan {CONV} --save plan.json", 2, "must end in .html"),
        ("plan layers.json --save plan.html", 2, '"{name}.html"'),
    ],
)
def test_an_error_is_one_line_and_comes_before_any_output(run, line, code, cause):
    out, err = run(line, code)
    (message,) = err.splitlines()
    assert message.startswith("graphconv: error: ")
    assert cause in message
    assert out == ""


def test_a_name_cannot_send_control_codes_to_the_terminal(run):
    write_records({"name": "\x1b[2Jfine"}, {"name": "\x1b[2J\nbad", "dtype": "bfloat16"})
    out, err = run("plan layers.json --tolerance 1e-4", code=1)
    assert r"\x1b[2Jfine" in out
    assert "\x1b" not in out + err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_show_prints_what_profile_printed(run, device):
    printed = run(f"profile {CONV} {ON_THE_CPU} --device {device} --save trace.json").out
    shown = run("show trace.json").out
    assert shown.startswith(f"Profile on {device}")
    assert shown in printed


def test_show_converts_and_compares(run, data):
    entries = data(f"profile layers.json --set body {ON_THE_CPU} --save {{name}}.json")
    assert entries[0]["profile"]["repeats"] == 2
    assert [entry["profile"] for entry in data("show a.json b.json")] == [
        entry["profile"] for entry in entries
    ]
    first, second = load_profile("a.json"), load_profile("b.json")
    assert run("show a.json b.json").out == f"A: a.json\nB: b.json\n\n{first.compare(second)}\n"
    for path in (Path("a.csv"), Path("a.html")):
        run(f"show a.json --save {path}")
        assert all(node.name in path.read_text("utf-8") for node in first.nodes)
    compared = data("show a.json b.json --labels old new --save change.html")[1]["comparison"]
    assert compared["differences"] == [{"kind": "setup", "name": "model", "first": "a", "second": "b"}]
    assert "variant in old" in Path("change.html").read_text("utf-8")
    assert "must be two texts that differ" in run("show a.json b.json --labels old old", code=2).err


def test_plans_for_an_absent_gpu_are_saved_as_reports(run):
    run("plan layers.json --set body --device h100 --no-fuse --save {name}.html")
    report = Path("b.html").read_text("utf-8")
    assert "<title>Plan of b for NVIDIA H100 (preset)</title>" in report
    assert "fuse=False" in report


def test_a_name_cannot_lead_a_saved_file_elsewhere(run, folder):
    write_records({"name": "../up"}, {"name": "layer/1"})
    run(f"profile layers.json {ON_THE_CPU} --save {{name}}.csv")
    assert {path.name for path in folder.glob("*.csv")} == {"_._up.csv", "layer_1.csv"}
    write_records({"name": "layer 1"}, {"name": "layer/1"})
    assert "would both be saved as layer_1.csv" in run("profile layers.json --save {name}.csv", code=2).err


def test_running_out_of_memory_fails_one_record(run, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError("Unable to allocate 4 TiB")

    monkeypatch.setattr(gcv.Plan, "profile", exhausted)
    assert "record 'b': out of memory (Unable to allocate 4 TiB)" in run("profile layers.json", code=1).err


def test_ctrl_c_ends_quietly(run, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(gcv.Plan, "profile", interrupted)
    assert run("profile layers.json", code=130).err == ""


def run_module(*arguments, **settings):
    command = [sys.executable, "-m", "graphconv", *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=60, **settings)


@pytest.mark.parametrize("arguments", [["plan", "layers.json", "--device", "h100"], ["info"]])
def test_a_closed_pipe_ends_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_module(*arguments, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


def test_an_ascii_terminal_gets_escapes():
    write_records({"name": "größe"})
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = run_module("plan", "layers.json", "--device", "h100", stdout=subprocess.PIPE, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert r"gr\xf6\xdfe" in result.stdout


def test_info_without_cuda_says_how_to_install_it(run, data, monkeypatch):
    monkeypatch.setattr(discovery, "missing_cuda_modules", lambda: ["nvtx"])
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(inquiry, "driver_version", lambda: (12, 8))
    monkeypatch.setattr(info, "find_gpu", discovery.find_gpu.__wrapped__)
    assert 'pip install ".[cuda12]"' in run("info").out
    findings = data("info")
    assert (findings["default_device"], list(findings["devices"])) == ("cpu", ["cpu"])
    assert findings["libraries"]["numpy"] == sys.modules["numpy"].__version__


def test_info_lists_usable_gpus_and_says_why_another_is_not(run, monkeypatch):
    def find_gpu(index):
        if index:
            raise DeviceError("cuda:1 is too old")
        return replace(PRESETS["h100"], index=0)

    driver = SimpleNamespace(device_count=lambda: 2, versions=lambda: {"driver": "13.0"})
    monkeypatch.setattr(cuda, "driver", driver, raising=False)
    monkeypatch.setattr(info, "find_gpu", find_gpu)
    monkeypatch.setattr(info, "check_stack", lambda gpus: {})
    printed = " ".join(run("info").out.split())
    for expected in ("cuda:0 (NVIDIA H100), the default", "driver 13.0", "Advice cuda:1 is too old"):
        assert expected in printed


def test_info_tries_every_part_though_an_earlier_one_fails(data, monkeypatch, folder):
    (folder / "broken.py").write_text("raise OSError('libcuda.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(discovery, "CUDA_PACKAGES", {"absent.part": "absent-one", "broken": "b", "json": "j"})
    monkeypatch.setattr(discovery, "expects_a_gpu", lambda: True)
    monkeypatch.setattr(inquiry, "driver_version", lambda: (12, 0))
    monkeypatch.setattr(info, "find_gpu", discovery.find_gpu.__wrapped__)
    checks = data("info")["checks"]
    assert checks["NVRTC"].startswith("the NVIDIA driver supports CUDA 12.0, and with NVRTC 1")
    assert checks["absent-one"] == "missing: pip install absent-one"
    assert "installed, and does not load: libcuda.so.1" in checks["b"]
    assert checks["j"] == checks["llvmlite"] == checks["NVIDIA driver"] == "ok"


@pytest.mark.gpu
def test_info_finds_the_gpu(data):
    findings = data("info")
    assert findings["default_device"] == "cuda:0"
    assert findings["cuda"]
    assert "a run on cuda:0" in findings["checks"]
    assert set(findings["checks"].values()) == {"ok"}


def test_tune_stores_what_plan_then_uses(run, data, default_store):
    flags = "layers.json --device cpu --algorithm implicit_gemm"
    (entry,) = data(f"tune {flags} --name a --trials 3 --tuning-store tuned.json")
    assert [row["measured_seconds"] > 0 for row in entry["candidates"]] == [True] * 3
    tuned = entry["plan"]["operations"][0]["choice"]
    stored = data(f"plan {flags} --name a --tuning-store tuned.json")[0]["plan"]["operations"][0]["choice"]
    assert stored == tuned | {"source": "tuning store"}

    assert "untuned" in run(f"tune {flags} --trials 1 --no-tuning-store").out
    assert not default_store.exists()
    assert f"Saved in {default_store}" in run(f"tune {flags} --name a --seconds 0.1").out
    assert "tuning store" in run(f"plan {flags}").out
    assert "tuning store" not in run(f"plan {flags} --no-tuning-store").out


def test_tune_fails_where_it_cannot_save(run):
    before = Path("layers.json").read_text()
    lines = run(
        f"tune {CONV} --device cpu --algorithm implicit_gemm --trials 1 --tuning-store layers.json", 1
    ).err
    assert [line.split(": ")[1] for line in lines.splitlines()] == ["warning", "warning", "error"]
    assert Path("layers.json").read_text() == before


@pytest.mark.parametrize(
    "line",
    [f"tune {CONV} --seconds nan", f"tune {CONV} --trials 0", f"tune {CONV} --device h100",
     f"plan {CONV} --device cpu --gemm cublaslt", "verify layers.json --device cpu --gemm skcuda",
     f"plan {CONV} --tuning-store a --no-tuning-store"],
)  # fmt: skip
def test_wrong_flags_for_tuning_and_engines_are_usage_errors(run, line):
    assert len(run(line, 2).err.splitlines()) == 1
