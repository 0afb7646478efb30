"""Operations with the transforms that a training step keeps from one pass to the other."""

from collections.abc import Mapping
from dataclasses import replace

from graphconv.core.problems import ConvProblem, Direction
from graphconv.ir.operations import Convolution, KeptTransform, Program, Value
from graphconv.numerics.winograd.keeping import KeptForm


def kept_transform(name: str, source: Value, problem: ConvProblem, form: KeptForm) -> KeptTransform:
    """`problem` is the layer's, in any direction."""
    forward = replace(problem, direction=Direction.FORWARD)
    return KeptTransform(name, source, Value(name, form.spec(forward)), forward, form)


def given(conv: Convolution, kept: Mapping[KeptForm, Value]) -> Convolution:
    """With those that are made of its own sources."""
    own = {form: value for form, value in kept.items() if form.role in conv.problem.direction.roles[:2]}
    return replace(conv, kept_forms=tuple(own), kept_operands=tuple(own.values()))


def has_kept_transforms(program: Program) -> bool:
    return any(
        isinstance(each, KeptTransform) or (isinstance(each, Convolution) and each.kept_forms)
        for each in program.operations
    )


def without_kept_operands(program: Program) -> Program:
    """Each convolution transforms its sources itself, and so can work in slices or tiles."""
    operations = (
        given(each, {}) if isinstance(each, Convolution) and each.kept_forms else each
        for each in program.operations
    )
    return replace(program, operations=tuple(operations))
