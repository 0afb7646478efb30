"""What staged Winograd's variants around a library's GEMM have in common."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.engines import Engine
from graphconv.core.problems import ConvProblem
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import Variant
from graphconv.solvers.winograd.gemm_engines import GemmEngine


@dataclass(frozen=True)
class WinogradVariant(Variant):
    problem: ConvProblem
    device: Device
    tiling: Tiling
    domain: Domain
    gemm: GemmEngine

    @property
    def engine(self) -> Engine:
        return self.gemm.engine

    @property
    def settings(self) -> Mapping[str, int]:
        return self.gemm.settings

    def alternatives(self) -> Iterator[Variant]:
        return (replace(self, gemm=gemm) for gemm in self.gemm.alternatives())

    @property
    def name(self) -> str:
        return self.tiling.variant_name(self.domain)
