"""Graphs that hand the Hopper kernels views, gaps and other types. Each comes with its inputs, in fp16."""

import functools

import pytest

import graphconv as gcv
from graphconv.nodes.hopper.config import not_hopper
from graphconv.runtime.discovery import find_gpu
from graphconv.verification.simulation import simulate
from tests.harness import normal, run_poisoned

ALGORITHMS = {
    "implicit": "implicit_gemm_fp16_wgmma",
    "halo": "implicit_gemm_fp16_halo",
    "resident": "implicit_gemm_fp16_resident",
    "fused": "winograd_fused",
    "rows": "winograd_rows",
    "staged": "winograd_2x2_fp16_m32",
}

simulated_and_real = pytest.mark.parametrize("gpu", ["h100", pytest.param("cuda", marks=pytest.mark.gpu)])


def plan_for(graph, gpu, **options):
    if gpu == "cuda" and (refusal := not_hopper(find_gpu(0))):
        pytest.skip(refusal)
    return gcv.plan(graph, device=gpu, **options)


def outputs_of(plan, inputs):
    schedule = plan._schedule
    return simulate(schedule, inputs) if schedule.device.is_preset else run_poisoned(plan, inputs, "cuda")


def weights(graph, name, shape):
    return graph.constant(name, normal(shape, "float16", scale=1 / 17, seed=len(name)))


def start(shape=(2, 32, 9, 11), *, channels_last=True):
    graph, array = gcv.Graph(), normal(shape, "float16", channels_last=channels_last)
    return graph, graph.input("x", shape, "float16", channels_last=channels_last), {"x": array}


def concatenated(channels_last):
    """The parts are written in place, at offsets, and with 8, 2 and 4 neighbouring channels to a store."""
    graph, x, inputs = start((2, 32, 8, 11), channels_last=channels_last)
    parts = [
        graph.conv(x, weights(graph, f"w{filters}", (filters, 32, 3, 3)), padding=1)
        for filters in (32, 40, 48)
    ]
    graph.output("y", graph.cat(parts, dim=1))
    return graph, inputs


def shared_filters():
    graph, x, inputs = start()
    w = weights(graph, "w", (32, 32, 3, 3))
    graph.output("same", graph.conv(x, w, padding=1))
    graph.output("alike", graph.conv(graph.relu(x), w, padding=1))
    graph.output("valid", graph.conv(x, w))
    graph.output("transposed", graph.conv_transpose(x, w))
    return graph, inputs


def float32_result():
    graph, x, inputs = start()
    bias = graph.reshape(graph.input("bias", (2, 32), "float16"), (64,))
    w = weights(graph, "w", (64, 32, 3, 3))
    graph.output("y", graph.conv(x, w, bias, padding=1, out_dtype="float32"))
    return graph, inputs | {"bias": normal((2, 32), "float16")}


def laid_out(layout):
    sizes = {"N": 2, "C": 32, "H": 9, "W": 1}
    graph, x, inputs = start(tuple(sizes[letter] for letter in layout), channels_last=False)
    w = weights(graph, "w", (3, 3, 32, 64))
    graph.output("y", graph.conv(x, w, padding=1, layout=layout, weight_layout="HWCN"))
    return graph, inputs


GRAPHS = {
    "concatenated, nhwc": functools.partial(concatenated, True),
    "concatenated, nchw": functools.partial(concatenated, False),
    "shared filters": shared_filters,
    "float32 result, and a bias that is a view": float32_result,
    "HWNC": functools.partial(laid_out, "HWNC"),
    "CHWN": functools.partial(laid_out, "CHWN"),
}
