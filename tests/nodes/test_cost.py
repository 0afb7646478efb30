from dataclasses import dataclass, replace

import pytest

import graphconv as gcv
from benchmarks.calibrate.constants import with_constants
from graphconv.core.devices import PRESETS, describe_cpu
from graphconv.nodes.base import Node, Step

H100 = with_constants(PRESETS["h100"], {"streaming.launch_seconds": 1e-6, "streaming.efficiency": 0.5})
CPU = with_constants(describe_cpu(4), {"threads.call_seconds": 1e-5, "threads.wake_seconds": 1e-4})


@dataclass(frozen=True, eq=False, kw_only=True)
class Streaming(Node):
    kind = "streaming"
    reads = writes = ()
    extent, flops, bytes_moved = 100, 8 * 10**8, 3 * 10**8


class Slow(Streaming):
    def seconds(self, units, device):
        return units * 1.0


def test_a_node_that_says_nothing_costs_its_roofline():
    node = Streaming(operation="a")
    assert node.seconds(25, H100) == pytest.approx(node.bytes_moved / 4 / (0.5 * H100.bandwidth))
    assert node.seconds(25, describe_cpu(1)) == pytest.approx((8e8 / 110e9 + 3e8 / 12e9) / 4)


def test_a_step_asks_its_nodes():
    step = Step((Slow(operation="a"), Slow(operation="b")), slice_length=20)
    assert step.seconds(H100) == pytest.approx(5 * 2 * (20 + 1e-6), rel=1e-12)
    # Five slices take four workers two rounds.
    assert replace(step, workers=4).seconds(CPU) == pytest.approx(2 * 2 * (20 + 1e-5) + 1e-4, rel=1e-12)


def test_a_prologue_costs_passes_over_the_input():
    def seconds_of_one_more_pass(has_prologue):
        g = gcv.Graph()
        x = g.input("x", (8, 256, 32, 32), "float16", channels_last=True)
        w = g.constant("w", shape=(256, 256, 3, 3), dtype="float16")
        g.output("y", g.conv(g.silu(x) if has_prologue else x, w, padding=1))
        steps = gcv.plan(g, device="h100", algorithm="winograd_4x4")._schedule.steps
        devices = [with_constants(H100, {"winograd.prologue_passes": passes}) for passes in (1, 2)]
        return sum(step.seconds(devices[1]) - step.seconds(devices[0]) for step in steps)

    assert seconds_of_one_more_pass(False) == 0
    assert seconds_of_one_more_pass(True) == pytest.approx(8 * 256 * 32 * 32 * 2 / H100.bandwidth)
