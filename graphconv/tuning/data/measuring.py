"""The errors of variants on samples of real data. The plan's own device runs them all, as one small graph."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.tensors import TensorSpec
from graphconv.ir.keeping import given, kept_transform
from graphconv.ir.operations import Convolution, Operation, Program, Value
from graphconv.numerics import convolution
from graphconv.numerics.winograd.keeping import KeptForm, sum_bits
from graphconv.planning.assembly import assemble
from graphconv.planning.selection.choice import Choice
from graphconv.planning.selection.estimates import Task, estimate_at, offers
from graphconv.planning.selection.neighbourhood import Neighbourhood
from graphconv.runtime.arguments import Signature
from graphconv.runtime.discovery import make_executor
from graphconv.solvers.base import Variant
from graphconv.solvers.variant_names import plain_twin
from graphconv.tuning.data.samples import Sample
from graphconv.verification.measurement import FEW_RESULTS


class Yardstick:
    """The exact results of one sample, and how far others are from them."""

    def __init__(self, sample: Sample) -> None:
        self.sample, problem = sample, sample.problem
        with np.errstate(all="ignore"):  # users' data may hold anything
            self._exact = convolution.sums(
                problem, sample.first, sample.second, convolution.product_on_one_thread
            )
            self._stored = self._exact.astype(problem.result.dtype.numpy)
        # A value that is not finite spoils its neighbours too, and is no fault of a variant's.
        axes = tuple(range(1, self._exact.ndim))
        self._counted = np.isfinite(self._stored).all(axes)
        if problem.direction.roles[2] != "w":
            self._counted &= np.isfinite(sample.first).all(axes) & np.isfinite(sample.second).all()
        elif not (np.isfinite(sample.first).all() and np.isfinite(sample.second).all()):
            self._counted[:] = False

    @functools.cached_property
    def rounding_error(self) -> float:
        """What any convolution loses in storing its result."""
        return self.error(self._stored)

    @property
    def noise(self) -> float:
        """The share by which an error measured on so few results strays, at three standard deviations."""
        results = self._exact[self._counted].size
        return 3 / math.sqrt(max(results, 1)) if results < FEW_RESULTS else 0.0

    def error(self, results: NDArray[Any]) -> float:
        """Relative, in the L2 norm. It is 0 if no window has anything to go by."""
        exact = self._exact[self._counted].reshape(self._counted.sum(), self._exact[0].size)
        if not exact.any():
            return 0.0
        scale = np.abs(exact).max()
        with np.errstate(all="ignore"):
            errors = np.square(
                (results[self._counted].astype(np.float64).reshape(exact.shape) - exact) / scale
            ).sum(1)
        if not np.isfinite(errors).all():
            return math.inf
        return math.sqrt(errors.sum() / np.square(exact / scale).sum())


def measure(trials: Sequence[tuple[Yardstick, Variant]], device: Device) -> list[float | None]:
    """Each variant of a whole convolution, on its sample. None where the excerpt has no such variant."""
    inputs: dict[Value, NDArray[Any]] = {}
    operands: dict[Sample, tuple[Value, Value]] = {}
    choices: dict[int, Choice] = {}
    transforms: list[Operation] = []
    for index, (yardstick, variant) in enumerate(trials):
        sample, problem = yardstick.sample, yardstick.sample.problem
        if (namesake := _namesake(variant, sample, device)) is None:
            continue
        if sample not in operands:
            first, second = (
                Value(f"{role}{index}", spec) for role, spec in zip("ab", problem.sources, strict=True)
            )
            operands[sample], inputs[first], inputs[second] = (first, second), sample.first, sample.second
        conv = Convolution(f"y{index}", problem, *operands[sample], Value(f"y{index}", problem.result))
        for form in sample.choice.operation.kept_forms:
            if form.role == "w" and variant.takes(form):  # a kept U has other scales than a variant's own
                peak = Value(f"peak{index}", TensorSpec.dense((1,), DType.FLOAT32))
                inputs[peak] = _peak_for_the_layers_scale(sample, form)
                transforms.append(replace(kept_transform(f"u{index}", conv.second, problem, form), peak=peak))
                conv = given(conv, {form: transforms[-1].result})
        task = Task(Neighbourhood.of(conv), device)
        request = replace(sample.choice.request, task=task)
        choices[index] = Choice(conv, request, estimate_at(task, namesake, False, namesake.units))
    results = _run(transforms, list(choices.values()), inputs, device) if choices else {}
    return [
        yardstick.error(results[f"y{index}"]) if index in choices else None
        for index, (yardstick, _) in enumerate(trials)
    ]


def _peak_for_the_layers_scale(sample: Sample, form: KeptForm) -> NDArray[np.float32]:
    """An excerpt's own scale would be larger: it may lack the largest weight, and its sums are shorter."""
    assert sample.weight_peaks is not None
    whole, own = (sum_bits(form.parts(each)[0]) for each in (sample.choice.operation.problem, sample.problem))
    peak = math.ldexp(float(sample.weight_peaks.max(initial=0)), whole - own)
    return np.array([min(peak, float(np.finfo(np.float32).max))], np.float32)


def _namesake(variant: Variant, sample: Sample, device: Device) -> Variant | None:
    """A twin or another engine rounds alike, so it will do where the excerpt is too small for the variant."""
    name = plain_twin(variant.name)
    named = [
        offer.variant for offer in offers(sample.problem, device) if offer.variant and offer.name == name
    ]
    return min(named, key=lambda other: other.engine != variant.engine, default=None)


def _run(
    transforms: list[Operation], choices: list[Choice], inputs: dict[Value, NDArray[Any]], device: Device
) -> dict[str, NDArray[Any]]:
    convolutions = tuple(choice.operation for choice in choices)
    program = Program(
        tuple(inputs), (), (*transforms, *convolutions), {conv.name: conv.result for conv in convolutions}
    )
    schedule = assemble(program, device, choices)
    signature = Signature(schedule)
    arguments = signature.bind({value.name: array for value, array in inputs.items()}, None, None)
    return make_executor(schedule, signature, shares_workspace=False).run(arguments, None)
