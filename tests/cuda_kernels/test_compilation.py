"""NVRTC compiles every kernel, and its disk cache survives damage and company. No GPU is needed."""

import ctypes
import functools
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import graphconv as gcv
from graphconv.core.digests import CUDA_KERNELS
from graphconv.core.errors import DeviceError
from graphconv.graph.decomposing import decompose
from graphconv.ir.decompositions import ROWS
from graphconv.ir.table import ElementwiseRow
from graphconv.nodes.launch.launches import Kernel, KernelLaunch
from graphconv.nodes.launch.layout_checks import layout_checks
from graphconv.nodes.winograd.output_transform import WinogradOutput
from graphconv.numerics.winograd.domains import Domain
from graphconv.runtime.cuda import compiler
from tests.harness import other_operations
from tests.nodes import test_epilogues as epilogues
from tests.planning.node_fusion.test_node_fusion import network, plan_joining_any_batch
from tests.planning.probing.simulated import watched_steps

PRESETS = "a100", "h100"


def convolution(algorithm, dtype, channels_last, *, shape=(2, 16, 12, 12), tail=None, name="a", **options):
    """With a `tail`, the convolution has a bias and a residual, and then that activation."""
    graph = gcv.Graph()
    x = graph.input(f"{name}x", shape, dtype, channels_last=channels_last)
    w_shape = (shape[1], shape[1] // options.get("groups", 1), *[3] * (len(shape) - 2))
    w = graph.constant(f"{name}w", shape=w_shape, dtype=dtype)
    bias = graph.constant(f"{name}b", shape=shape[1:2], dtype=dtype) if tail else None
    y = graph.conv(x, w, bias, padding="same", algorithm=algorithm, tolerance=0.1, name=name, **options)
    graph.output(name, getattr(graph, tail)(graph.add(y, x)) if tail else y)
    return graph


def elementwise(first, second, second_shape, activation, name="a"):
    graph = gcv.Graph()
    a, b = graph.input(f"{name}a", (2, 8, 4, 4), first), graph.input(f"{name}b", second_shape, second)
    graph.output(name, getattr(graph, activation)(graph.add(a, b, name=name)))
    return graph


def gradients(algorithm, dtype, channels_last, *, groups=1, channels=16, **options):
    graph, shape, w_shape = gcv.Graph(), (8, channels, 24, 24), (channels, channels // groups, 3, 3)
    options |= {"padding": 1, "groups": groups, "algorithm": algorithm, "tolerance": 0.1}
    x, w = graph.input("x", shape, dtype, channels_last=channels_last), graph.input("w", w_shape, dtype)
    dy = graph.input("dy", graph.conv(x, w, **options).shape, dtype, channels_last=channels_last)
    graph.output("dx", graph.conv_backward_data(dy, w, shape, **options))
    graph.output("dw", graph.conv_backward_weights(x, dy, w_shape, **options))
    return graph


def reductions(dtype, channels_last):
    graph = gcv.Graph()
    x = graph.input("x", (2, 96, 64, 64), dtype, channels_last=channels_last)
    graph.output("shares", graph.softmax(x, 1))
    graph.output("classes", graph.argmax(x, 1))
    graph.output("total", graph.sum(x))
    return graph


NHWC, NCHW = True, False

# A new kernel needs a row here whose plan launches it.
GRAPHS = {
    "fp32 nhwc": convolution("winograd_2x2_fp32", "float32", NHWC, activation="gelu", tail="sigmoid"),
    "fp32 nchw": convolution("winograd_3x2_fp32", "float16", NCHW, activation=("gelu", "tanh"), tail="tanh"),
    "split nhwc": convolution("winograd_4x4_split", "float32", NHWC, activation=("clamp", 0, 6), tail="silu"),
    "split nchw": convolution("winograd_2x2_split", "float32", NCHW, groups=2, dilation=2, tail="relu"),
    "m32 nhwc": convolution("winograd_2x2_fp16_m32", "float16", NHWC, groups=16, dilation=2),
    "m32 nchw 1-D": convolution(
        "winograd_6_fp16_m32", "float16", NCHW, shape=(2, 5, 33), out_dtype="float32"
    ),
    "m16 nhwc 3-D": convolution(
        "winograd_2x2x2_fp16_m16", "bfloat16", NHWC, shape=(1, 3, 4, 4, 4), tail="relu"
    ),
    "m16 nchw": convolution("winograd_6x6_fp16_m16", "bfloat16", NCHW, tail="leaky_relu"),
    "skcuda": convolution("winograd_2x2_fp32", "float32", NHWC),
    "many channels": convolution("winograd_2x2_fp16_m16", "bfloat16", NHWC, shape=(1, 8192, 4, 4)),
    "winograd gradients": gradients("winograd_2x2_split", "float32", NHWC),
    "shared transform": gradients(["winograd_2x2_fp16_m16", "winograd_2x2_fp16_m32_dy"], "bfloat16", NHWC),
    "implicit gemm": convolution("implicit_gemm", "bfloat16", NHWC, tail="silu"),
    "implicit gemm gradients": gradients("implicit_gemm_split", "float32", NCHW, stride=2),
    "wide gradients": gradients("implicit_gemm", "float16", NHWC, channels=256),
    "thin gradients": gradients(
        ["implicit_gemm_fp16_patches", "implicit_gemm_fp16_resident", "direct"], "float16", NHWC, channels=32
    ),
    "implicit gemm int8": gradients("implicit_gemm", "int8", NHWC, groups=2),
    "fused winograd": convolution(
        ["winograd_fused", "direct"], "float16", NHWC, shape=(8, 64, 32, 32), tail="relu"
    ),
    "rows": convolution(["winograd_rows", "direct"], "bfloat16", NCHW, tail="relu"),
    "resident": convolution(["implicit_gemm_bf16_resident", "direct"], "bfloat16", NHWC, tail="silu"),
    "packed taps": convolution(
        ["packed_taps_bf16_halo", "implicit_gemm_bf16_mma"], "bfloat16", NCHW, shape=(8, 3, 256, 256)
    ),
    "stem": convolution("packed_taps_split", "float32", NHWC, shape=(1, 1, 40), tail="relu"),
    "grouped": convolution("grouped", "float32", NCHW, groups=4, tail="relu"),
    "direct": convolution("direct", "float16", NHWC, groups=16, dilation=2, tail="relu"),
    "direct sliding": convolution("direct_fp32_sliding", "bfloat16", NHWC, groups=16, tail="silu"),
    "direct gradients": gradients("direct", "float32", NCHW, groups=2, stride=2),
    "direct int8": gradients("direct", "int8", NHWC, groups=16, out_dtype="int8"),
    "transposed weights": convolution("direct", "float16", NCHW, shape=(1, 64, 4, 4)),
    "diffusion block": network("diffusion block", "bfloat16"),
    "small image": network("small image, in clusters", "float16"),
    "add": elementwise("bfloat16", "bfloat16", (2, 8, 4, 4), "silu"),
    "around nhwc": other_operations("bfloat16", NHWC),
    "around nchw": other_operations("float32", NCHW),
    "reductions nhwc": reductions("bfloat16", NHWC),
    "reductions nchw": reductions("float32", NCHW),
    "broadcast add": elementwise("float16", "float32", (8, 1, 1), "leaky_relu"),
}


@functools.cache
def nodes_of(graph, preset):
    schedule = plan_joining_any_batch(
        graph, device=preset, gemm="skcuda" if graph is GRAPHS["skcuda"] else "auto"
    )._schedule
    steps = *schedule.setup, *(watched_steps(schedule) if graph is GRAPHS["skcuda"] else schedule.steps)
    return [(node, next(step.spans())) for step in steps for node in step.nodes]


def kernels_of(graph, preset="h100"):
    launches = (node.cuda_launch(span) for node, span in nodes_of(graph, preset))
    return [launch.kernel for launch in launches if isinstance(launch, KernelLaunch)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path / "kernels")
    return tmp_path / "kernels"


@pytest.fixture
def compilations(monkeypatch):
    """The architecture of each call that reached NVRTC."""
    calls, run_nvrtc = [], compiler._run_nvrtc

    def counting(name, source, architecture):
        calls.append(architecture)
        return run_nvrtc(name, source, architecture)

    monkeypatch.setattr(compiler, "_run_nvrtc", counting)
    return calls


@pytest.fixture
def kernel():
    return kernels_of(GRAPHS["broadcast add"])[0]


def test_every_row_of_the_table_compiles():
    graph = gcv.Graph()
    x = graph.input("x", (64,), "float16")
    for row in ROWS.values():
        if isinstance(row, ElementwiseRow):
            x = decompose(graph, row, None, *[x] * len(row.signature.parameters))
    graph.output("y", x)
    assert compiler.compile_kernels(kernels_of(graph), (9, 0))


@pytest.mark.parametrize("name", epilogues.GPU)
def test_a_varied_epilogue_compiles(name):
    algorithm, options = epilogues.GPU[name]
    layer = epilogues.Layer("float16", channels_last=name != "staged")
    layer.output("y", layer.varied_tail(layer.convolved(algorithm, **options)))
    assert compiler.compile_kernel(kernels_of(layer)[-1], (9, 0))


@pytest.mark.parametrize(
    "fields",
    [
        {"first": ("end", ctypes.c_int64), "end": ("first", ctypes.c_int64)},
        {"first": ("first", ctypes.c_double)},
        {"end": ("end", ctypes.c_int32)},
    ],
    ids=["swapped", "another type", "narrower, with padding after it"],
)
def test_a_struct_that_the_host_lays_out_otherwise_does_not_compile(fields):
    ((node, span),) = nodes_of(GRAPHS["broadcast add"], "h100")
    launch = node.cuda_launch(span)
    changed = [fields.get(name, (name, ctype)) for name, ctype in launch.arguments._fields_]
    mirror = type("Mirror", (ctypes.Structure,), {"_fields_": changed})
    assert ctypes.sizeof(mirror) == ctypes.sizeof(launch.arguments)
    with pytest.raises(gcv.GraphConvError, match="the host has another layout for"):
        compiler.compile_kernel(replace(launch.kernel, checks=layout_checks(mirror)), (9, 0))


def test_the_graphs_reach_every_kernel_file():
    reached = {k.name for graph in GRAPHS.values() for p in PRESETS for k in kernels_of(graph, p)}
    assert reached == compiler.kernel_files().keys()


@pytest.mark.parametrize("path", sorted(CUDA_KERNELS.rglob("*.cu")), ids=lambda path: path.stem)
def test_every_kernel_awaits_the_one_before(path):
    """One that did not would race only now and then."""
    before_work = r"args\) \{\s+(const PeakExchange<\w+> peaks;\s+)?await_previous_kernel\(\);"
    source = path.read_text()
    if "HOPPER_KERNEL" in source:
        source, before_work = (path.parent / "hopper_pipeline.cuh").read_text(), r"await_previous_kernel\(\);"
    assert re.search(before_work, source)


def test_the_graphs_reach_every_domain_in_both_orders():
    nodes = [node for graph in GRAPHS.values() for node, _ in nodes_of(graph, "h100")]
    outputs = [node for node in nodes if isinstance(node, WinogradOutput)]
    orders = {(node.domain, node.y.spec.channels_last) for node in outputs}
    assert orders == {(domain, order) for domain in Domain for order in (NHWC, NCHW)}


def assert_compile(kernels, capability):
    cubins = compiler.compile_kernels(kernels, capability)
    assert cubins.keys() == set(kernels)
    for kernel, cubin in cubins.items():
        assert cubin.startswith(b"\x7fELF")
        # The launcher looks the function up by this name, so it must not be mangled.
        assert f"\0{kernel.name}\0".encode() in cubin


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_kernels_compile(graph):
    kernels = kernels_of(graph, "h100")
    assert kernels
    assert_compile(kernels, (9, 0))
    assert_compile([kernel for kernel in kernels_of(graph, "a100") if kernel not in kernels], (8, 0))


def test_each_file_that_both_gpus_run_compiles_for_the_older_too():
    one_of_each = {
        kernel.name: kernel
        for graph in GRAPHS.values()
        for kernel in kernels_of(graph, "a100")
        if kernel in kernels_of(graph, "h100")
    }
    assert len(one_of_each) > 10
    assert_compile(list(one_of_each.values()), (8, 0))


def test_users_names_never_reach_the_compiler():
    def sources(name):
        graphs = (
            convolution("winograd_2x2_split", "float32", NCHW, tail="relu", name=name),
            elementwise("float32", "float32", (4,), "relu", name=name),
        )
        return [compiler.source_of(kernel) for graph in graphs for kernel in kernels_of(graph)]

    assert sources('*/ "größe"\n#error') == sources("plain") != []


def test_a_failed_compile_names_the_kernel_and_is_not_cached(cache, kernel):
    with pytest.raises(DeviceError, match=r"(?s)could not compile elementwise\.cu for sm_80.*on purpose"):
        compiler.compile_kernel(Kernel(kernel.name, "#error on purpose"), (8, 0))
    assert not list(cache.glob("*"))


def test_the_cache_is_keyed_on_source_architecture_and_toolchain(kernel, compilations, monkeypatch):
    cubin = compiler.compile_kernel(kernel, (8, 0))
    assert compiler.compile_kernel(kernel, (8, 0)) == cubin
    assert compilations == ["sm_80"]
    assert compiler.compile_kernel(kernel, (9, 0)) != cubin
    assert compiler.compile_kernel(kernels_of(GRAPHS["add"])[0], (8, 0)) != cubin
    monkeypatch.setattr(compiler, "_toolchain_digest", lambda: "a later release")
    compiler.compile_kernel(kernel, (8, 0))
    assert compilations == ["sm_80", "sm_90a", "sm_80", "sm_80"]


def test_the_toolchain_digest_covers_headers(tmp_path, monkeypatch):
    monkeypatch.setattr("graphconv.core.digests.CUDA_KERNELS", tmp_path)
    digests = set()
    for text in ("// one", "// two"):
        (tmp_path / "header.cuh").write_text(text)
        digests.add(compiler._toolchain_digest.__wrapped__())
    assert len(digests) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-100],
        lambda entry: entry[:99] + bytes([entry[99] ^ 1]) + entry[100:],
    ],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_replaced(cache, kernel, compilations, damage):
    cubin = compiler.compile_kernel(kernel, (8, 0))
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.compile_kernel(kernel, (8, 0)) for _ in range(2)] == [cubin, cubin]
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(cache, kernel, compilations):
    cache.write_text("a file in the folder's place stops even root")
    assert compiler.compile_kernel(kernel, (8, 0)) == compiler.compile_kernel(kernel, (8, 0)) != b""
    assert len(compilations) == 2


