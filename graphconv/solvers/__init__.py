"""Solvers turn a convolution into nodes. A new algorithm is one more entry in SOLVERS."""

from graphconv.solvers.base import Solver
from graphconv.solvers.direct.cpu import CpuDirect
from graphconv.solvers.direct.gpu import GpuDirect
from graphconv.solvers.grouped import Grouped
from graphconv.solvers.implicit_gemm.cpu import CpuImplicitGemm
from graphconv.solvers.implicit_gemm.gpu import GpuImplicitGemm
from graphconv.solvers.packed_taps import PackedTaps
from graphconv.solvers.per_device import PerDevice
from graphconv.solvers.subpixel import Subpixel
from graphconv.solvers.turned import OrTurned
from graphconv.solvers.window_gemm import WindowGemm
from graphconv.solvers.winograd.fused import FusedWinogradSolver
from graphconv.solvers.winograd.rows import RowsWinogradSolver
from graphconv.solvers.winograd.staged import StagedWinograd

_FOR_ANY_STRIDE = (
    PerDevice("implicit_gemm", CpuImplicitGemm(), OrTurned(GpuImplicitGemm())),
    PerDevice("direct", CpuDirect(), GpuDirect()),
)

# The planner remembers what these offer for each problem, so enter a solver before the first plan.
SOLVERS: list[Solver] = [
    StagedWinograd(),
    OrTurned(FusedWinogradSolver()),
    OrTurned(RowsWinogradSolver()),
    *_FOR_ANY_STRIDE,
    Subpixel(_FOR_ANY_STRIDE),
    PackedTaps(),
    WindowGemm(),
    Grouped(),
]
