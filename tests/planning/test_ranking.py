"""The bounds that spare most variants their estimates must not change the order."""

import itertools

import pytest

import graphconv as gcv
from graphconv.api.plans import schedule_of
from graphconv.planning.selection.estimates import estimate, estimate_at
from graphconv.planning.selection.ranking import cheapest_first, cost

SOME = ["implicit_gemm", "winograd_fused", "winograd_2x2", "winograd_4x4", "winograd_6x6"]


def middle_request(shape, device, dtype, algorithm):
    g = gcv.Graph()
    x = g.input("x", shape, dtype=dtype, channels_last=True)
    for index in range(3):
        x = g.conv(x, g.constant(f"w{index}", shape=(shape[1], shape[1], 3, 3), dtype=dtype), padding=1)
        x = g.relu(x if shape[0] > 1 else g.group_norm(x, 8))
    g.output("y", x)
    return schedule_of(gcv.plan(g, device=device, algorithm=algorithm, tolerance=0.1)).choices[1].request


@pytest.mark.parametrize("shape", [(1, 256, 200, 200), (64, 256, 8, 8)], ids=["norms", "joins"])
@pytest.mark.parametrize(("device", "dtype"), [("h100", "float16"), ("cpu", "float32")])
def test_the_order_is_that_of_all_the_estimates(shape, device, dtype):
    request = middle_request(shape, device, dtype, SOME)
    for budget in (None, 2 << 20, 0):
        every = [cost(estimate(request.task, each, True, budget), budget) for each in request.allowed]
        found = itertools.islice(cheapest_first(request.task, request.allowed, True, budget), 3)
        assert [cost(each, budget) for each in found] == sorted(every)[:3]


def test_most_variants_get_no_estimate():
    request = middle_request((1, 128, 204, 204), "h100", "float16", "auto")
    before = estimate_at.cache_info().misses
    next(cheapest_first(request.task, request.allowed, False, None))
    assert 0 < estimate_at.cache_info().misses - before < len(request.allowed) / 2
