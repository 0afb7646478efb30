"""The commands, on an ONNX model."""

import json
from pathlib import Path

import onnx
import onnx.parser
import pytest

import graphconv as gcv
from tests.cli.test_cli import folder, run  # noqa: F401
from tests.harness import normal

SHAPE = "--input-shape x=2,8,6,6"


def write_model(name, nodes):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> m (float[n, 8, 6, 6] x) => (float[] y) {{ {nodes} }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal((8, 8, 3, 3), scale=0.1), "w"))
    onnx.save(model, name)


@pytest.fixture
def command(run):  # noqa: F811
    write_model(
        "net.onnx",
        """[first] a = Conv <pads = [1, 1, 1, 1]> (x, w) b = Relu (a)
        [again] c = Conv <pads = [1, 1, 1, 1]> (b, w) [up] y = ConvTranspose <strides = [2, 2]> (c, w)""",
    )
    return run


def test_plan_takes_the_model_whole(command):
    (entry,) = json.loads(command(f"plan net.onnx {SHAPE} --device h100 --dtype float16 --json").out)
    graph = gcv.from_onnx("net.onnx", input_shapes={"x": (2, 8, 6, 6)}, dtype="float16")
    assert entry["name"] == "net"
    assert entry["plan"]["workspace_bytes"] == gcv.plan(graph, device="h100").workspace_bytes > 0
    # This kernel needs a copy of a channels-first input.
    line = f"plan net.onnx {SHAPE} --device h100 --dtype float16 --algorithm implicit_gemm_fp16_wgmma"
    first, last = (command(f"{line} {flag}").out for flag in ("", "--channels-last"))
    assert first.startswith("== net\n")
    assert first != last


def test_profile_saves_under_the_models_name(command):
    command(f"profile net.onnx {SHAPE} --device cpu --repeats 1 --save {{name}}.csv")
    assert all(f"{name}." in Path("net.csv").read_text() for name in ("first", "again", "up"))


def test_tune_reports_each_convolution(command):
    (entry,) = json.loads(command(f"tune net.onnx {SHAPE} --device cpu --trials 1 --json").out)
    assert [row["operation"] for row in entry["candidates"] if row["chosen"]] == ["first", "again", "up"]


def test_verify_runs_each_distinct_convolution(command):
    outcomes = json.loads(
        command(f"verify net.onnx {SHAPE} --device cpu --algorithm auto --class fp32 --json").out
    )
    assert [(outcome["name"], outcome["direction"], outcome["status"]) for outcome in outcomes] == [
        ("first", "forward", "passed"),
        ("up", "backward_data", "passed"),
    ]


def test_a_part_of_a_model(command):
    cut = "--input-tensor b --output-tensor c --input-shape b=2,8,6,6"
    (entry,) = json.loads(command(f"tune net.onnx {cut} --device cpu --trials 1 --json").out)
    assert [row["operation"] for row in entry["candidates"] if row["chosen"]] == ["again"]


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("plan net.onnx", 1, "--input-shape NAME="),
        ("verify net.onnx --input-shape y=1", 1, "net.onnx: input_shapes names 'y', and the model's"),
        (f"plan net.onnx {SHAPE} --algorithm winograd", 1, "error: net.onnx: conv_transpose 'up': "),
        ("plan missing.ONNX", 1, "missing.ONNX does not exist"),
        (f"plan odd.onnx {SHAPE}", 1, "Hardmax 'a': graphconv has no such operation. NonZero 'y':"),
        (f"verify bare.onnx {SHAPE}", 1, "has no convolutions"),
        (f"plan net.onnx {SHAPE} --dtype int8", 1, "dtype must be one of"),
        ("plan net.onnx --input-shape 2,8,6,6", 2, "must be an input's name and its shape"),
        (f"plan net.onnx {SHAPE} --direction forward", 2, "--direction does not go with a model"),
        (f"plan layers.json {SHAPE}", 2, "--input-shape is for a model"),
        ("plan layers.json --output-tensor y", 2, "--output-tensor is for a model"),
        (f"plan odd.onnx {SHAPE}", 1, "--output-tensor NAME for each of outputs="),
        (f"verify layers.json {SHAPE}", 2, "--input-shape is for a model"),
    ],
)
def test_mistakes(command, line, code, message):
    write_model("odd.onnx", "a = Hardmax (x) y = NonZero (a)")
    write_model("bare.onnx", "y = Relu (x)")
    (error,) = command(line, code).err.splitlines()
    assert message in error
