"""Solvers turn a convolution into nodes. A new algorithm is one more entry in SOLVERS."""

from graphconv.solvers.base import Solver
from graphconv.solvers.direct_cpu import CpuDirect
from graphconv.solvers.direct_gpu import GpuDirect
from graphconv.solvers.fused_winograd import FusedWinogradSolver
from graphconv.solvers.implicit_gemm_cpu import CpuImplicitGemm
from graphconv.solvers.implicit_gemm_gpu import GpuImplicitGemm
from graphconv.solvers.per_device import PerDevice
from graphconv.solvers.staged_winograd import StagedWinograd

SOLVERS: tuple[Solver, ...] = (
    StagedWinograd(),
    FusedWinogradSolver(),
    PerDevice("implicit_gemm", CpuImplicitGemm(), GpuImplicitGemm()),
    PerDevice("direct", CpuDirect(), GpuDirect()),
)
