"""`plan.check`: each convolution's error on the user's own data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphconv.ir.keeping import given, kept_transform
from graphconv.ir.operations import Convolution, KeptTransform, Program, Value
from graphconv.numerics import convolution
from graphconv.planning.schedule import Schedule
from graphconv.runtime.arguments import Signature
from graphconv.runtime.discovery import make_executor
from graphconv.verification import reference
from graphconv.verification.measurement import contract_norm, measure_error

if TYPE_CHECKING:
    from graphconv.planning.selection.choice import Choice


@dataclass(frozen=True)
class CheckRecord:
    """A row of `plan.check()`. Errors are relative, and taken before the bias and the activation."""

    operation: str
    variant: str
    predicted_error: float
    error: float
    largest_error: float  # of one element, over the root mean square of the reference
    tolerance: float
    spoiled: int  # results that are NaN or infinite where the reference is finite
    ok: bool


def check(schedule: Schedule, inputs: Mapping[str, NDArray[Any]]) -> list[CheckRecord]:
    """Every convolution gets the reference's activations, rounded to its type, so errors do not pile up."""
    program = schedule.program
    choices = {choice.operation: choice for choice in schedule.choices}
    values = reference.initial_values(program, inputs)
    records = []
    with np.errstate(all="ignore"):  # users' data may hold anything
        for operation, is_typical in reference.walk(program, values):
            if isinstance(operation, Convolution):
                sources = reference.sources_of(operation, values)
                expected = convolution.convolve(operation.problem, *sources)
                if is_typical:
                    records.append(_measure(schedule, choices[operation], *sources, expected))
                result = reference.apply_epilogue(operation, expected, values)
            elif isinstance(operation, KeptTransform):  # each convolution is measured with one of its own
                result = np.zeros(operation.result.shape, np.int8)
            else:
                result = reference.evaluate_operation(operation, values)
            values[operation.result] = result.astype(operation.result.dtype.numpy)
    return records


def _measure(
    schedule: Schedule,
    choice: Choice,
    first: NDArray[Any],
    second: NDArray[Any],
    expected: convolution.Float64,
) -> CheckRecord:
    y = _run_bare(schedule, choice, first, second)
    # Where the reference itself is not finite there is nothing to be right about.
    defined = np.isfinite(expected)
    norm = contract_norm(choice.operation.problem, first, second, expected) if defined.all() else None
    measured = measure_error(y[defined], expected[defined], norm)
    return CheckRecord(
        operation=choice.operation.name,
        variant=choice.variant,
        predicted_error=choice.error,
        error=measured.l2,
        largest_error=measured.largest,
        tolerance=choice.tolerance,
        spoiled=int(np.count_nonzero(~np.isfinite(y[defined]))),
        ok=measured.l2 <= choice.tolerance,
    )


def _run_bare(schedule: Schedule, choice: Choice, first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """The chosen variant, in the same slices, without its epilogue."""
    from graphconv.planning.assembly import assemble

    problem = choice.operation.problem
    sources = Value("first", problem.sources[0]), Value("second", problem.sources[1])
    bare = Convolution("conv", problem, *sources, Value("y", problem.result.without_gaps()))
    by_role = dict(zip(problem.direction.roles, sources, strict=False))
    forms = filter(choice.estimate.variant.takes, choice.operation.kept_forms)
    transforms = [kept_transform(f"kept_{form.role}", by_role[form.role], problem, form) for form in forms]
    bare = given(bare, {each.form: each.result for each in transforms})
    program = Program(sources, (), (*transforms, bare), {"y": bare.result})
    estimate = replace(choice.estimate, keeps_filters=False)
    alone = assemble(program, schedule.device, [replace(choice, operation=bare, estimate=estimate)])
    signature = Signature(alone)
    executor = make_executor(alone, signature, shares_workspace=False)
    y: NDArray[Any] = executor.run(signature.bind({"first": first, "second": second}, None, None), None)["y"]
    return y
