"""Each GPU variant's lowering, simulated, keeps its predicted error against the float64 oracle."""

import itertools
import random

import numpy as np
import pytest

from graphconv.core.problems import Direction
from graphconv.nodes.gemm.split_sum import SplitSum
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.verification.simulation import simulate
from tests.harness import assert_within
from tests.verification.simulation.cases import LAYERS, Layer, is_staged, one_of_each_form

FLOATS = ("float32", "float16", "bfloat16")
directions = pytest.mark.parametrize("direction", Direction)


def assert_keep_their_errors(layer, variants, in_flight=None):
    """Returns their schedules."""
    assert variants
    error_of, schedules = layer.oracle(), []
    for variant in variants:
        schedules.append(layer.plan(variant, in_flight)._schedule)
        error = error_of(simulate(schedules[-1], layer.inputs)["result"])
        assert error.l2 <= SAFETY_FACTOR * variant.error, (variant.name, variant.engine)
        assert_within(error, SAFETY_FACTOR * variant.error)
    return schedules


@directions
@pytest.mark.parametrize("turn", range(len(FLOATS)), ids=FLOATS)
@pytest.mark.sampled
def test_every_staged_variant(direction, turn):
    """The types take the tiles in turn, and each tile comes in every domain and with both layouts of V."""
    layer = Layer("3x3", direction, FLOATS[turn], channels_last=turn != 1)
    staged = [variant for variant in layer.variants if is_staged(variant) and variant.engine != "skcuda"]
    tiles = sorted({variant.name.split("_")[1] for variant in staged})[turn :: len(FLOATS)]
    assert_keep_their_errors(layer, [variant for variant in staged if variant.name.split("_")[1] in tiles])


@directions
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("3x3", "wide")])
@pytest.mark.sampled
def test_every_geometry(name, direction):
    """With every variant that is not staged, and two that are. The two 16-bit types take turns."""
    chance = random.Random(f"{name} {direction}")
    dtypes = ("float32", chance.choice(FLOATS[1:]), "int8")
    for dtype, channels_last in zip(dtypes, chance.sample([False, True] * 2, 3), strict=True):
        layer = Layer(name, direction, dtype, channels_last=channels_last)
        forms = one_of_each_form(layer.variants, chance)
        staged = list(filter(is_staged, forms))[:2]
        assert_keep_their_errors(layer, [*staged, *itertools.filterfalse(is_staged, forms)])


@directions
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_form_in_every_type(direction, dtype):
    layer = Layer("wide", direction, dtype, channels_last=dtype == "float16")
    assert_keep_their_errors(layer, one_of_each_form(layer.variants, random.Random(dtype)))


@pytest.mark.parametrize(
    ("name", "ending"),
    [("3-D", "_folded"), ("pieces", "_pieces"), ("thin groups", "_merged_fp16"), ("depthwise", "_sliding")],
)
@pytest.mark.parametrize("direction", [Direction.FORWARD, Direction.BACKWARD_DATA])
def test_the_forms_that_only_some_layers_have(name, ending, direction):
    layer = Layer(name, direction, "float32", channels_last=True)
    forms = one_of_each_form(layer.variants, random.Random(0))
    assert_keep_their_errors(layer, [variant for variant in forms if variant.name.endswith(ending)])


@pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
def test_tiles_in_slices(channels_last):
    layer = Layer("3x3", "forward", "float32", channels_last=channels_last)
    small = [variant for variant in layer.variants if variant.name.startswith("winograd_2x2_")]
    for schedule in assert_keep_their_errors(layer, small, in_flight=17):
        (loop,) = (step for step in schedule.steps if step.slices > 1)
        assert len({span.length for span in loop.spans()}) == 2  # the last slice is short


def test_a_weight_gradient_in_chunks():
    layer = Layer("long 1-D", "backward_weights", "float32", channels_last=True)
    small = [variant for variant in layer.variants if variant.name.startswith("winograd_2_")]
    padded = [variant for variant in small if not variant.preparation]  # the others' must divide the tiles
    assert all(schedule.nodes[-1].chunks > 1 for schedule in assert_keep_their_errors(layer, padded))


@pytest.mark.parametrize(
    ("name", "direction", "solver"),
    [
        ("strided", "forward", "implicit_gemm_split_mma"),
        ("strided", "backward_data", "implicit_gemm_split_mma"),
        ("long 1-D", "backward_weights", "implicit_gemm_split_mma"),
        ("wide", "backward_weights", "implicit_gemm_split_wgmma"),
        ("long 1-D", "backward_weights", "direct_fp32"),
    ],
)
def test_split_sums(name, direction, solver):
    layer = Layer(name, direction, "float32", channels_last=False)
    (first,) = (variant for variant in layer.variants if variant.name == solver)
    most_split = max([first, *first.alternatives()], key=lambda variant: variant.units)
    (schedule,) = assert_keep_their_errors(layer, [most_split])
    assert isinstance(schedule.nodes[-1], SplitSum)


@directions
@pytest.mark.parametrize(("dtype", "out_dtype"), [("int8", "int8"), ("bfloat16", "float32")])
def test_a_result_of_another_type_on_an_a100(direction, dtype, out_dtype):
    layer = Layer("3x3", direction, dtype, channels_last=True, device="a100", out_dtype=out_dtype)
    assert_keep_their_errors(layer, one_of_each_form(layer.variants, random.Random(0)))


@pytest.mark.parametrize(("name", "prefix"), [("wide", ""), ("3-D", "winograd_1x2x2_fp16_m16_folded")])
def test_scales_undo_each_other_for_each_sample_and_filter(name, prefix):
    """Powers of two change no bit but the exponent's."""
    layer = Layer(name, "forward", "float32", channels_last=True)
    x, w = layer.inputs.values()
    samples = np.float32([2.0**-40, 2.0**30]).reshape(-1, *[1] * (x.ndim - 1))
    filters = np.ldexp(np.float32(1), np.arange(len(w)) - 10).reshape(-1, *[1] * (x.ndim - 1))
    scaled = {"x": x * samples, "w": w * filters}
    named = [variant for variant in layer.variants if variant.name.startswith(prefix)]
    assert named
    for variant in one_of_each_form(named, random.Random(0)):
        schedule = layer.plan(variant)._schedule
        expected = simulate(schedule, layer.inputs)["result"] * samples * filters[:, 0]
        np.testing.assert_array_equal(simulate(schedule, scaled)["result"], expected, err_msg=variant.name)


def test_a_weight_gradient_has_one_scale_for_samples_of_unequal_size():
    layer = Layer("wide", "backward_weights", "float32", channels_last=True)
    layer.inputs["x"][0] *= 8
    layer.inputs["y"][1] *= 8
    assert_keep_their_errors(layer, one_of_each_form(layer.variants, random.Random(0)))


def test_a_scale_that_was_guessed_too_high_is_repaired():
    layer = Layer("long 1-D", "forward", "float32", channels_last=True)
    layer.inputs["x"][1, 5, 100] = 1e6
    error_of = layer.oracle()
    (variant,) = (variant for variant in layer.variants if variant.name == "implicit_gemm_split_mma")
    schedule = layer.plan(variant)._schedule
    assert error_of(simulate(schedule, layer.inputs)["result"]).l2 <= SAFETY_FACTOR * variant.error


def test_fused_winograd_bears_values_whose_sums_overflow():
    layer = Layer("wide", "forward", "float16", channels_last=True, out_dtype="float32")
    layer.inputs["x"][...] = np.clip(layer.inputs["x"], -2, 2) * 30000
    assert_keep_their_errors(layer, [variant for variant in layer.variants if "fused" in variant.name])
