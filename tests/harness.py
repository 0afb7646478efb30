"""Seeded data, and runs whose workspace and outputs start as NaN and are fenced by guard bytes."""

import numpy as np

import graphconv as gcv
from graphconv.core.dtypes import DType
from graphconv.core.problems import Direction, forward_problem
from graphconv.core.tensors import TensorSpec
from graphconv.graph import snapshot
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.pointwise.elementwise import ElementwiseMap
from graphconv.numerics import convolution
from graphconv.verification import reference
from graphconv.verification.measurement import contract_norm, measure_error

# The accuracy classes: the tensors' type, and the tolerance.
CLASSES = {
    "fp32": ("float32", 1e-5),
    "tf32": ("float32", 1e-3),
    "fp16": ("float16", 1e-3),
    "bf16": ("bfloat16", 4e-3),
}

# The largest of thousands of errors is 4 to 9 times their root mean square; a wrong element is far more.
LARGEST_OVER_L2 = 12

_GUARD_BYTES = 1024
_POISON = 0xFF  # all ones is a NaN in every float type


def normal(shape, dtype="float32", *, scale=1.0, seed=0, channels_last=False):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) * scale
    return laid_out(values.astype(DType(dtype).numpy), channels_last)


def seeded(shape, dtype, *, scale=1.0, seed=0, channels_last=False):
    """Normal floats, or int8 drawn evenly from its range times `scale`."""
    if dtype != "int8":
        return normal(shape, dtype, scale=scale, seed=seed, channels_last=channels_last)
    bound = min(max(round(128 * scale), 1), 128)
    values = np.random.default_rng([seed, *shape]).integers(-bound, min(bound + 1, 128), shape, np.int8)
    return laid_out(values, channels_last)


def laid_out(array, channels_last):
    if not channels_last or array.ndim < 3:
        return np.asarray(array, order="C")
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def conv_graph(x, w, bias=None, **options):
    graph = gcv.Graph()
    channels_last = TensorSpec(x.shape, DType.UINT8, x.strides).channels_last
    source = graph.input("x", x.shape, x.dtype, channels_last=channels_last)
    bias = None if bias is None else graph.constant("bias", bias)
    graph.output("y", graph.conv(source, graph.constant("w", w), bias, **options))
    return graph


def to_torch(array, device):
    import torch

    if array.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _poisoned(nbytes, device):
    """A fenced block of bytes, and the whole allocation."""
    if device == "cpu":
        whole = np.full(nbytes + 2 * _GUARD_BYTES, _POISON, np.uint8)
    else:
        import torch

        whole = torch.full((nbytes + 2 * _GUARD_BYTES,), _POISON, dtype=torch.uint8, device=device)
    return whole[_GUARD_BYTES : _GUARD_BYTES + nbytes], whole


def _as_tensor(block, spec):
    if isinstance(block, np.ndarray):
        return np.ndarray(spec.shape, spec.dtype.numpy, block, strides=spec.byte_strides)
    import torch

    return block.view(getattr(torch, spec.dtype)).as_strided(spec.shape, spec.strides)


def run_poisoned(plan, inputs, device):
    """The outputs as NumPy arrays. Fails if anything outside the workspace and the outputs was written."""
    specs = {name: buffer.spec for name, buffer in plan._schedule.outputs.items()}
    workspace, whole_workspace = _poisoned(plan.workspace_bytes, device)
    blocks = {name: _poisoned(spec.nbytes, device) for name, spec in specs.items()}
    if device != "cpu":
        inputs = {name: to_torch(array, device) for name, array in inputs.items()}
    out = {name: _as_tensor(blocks[name][0], spec) for name, spec in specs.items()}
    plan.run(inputs, out=out, workspace=workspace)

    for whole in (whole_workspace, *(whole for _, whole in blocks.values())):
        assert (whole[:_GUARD_BYTES] == _POISON).all()
        assert (whole[-_GUARD_BYTES:] == _POISON).all()
    if device == "cpu":
        return out
    return {name: _as_tensor(blocks[name][0].cpu().numpy(), spec) for name, spec in specs.items()}


def copy_on_the_cpu(source, target):
    """Between arrays of any types and strides, by an elementwise node."""
    from graphconv.runtime.cpu.programs import Program
    from graphconv.runtime.cpu.walking import RegionOffset

    x, y = (
        Buffer(
            "",
            TensorSpec(
                each.shape,
                DType(each.dtype.name),
                tuple(np.floor_divide(each.strides, each.itemsize).tolist()),
            ),
        )
        for each in (source, target)
    )
    step = Step.whole(ElementwiseMap(operation="copy", operands=(x,), y=y))
    Program([step], {x: RegionOffset(0, 0, 0), y: RegionOffset(1, 0, 0)}).run(
        [source.ctypes.data, target.ctypes.data]
    )


