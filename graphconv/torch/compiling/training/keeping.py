"""Which layers keep their Winograd transforms for the backward pass, within a bound on memory."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from graphconv.core.devices import Device
from graphconv.core.problems import Direction
from graphconv.planning.selection.keeping import Keeping, ways_to_keep
from graphconv.runtime.discovery import resolve_device
from graphconv.torch.compiling.moves import FILLS
from graphconv.torch.compiling.traced import aten, example_of, is_fixed, is_incoming_gradient
from graphconv.torch.compiling.training.gradients import CONVOLUTION_GRADIENTS
from graphconv.torch.compiling.training.kept import kept_transform, layer_problem, with_transforms
from graphconv.torch.compiling.training.portions import bytes_of
from graphconv.torch.compiling.training.rewrites import without_aliases
from graphconv.torch.compiling.vocabulary import refusal
from graphconv.torch.options import Options, float32_tolerance
from graphconv.torch.runners import plan_options
from graphconv.tuning import store

# Of the arguments and the saved tensors, which are all alive when the forward pass ends.
MOST_SHARE_OF_MEMORY = 0.05


class _Layer(NamedTuple):
    forward: fx.Node
    backward: fx.Node
    geometry: tuple[Any, ...]  # as `layer_problem` takes it
    ways: Sequence[Keeping]


def keep_transforms(graph: fx.Graph, saved: Collection[fx.Node], options: Options) -> None:
    """In the joint graph. `saved` are the tensors that gradients of convolutions and norms read."""
    arguments = (each for each in graph.find_nodes(op="placeholder") if not is_incoming_gradient(each))
    alive = (each for each in {*arguments, *saved} if "recompute" not in each.meta)
    layers = list(_layers(graph, options))
    room = MOST_SHARE_OF_MEMORY * sum(map(bytes_of, alive))
    for layer, way in zip(layers, within_room([each.ways for each in layers], room), strict=True):
        if way:
            _keep(layer, way)


def within_room(ways: Sequence[Sequence[Keeping]], room: float) -> list[Keeping | None]:
    """One way for each layer, or none. Bytes go first to where they save the most time."""
    taken: list[Keeping | None] = [None] * len(ways)
    waiting = [(-way.seconds / way.nbytes, index, way) for index, own in enumerate(ways) for way in own]
    heapq.heapify(waiting)
    while waiting:
        rank, index, way = heapq.heappop(waiting)
        _, seconds, nbytes = taken[index] or Keeping((), 0.0, 0)
        if way.nbytes <= nbytes or way.nbytes - nbytes > room:
            continue
        if (now := (seconds - way.seconds) / (way.nbytes - nbytes)) > rank:  # its layer has taken another
            heapq.heappush(waiting, (now, index, way))
        else:
            taken[index], room = way, room - (way.nbytes - nbytes)
    return taken


def planned_device(device: torch.device) -> Device | None:
    """None where nothing is kept."""
    return resolve_device(device, None, "torch.compile") if device.type == "cuda" else None


def _layers(graph: fx.Graph, options: Options) -> Iterator[_Layer]:
    """A checkpoint asks for less memory, so its layers keep nothing."""
    gradients = {
        (*map(without_aliases, node.args[1:3]), repr(node.args[4:-1])): node
        for node in graph.find_nodes(op="call_function", target=CONVOLUTION_GRADIENTS)
    }
    constants = _constants(graph)
    for forward in graph.find_nodes(op="call_function", target=aten.convolution.default):
        source, weight, _, stride, padding, dilation, transposed, _, groups = forward.args
        backward = gradients.pop((*map(without_aliases, (source, weight)), repr(forward.args[3:])), None)
        x, w = map(example_of, (source, weight))
        is_plain = is_fixed(x) and is_fixed(w) and set(stride) == {1} and not transposed
        if backward is None or not is_plain or "recompute" in forward.meta or constants & {source, weight}:
            continue
        device = planned_device(x.device)
        if device is None or refusal(forward, options) or refusal(backward, options):
            continue
        geometry = list(x.shape), list(w.shape), padding, dilation, groups
        needed = zip((Direction.BACKWARD_DATA, Direction.BACKWARD_WEIGHTS), backward.args[-1], strict=False)
        terms = plan_options(device, options.workspace_limit, "torch.compile")
        terms = replace(
            terms,
            algorithm=tuple(options.algorithm.split(",")),
            tolerance=options.tolerance
            or (float32_tolerance(x.device) if x.dtype == torch.float32 else None),
            tuned=store.load(terms.tuning_store, device),
        )
        problem = layer_problem(x.dtype, *geometry, weights_last=w.stride(1) == 1)
        directions = [direction for direction, is_needed in needed if is_needed]
        if ways := ways_to_keep(problem, directions, device, terms):
            yield _Layer(forward, backward, geometry, ways)


def _constants(graph: fx.Graph) -> set[fx.Node]:
    """Fills, and what follows from them alone. A plan holds those, and transforms them only once."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "call_function" and (node.target in FILLS or found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


def _keep(layer: _Layer, way: Keeping) -> None:
    forward, backward, geometry, _ = layer
    graph, weight = forward.graph, example_of(without_aliases(forward.args[1]))
    problem = layer_problem(weight.dtype, *geometry)

    def added(
        before: fx.Node, target: Any, arguments: Any, example: Any, policy: CheckpointPolicy
    ) -> fx.Node:
        with graph.inserting_before(before):
            node = graph.call_function(target, arguments)
        node.meta = before.meta | {"val": example, "recompute": policy, "ac_graph_id": -1}
        node.meta.pop("tensor_meta", None)
        return node

    (_, tile, mirrored), kept = way.forms[0], []
    for form in way.forms:
        with weight.fake_mode:
            example = weight.new_empty(form.spec(problem).shape, dtype=torch.int8)
        arguments = forward.args["xw".index(form.role)], form.role, list(tile), mirrored, *geometry
        kept.append(added(forward, kept_transform, arguments, example, CheckpointPolicy.MUST_SAVE))
    roles = "".join(form.role for form in way.forms)
    for node, place in ((forward, 1), (backward, 2)):
        arguments = node.args[place], kept, roles, list(tile), mirrored
        node.update_arg(
            place, added(node, with_transforms, arguments, weight, CheckpointPolicy.MUST_RECOMPUTE)
        )
