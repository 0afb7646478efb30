"""Reductions over every kind of row, on each device and in a simulated GPU, from poisoned memory."""

import random

import numpy as np
import pytest
import torch

import graphconv as gcv
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.graph import snapshot
from graphconv.nodes.launch import nests
from graphconv.verification import reference
from graphconv.verification.simulation import simulate
from tests.harness import assert_matches_reference, normal, run_poisoned

TARGETS = pytest.mark.parametrize("target", ["cpu", "h100", pytest.param("cuda", marks=pytest.mark.gpu)])
ORDERS = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])


def outputs_on(target, graph, inputs, **options):
    plan = gcv.plan(graph, device=target, **options)
    return simulate(plan._schedule, inputs) if target == "h100" else run_poisoned(plan, inputs, target)


def graph_of(x, channels_last):
    graph = gcv.Graph()
    return graph, graph.input("x", x.shape, x.dtype, channels_last=channels_last)


@TARGETS
@ORDERS
@pytest.mark.parametrize("channels", [1, 3, 16, 96, 200, 1100, 4096, 17000])
def test_rows_of_every_length(channels, channels_last, target):
    dtype = "float32" if channels % 3 == 2 else "bfloat16"
    x = normal((2, channels, 3, 8), dtype, channels_last=channels_last)
    graph, source = graph_of(x, channels_last)
    gain = graph.constant("gain", 1 + normal((channels, 1, 1), scale=0.1), dtype=dtype)
    graph.output("shares", graph.mul(graph.softmax(source, 1), gain))
    graph.output("peaks", graph.amax(graph.mul(source, gain), 1))
    outputs = outputs_on(target, graph, {"x": x})
    rounding = 2e-6 if dtype == "float32" else 2**-8
    for name, expected in reference.evaluate(snapshot(graph), {"x": x}).items():
        np.testing.assert_allclose(outputs[name].astype(np.float64), expected, rtol=rounding)


@TARGETS
@pytest.mark.parametrize("seed", range(12))
def test_any_axes_of_any_view(seed, target):
    rng = random.Random(seed)
    channels_last = rng.random() < 0.5
    x = normal(rng.choice([(3, 8, 5, 12), (2, 12, 4, 6, 8), (2, 6, 120, 100)]), channels_last=channels_last)
    graph, source = graph_of(x, channels_last)
    for index in range(3):
        axis = rng.randrange(x.ndim)
        value = rng.choice(
            [
                source,
                graph.slice(source, axis, 1, None, rng.choice([1, 2])),
                graph.flip(source, [axis]),
                graph.permute(source, rng.sample(range(x.ndim), x.ndim)),
                graph.expand(graph.slice(source, axis, 0, 1), x.shape),
            ]
        )
        dims = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
        reduce = rng.choice([graph.sum, graph.mean, graph.amax, graph.amin])
        total = reduce(graph.add(graph.abs(value), 1), dims, keepdim=index > 0)
        graph.output(f"y{index}", graph.div(value, total) if index == 2 else graph.sqrt(total))
    assert_matches_reference(graph, outputs_on(target, graph, {"x": x}, fuse=seed > 1), {"x": x}, 1e-6)


@TARGETS
@ORDERS
def test_a_hand_written_instance_norm_of_long_rows(channels_last, target):
    x = normal((2, 8, 150, 120), channels_last=channels_last) + np.float32(10)
    graph, source = graph_of(x, channels_last)
    variance = graph.var(source, (2, 3), correction=0, keepdim=True)
    centred = graph.sub(source, graph.mean(source, (2, 3), True))
    graph.output("y", graph.mul(centred, graph.rsqrt(variance)))
    assert_matches_reference(graph, outputs_on(target, graph, {"x": x}), {"x": x}, 2e-6)


@TARGETS
@pytest.mark.parametrize(("shape", "axes"), [((3, 24, 50, 41), (1, 3, 4)), ((2, 6, 9, 7), (3, 4))], ids=str)
def test_two_rows_over_the_same_data_share_their_loads(shape, axes, target):
    x = normal(shape, "bfloat16", channels_last=True)
    graph, source = graph_of(x, True)
    gain, shift = (
        graph.constant("gain", normal((shape[1], 1, 1))),
        graph.constant("shift", normal((2, 1, 1, 1, 1))),
    )
    graph.output("sums", graph.sum(graph.square(graph.mul(graph.add(source, shift), gain)), axes))
    assert_matches_reference(graph, outputs_on(target, graph, {"x": x}), {"x": x}, 1e-6)
    assert gcv.plan(graph, device="h100")._schedule.nodes[0].teams.twins == 2


