"""Solvers turn a convolution into nodes. A new algorithm is one more entry in SOLVERS."""

from graphconv.solvers.base import Solver
from graphconv.solvers.staged_winograd import StagedWinograd

SOLVERS: tuple[Solver, ...] = (StagedWinograd(),)
