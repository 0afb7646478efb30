"""Direct convolution on a GPU. It takes every problem, and wins where a group has very few channels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graphconv.arithmetic import SUM_ERROR
from graphconv.devices import Device
from graphconv.dtypes import ROUNDING_ERROR, DType
from graphconv.nodes import depthwise, direct, geometry
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.nodes.launches import INDEX_LIMIT, WARP
from graphconv.nodes.result_writer import ResultWriter
from graphconv.problems import ConvProblem, Direction
from graphconv.sizes import ceil_div
from graphconv.solvers import gpu_cost
from graphconv.solvers.base import Site, Solver, Variant, unsupported_device
from graphconv.solvers.rearranging import copy_step, split_groups
from graphconv.solvers.split_reduction import split_writer
from graphconv.tensors import TensorSpec

# A thread of the weight gradient takes enough points to be worth its partial result, and few enough for fp32.
_FEWEST_POINTS = 32
_MOST_POINTS = 1 << 14


@dataclass(frozen=True)
class DirectVariant(Variant):
    problem: ConvProblem
    device: Device

    @property
    def name(self) -> str:
        return "direct_int32" if self.problem.sources[0].dtype is DType.INT8 else "direct_fp32"

    @property
    def error(self) -> float:
        problem = self.problem
        if problem.sources[0].dtype is DType.INT8:
            return 0.0
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            terms = max(min(self._points, _MOST_POINTS), ceil_div(self._points, self.units)) + self.units // 8
        else:
            terms = geometry.most_taps(problem) * geometry.group_channels(problem)[0]
        return math.hypot(SUM_ERROR * math.sqrt(terms), ROUNDING_ERROR[problem.result.dtype])

    @property
    def units(self) -> int:
        """The weight gradient's partial results."""
        if self.problem.direction is not Direction.BACKWARD_WEIGHTS:
            return 1
        threads = direct.WeightThreads.of(self.problem)
        to_fill = self.device.processors * threads.resident_blocks * direct.THREADS // threads.per_partial
        return max(min(to_fill, self._points // _FEWEST_POINTS), self._fewest_splits)

    @property
    def _points(self) -> int:
        return self.problem.y.size // self.problem.y.shape[1]

    @property
    def _fewest_splits(self) -> int:
        return max(1, ceil_div(self._points, _MOST_POINTS))

    def lower(self, site: Site, in_flight: int) -> list[Step]:
        if self.problem.direction is Direction.BACKWARD_WEIGHTS:
            return self._weight_gradient(site, max(in_flight, self._fewest_splits))
        if site.result.spec.size == 0:
            return []
        weights, copy = _weights_by_tap(site, self.device)
        writer, _ = split_writer(site, 1)
        source = site.x if self.problem.direction is Direction.FORWARD else site.y
        return [copy, Step.whole(self._convolution(site, source, weights, writer))]

    def _convolution(self, site: Site, source: Buffer, weights: Buffer, writer: ResultWriter) -> Node:
        return direct.DirectConv(
            operation=site.operation, problem=self.problem, first=source, second=weights, writer=writer
        )

    def _weight_gradient(self, site: Site, splits: int) -> list[Step]:
        along_channels = direct.WeightThreads.of(self.problem).along_channels
        ways = 1 if along_channels else min(WARP, splits, max(self.problem.y.shape[-1] // 4, 1))
        writer, total = split_writer(
            site,
            max(splits // ways, ceil_div(self._fewest_splits, ways)) * ways,
            order=(*range(2, 2 + self.problem.rank), 1, 0),
        )
        node = direct.DirectWeightGradient(
            operation=site.operation,
            problem=self.problem,
            first=site.x,
            second=site.y,
            writer=writer,
            ways=ways,
        )
        return [Step.whole(node), *total]


class RepackedVariant(DirectVariant):
    """The weight gradient from channels-last copies of x and dy, which `problem` describes."""

    @property
    def name(self) -> str:
        return f"{super().name}_repacked"

    def lower(self, site: Site, in_flight: int) -> list[Step]:
        x, y = site.new_buffer("x", self.problem.x), site.new_buffer("dy", self.problem.y)
        copies = [copy_step(site, "x", site.x, x, self.device), copy_step(site, "dy", site.y, y, self.device)]
        return copies + super().lower(replace(site, problem=self.problem, x=x, y=y), in_flight)


@dataclass(frozen=True)
class SlidingVariant(DirectVariant):
    """Depthwise at stride 1, with `points` results along W to a thread."""

    points: int

    @property
    def name(self) -> str:
        return f"{super().name}_sliding"

    @property
    def settings(self) -> Mapping[str, int]:
        return {"points": self.points}

    def alternatives(self) -> Iterator[Variant]:
        ranked = _ranked_run_lengths(self.problem, self.device)
        return (replace(self, points=points) for points in ranked if points != self.points)

    def _convolution(self, site: Site, source: Buffer, weights: Buffer, writer: ResultWriter) -> Node:
        return depthwise.SlidingDepthwise(
            operation=site.operation,
            problem=self.problem,
            first=source,
            second=weights,
            writer=writer,
            points=self.points,
        )


def _ranked_run_lengths(problem: ConvProblem, device: Device) -> list[int]:
    lengths = (n for n in depthwise.run_lengths(problem) if depthwise.thread_count(problem, n) <= INDEX_LIMIT)
    return sorted(lengths, key=lambda points: gpu_cost.sliding_seconds(problem, points, device))


class GpuDirect(Solver):
    name = "direct"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            count = max(problem.y.size // problem.y.shape[1], 2 * problem.w.size)
        else:
            count = direct.threads_per_phase(problem) * math.prod(geometry.phases(problem))
        if max(count, problem.w.size, 2 * geometry.longest_reach(problem)) > INDEX_LIMIT:
            return f"counts its points, threads and weights up to {INDEX_LIMIT:,}: split the input"
        return unsupported_device(device)

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        yield DirectVariant(problem, device)
        if lengths := _ranked_run_lengths(problem, device):
            yield SlidingVariant(problem, device, lengths[0])
        if problem.direction is Direction.BACKWARD_WEIGHTS and problem.x.size and not problem.x.channels_last:
            x, y = (TensorSpec.activations(t.shape, t.dtype, channels_last=True) for t in problem.sources)
            yield RepackedVariant(replace(problem, x=x, y=y), device)


def _weights_by_tap(site: Site, device: Device) -> tuple[Buffer, Step]:
    """A copy whose memory order is (filter..., source channel, group, result channel)."""
    grouped = split_groups(site.w, 0, site.problem.groups).spec
    produced, gathered = (1, 2) if site.problem.direction is Direction.FORWARD else (2, 1)
    order = (*range(3, len(grouped.shape)), gathered, 0, produced)
    weights = site.new_buffer("filters", TensorSpec.dense(grouped.shape, grouped.dtype, order))
    return weights, copy_step(site, "filter", site.w.view(grouped.shape, grouped.strides), weights, device)
