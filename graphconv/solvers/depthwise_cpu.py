"""The CPU's direct variant for a channels-last depthwise layer, which stages nothing."""

import math
from dataclasses import dataclass

from graphconv.arithmetic import SUM_ERROR
from graphconv.devices import Device
from graphconv.dtypes import ROUNDING_ERROR, DType
from graphconv.nodes.base import Step
from graphconv.nodes.cpu.layout import LANES
from graphconv.nodes.depthwise_rows import DepthwiseRows, scratch_bytes
from graphconv.problems import ConvProblem, Direction
from graphconv.solvers import cpu_cost
from graphconv.solvers.base import Site, Variant
from graphconv.solvers.rearranging import copy_step
from graphconv.tensors import TensorSpec


def takes_rows(problem: ConvProblem) -> bool:
    is_depthwise = problem.group_in_channels == problem.group_out_channels == 1
    in_vectors = problem.x.strides[1] == 1 and problem.groups % LANES == 0 and not problem.is_integer
    return problem.direction is Direction.FORWARD and is_depthwise and in_vectors and problem.y.size > 0


@dataclass(frozen=True)
class RowsVariant(Variant):
    """Its units are threads, each of which has a scratch."""

    problem: ConvProblem
    device: Device

    @property
    def name(self) -> str:
        return "direct_rows"

    @property
    def error(self) -> float:
        taps = math.prod(self.problem.filter_shape)
        return math.hypot(SUM_ERROR * math.sqrt(taps), ROUNDING_ERROR[self.problem.y.dtype])

    @property
    def units(self) -> int:
        useful = int(cpu_cost.depthwise_seconds(self.problem, self.device) / (2 * cpu_cost.WAKE_SECONDS))
        return max(1, min(self.device.processors, useful))

    def lower(self, site: Site, in_flight: int) -> list[Step]:
        shape = self.problem.w.shape
        filters = site.new_buffer(
            "filters", TensorSpec.dense(shape, DType.FLOAT32, (*range(1, len(shape)), 0))
        )
        scratch = TensorSpec.dense((scratch_bytes(self.problem),), DType.UINT8)
        rows = DepthwiseRows(
            operation=site.operation,
            problem=self.problem,
            x=site.x,
            filters=filters,
            y=site.y,
            bias=site.bias,
            residual=site.residual,
            epilogue=site.epilogue,
            scratch=site.new_buffer("row_scratch", scratch, in_flight),
        )
        return [copy_step(site, "filters", site.w, filters, self.device), Step.whole(rows, in_flight)]
