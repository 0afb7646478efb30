"""Results from which later results were computed, as an activation that a forward hook keeps is.

To autograd a compiled graph's results are siblings, so such an activation would get no gradient from the
layers after it, which Grad-CAM needs. So each related result passes through a node that has the earlier ones
as inputs. Where someone looks at an earlier one's gradient, the later node supplies its share from an eager
replay. The earlier node takes that out again, as the compiled backward pass has it already.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensor

from graphconv.torch.compiling.training.batched import is_batched
from graphconv.torch.compiling.training.unread import Gradients, results_of, sources_among

# The call's results once more, from eager PyTorch.
Replay = Callable[[], Sequence[Any]]


def related_results(graph: fx.Graph) -> dict[int, list[int]]:
    """In a graph of Dynamo's: those with a relative, in order of making, each with its ancestors.

    Those that share memory are left out, so that autograd still follows a write to one of them.
    """
    results = results_of(graph)
    memories = collections.Counter(map(_memory, (*graph.find_nodes(op="placeholder"), *results)))
    places = {
        node: index
        for index, node in enumerate(results)
        if node and _memory(node) is not None and memories[_memory(node)] == 1
    }
    nodes = [node for node in graph.nodes if node in places]
    sources = sources_among(graph, nodes)
    ancestors = {
        places[node]: [places[other] for bit, other in enumerate(nodes[:index]) if sources[node] >> bit & 1]
        for index, node in enumerate(nodes)
    }
    earlier = {place for each in ancestors.values() for place in each}
    return {place: each for place, each in ancestors.items() if each or place in earlier}


def linked(results: Sequence[Any], related: Mapping[int, Sequence[int]], replay: Replay) -> list[Any]:
    handed, links = list(results), dict[int, _Link]()
    for place, ancestors in related.items():
        result = results[place]
        if type(result) is Tensor and result.grad_fn:
            earlier = [links[each] for each in ancestors if each in links]
            links[place] = link = _Link(place, earlier, replay)
            handed[place] = _pass_through(link, result, *(handed[each.place] for each in earlier))
            link.follow(handed[place])
    return handed


def _memory(node: fx.Node | None) -> torch.UntypedStorage | None:
    """Of a plain tensor that needs gradients."""
    example = node.meta.get("example_value") if node else None
    is_plain = type(example) is FakeTensor and example.layout == torch.strided
    return example.untyped_storage() if example is not None and is_plain and example.requires_grad else None


class _Link:
    def __init__(self, place: int, earlier: Sequence["_Link"], replay: Replay) -> None:
        self.place, self._earlier, self._replay = place, earlier, replay
        self._supplied: dict[int, Tensor] = {}  # by the later ones, in the backward pass of that number

    def follow(self, result: Tensor) -> None:
        """Its hooks outlive it, and their table is made for the first."""
        result.register_hook(torch.clone).remove()
        self._result, self._hooks = weakref.ref(result), result._backward_hooks
        self._zeros = functools.partial(torch.zeros, result.shape, dtype=result.dtype, device=result.device)

    def _is_looked_at(self) -> bool:
        """Autograd tells only that a pass is for chosen tensors, and not which those are."""
        result, is_for_all = self._result(), torch.autograd._is_checkpoint_valid()
        return bool(self._hooks) or (result is not None and (result.retains_grad or not is_for_all))

    def gradients(self, gradient: Tensor | None) -> Gradients:
        """For the compiled result, and then for the earlier ones."""
        task, is_differentiable = torch._C._current_graph_task_id(), torch.is_grad_enabled()
        if gradient is not None and task in self._supplied:
            gradient = gradient - self._supplied.pop(task)
            gradient = gradient if is_differentiable or is_batched(gradient) or gradient.any() else None
        wanted = [each for each in self._earlier if each._is_looked_at()]
        shares: dict[_Link, Tensor | None] = {}
        if gradient is not None and wanted:
            again = self._replay()
            found = torch.autograd.grad(
                again[self.place], [again[each.place] for each in wanted], gradient, True, is_differentiable,
                allow_unused=True,
            )  # fmt: skip
            shares = dict(zip(wanted, found, strict=True))
        for link, share in shares.items():
            if share is not None:
                link._supplied = {task: share + link._supplied.get(task, 0)}
        given = gradient, *map(shares.get, self._earlier)
        if compiled_autograd.in_compiled_autograd_region:  # which has traced additions of them
            pairs = zip((self, *self._earlier), given, strict=True)
            return tuple(link._zeros() if each is None else each for link, each in pairs)
        return given


class _PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link, result: Tensor, *earlier: Tensor) -> Tensor:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return result.detach()  # a view could not be written to

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # compiled autograd would trace it
    def backward(ctx: Any, gradient: Tensor | None) -> Gradients:
        return None, *ctx.link.gradients(gradient)


_pass_through: Callable[..., Tensor] = _PassThrough.apply
