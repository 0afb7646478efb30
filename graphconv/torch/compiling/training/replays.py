"""What eager mode's autograd graph allows and a compiled backward pass does not, by making the call again.

Nothing shows in the forward pass that gradients of gradients will be wanted, as for a gradient penalty. So
each call leaves a hook on its node of the autograd graph. Under `create_graph=True` the hook runs the call
again in eager PyTorch, and gives that one's gradients. See also `links` and `unread`.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge

from graphconv.core.errors import InvalidValueError
from graphconv.torch.compiling.traced import device_of, is_random
from graphconv.torch.compiling.training.batched import is_batched
from graphconv.torch.compiling.training.links import linked, related_results
from graphconv.torch.compiling.training.unread import Dependence, Gradients
from graphconv.torch.compiling.whole_calls import as_written
from graphconv.torch.memory_orders import dense_in_order
from graphconv.torch.options import DEVICE_TYPES


class AsInEagerMode:
    def __init__(
        self, compiled: Callable[..., Any], module: fx.GraphModule, forward: fx.Graph,
        overwritten: Collection[int], backwards: Sequence[Dependence],
    ) -> None:  # fmt: skip
        """`module` is Dynamo's graph. The call writes over the arguments `overwritten`, and needs them.

        `backwards` gets its entry when the backward graph is compiled.
        """
        self.backwards, self._related = backwards, related_results(module.graph)
        self._compiled, self.module, self.overwritten = compiled, module, overwritten
        self.autocasts = [
            (kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)
            for kind in DEVICE_TYPES
        ]
        self.random_devices = {device_of(node) for node in forward.nodes if is_random(node)} - {None}
        examples = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
        self.activations = [
            index
            for index, example in enumerate(examples)
            if isinstance(example, Tensor) and example.ndim > 1 and not isinstance(example, nn.Parameter)
        ]

    def __call__(self, *arguments: Any) -> Any:
        replay, first_number = _Replay(self, arguments), torch._C._autograd._get_sequence_nr()
        results = self._compiled(*arguments)
        replay.attach([*results, *(arguments[index] for index in self.overwritten)], first_number)
        return linked(results, self._related, replay.results) if self._related else results


class _Keep(torch.autograd.Function):
    """Saves tensors as any layer does, so that a checkpoint around the call still frees them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, device="cpu")


@dataclass(frozen=True)
class _Place:
    """Of one of the node's outputs, among the call's results and then the arguments that it writes."""

    index: int
    is_base: bool  # of the view that is there
    strides: Sequence[int]

    def order(self) -> list[int]:
        return sorted(range(len(self.strides)), key=lambda axis: -self.strides[axis])


