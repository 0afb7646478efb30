"""Cutting an ATen graph into as few stages as its dependencies allow."""

from torch import fx

from graphconv.torch.compiling.levels import Levels
from graphconv.torch.compiling.results import has_gaps
from graphconv.torch.compiling.stages import Stage
from graphconv.torch.compiling.traced import (
    aten,
    is_member,
)
from graphconv.torch.compiling.training.levels import TrainingLevels
from graphconv.torch.compiling.vocabulary import refusal
from graphconv.torch.options import Options

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


def partition(graph: fx.Graph, options: Options, *, trains: bool = False) -> list[Stage]:
    """In the order in which they run."""
    refusals = _refusals(graph, options, trains)
    while True:
        stages = (TrainingLevels if trains else Levels)(graph, refusals).stages()
        seen = [node for each in stages if each.device for node in {*each.outputs} - each.between_plans]
        if not (with_gaps := list(filter(has_gaps, seen))):
            return stages
        refusals |= dict.fromkeys(with_gaps, "PyTorch needs its result with gaps between the elements")


def _refusals(graph: fx.Graph, options: Options, trains: bool) -> dict[fx.Node, str]:
    refusals: dict[fx.Node, str] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if trains and node.target in _PRODUCTS:
            refusals[node] = "its gradients read transposed matrices, which a plan would copy"
        elif reason := refusals.get(node.all_input_nodes[0]) if is_member(node) else refusal(node, options):
            refusals[node] = reason
    return refusals
