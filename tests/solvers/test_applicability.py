"""Which solver applies to which problem on which device. A change to this table should be deliberate."""

import pytest

import graphconv as gcv
from graphconv.core.devices import PRESETS
from graphconv.core.problems import Direction
from graphconv.graph import snapshot
from graphconv.graph.problem_files import parse_record
from graphconv.runtime.discovery import resolve_device
from graphconv.solvers import SOLVERS

LETTERS = {
    "winograd": "W",
    "winograd_fused": "F",
    "winograd_rows": "R",
    "implicit_gemm": "I",
    "direct": "D",
    "subpixel": "S",
    "packed_taps": "P",
    "window_gemm": "U",
    "grouped": "G",
}
SUPPORTED_GPUS = ("a100", "l4", "rtx4090", "h100", "h200")

X, W = (2, 64, 32, 32), (64, 64, 3, 3)

# x, w, other keys; then the solvers for y, dx and dw on the CPU, and on each supported GPU.
TABLE = {
    "3x3":         (X, W, {"padding": 1},                           "WID WID WID", "WID WID WID"),
    "float16":     (X, W, {"dtype": "float16"},                     "WID WID WID", "WID WID WID"),
    "bfloat16":    (X, W, {"dtype": "bfloat16"},                    "WID WID WID", "WID WID WID"),
    "int8":        (X, W, {"dtype": "int8"},                        "ID ID ID",    "ID ID ID"),
    "strided":     (X, W, {"stride": 2},                            "ID ID ID",    "ID ID ID"),
    "dilated":     (X, W, {"dilation": 2},                          "WID WID WID", "WID WID WID"),
    "wide border": (X, W, {"padding": 5},                           "WID WID WID", "WID WID WID"),
    "1x1":         (X, (64, 64, 1, 1), {},                          "WID WID WID", "WID WID WID"),
    "1x7":         (X, (64, 64, 1, 7), {},                          "WID WID WID", "WID WID WID"),
    "5x5":         (X, (64, 64, 5, 5), {},                          "WID WID WID", "WID WID WID"),
    "11x11":       (X, (64, 64, 11, 11), {},                        "WID WID WID", "WID WID WID"),
    "wide":        ((2, 256, 8, 8), (256, 256, 1, 1), {},           "WI WI WI",    "WID WID WID"),
    "grouped":     (X, (64, 32, 3, 3), {"groups": 2},               "WID WID WID", "WIDG WIDG WID"),
    "depthwise":   (X, (64, 1, 3, 3), {"groups": 64},               "WID WID WID", "WID WID WID"),
    "stem":        ((2, 3, 32, 32), (64, 3, 7, 7), {"stride": 2},   "ID ID ID",    "IDP ID ID"),
    "16-bit stem": ((2, 3, 32, 32), (64, 3, 5, 5), {"dtype": "float16"}, "WID WID WID", "WIDP WID WID"),
    "patches":     ((2, 16, 32, 32), (64, 16, 16, 16), {"stride": 16}, "ID ID ID", "ID ID ID"),
    "1-D":         ((2, 64, 500), (64, 64, 3), {},                  "WID WID WID", "WID WID WID"),
    "1-D, long":   ((2, 64, 500), (64, 64, 499), {},                "ID ID ID",    "ID ID ID"),
    "3-D":         ((2, 64, 8, 8, 8), (64, 64, 3, 3, 3), {},        "WID WID WID", "WID WID WID"),
    "empty batch": ((0, 64, 32, 32), W, {},                         "WID WID D",   "WID WID D"),
}  # fmt: skip

# On Hopper, fused Winograd and Winograd down the rows apply to these problems' y and dx too.
HOPPERS = ("h100", "h200")
FUSED = {"3x3", "float16", "bfloat16", "wide border", "grouped", "1-D", "3-D"}
ROWS = {"3x3", "float16", "bfloat16", "dilated", "wide border", "5x5", "1-D", "3-D"}


def graph_of(name, direction):
    x, w, keys, *_ = TABLE[name]
    record = parse_record({"x": x, "w": w, **keys}, name, default_name=name)
    return record.graph(direction=direction, channels_last=True)


def refusals(name, direction, device):
    problem = snapshot(graph_of(name, direction)).operations[0].problem
    return {solver.name: solver.refusal(problem, resolve_device(device, None, "test")) for solver in SOLVERS}


def test_the_table_covers_every_preset_and_solver():
    assert {*SUPPORTED_GPUS, "t4"} == PRESETS.keys()
    assert [solver.name for solver in SOLVERS] == list(LETTERS)


@pytest.mark.parametrize("name", TABLE)
def test_which_solvers_apply(name):
    def applying(direction, device):
        found = refusals(name, direction, device)
        return "".join(LETTERS[solver] for solver, refusal in found.items() if refusal is None)

    *_, on_cpu, on_gpu = TABLE[name]
    expected = {"cpu": on_cpu} | dict.fromkeys(SUPPORTED_GPUS, on_gpu)
    more = "F" * (name in FUSED) + "R" * (name in ROWS)
    expected |= dict.fromkeys(HOPPERS, on_gpu.replace("W", f"W{more}", 2))
    if name == "16-bit stem":
        expected |= dict.fromkeys(HOPPERS, "WRIDP WRID WIDP")
    if name == "patches":
        expected |= dict.fromkeys(HOPPERS, "IDU ID ID")
    found = {device: " ".join(applying(direction, device) for direction in Direction) for device in expected}
    assert found == expected


@pytest.mark.parametrize("name", TABLE)
def test_every_solver_refuses_a_t4_with_the_reason(name):
    for direction in Direction:
        assert set(refusals(name, direction, "t4").values()) == {"needs compute capability 8.0 or later"}
        with pytest.raises(gcv.GraphConvError, match=r"no solver applies.*compute capability 8\.0"):
            gcv.plan(graph_of(name, direction), device="t4")


def test_forcing_a_solver_that_does_not_apply_gives_its_reason():
    with pytest.raises(gcv.GraphConvError, match=r"winograd needs stride 1.*algorithm='auto'"):
        gcv.plan(graph_of("strided", "forward"), device="h100", algorithm="winograd_4x4")
