"""From programs, schedules and timings to their plain descriptions. No other report code reads them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import graphconv
from graphconv.activations import Activation, ActivationKind
from graphconv.devices import Device
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.operations import Elementwise, Operation, Program, Rearrangement, Value
from graphconv.planning.schedule import Schedule
from graphconv.problems import Direction
from graphconv.reports.description import (
    ChoiceInfo,
    DeviceInfo,
    GraphInfo,
    NodeInfo,
    OperationInfo,
    OutputInfo,
    PlanInfo,
    ProfileInfo,
    TensorInfo,
)
from graphconv.reports.wording import format_shape
from graphconv.timings import Timings

if TYPE_CHECKING:
    from graphconv.planning.choice import Choice


def describe_graph(program: Program) -> GraphInfo:
    def tensor(value: Value, region: str) -> TensorInfo:
        return TensorInfo(value.name, value.shape, value.dtype.value, value.spec.nbytes, region)

    return GraphInfo(
        operations=tuple(_operation(operation, None) for operation in program.operations),
        tensors=(
            *(tensor(value, "input") for value in program.inputs),
            *(tensor(value, "constant") for value in program.constants),
            *(tensor(operation.result, "result") for operation in program.operations),
        ),
        outputs=tuple(OutputInfo(name, value.name) for name, value in program.outputs.items()),
    )


def describe_plan(schedule: Schedule) -> PlanInfo:
    choices = {choice.operation.name: choice for choice in schedule.choices}
    numbered = [*((None, step) for step in schedule.setup), *enumerate(schedule.steps)]
    return PlanInfo(
        operations=tuple(
            _operation(operation, choices.get(operation.name)) for operation in schedule.program.operations
        ),
        tensors=_buffers(schedule),
        outputs=tuple(OutputInfo(name, buffer.name) for name, buffer in schedule.outputs.items()),
        nodes=tuple(_node(node, index, step) for index, step in numbered for node in step.nodes),
        device=_device(schedule.device),
        workspace_bytes=schedule.workspace.size,
        no_reuse_bytes=schedule.workspace.unshared_size,
        live_peak_bytes=max(schedule.workspace.live_bytes(len(schedule.steps)), default=0),
        constant_bytes=schedule.persistent.size,
    )


def describe_profile(schedule: Schedule, timings: Timings) -> ProfileInfo:
    return ProfileInfo(
        versions={"graphconv": graphconv.__version__, **timings.versions},
        total_seconds=tuple(map(float, timings.total_seconds)),
        node_seconds={
            node.name: tuple(map(float, timings.node_seconds[node.name])) for node in schedule.nodes
        },
        plan=replace(describe_plan(schedule), device=_device(timings.device)),
    )


def _device(device: Device) -> DeviceInfo:
    rates = float(device.bandwidth), float(device.fp32_flops), float(device.fp16_flops)
    return DeviceInfo(str(device), device.kind, device.name, device.processors, *rates)


def _buffers(schedule: Schedule) -> tuple[TensorInfo, ...]:
    def tensor(buffer: Buffer, region: str) -> TensorInfo:
        return TensorInfo(buffer.name, buffer.spec.shape, buffer.spec.dtype.value, buffer.spec.nbytes, region)

    # A constant also lies in one of the first two regions; the later entry wins.
    regions = {
        "setup": schedule.setup_scratch.records,
        "persistent": schedule.persistent.records,
        "constant": schedule.constants,
        "output": schedule.outputs.values(),
        "input": schedule.inputs.values(),
    }
    tensors = {buffer: tensor(buffer, region) for region, buffers in regions.items() for buffer in buffers}
    for buffer, at in schedule.workspace.records.items():
        tensors[buffer] = TensorInfo(
            at.name, at.shape, at.dtype, at.size, "workspace", at.offset, at.start, at.end
        )
    return tuple(tensors.values())


def _node(node: Node, index: int | None, step: Step) -> NodeInfo:
    return NodeInfo(
        name=node.name,
        kind=node.kind,
        operation=node.operation,
        step=index,
        slices=step.slices,
        workers=step.workers,
        flops=node.flops,
        bytes_moved=node.bytes_moved,
        uses_tensor_cores=node.uses_tensor_cores,
        reads=tuple(dict.fromkeys(buffer.name for buffer in node.reads)),
        writes=tuple(buffer.name for buffer in node.writes),
    )


def _operation(operation: Operation, choice: Choice | None) -> OperationInfo:
    return OperationInfo(
        name=operation.name,
        kind=operation.kind,
        detail=", ".join(part for part in _parameters(operation) if part),
        operands=tuple(operand.name for operand in operation.operands),
        result=operation.result.name,
        fused=operation.fused,
        choice=None if choice is None else _choice(choice),
    )


def _choice(choice: Choice) -> ChoiceInfo:
    return ChoiceInfo(
        variant=choice.variant,
        predicted_error=float(choice.error),
        tolerance=float(choice.tolerance),
        estimated_seconds=float(choice.estimate.seconds),
        workspace_bytes=choice.estimate.workspace_bytes,
        constant_bytes=choice.estimate.kept_bytes if choice.request.constant_filter else 0,
    )


def _parameters(operation: Operation) -> list[str]:
    if isinstance(operation, Elementwise):
        activation = _activation(operation.activation)
        return ["" if activation == operation.kind else activation.removeprefix(f"{operation.kind} ")]
    if isinstance(operation, Rearrangement):
        return [f"{'from' if operation.to_channels_first else 'to'} {operation.layout.letters}"]
    problem = operation.problem
    channels = problem.x.shape[1], problem.y.shape[1]
    return [
        format_shape(problem.filter_shape),
        "{} to {}".format(*channels[:: -1 if problem.direction is Direction.BACKWARD_DATA else 1]),
        f"stride {format_shape(problem.stride)}" if set(problem.stride) != {1} else "",
        f"dilation {format_shape(problem.dilation)}" if set(problem.dilation) != {1} else "",
        f"{problem.groups} groups" if problem.groups > 1 else "",
        *dict.fromkeys(layout.letters for layout in operation.layouts if layout),
        "bias" if operation.bias else "",
        _activation(operation.epilogue.after_bias),
        "residual" if operation.residual else "",
        _activation(operation.epilogue.after_residual),
    ]


def _activation(activation: Activation) -> str:
    if activation.kind is ActivationKind.CLAMP:
        return f"clamp {activation.low:g} to {activation.high:g}"
    if activation.kind is ActivationKind.LEAKY_RELU:
        return f"leaky_relu {activation.slope:g}"
    return activation.kind.value if activation else ""
