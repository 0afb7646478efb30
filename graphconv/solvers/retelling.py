"""Variants that tell their problem as another, which a second variant solves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graphconv.core.engines import Engine
from graphconv.solvers.base import Variant


@dataclass(frozen=True)
class Retold(Variant):
    """Its `lower` puts the operands in the other form, and hands them to `inner`."""

    inner: Variant

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def engine(self) -> Engine | None:
        return self.inner.engine

    @property
    def family(self) -> object:
        return type(self), self.inner.family

    @property
    def settings(self) -> Mapping[str, int]:
        return self.inner.settings

    def alternatives(self) -> Iterator[Variant]:
        return (replace(self, inner=other) for other in self.inner.alternatives())

    def with_settings(self, settings: Mapping[str, int]) -> Variant | None:
        inner = self.inner.with_settings(settings)
        return None if inner is None else replace(self, inner=inner)

    @property
    def error(self) -> float:
        return self.inner.error

    @property
    def rounds_operands(self) -> bool:
        return self.inner.rounds_operands

    @property
    def reads_gaps(self) -> bool:
        return self.inner.reads_gaps

    @property
    def units(self) -> int:
        return self.inner.units
