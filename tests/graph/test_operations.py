"""The operations around convolutions give PyTorch's results on each device, from poisoned memory."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphconv as gcv
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.nodes import cost
from graphconv.nodes.launch import nests
from graphconv.nodes.pointwise import elementwise, resample
from graphconv.verification.measurement import measure_error
from tests.graph.operation_cases import CASES, prepared
from tests.harness import CLASSES, assert_within, normal, run_poisoned

ORDERS = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])


def assert_matches_pytorch(name, dtype, channels_last, device):
    graph, inputs, expected = prepared(CASES[name], dtype, channels_last)
    y = run_poisoned(gcv.plan(graph, device=device), inputs, device)["y"]
    assert (y.shape, y.dtype) == (expected.shape, DType(dtype).numpy)
    # One rounding of the result, on top of float32's own noise.
    tolerance = CLASSES["fp32"][1] if "linear" in name or "matmul" in name else 1e-6
    assert_within(measure_error(y, expected), max(tolerance, 2 * ROUNDING_ERROR[DType(dtype)]))


def run(build, x, device, channels_last=False, **options):
    graph = gcv.Graph()
    graph.output("y", build(graph, graph.input("x", x.shape, x.dtype, channels_last=channels_last)))
    return run_poisoned(gcv.plan(graph, device=device, **options), {"x": x}, device)["y"]


@ORDERS
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_each_operation_in_every_type(name, channels_last, device):
    dtypes = ["float32", "float16", "bfloat16"]
    # Compiling dominates a GPU's time, so there the cases take the types in turn.
    for dtype in dtypes if device == "cpu" else [dtypes[(list(CASES).index(name) + channels_last) % 3]]:
        assert_matches_pytorch(name, dtype, channels_last, device)


@ORDERS
def test_threads_may_split_the_work_anywhere(channels_last, monkeypatch):
    monkeypatch.setattr(cost, "useful_threads", lambda seconds, device: device.processors)
    for case in CASES.values():
        graph, inputs, _ = prepared(case, channels_last=channels_last)
        alone = gcv.plan(graph, device="cpu", threads=1)
        variants = [choice.variant for choice in alone._schedule.choices] or "auto"
        shared = gcv.plan(graph, device="cpu", threads=7, algorithm=variants)
        one, many = (run_poisoned(plan, inputs, "cpu") for plan in (alone, shared))
        np.testing.assert_allclose(many["y"], one["y"], rtol=0, atol=0, equal_nan=False)


@pytest.mark.gpu
@ORDERS
def test_resampling_with_64_bit_indices(channels_last, monkeypatch):
    monkeypatch.setattr(resample, "INDEX_LIMIT", 0)
    assert_matches_pytorch("trilinear", "float16", channels_last, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [0, nests.INDEX_LIMIT], ids=["64-bit indices", "32-bit"])
@pytest.mark.parametrize(("width", "dtype"), [(24, "float16"), (13, "float16"), (6, "float32")])
def test_threads_that_take_several_packs(width, dtype, limit, monkeypatch):
    monkeypatch.setattr(nests, "INDEX_LIMIT", limit)
    monkeypatch.setattr(elementwise, "_AMPLE_THREADS", 0)
    x = normal((3, 7, 41, width), dtype)
    y = run(lambda g, x: g.add(x, g.slice(x, 1, 2, 3)), x, "cuda")
    np.testing.assert_array_equal(y, x + x[:, 2:3])


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "dtype"), [(13, "float16"), (3, "float16"), (7, "float32")])
def test_packs_that_span_rows(width, dtype, monkeypatch):
    monkeypatch.setattr(elementwise, "_AMPLE_THREADS", 0)
    x = normal((8, 7, 41, width), dtype)
    y = run(lambda g, x: g.where(g.gt(g.slice(x, 3, 1, 2), 0), x, g.slice(x, 1, 2, 3)), x, "cuda")
    np.testing.assert_array_equal(y, np.where(x[..., 1:2] > 0, x, x[:, 2:3]))


@ORDERS
@pytest.mark.parametrize(("mean", "outlier"), [(1e4, 0), (0, 1e4)], ids=["large mean", "outlier first"])
def test_group_norm_loses_no_more_than_the_inputs_own_rounding(mean, outlier, channels_last, device):
    x = normal((2, 16, 64, 64)) + np.float32(mean)
    x[..., 0, 0] += outlier
    y = run(lambda g, x: g.group_norm(x, 4), x, device, channels_last)
    expected = F.group_norm(torch.from_numpy(x).double(), 4).numpy()
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6 + 2 * np.spacing(np.float32(mean)))


@ORDERS
def test_a_nan_spoils_its_own_windows_and_its_own_group(channels_last, device):
    x = normal((2, 16, 9, 8))
    x[0, 3, 3, 3] = x[1, 9, 0, 0] = np.nan
    x[1, 1, :4, :4] = -np.inf
    for build, peer in (
        (lambda g, x: g.max_pool(x, 3, stride=2, padding=1), lambda x: F.max_pool2d(x, 3, 2, 1)),
        (lambda g, x: g.interpolate(x, scale_factor=2), lambda x: F.interpolate(x, scale_factor=2)),
        (lambda g, x: g.group_norm(x, 4), lambda x: F.group_norm(x, 4)),
    ):
        expected = peer(torch.from_numpy(x)).numpy()
        assert 0 < np.isnan(expected).mean() < 0.5
        np.testing.assert_allclose(run(build, x, device, channels_last), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "gelu", "gelu tanh"])
def test_activations_over_the_whole_range(name, device):
    extremes = [np.nan, -1e30, -200, 0, 200, 1e30, 1e-30, -1e-30]
    x = np.concatenate([np.linspace(-20, 20, 4000), extremes]).astype(np.float32)
    expected = CASES[name].peer(torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(run(CASES[name].build, x, device), expected, rtol=1e-6, atol=5e-7)


def test_tanh_keeps_the_precision_of_small_values(device):
    x = np.geomspace(1e-30, 2, 500, dtype=np.float32) * np.float32([[1], [-1]])
    np.testing.assert_allclose(run(CASES["tanh"].build, x, device), np.tanh(x.astype(np.float64)), rtol=1e-6)


def test_a_number_keeps_its_own_precision_and_the_other_operands_type(device):
    def build(g, x):
        return g.add(-1e-4, g.mul(x, g.constant("tiny", np.float32(1e-8))))  # which is 0 in float16

    y = run(build, np.float16([[20000, -30000, 60000]]), device)
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, [[1e-4, -4e-4, 5e-4]], rtol=2e-3)


@pytest.mark.parametrize(("first", "second"), list(itertools.product([(), (1,), (2, 3)], repeat=2)), ids=str)
def test_sums_have_pytorchs_types(first, second):
    g = gcv.Graph()
    total = g.add(g.input("a", first, "bfloat16"), g.input("b", second, "float32"))
    expected = torch.ones(first, dtype=torch.bfloat16) + torch.ones(second)
    assert (total.shape, f"torch.{total.dtype}") == (expected.shape, str(expected.dtype))


def test_an_empty_batch_gives_an_empty_result(device):
    def network(g, x):
        h = g.cat([g.group_norm(x, 2), g.pad(g.max_pool(x, 3, stride=1), (1, 1, 1, 1))], dim=1)
        h = g.flatten(g.adaptive_avg_pool(g.interpolate(h, 9), 1), start_dim=1)
        return g.linear(h, g.constant("w", normal((5, 16))))

    assert run(network, normal((0, 8, 6, 6)), device).shape == (0, 5)


def test_parameters_and_parts_may_be_of_other_types(device):
    x, weight = normal((2, 16, 5, 8), "bfloat16"), normal((16,), "float16")

    def build(g, x):
        return g.cat([g.group_norm(x, 4, g.constant("w", weight)), g.constant("c", np.ones(x.shape, "f4"))])

    y = run(build, x, device, channels_last=True)
    expected = F.group_norm(*(torch.from_numpy(x.astype("f8")), 4, torch.from_numpy(weight.astype("f8"))))
    assert y.dtype == np.float32
    assert (y[2:] == 1).all()
    assert_within(measure_error(y[:2], expected.numpy()), 2 * ROUNDING_ERROR[DType.BFLOAT16])
