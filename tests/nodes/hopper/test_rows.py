"""Winograd down an image's rows, with the output transform inside the GEMM."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.graph import snapshot
from graphconv.nodes.hopper.config import RowsTile
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from graphconv.verification.measurement import measure_error
from graphconv.verification.reference import evaluate
from tests.harness import CLASSES, assert_matches_reference, assert_within, conv_graph, normal
from tests.nodes.hopper.graphs import outputs_of, plan_for, simulated_and_real
from tests.nodes.hopper.test_launches import H100, check_steps

pytestmark = simulated_and_real

# The shapes of x and w, and the other arguments.
GEOMETRIES = {
    "samples that share blocks": ((5, 64, 9, 11), (64, 64, 3, 3), {"padding": 1}),
    "ragged channels": ((2, 43, 14, 30), (75, 43, 3, 3), {"padding": ((0, 3), (2, 0))}),
    "dilated": ((2, 32, 23, 20), (32, 32, 3, 3), {"padding": (3, 2), "dilation": (3, 2)}),
    "one tap wide": ((3, 32, 17, 6), (40, 32, 3, 1), {}),
    "five taps wide": ((1, 96, 6, 70), (96, 96, 3, 5), {"padding": (1, 7)}),
    "rows of whole consumers": ((3, 32, 3, 10, 64), (32, 32, 2, 3, 3), {"padding": 1}),
    "rows of whole sectors": ((2, 64, 7, 46), (32, 64, 3, 3), {"padding": 2}),
    "a causal volume": ((2, 32, 4, 9, 10), (32, 32, 3, 3, 3), {"padding": ((2, 0), 1, 1)}),
    "planes that no tap joins": ((2, 32, 3, 6, 10), (32, 32, 1, 3, 3), {"padding": (0, 1, 1)}),
    "a dilated depth": ((2, 16, 6, 5, 7), (32, 16, 2, 3, 2), {"padding": 2, "dilation": (3, 1, 1)}),
    "four taps high": ((2, 32, 13, 9), (32, 32, 4, 2), {"padding": 1}),
    "five taps each way": ((2, 32, 16, 12), (64, 32, 5, 5), {"padding": 2}),
    "lower than a tile": ((6, 32, 1, 40), (32, 32, 5, 3), {"padding": (2, 1)}),
    "a signal": ((3, 32, 101), (32, 32, 3), {"padding": 1}),
    "a signal's filter in pieces": ((3, 40, 150), (32, 40, 7), {"padding": 9, "dilation": 3}),
    "a causal signal": ((2, 32, 203), (64, 32, 11), {"padding": ((10, 0),)}),
}
TILE_OUTPUTS = [
    *(("dilated", outputs) for outputs in (3, 5, 6, 7)),
    *(("lower than a tile", outputs) for outputs in (3, 5)),
    *(("four taps high", outputs) for outputs in (3, 5)),
    *(("five taps each way", outputs) for outputs in (2, 3, 5)),
    *((name, 3) for name in GEOMETRIES if "signal" in name),
]


def convolved(gpu, x_shape, w_shape, options, accuracy="fp16", *, outputs=4, channels_last=True, change=None):
    dtype, domain = CLASSES[accuracy][0], "split" if accuracy == "fp32" else "fp16"
    x = normal(x_shape, dtype, channels_last=channels_last)
    if change:
        change(x)
    graph = conv_graph(x, normal(w_shape, dtype, scale=0.03), **options)
    plan = plan_for(graph, gpu, algorithm=f"winograd_rows_{domain}_{outputs}", tolerance=1e-2)
    check_steps(plan._schedule.steps, H100)
    return graph, x, outputs_of(plan, {"x": x})["y"], plan._schedule.choices[0].estimate.variant.error


def assert_as_predicted(*arguments, **options):
    graph, x, y, predicted = convolved(*arguments, **options)
    error = measure_error(y, evaluate(snapshot(graph), {"x": x})["y"])
    assert_within(error, 1.15 * predicted)
    # The simulator's sums do not drift, which is most of what split operands lose.
    assert error.l2 >= 0.5 * predicted * (predicted > 1e-4)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.usefixtures("any_consumers")
def test_geometry(gpu, name, channels_last):
    assert_as_predicted(gpu, *GEOMETRIES[name], channels_last=channels_last)


@pytest.mark.parametrize(("name", "outputs"), TILE_OUTPUTS)
def test_other_transforms(gpu, name, outputs):
    assert_as_predicted(gpu, *GEOMETRIES[name], outputs=outputs, channels_last=outputs != 5)


@pytest.mark.parametrize("accuracy", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("name", ["ragged channels", "a causal volume"])
def test_other_classes(gpu, accuracy, name):
    assert_as_predicted(gpu, *GEOMETRIES[name], accuracy)


@pytest.mark.parametrize(
    "tile",
    [
        RowsTile(128, 128, 1, 128),
        RowsTile(128, 64, 1, 128),
        RowsTile(96, 32, 1, 128),
        RowsTile(64, 128, 1, 192),
        RowsTile(96, 64, 2, 128),
        RowsTile(96, 128, 2, 64),
    ],
    ids=str,
)
def test_tiles(gpu, monkeypatch, tile):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    samples = 40 if gpu == "cuda" else 1  # enough for several tiles in a block
    assert_as_predicted(gpu, (samples, 64, 37, 45), (160, 64, 3, 3), {"padding": 1})
    assert_as_predicted(gpu, (samples, 64, 13, 64), (160, 64, 3, 3), {"padding": 2, "dilation": 2})


def test_the_data_gradient_may_crop(gpu):
    graph, dy = gcv.Graph(), normal((2, 32, 15, 16), "float16", channels_last=True)
    source = graph.input("dy", dy.shape, "float16", channels_last=True)
    w = graph.constant("w", normal((32, 48, 3, 3), "float16", scale=0.06))
    graph.output("dx", graph.conv_backward_data(source, w, (2, 48, 9, 12), padding=(4, 3)))
    outputs = outputs_of(plan_for(graph, gpu, algorithm="winograd_rows"), {"dy": dy})
    assert_matches_reference(graph, outputs, {"dy": dy}, 1e-3)


@pytest.mark.parametrize("channels_last", [True, False])
def test_each_sample_has_its_scale_even_if_the_probes_miss_its_peak(gpu, channels_last):
    def change(x):
        x[0] *= 1e-20
        x[1, 3, 4, 5] = 1e7
        x[2] = 0
        x[2, :, 7, 1] = 1e25

    shapes = (3, 32, 30, 30), (32, 32, 3, 3)
    graph, x, y, _ = convolved(
        gpu, *shapes, {"padding": 1}, "bf16", channels_last=channels_last, change=change
    )
    for found, expected in zip(y, evaluate(snapshot(graph), {"x": x})["y"], strict=True):
        assert measure_error(found, expected).l2 <= 4e-3


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_within_its_tiles(gpu, bad):
    def change(x):
        x[0, 5, 9, 19] = bad

    case = gpu, (2, 32, 20, 20), (32, 32, 3, 3), {"padding": 1}
    y, clean = convolved(*case, change=change)[2], convolved(*case)[2]
    assert not np.isfinite(y[0, :, 8:11, 18:]).any()
    y[0, :, 8:12, 18:] = clean[0, :, 8:12, 18:]
    np.testing.assert_allclose(y, clean, atol=2e-3)