class _Replay:
    """One call, with what it takes to make it again."""

    def __init__(self, call: AsInEagerMode, arguments: Sequence[Any]) -> None:
        self._call, self._arguments = call, list(arguments)
        self._places: dict[int, _Place] = {}
        # By the number of its backward pass, as a later pass may free it.
        self._again: dict[int, tuple[dict[tuple[Any, int], Tensor], list[Any]]] = {}
        self._edges = {at: _edge(arguments[at]) for at in call.overwritten if arguments[at].requires_grad}
        for index in call.overwritten:
            self._arguments[index] = arguments[index].clone()
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        kept = [self._arguments[index] for index in call.activations]
        self._kept = _Keep.apply(anchor, kept) if kept else None  # type: ignore[no-untyped-call]
        for index in call.activations:
            self._arguments[index] = None
        self._states = {
            device: _generator(device).get_state()
            for device in call.random_devices
            if device and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        }

    def attach(self, results: Sequence[Any], first_number: int) -> None:
        """The call's node is the only compiled one whose sequence number is at least `first_number`."""
        own = None
        for index, result in enumerate(results):
            if isinstance(result, Tensor) and result.grad_fn is not None:
                for node, number, is_base in _makers(result):
                    if (
                        node
                        and node.name() == "CompiledFunctionBackward"
                        and node._sequence_nr() >= first_number
                    ):
                        own = node
                        made = result._base if is_base and result._base is not None else result
                        strides = made.stride() if made.layout == torch.strided and not made.is_nested else ()
                        self._places.setdefault(number, _Place(index, is_base, strides))
                        break
        if own is not None:
            own.register_prehook(self._before_backward)
            own.register_hook(self._after_backward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_backward(self, incoming: Gradients) -> Gradients | None:
        """PyTorch would copy a gradient into its result's order, in a way that a batch of them refuses."""
        batched = {
            number: dense_in_order(gradient, place.order())
            for number, place in self._places.items()
            if (gradient := incoming[number]) is not None and is_batched(gradient)
        }
        return tuple(batched.get(number, each) for number, each in enumerate(incoming)) if batched else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # compiled autograd would trace it
    def _after_backward(self, found: Gradients, incoming: Gradients) -> Gradients | None:
        if torch.is_grad_enabled():
            return self._differentiable(found, incoming)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._arguments, self._kept, self._again = [], None, {}
        own = [incoming[number] for number in sorted(self._places)]
        if self._call.backwards and any(gradient is None for gradient in own):
            return self._call.backwards[0].without_unread(found, own)
        return None

    def results(self) -> list[Any]:
        return self._made_again()[1]

    def _differentiable(self, found: Gradients, incoming: Gradients) -> Gradients:
        wanted = {number: gradient for number, gradient in enumerate(incoming) if gradient is not None}
        if not wanted.keys() <= self._places.keys():
            raise InvalidValueError(
                "torch.compile: create_graph=True cannot follow a write to arguments that share memory: "
                "leave this part of the model uncompiled"
            )
        sources, results = self._made_again()
        places = [self._places[number] for number in wanted]
        outputs = [results[each.index]._base if each.is_base else results[each.index] for each in places]
        gradients = torch.autograd.grad(
            outputs, list(sources.values()), list(wanted.values()), create_graph=True, allow_unused=True
        )
        by_edge = dict(zip(sources, gradients, strict=True))
        edges = torch._C._current_autograd_node().next_functions
        return tuple(
            None if old is None else by_edge.pop(edge, None) for old, edge in zip(found, edges, strict=True)
        )

    @torch.enable_grad()
    def _made_again(self) -> tuple[dict[tuple[Any, int], Tensor], list[Any]]:
        """What stands for the arguments that need gradients, by their edges, and the results."""
        if (task := torch._C._current_graph_task_id()) in self._again:
            return self._again[task]
        arguments = list(self._arguments)
        if self._kept is not None:
            for index, tensor in zip(self._call.activations, self._kept.grad_fn.saved_tensors, strict=True):
                arguments[index] = tensor
        # Each gets a view of its own, as one argument may have been made from another.
        sources: dict[tuple[Any, int], Tensor] = {}
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor) and argument.requires_grad:
                edge = self._edges.get(index) or _edge(argument)
                arguments[index] = sources.setdefault(edge, argument.view_as(argument))
        self._again = {task: (sources, self._run_again(arguments))}
        return self._again[task]

    def _run_again(self, arguments: Sequence[Any]) -> list[Any]:
        """On copies of what it may write, such as a batch norm's statistics."""
        call = self._call
        given = [
            each.clone()
            if isinstance(each, Tensor) and (index in call.overwritten or not each.requires_grad)
            else each
            for index, each in enumerate(arguments)
        ]
        with contextlib.ExitStack() as stack:
            for kind, dtype in call.autocasts:
                if dtype or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            for device, state in self._states.items():
                generator = _generator(device)
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            stack.enter_context(as_written())
            return [*call.module(*given), *(given[index] for index in call.overwritten)]


def _edge(tensor: Tensor) -> tuple[Any, int]:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _makers(result: Tensor) -> Iterator[tuple[Any, int, bool]]:
    """The nodes that may have made it: directly, as what was copied into it, or as the base of a view."""
    yield result.grad_fn, result.output_nr, False
    base = result if result._base is None else result._base
    if base.grad_fn is not None and base.grad_fn.name().startswith("torch::autograd::Copy"):
        yield *base.grad_fn.next_functions[-1], False
    yield base.grad_fn, base.output_nr, True


def _generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
