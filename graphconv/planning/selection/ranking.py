"""Variants from the cheapest on. Most are so slow by themselves that their fusions need not be worked out."""

import functools
import heapq
from collections.abc import Callable, Iterator, Sequence

from graphconv.core.devices import Device
from graphconv.core.names import UniqueNames
from graphconv.core.problems import ConvProblem
from graphconv.nodes.base import Buffer
from graphconv.planning.lowering import hoist
from graphconv.planning.selection.estimates import Estimate, Task, estimate
from graphconv.planning.selection.savings import surroundings_of
from graphconv.solvers.base import ConvBuffers, Variant

_GAIN_BY_SLICES = 0.9  # at most, as they stay in the cache
# The least that fusion leaves of a variant's own time. Of a join, each convolution counts half of the saving.
_LEFT_BY_FUSION, _LEFT_BY_JOINS = 0.9, 0.6


def cost(option: Estimate, budget: int | None) -> float:
    """Seconds, behind any bytes over budget: a single byte outweighs every plausible time."""
    return option.seconds + (0 if budget is None else max(option.workspace_bytes - budget, 0))


def cheapest_first(
    task: Task, variants: Sequence[Variant], keeps_filters: bool, budget: int | None,
    is_wanted: Callable[[Variant], bool] = lambda _: True,
) -> Iterator[Estimate]:  # fmt: skip
    """Each variant waits at a lower bound of its cost, which is made closer whenever it is the lowest."""
    beside = surroundings_of(task.neighbourhood, task.device).seconds_beside

    def bounds(variant: Variant) -> Iterator[tuple[float, Estimate | None]]:
        if any(map(variant.takes, task.neighbourhood.conv.kept_forms)):  # which the bounds know nothing of
            option = estimate(task, variant, keeps_filters, budget)
            yield cost(option, budget), option
        gain = 1 if budget is None else _GAIN_BY_SLICES
        bare = functools.partial(_bare, task.problem, task.device, variant, keeps_filters)
        seconds, workspace_bytes = bare(variant.units)
        yield (least := gain * (seconds - beside)), None
        if budget is not None:
            if workspace_bytes > budget:
                yield least + max(bare(1)[1] - budget, 0), None
            yield gain * estimate(task, variant, keeps_filters, None).seconds, None
        option = estimate(task, variant, keeps_filters, budget)
        yield cost(option, budget), option

    closer = list(map(bounds, variants))
    waiting: list[tuple[float, int, Estimate | None]] = [(0.0, index, None) for index in range(len(variants))]
    while waiting:
        _, index, option = heapq.heappop(waiting)
        if not is_wanted(variants[index]):
            continue
        if option is None:
            bound, option = next(closer[index])
            heapq.heappush(waiting, (bound, index, option))
        else:
            yield option


@functools.lru_cache(maxsize=1 << 15)
def _bare(
    problem: ConvProblem, device: Device, variant: Variant, keeps_filters: bool, in_flight: int
) -> tuple[float, int]:
    """Its least time and workspace. It has no epilogue and no neighbours, so layers of one shape share it."""
    buffers = {role: Buffer(role, getattr(problem, role)) for role in "xwy"}
    conv = ConvBuffers("conv", problem, names=UniqueNames(), keeps_filters=keeps_filters, kept={}, **buffers)
    ready = {buffers[problem.direction.roles[1]]} if keeps_filters else set()
    _, steps = hoist(variant.lower(conv, in_flight), ready, conv.result)
    may_join = any(node.may_join(device) for step in steps for node in step.nodes)
    seconds = sum(step.seconds(device) for step in steps) * (_LEFT_BY_JOINS if may_join else _LEFT_BY_FUSION)
    used = {buffer for step in steps for buffer in step.buffers}.difference(ready, buffers.values())
    return seconds, sum(buffer.size for buffer in used)