def conv_error(x, w, device, *, geometry=None, **plan_options):
    """Run one bare convolution. Returns its measured error, and the plan's chosen candidate."""
    graph = conv_graph(x, w, **{"padding": 1, **(geometry or {})})
    plan = gcv.plan(graph, device=device, **plan_options)
    y = run_poisoned(plan, {"x": x}, device)["y"]
    problem = snapshot(graph).operations[0].problem
    expected = convolution.conv_forward(problem, x, w)
    assert y.shape == expected.shape
    return measure_error(y, expected, contract_norm(problem, x, w, expected)), plan._schedule.choices[0]


def problem_error(
    direction, x_shape, w_shape, dtype, device, *, channels_last, geometry,
    out_dtype=None, scales=(1, 1), constant_weights=True, **plan_options,
):  # fmt: skip
    """Run one bare convolution in any direction, poisoned. Returns its measured error, and the plan's choice.

    `geometry` holds the forward convolution's keywords, and `scales` the sizes of the two sources.
    The direction "transpose" is conv_transpose, with `x_shape` as its input.
    """
    if direction == "transpose":
        method, shapes, result_shape = "conv_transpose", {"y": x_shape, "w": w_shape}, ()
    else:
        x, w = (TensorSpec.dense(shape, DType(dtype)) for shape in (x_shape, w_shape))
        every = {"x": x_shape, "w": w_shape, "y": forward_problem(x, w, **geometry).y.shape}
        first, second, result = Direction(direction).roles
        shapes = {first: every[first], second: every[second]}
        method, result_shape = ("conv", ()) if result == "y" else (f"conv_{direction}", (every[result],))
    graph, arrays, inputs, values = gcv.Graph(), [], {}, []
    for seed, ((role, shape), scale) in enumerate(zip(shapes.items(), scales, strict=True)):
        arrays.append(seeded(shape, dtype, scale=scale, seed=seed, channels_last=channels_last))
        if role == "w" and constant_weights:
            values.append(graph.constant(role, arrays[-1]))
        else:
            values.append(graph.input(role, shape, dtype, channels_last=channels_last))
            inputs[role] = arrays[-1]
    graph.output("result", getattr(graph, method)(*values, *result_shape, out_dtype=out_dtype, **geometry))
    plan = gcv.plan(graph, device=device, **plan_options)
    result = run_poisoned(plan, inputs, device)["result"]
    (choice,) = plan._schedule.choices
    problem = choice.operation.problem
    expected = convolution.convolve(problem, *arrays)
    assert result.shape == expected.shape
    return measure_error(result, expected, contract_norm(problem, *arrays, expected)), choice


def assert_within(error, tolerance):
    assert error.l2 <= tolerance
    assert error.largest <= LARGEST_OVER_L2 * tolerance


def assert_matches_reference(graph, outputs, inputs, tolerance):
    expected = reference.evaluate(snapshot(graph), inputs)
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        assert outputs[name].shape == values.shape
        assert_within(measure_error(outputs[name], values), tolerance)


def residual_tower(blocks=2, shape=(2, 16, 12, 12), dtype="float32", *, channels_last=True, data=True):
    graph = gcv.Graph()
    value = graph.input("x", shape, dtype, channels_last=channels_last)
    filter_shape = (shape[1], shape[1], 3, 3)

    def weight(index):
        if not data:
            return graph.constant(f"w{index}", shape=filter_shape, dtype=dtype)
        return graph.constant(
            f"w{index}", normal(filter_shape, dtype, scale=(9 * shape[1]) ** -0.5, seed=index)
        )

    for block in range(blocks):
        hidden = graph.conv(value, weight(2 * block), padding=1, activation="relu")
        value = graph.relu(graph.add(graph.conv(hidden, weight(2 * block + 1), padding=1), value))
    graph.output("y", value)
    return graph


def other_operations(dtype, channels_last):
    """It reaches each kernel of the other operations, at sizes that divide no block."""
    graph = gcv.Graph()
    x = graph.input("x", (2, 24, 13, 12), dtype, channels_last=channels_last)
    normed = graph.silu(graph.group_norm(x, 3, graph.input("weight", (24,), dtype)))
    resized = graph.interpolate(graph.max_pool(x, 3, stride=2, padding=1), (13, 12), mode="linear")
    graph.output("y", graph.pad(graph.cat([normed, resized], dim=1), (1, 3, -1, 2)))
    graph.output("shares", graph.softmax(x, 1))
    gain = graph.input("gain", (3, 50))
    graph.output("square", square := graph.square(gain))
    graph.output("cube", graph.mul(square, gain))
    return graph
