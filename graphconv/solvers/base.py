"""What the planner asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphconv.core.devices import MINIMUM_COMPUTE_CAPABILITY, Device
from graphconv.core.engines import Engine
from graphconv.core.names import UniqueNames
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Step
from graphconv.numerics.winograd.keeping import KeptForm


class Kept(NamedTuple):
    """A transform that lies ready."""

    form: KeptForm
    values: Buffer
    exponents: Buffer

    @classmethod
    def within(cls, memory: Buffer, form: KeptForm, problem: ConvProblem) -> "Kept":
        values, exponents = form.parts(replace(problem, direction=Direction.FORWARD))
        places = (values, memory.offset), (exponents, memory.offset + values.nbytes)
        return cls(form, *(Buffer(memory.name, spec, base=memory.storage, offset=at) for spec, at in places))


@dataclass(frozen=True)
class ConvBuffers:
    """One convolution in a graph, with the buffers that connect it to the rest.

    x, w and y keep their roles in every direction, and have the problem's specs. They may be views of
    dense memory in any order of axes, at an aligned offset. The result may have gaps, and so may the first
    source of a variant that `reads_gaps`. A solver computes the bare convolution: the planner then offers
    the bias and the epilogue to the node that writes the result.
    """

    operation: str
    problem: ConvProblem
    x: Buffer
    w: Buffer
    y: Buffer
    names: UniqueNames
    keeps_filters: bool = True  # steps that read nothing but the filters will run only once
    kept: Mapping[str, Kept] = field(default_factory=dict)  # by role, those that the variant `takes`

    @property
    def source(self) -> Buffer:
        """The first of the two that are read."""
        source: Buffer = getattr(self, self.problem.direction.roles[0])
        return source

    @property
    def result(self) -> Buffer:
        result: Buffer = getattr(self, self.problem.direction.roles[2])
        return result

    def new_buffer(self, role: str, spec: TensorSpec, copies: int = 1) -> Buffer:
        return Buffer(self.names.claim(f"{self.operation}.{role}"), spec, copies)


class Variant(ABC):
    """One way to compute one problem on one device. Its name, engine and settings tell it from all others."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Parts joined by `_`, from the general to the particular, so that a prefix selects a family."""

    @property
    def engine(self) -> Engine | None:
        """None where there is no GEMM."""
        return None

    @property
    def family(self) -> object:
        """Equal for variants that share their kernels' strengths, and their cost model's errors."""
        return type(self), self.engine

    @property
    def settings(self) -> Mapping[str, int]:
        """Its kernels' configuration. A solver offers the one that the cost model likes best."""
        return {}

    def alternatives(self) -> Iterator["Variant"]:
        """The same name and engine with each other setting that is worth timing, the likeliest first."""
        return iter(())

    def with_settings(self, settings: Mapping[str, int]) -> "Variant | None":
        """None unless it can run so. They need not be worth timing: a stored choice outlasts a cost model."""
        return next((each for each in (self, *self.alternatives()) if each.settings == settings), None)

    @property
    @abstractmethod
    def error(self) -> float:
        """The predicted relative L2 error, with the rounding of the result."""

    @property
    def rounds_operands(self) -> bool:
        """Whether what it multiplies is other than the operands as they are, and so may be rounded again."""
        return True

    @property
    def preparation(self) -> Hashable:
        """Equal, and not None, for variants that may share what they make of a tensor that both read."""
        return None

    @property
    def keepable_tile(self) -> Shape:
        """The tile of the kept transforms that it could read, if any."""
        return ()

    def takes(self, form: KeptForm) -> bool:
        """Whether it reads such a transform of one of its sources, instead of making its own."""
        return form.tile == self.keepable_tile

    @property
    def reads_gaps(self) -> bool:
        """Whether its first source may be part of a larger channels-last tensor. If not, it gets a copy."""
        return False

    @property
    @abstractmethod
    def units(self) -> int:
        """How many pieces the work can be sliced into."""

    @abstractmethod
    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        """Steps that hold at most `in_flight` units at once, or as few as the variant can.

        The workspace they need must not shrink as `in_flight` grows.
        """


def unsupported_device(device: Device) -> str | None:
    """The refusal that all GPU kernels share: they use Ampere's instructions."""
    if device.is_gpu and device.compute_capability < MINIMUM_COMPUTE_CAPABILITY:
        return "needs compute capability {}.{} or later".format(*MINIMUM_COMPUTE_CAPABILITY)
    return None


class Solver(ABC):
    name: str

    @property
    def suffixes(self) -> tuple[str, ...]:
        """What its variants' names add to its own, on any problem and device: "fp32" for `<name>_fp32`."""
        return ()

    @abstractmethod
    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        """Why the solver does not apply, in words, or None if it does."""

    @abstractmethod
    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]: ...
