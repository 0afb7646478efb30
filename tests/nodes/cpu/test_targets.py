"""The same kernels on other processors and on any number of threads."""

import re
from unittest import mock

import numpy as np
import pytest

import graphconv as gcv
from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import Target
from graphconv.nodes.cpu.routines import products
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.runtime.cpu import walking
from tests.harness import assert_matches_reference, normal, other_operations, problem_error, run_poisoned

HOST = compiling.target


def convolutions(side=20):
    """Every kind of product and transform, at sizes that divide no block. Each layer's variant is fixed."""
    g, shape = gcv.Graph(), (2, 24, side, side + 3)
    x = g.input("x", shape, "float32")

    def conv(source, filters, taps, algorithm, groups=1, **options):
        w = normal((filters, source.shape[1] // groups, taps, taps), scale=0.1)
        constant = g.constant(f"w{filters}_{taps}_{groups}", w)
        return g.conv(source, constant, padding=taps // 2, groups=groups, algorithm=algorithm, **options)

    wide = conv(x, 70, 3, "winograd_4x4_fp32", activation="silu")
    deep = conv(conv(wide, 70, 5, "direct_groups", groups=70), 300, 1, "implicit_gemm")
    y = conv(g.group_norm(deep, 10), 3, 3, "direct_channels")
    g.output("narrow", conv(x, 21, 3, "direct_channels", groups=3))
    g.output("raw", conv(x, 70, 2, "implicit_gemm_im2col_raw"))
    g.output("y", g.softmax(g.avg_pool(y, 3), 3))
    for name in ("winograd_2x2_fp32", "implicit_gemm"):
        g.output(name, g.conv_backward_weights(x, wide, (70, 24, 3, 3), padding=1, algorithm=name))
    return g, {"x": normal(shape)}


def test_any_number_of_threads_gives_the_same_bits():
    graph, inputs = convolutions(side=45)
    expected = gcv.plan(graph, device="cpu", threads=1).run(inputs)
    for threads in (2, 5, 16):
        plan = gcv.plan(graph, device="cpu", threads=threads)
        assert max(step.workers for step in plan._schedule.steps) == threads
        np.testing.assert_equal(run_poisoned(plan, inputs, "cpu"), expected)


@pytest.mark.skipif(not HOST.has("avx512f"), reason="needs a processor that has more than AVX2")
def test_avx2_gives_the_bits_of_avx_512(monkeypatch):
    graph, inputs = convolutions()
    expected = gcv.plan(graph, device="cpu").run(inputs)
    monkeypatch.setattr(compiling, "target", HOST.without("avx512"))
    assert compiling.target.instruction_set == "AVX2"
    np.testing.assert_equal(run_poisoned(gcv.plan(graph, device="cpu"), inputs, "cpu"), expected)


@pytest.mark.skipif(not HOST.has("avx512bf16"), reason="needs the instruction for pairs of bfloat16")
@pytest.mark.parametrize("has_pairs", [True, False])
@pytest.mark.parametrize(("direction", "stride"), [("forward", 1), ("backward_data", 2)])
def test_bfloat16_keeps_its_predicted_error_with_and_without_pairs(direction, stride, has_pairs, monkeypatch):
    monkeypatch.setattr(compiling, "target", HOST.without("amx" if has_pairs else "avx512bf16"))
    monkeypatch.setattr(products, "_add_pairs", mock.Mock(wraps=products._add_pairs))
    monkeypatch.setattr(compiling, "_addresses", {})
    error, choice = problem_error(
        direction, (1, 540, 9, 9), (140, 270, 3, 3), "bfloat16", "cpu", channels_last=True,
        geometry={"stride": stride, "groups": 2}, out_dtype="float32", algorithm="implicit_gemm",
    )  # fmt: skip
    assert error.l2 <= SAFETY_FACTOR * choice.error
    assert products._add_pairs.called == has_pairs


@pytest.mark.skipif(not HOST.is_x86, reason="runs code for the first x86-64")
def test_vectors_of_four_lanes_are_right(monkeypatch):
    """That is NEON's width too."""
    monkeypatch.setattr(compiling, "target", Target(HOST.triple, "x86-64", ""))
    graph, inputs = convolutions()
    assert_matches_reference(graph, run_poisoned(gcv.plan(graph, device="cpu"), inputs, "cpu"), inputs, 1e-5)


@pytest.mark.parametrize(
    ("target", "product"),
    [
        (Target("arm64-apple-darwin", "apple-m1", ""), r"fmla\.4s"),
        (Target("x86_64-pc-windows-msvc-elf", "skylake-avx512", "+avx,+avx512f,+f16c"), r"vfmadd\w+ps.*zmm"),
    ],
    ids=["arm", "windows"],
)
def test_the_code_compiles_for_other_systems_and_needs_no_library(target, product, monkeypatch):
    texts = {}
    monkeypatch.setattr(compiling, "target", target)
    monkeypatch.setattr(compiling, "_addresses", {})
    monkeypatch.setattr(compiling, "_loaded", lambda name, text, target: len(texts.setdefault(name, text)))
    for graph in (convolutions()[0], other_operations("float16", channels_last=True)):
        schedule = gcv.plan(graph, device="cpu")._schedule
        for step in (*schedule.setup, *schedule.steps):
            assert all(node.cpu_call() for node in step.nodes)
    for routine in (walking.lead, walking.serve, walking.take_slices, walking.join_in):
        routine()
    machine = compiling._machine(target)
    code = {name: machine.emit_assembly(compiling.optimized(text, target)) for name, text in texts.items()}
    assert re.search(product, code["multiply"])
    called = {
        name
        for text in code.values()
        for name in re.findall(r"\t(?:bl\t|callq\t|movabsq\t\$)(_*[a-z]\w*)", text)
    }
    assert called <= {"__chkstk"}  # Windows has it in every process
    assert "PMCCNTR" not in code["take_slices"]  # the counter that Arm keeps from user code
