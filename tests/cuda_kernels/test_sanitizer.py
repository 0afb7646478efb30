"""compute-sanitizer finds no bad access and no race in any kernel. Run as a script, this is its workload."""

import importlib.util
import itertools
import shutil
import subprocess
import sys

import pytest

import graphconv as gcv
from graphconv.api.guarding import Guard
from graphconv.nodes.launch.launches import KernelLaunch
from graphconv.runtime.cuda.compiler import kernel_files
from graphconv.runtime.executor import random_array
from tests import ROOT
from tests.harness import conv_graph, normal, other_operations
from tests.planning.node_fusion.test_node_fusion import plan_of
from tests.planning.probing.simulated import watched_steps

# The algorithm, type, channels, groups and stride. Sizes divide no tile or block.
CASES = [
    ("winograd_4x4_split", "float32", 76, 1, 1),
    ("winograd_2x3_fp16", "bfloat16", 266, 2, 1),
    (["winograd_1x4_fp16_m16", "winograd_1x4_fp16_m32_folded_dy"], "bfloat16", 64, 1, 1),
    ("implicit_gemm_split", "float32", 20, 2, 2),
    ("implicit_gemm_bf16_mma", "bfloat16", 136, 1, 1),
    ("implicit_gemm", "bfloat16", 320, 1, 1),
    (["winograd_fused", "direct"], "float16", 104, 1, 1),
    (["winograd_rows", "implicit_gemm_fp16_patches"], "float16", 104, 1, 1),
    (["implicit_gemm_fp16_resident", "implicit_gemm_fp16_patches"], "float16", 40, 1, 1),
    (["grouped", "implicit_gemm_fp16_patches"], "float16", 40, 10, 1),
    ("direct", "float16", 48, 48, 1),
    ("direct", "bfloat16", 48, 48, 2),
    ("direct", "float32", 12, 2, 2),
]

FUSED = ["diffusion block", "upsampling", "peaks", "small image, in clusters"]

# The algorithm, type, and shapes of a channels-first x and of w, and the stride.
FORWARD_ONLY = [
    ("implicit_gemm_fp16_resident", "float16", (2, 40, 3, 9, 24), (20, 40, 3, 3, 3), 1),
    ("implicit_gemm_tf32_resident", "float32", (2, 40, 3, 9, 24), (20, 40, 3, 3, 3), 1),
    ("implicit_gemm_fp16_planar_streamk", "float16", (3, 1050, 6, 10), (72, 1050, 1, 1), 1),
    ("implicit_gemm_tf32_planar", "float32", (3, 40, 7, 7), (72, 40, 1, 1), 1),
    ("implicit_gemm_fp16_halo", "float16", (2, 32, 19, 21), (80, 32, 3, 3), 2),
    ("winograd_rows_fp16_7", "bfloat16", (2, 40, 9, 11), (40, 40, 3, 3), 1),
    ("winograd_rows_fp16_3", "bfloat16", (2, 40, 50), (40, 40, 7), 1),
]

HAS_SKCUDA = importlib.util.find_spec("skcuda") is not None


def plans(device):
    for (algorithm, dtype, channels, groups, stride), channels_last in itertools.product(
        CASES, (True, False)
    ):
        graph, shape = gcv.Graph(), (2, channels, 9, 11)
        x = graph.input("x", shape, dtype, channels_last=channels_last)
        w = graph.input("w", (channels, channels // groups, 3, 3), dtype)
        geometry = {"padding": 1, "groups": groups, "stride": stride}
        y = graph.conv(x, w, graph.input("bias", (channels,), dtype), **geometry)
        dy = graph.input("dy", y.shape, dtype, channels_last=channels_last)
        graph.output("y", graph.relu(graph.add(y, dy)))
        graph.output("dx", graph.conv_backward_data(dy, w, shape, **geometry))
        graph.output("dw", graph.conv_backward_weights(x, dy, w.shape, **geometry))
        yield gcv.plan(graph, device=device, algorithm=algorithm)
    if device != "cuda" or HAS_SKCUDA:
        graph = conv_graph(normal((2, 12, 9, 11)), normal((12, 12, 3, 3)))
        yield gcv.plan(graph, device=device, algorithm="winograd_2x2_fp32", gemm="skcuda")
    for channels_last in (True, False):
        yield gcv.plan(other_operations("float16", channels_last), device=device)
    thin = conv_graph(normal((2, 3, 19, 21)).astype("float16"), normal((16, 3, 3, 3)).astype("float16"))
    for kernel in ("resident", "mma"):
        yield gcv.plan(thin, device=device, algorithm=f"packed_taps_fp16_{kernel}")
    for algorithm, dtype, x, w, stride in FORWARD_ONLY:
        graph = conv_graph(
            normal(x, dtype, channels_last=False), normal(w, dtype), padding=w[-1] // 2, stride=stride
        )
        yield gcv.plan(graph, device=device, algorithm=algorithm, tolerance=4e-3)
    for name in FUSED:
        yield plan_of(name, "float16", device)


def test_the_workload_reaches_every_kernel_file():
    steps = [step for plan in plans("h100") for step in watched_steps(plan._schedule)]
    launches = [node.cuda_launch(next(step.spans())) for step in steps for node in step.nodes]
    reached = {launch.kernel.name for launch in launches if isinstance(launch, KernelLaunch)}
    assert reached == kernel_files().keys()


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer on PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_is_clean(tool):
    # cuda-bindings asks the driver for functions newer than it, which would count as API errors.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = ["compute-sanitizer", *options, sys.executable, "-m", __name__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT)
    assert result.returncode == 0, result.stdout[:4000] + result.stderr[-2000:]
    assert f"ran {2 * len(CASES) + HAS_SKCUDA + 4 + len(FORWARD_ONLY) + len(FUSED)} plans" in result.stdout
    assert "0 errors" in result.stdout


def run_checked_and_watched(plan):
    feed = {name: random_array(buffer.spec) for name, buffer in plan._schedule.inputs.items()}
    Guard(plan).run(lambda each, executor: executor.run(each._signature.bind(feed, None, None), None))


if __name__ == "__main__":
    results = list(map(run_checked_and_watched, plans("cuda")))
    print(f"ran {len(results)} plans")
