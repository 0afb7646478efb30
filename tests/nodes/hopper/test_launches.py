"""Every Hopper variant that is offered can be launched within the driver's documented limits. No GPU."""

import contextlib
import dataclasses
import math
import random
import re

import pytest

import graphconv as gcv
from graphconv.core.devices import PRESETS
from graphconv.core.dtypes import DType
from graphconv.core.names import UniqueNames
from graphconv.core.problems import backward_data_problem, backward_weights_problem, forward_problem
from graphconv.core.tensors import POINTER_ALIGNMENT, TensorSpec
from graphconv.nodes.base import Buffer, Span
from graphconv.nodes.hopper.batched_gemm import HopperBatchedGemm
from graphconv.nodes.hopper.implicit_gemm import HopperImplicitGemm
from graphconv.nodes.hopper.patch_gradient import PatchWeightGradient
from graphconv.nodes.hopper.resident import ResidentGemm
from graphconv.nodes.hopper.weight_gradient import HopperWeightGradient
from graphconv.nodes.hopper.winograd_fused import FusedWinograd
from graphconv.nodes.hopper.winograd_rows import RowsWinograd
from graphconv.planning.selection.estimates import offers
from graphconv.solvers.base import ConvBuffers
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from tests.nodes.hopper.graphs import ALGORITHMS, GRAPHS

H100 = PRESETS["h100"]
HopperNode = (
    HopperBatchedGemm
    | HopperImplicitGemm
    | HopperWeightGradient
    | FusedWinograd
    | ResidentGemm
    | RowsWinograd
    | PatchWeightGradient
)
FLOATS = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)
# cuTensorMapEncodeIm2col's, by the number of spatial axes.
CORNER_BOUNDS = {1: 32768, 2: 128, 3: 16}


def check_map(tensor_map):
    shape, strides, box, buffer = tensor_map.shape, tensor_map.strides, tensor_map.box, tensor_map.buffer
    itemsize = buffer.spec.dtype.itemsize
    assert buffer.offset % 16 == 0
    assert len(strides) + 1 == len(shape) <= 5
    assert all(0 < size < 2**31 for size in shape), "coordinates are signed 32-bit numbers"
    assert all(0 < stride * itemsize < 2**40 and stride * itemsize % 16 == 0 for stride in strides)
    assert all(0 < size <= (1024 if tensor_map.windows else 256) for size in box)
    assert box[-1] * itemsize in ((32, 64, 128) if tensor_map.is_swizzled else range(16, 1025, 16))
    covered = TensorSpec(shape, buffer.spec.dtype, (*strides, 1))
    assert (covered.nbytes, covered.span_bytes) == (buffer.spec.nbytes, buffer.spec.span_bytes)
    if (windows := tensor_map.windows) is None:
        assert len(box) == len(shape)
        return
    bound = CORNER_BOUNDS[len(shape) - 2]
    for size, lower, upper, step in zip(
        shape[1:-1], windows.lower, windows.upper, windows.stride, strict=True
    ):
        assert -bound <= min(lower, upper) <= max(lower, upper) < bound
        assert size + upper - lower > 0
        assert 0 < step <= 8


def check_launch(launch, device):
    constants = {
        name: int(value) for name, value in re.findall(r"int (\w+) = (\d+)", launch.kernel.constants)
    }
    assert 0 < launch.blocks <= device.processors
    assert launch.blocks % constants["CLUSTER"] == 0
    assert 0 < launch.arguments.tiles < 2**31
    assert launch.shared_bytes <= device.shared_memory_bytes
    for tensor_map in launch.tensor_maps.values():
        check_map(tensor_map)
    if not launch.kernel.name.endswith("_weights"):  # a barrier that expects other bytes never completes
        box = next(each for name, each in launch.tensor_maps.items() if name in ("u", "w", "right")).box
        assert (
            math.prod(box[:-1]) * constants["CLUSTER"] // constants["ROW_SHARERS"]
            == constants["COPIED_COLUMNS"]
        )
    if (vec_size := constants["VEC_SIZE"]) > 1 and "EXCHANGES_RESULTS = false" in launch.kernel.constants:
        assert all(buffer.offset % POINTER_ALIGNMENT == 0 for buffer in launch.pointers.values())
        strides = launch.arguments.destination.strides
        assert strides.channel == 1
        assert all(stride % vec_size == 0 for stride in (strides.outer, *strides.space))


def check_steps(steps, device):
    """The kernels that were checked."""
    kernels = set()
    for step in steps:
        assert step.seconds(device) > 0
        last = (step.slices - 1) * step.slice_length
        spans = {next(step.spans()), Span(last, step.nodes[0].extent - last)}
        for node in step.nodes:
            for launch in map(node.cuda_launch, spans):
                assert 0 < launch.blocks < 2**31, node.name
                if isinstance(node, HopperNode):
                    check_launch(launch, device)
                    kernels.add(launch.kernel.name)
    return kernels


def innermost(variant):
    return innermost(variant.inner) if hasattr(variant, "inner") else variant


def hopper_variants(problem, device=H100):
    variants = (offer.variant for offer in offers(problem, device))
    return [each for each in variants if isinstance(innermost(each), TiledVariant)]


