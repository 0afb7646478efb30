"""Graphs and made-up timings for the tests of the reports, and a check that they have what those rely on."""

import functools
from collections.abc import Mapping

import graphconv as gcv
from graphconv import reports
from graphconv.runtime.timings import Timings

MARKUP_NAME = '<script>alert("&")</script>'
CONTROL_NAME = "red\x1b[31m\x00\n\u202e\ud800"
FORMULA_NAME = "=1+1;@SUM(A1)"
LONG_NAME = "model.diffusion_model." + "output_blocks.11." * 12 + "conv"
WIDE_NAME = "残差ブロック畳み込み層" * 5 + "﷽🙂"

# The variants with V and M in the workspace, and so with several nodes and buffers to draw.
STAGED = ["winograd", "-winograd_fused", "-winograd_rows"]


def one_convolution(batch=8, dtype="float16"):
    g = gcv.Graph()
    x = g.input("x", (batch, 256, 56, 56), dtype, channels_last=True)
    w = g.constant("w", shape=(256, 256, 3, 3), dtype=dtype)
    bias = g.constant("bias", shape=(256,), dtype=dtype)
    g.output("y", g.conv(x, w, bias, padding=1, activation="relu", name="conv"))
    return g


def tower(blocks=25):
    g = gcv.Graph()
    x = g.input("x", (64, 128, 19, 19), "float16", channels_last=True)
    for block in range(blocks):
        w1, w2 = (g.constant(f"block{block}.w{i}", shape=(128, 128, 3, 3), dtype="float16") for i in (1, 2))
        h = g.conv(x, w1, padding=1, activation="relu", name=f"block{block}.conv1")
        x = g.relu(g.add(g.conv(h, w2, padding=1, name=f"block{block}.conv2"), x))
    g.output("y", x)
    return g


def network():
    """Named as PyTorch would: three stages of equal blocks, of which the first is the slowest."""
    g = gcv.Graph()
    x = g.input("x", (8, 32, 64, 64), "float16", channels_last=True)

    def conv(x, name, stride=1):
        w = g.constant(f"{name}.weight", shape=(32, 32, 3, 3), dtype="float16")
        return g.conv(x, w, padding=1, stride=stride, name=name, algorithm="implicit_gemm")

    for stage in range(3):
        for index in range(4):
            block = f"decoder.up_blocks.{stage}.resnets.{index}"
            x = g.add(conv(conv(x, f"{block}.conv1"), f"{block}.conv2"), x, name=f"{block}.add")
        x = conv(x, f"decoder.up_blocks.{stage}.sampler", stride=2)
    g.output("y", conv(x, MARKUP_NAME))
    return g


@functools.cache
def network_plan():
    return gcv.plan(network(), device="h100")


def awkward():
    """Branches, filters that are inputs, work on constants alone, and the worst of names."""
    g = gcv.Graph()
    x = g.input(MARKUP_NAME + "x", (4, 64, 96, 96))
    filters = g.input(LONG_NAME + ".filters", (64, 64, 3, 3))
    g.input("unused", (3,))
    w = g.relu(g.constant(WIDE_NAME + "w", shape=(64, 64, 3, 3)), name="[bold]$w$")
    left = g.conv(x, filters, padding=1, name=MARKUP_NAME)
    right = g.conv(x, w, padding=1, activation=("clamp", 0, 6), name=WIDE_NAME)
    both = g.add(left, right, name=CONTROL_NAME)
    deep = g.conv(both, w, padding=1, name=LONG_NAME)
    g.output(CONTROL_NAME, g.add(g.silu(deep, name=FORMULA_NAME), x))
    g.output(LONG_NAME, left)
    g.output("deep", deep)
    g.output("same", x)
    return g


def elementwise():
    """Its two nodes, and their bytes, do not depend on any choice of the planner's."""
    g = gcv.Graph()
    a, b = g.input("a", (1000, 256)), g.input("b", (1000, 256))
    g.output("y", g.add(g.relu(a, name="gate"), b, name="sum"))
    return g


@functools.cache
def tower_plan():
    return gcv.plan(tower(), device="h100", algorithm=STAGED)


def made_up_profile(plan, samples: Mapping[str, tuple[float, ...]] | None = None, total=None, pace=()):
    """Nodes without `samples` run at about half the device's ceilings."""
    schedule, seconds = plan._schedule, {}
    device = schedule.device
    for index, node in enumerate(schedule.nodes):
        ceiling = device.fp16_flops if node.uses_tensor_cores else device.fp32_flops
        time = max(node.flops / ceiling, node.bytes_moved / device.bandwidth) * (1.5 + index % 7 / 10) + 2e-6
        seconds[node.name] = (0.98 * time, time, 1.03 * time)
    seconds |= samples or {}
    total = total or tuple(0.9 * sum(times[i] for times in seconds.values()) + 1e-6 for i in range(3))
    return reports.make_profile(
        schedule, Timings(seconds, total, device, {"numpy": "2.3.1"}, pace), plan._caption
    )


def test_the_tower_has_fifty_convolutions():
    operations = reports.plan_data(tower_plan()._schedule)["operations"]
    assert [operation["kind"] for operation in operations] == ["conv"] * 50