@TARGETS
@ORDERS
@pytest.mark.parametrize("dim", [1, -1, None])
def test_the_first_extreme_is_found_and_a_nan_is_the_extreme(dim, channels_last, target):
    x = np.round(normal((2, 300, 5, 8), "float16"))
    x[0, 7, 1, 2] = x[0, 250, 1, 2] = x[0, 7, 1, 5] = np.nan
    x[1, :, 0, 0], x[1, :, 0, 1] = -np.inf, np.inf
    graph, source = graph_of(x, channels_last)
    methods = "argmax", "argmin", "amax", "amin"
    for method in methods:
        graph.output(method, getattr(graph, method)(source, dim, keepdim=dim == 1))
    outputs = outputs_on(target, graph, {"x": x})
    assert outputs["argmax"].dtype == np.int32
    for method in methods:
        expected = getattr(torch, method)(torch.from_numpy(x), dim, keepdim=dim == 1)
        np.testing.assert_array_equal(outputs[method], expected.numpy())


@TARGETS
@pytest.mark.parametrize("fuse", [False, True])
def test_half_types_are_summed_in_float32(fuse, target):
    x = normal((4, 30000), "float16", scale=200) + np.float16(1000)  # whose sums and squares overflow
    graph, source = graph_of(x, False)
    graph.output("mean", graph.mean(source, 1))
    graph.output("variance", graph.var(source, 1))
    graph.output("normed", graph.rms_norm(source, (30000,)))
    outputs = outputs_on(target, graph, {"x": x}, fuse=fuse)
    assert_matches_reference(graph, outputs, {"x": x}, 3 * ROUNDING_ERROR[DType.FLOAT16])


@TARGETS
def test_values_with_no_axes_or_no_rows(target):
    inputs = {"one": np.array(3, np.float32), "none": normal((0, 5))}
    graph = gcv.Graph()
    one, none = (graph.input(name, x.shape) for name, x in inputs.items())
    results = {"sum": graph.sum(one, 0), "index": graph.argmax(one, -1), "share": graph.softmax(one, 0)}
    for name, value in {**results, "empty": graph.mean(none, 1)}.items():
        graph.output(name, value)
    outputs = {name: y.tolist() for name, y in outputs_on(target, graph, inputs).items()}
    assert outputs == {"sum": 3, "index": 0, "share": 1, "empty": []}


@pytest.mark.gpu
@ORDERS
def test_64_bit_indices(channels_last, monkeypatch):
    monkeypatch.setattr(nests, "INDEX_LIMIT", 0)
    test_rows_of_every_length(96, channels_last, "cuda")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g, x: g.sum(x, 3), "sum: dim must be below 3"),
        (lambda g, x: g.mean(x, (1, -2)), "names an axis of .* twice"),
        (lambda g, x: g.amax(g.slice(x, 1, 0, 0), 1), "a reduced axis is empty"),
        (lambda g, x: g.argmax(x, (1, 2)), "argmax: dim must be a whole number"),
        (lambda g, x: g.sum(x, 1, "yes"), "keepdim must be True or False"),
        (lambda g, x: g.neg(g.argmin(x, 1)), "is int32"),
        (lambda g, x: g.softmax(x, None), "softmax: dim must be a whole number"),
        (lambda g, x: g.softmax(2.0, 0), "not a value of the graph"),
        (lambda g, x: g.normalize(x, 0), "p must be positive"),
        (lambda g, x: g.rms_norm(x, (3,)), "must be the last sizes"),
        (lambda g, x: g.layer_norm(x, (4,), x), r"weight must be .* of shape \(4,\)"),
        (lambda g, x: g.layer_norm(x, (4,), eps=-1), "eps must be finite and not negative"),
        (lambda g, x: g.expand(x, (2, 6, 4)), "only axes of one element can change"),
        (lambda g, x: g.repeat(x, (2, 2)), "needs an entry for each axis"),
        (lambda g, x: g.split(x, (1, 1), 1), "must add up to 3"),
        (lambda g, x: g.stack([x, g.flatten(x)]), "of one shape"),
        (lambda g, x: g.movedim(x, (0, 1), 2), "differ in length"),
        (lambda g, x: g.matmul(x, x), r"must be \(..., rows, depth\)"),
        (lambda g, x: g.matmul(x, g.permute(x, (1, 2, 0))), "do not broadcast"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(gcv.GraphConvError, match=words):
        call(*graph_of(normal((2, 3, 4)), False))
