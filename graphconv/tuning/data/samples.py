"""Taking an excerpt of each convolution's real operands during one run."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem
from graphconv.core.tensors import TensorSpec
from graphconv.ir.operations import Constant, Convolution, Program, Value, constant_values
from graphconv.nodes.base import Buffer
from graphconv.nodes.winograd.range_scan import MOST_PARTS, RangeScan
from graphconv.planning import passes
from graphconv.planning.node_fusion.dataflow import Origin
from graphconv.planning.probing.excerpts import excerpt_of, inside_border, pick_from
from graphconv.planning.probing.gathering import ProbeBuilder, Probes
from graphconv.planning.schedule import Schedule
from graphconv.planning.selection.choice import Choice
from graphconv.runtime.executor import Executor, constant_data
from graphconv.verification import reference

# Runs the caller's arrays through an executor of the plan.
Run = Callable[[Executor], object]


@dataclass(frozen=True, eq=False)
class Sample:
    choice: Choice
    problem: ConvProblem  # the excerpt's
    first: NDArray[Any]
    second: NDArray[Any]
    weight_peaks: NDArray[Any] | None = None  # of all the weights, where they set a kept U's one scale


def choices_at_risk(schedule: Schedule) -> list[Choice]:
    """Those that run each time, and that data can make err by more than twice a direct convolution.

    One that multiplies 16-bit operands as they are, and sums in float32, is as good as a direct one.
    """
    known = constant_values(schedule.program)

    def is_at_risk(choice: Choice) -> bool:
        problem = choice.operation.problem
        if choice.operation.result in known or not (problem.x.size and problem.w.size and problem.y.size):
            return False
        # Such as a weight gradient under autocast, of which no more is asked than its operands' type holds.
        is_lax = (
            choice.operation.is_weight_gradient
            and problem.x.dtype.itemsize == 2
            and choice.tolerance >= problem.default_tolerance
        )
        return choice.estimate.variant.rounds_operands or (
            problem.result.dtype is DType.FLOAT32 and not is_lax
        )

    return list(filter(is_at_risk, schedule.choices))


def second_sources(schedule: Schedule, choices: Collection[Choice]) -> list[Origin | NDArray[Any]]:
    """A weight that is known is taken on the host, since the device keeps only its transformed form."""
    known = constant_values(schedule.program)
    return [
        _known_weight(schedule.program, conv) if conv.second in known else schedule.origins[conv][1]
        for conv in (choice.operation for choice in choices)
    ]


def take_samples(schedule: Schedule, executor: Executor, choices: Sequence[Choice], run: Run) -> list[Sample]:
    builder, pending = ProbeBuilder(schedule), []
    for choice, second in zip(choices, second_sources(schedule, choices), strict=True):
        first = schedule.origins[choice.operation][0]
        excerpt = excerpt_of(inside_border(choice.operation.problem, first.border), first.factors)
        operands: list[Buffer | NDArray[Any]] = [
            builder.gather(first, excerpt.first),
            builder.gather(second, excerpt.second)
            if isinstance(second, Origin)
            else pick_from(second, excerpt.second),
        ]
        if any(form.role == "w" for form in choice.operation.kept_forms):
            operands.append(_peaks(builder, second))
        pending.append((choice, excerpt.problem, operands))
    probes = builder.finish(each for *_, operands in pending for each in operands if isinstance(each, Buffer))
    probed, readout = executor.with_probes(probes)
    run(probed)
    results = readout.read(waits=True)
    assert results is not None
    return [
        Sample(choice, problem, *(_array(each, probes, results) for each in operands))
        for choice, problem, operands in pending
    ]


def _peaks(builder: ProbeBuilder, weight: Origin | NDArray[Any]) -> Buffer | NDArray[Any]:
    if not isinstance(weight, Origin):
        magnitudes: NDArray[Any] = np.abs(weight[np.isfinite(weight)])
        return magnitudes
    peaks = builder.new_buffer(TensorSpec.dense((1, MOST_PARTS), DType.FLOAT32))
    size = weight.source.spec.size
    builder.add(RangeScan(operation=peaks.name, x=weight.source.view((1, size), (size, 1)), peaks=peaks))
    return peaks


def _array(operand: Buffer | NDArray[Any], probes: Probes, results: NDArray[np.uint8]) -> NDArray[Any]:
    if not isinstance(operand, Buffer):
        return operand
    spec, offset = operand.spec, probes.arena.records[operand.storage].offset
    return np.ndarray(spec.shape, spec.dtype.numpy, results, offset, spec.byte_strides).copy(order="K")


def _known_weight(program: Program, conv: Convolution) -> NDArray[Any]:
    if isinstance(conv.second, Constant):
        weight = constant_data(conv.second)
    else:
        upstream = passes.drop_dead_operations(replace(program, inputs=(), outputs={"w": conv.second}))
        constants: dict[Value, NDArray[Any]] = {each: constant_data(each) for each in upstream.constants}
        weight = reference.evaluate_with(upstream, constants)["w"].astype(conv.second.dtype.numpy)
    layout = conv.layouts[1]
    return weight if layout is None else layout.to_channels_first(weight)