# Each process publishes the same entry over and over, and must always read a whole one back.
RACER = """
import pathlib, sys
from graphconv.nodes.launch.launches import Kernel
from graphconv.runtime.cuda import compiler
folder = pathlib.Path(sys.argv[1])
compiler.cache_folder = lambda: folder
print("ready", flush=True)
sys.stdin.read()
cubin = compiler.compile_kernel(Kernel(*sys.argv[2:]), (8, 0))
(entry,) = folder.glob("*.bin")
for _ in range(200):
    compiler.write_entry(entry, cubin)
    assert compiler.read_entry(entry) == cubin
sys.stdout.buffer.write(cubin)
"""


def test_several_processes_share_the_cache(cache, kernel, compilations):
    command = [sys.executable, "-c", RACER, cache, kernel.name, kernel.constants, kernel.checks]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(gcv.__file__).parents[1]}
    racers = [subprocess.Popen(command, **pipes) for _ in range(3)]
    greetings = [racer.stdout.readline() for racer in racers]
    for racer in racers:
        racer.stdin.close()
    cubins = set()
    for racer in racers:
        with racer:
            cubins.add(racer.stdout.read())
    assert greetings == [b"ready\n"] * 3
    assert [racer.returncode for racer in racers] == [0] * 3
    assert cubins == {compiler.compile_kernel(kernel, (8, 0))}
    assert compilations == []
    assert len(list(cache.iterdir())) == 1