def check_problem(problem, device, rng, most_staged=2):
    """Each variant with every setting, whole and sliced. The staged ones are many, and much alike."""
    variants = hopper_variants(problem, device)
    staged = [variant for variant in variants if re.match(r"winograd_\d", variant.name)]
    others = [variant for variant in variants if variant not in staged]
    x, w, y = (Buffer(role, getattr(problem, role)) for role in "xwy")
    kernels = set()
    for variant in [*others, *rng.sample(staged, min(len(staged), most_staged))]:
        for setting in (variant, *variant.alternatives()):
            conv = ConvBuffers("conv", problem, x, w, y, UniqueNames())
            in_flight = rng.choice([setting.units, rng.randint(1, setting.units)])
            kernels |= check_steps(setting.lower(conv, in_flight), device)
    return kernels


def in_each_direction(x, w, out_dtype=None, **geometry):
    dy = forward_problem(x, w, out_dtype=x.dtype, **geometry).y
    return [
        forward_problem(x, w, out_dtype=out_dtype, **geometry),
        backward_data_problem(dy, w, x.shape, out_dtype=out_dtype, **geometry),
        backward_weights_problem(x, dy, w.shape, out_dtype=out_dtype, **geometry),
    ]


def random_problems(rng):
    """One geometry in its three directions, with values that lie around the limits."""

    def each_axis(usual, others):
        return [rng.choice(others) if rng.random() < 0.25 else usual for _ in range(rank)]

    def tensor(*shape):
        order = rng.choice([None, (0, *range(2, rank + 2), 1), rng.sample(range(rank + 2), rank + 2)])
        return TensorSpec.dense(shape, dtype, order)

    while True:
        rank, dtype, groups = rng.randint(1, 3), rng.choice(FLOATS), rng.choice([1, 1, 1, 2, 3, 8])
        channels, filters = (
            rng.choice([1, 3, 4, 8, 16, 24, 32, 48, 64, 64, 96, 128, 200, 640]) for _ in "ck"
        )
        space = [rng.choice([1, 2, 3, 7, 16, 33, 130, 300]) for _ in range(rank)]
        pads = [0, 2, 5, 15, 16, 17, 127, 128, 129]
        x = tensor(rng.choice([1, 2, 37]), groups * channels, *space)
        w = tensor(groups * filters, channels, *each_axis(3, [1, 1, 2, 5, 7, 17]))
        with contextlib.suppress(gcv.GraphConvError):  # a filter larger than the padded input
            return in_each_direction(
                x,
                w,
                rng.choice([None, None, *FLOATS]),
                groups=groups,
                stride=rng.choice([1, 1, each_axis(2, [1, 3, 8, 9])]),
                padding=list(zip(each_axis(1, pads), each_axis(1, pads), strict=True)),
                dilation=each_axis(1, [2, 8, 15, 16, 64]),
            )


@pytest.mark.parametrize("processors", [1, 3, 132])
def test_random_problems(processors):
    rng, device = random.Random(processors), dataclasses.replace(H100, processors=processors)
    problems = [problem for _ in range(15) for problem in random_problems(rng)]
    kernels = set().union(*(check_problem(problem, device, rng) for problem in problems))
    assert kernels == {
        "hopper_gemm",
        "hopper_gemm_weights",
        "hopper_patch_weights",
        "hopper_resident",
        "winograd_fused",
        "winograd_rows",
    }


@pytest.mark.parametrize(
    ("x", "w", "padding", "is_offered"),
    [
        ((1, 64, 6000, 6000), (64, 64, 3, 3), 1, True),  # past 2^31 elements
        ((70_000, 64, 3, 3), (64, 64, 3, 3), 1, True),
        ((1, 2**31 + 64, 1), (1, 2**31 + 64, 1), 0, False),  # one row of terms
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_huge_problems(x, w, padding, is_offered, dtype):
    x, w = (TensorSpec.activations(shape, dtype, channels_last=True) for shape in (x, w))
    forward, *gradients = in_each_direction(x, w, padding=padding)
    assert bool(check_problem(forward, H100, random.Random(0))) == is_offered
    for problem in gradients if is_offered else ():
        assert check_problem(problem, H100, random.Random(0))


@pytest.mark.parametrize(
    ("x", "w", "padding"),
    [((1, 256, 9000, 9000), (8, 256, 3, 3), 1), ((1, 32, 8, 8), (1, 32, 3, 3), 30_000)],
    ids=["chunks of x", "points of y"],
)
def test_the_fused_kernel_refuses_what_it_cannot_count(x, w, padding):
    problem = forward_problem(*(TensorSpec.dense(shape, DType.FLOAT16) for shape in (x, w)), padding=padding)
    (offer,) = (offer for offer in offers(problem, H100) if offer.name.startswith("winograd_fused"))
    assert "split the input" in offer.refusal


@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)
@pytest.mark.parametrize("case", GRAPHS)
def test_within_graphs(case, algorithm):
    """tests/nodes/hopper/test_hopper.py runs these."""
    graph, _ = GRAPHS[case]()
    schedule = gcv.plan(graph, device="h100", algorithm=algorithm, gemm="graphconv")._schedule
    assert len(check_steps(schedule.steps, H100)) == 1
