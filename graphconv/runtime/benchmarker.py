"""Trying many schedules on the same operands, which are put on the device once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from graphconv.planning.schedule import Schedule

# All ones is a NaN in every float type.
POISON = 0xFF


class Runner(ABC):
    """One schedule, compiled and set up."""

    @abstractmethod
    def result(self) -> NDArray[Any]:
        """Its first output, computed in poisoned memory. The array is valid until the next run."""

    @abstractmethod
    def seconds(self) -> float:
        """One sample of a run's time."""


class Benchmarker(ABC):
    """All its schedules have the same inputs, constants and outputs, and share one workspace.

    An output may have gaps, as a convolution's part of a concatenation does. The CPU's takes only one.
    """

    @abstractmethod
    def load(self, schedule: Schedule, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Take the data of the inputs and the constants, by name, for schedules like this one.

        Runners from before must not be used again.
        """

    @abstractmethod
    def mount(self, schedule: Schedule) -> Runner:
        """Compile what is missing, run the setup, and run once."""

    def compile_ahead(self, schedules: Sequence[Schedule]) -> None:
        """Compile these in the background, in order, instead of whatever still waits its turn."""
        return

    def first_ready(self, schedules: Sequence[Schedule], timeout: float) -> int | None:
        """Of schedules given to `compile_ahead`, the first that waits for the compiler no longer."""
        return 0

    def close(self) -> None:
        return
