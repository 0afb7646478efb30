"""The back end of `torch.compile(model, backend="graphconv")`.

PyTorch turns Dynamo's graph into ATen operators that change nothing in place, and in training into a forward
and a backward graph of those. Plans then compute all of that which they can, and Inductor the rest.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._guards import TracingContext
from torch.autograd import forward_ad

from graphconv.core.errors import InvalidValueError
from graphconv.core.sizes import truth_value
from graphconv.torch.compiling.capturing import CapturedPipeline, can_be_captured
from graphconv.torch.compiling.leftovers import Leftovers
from graphconv.torch.compiling.partitioning import partition
from graphconv.torch.compiling.pipeline import Pipeline
from graphconv.torch.compiling.traced import BUFFER, NAME, PARAMETER, ROLE, aten
from graphconv.torch.compiling.training.batched import UnlessBatched
from graphconv.torch.compiling.training.biases import spare_idle_biases
from graphconv.torch.compiling.training.calls import CALLS
from graphconv.torch.compiling.training.replays import AsInEagerMode
from graphconv.torch.compiling.training.saving import split_joint_graph
from graphconv.torch.compiling.training.unread import Dependence
from graphconv.torch.compiling.training.upsampling import fold_upsampling
from graphconv.torch.compiling.vocabulary import decompositions
from graphconv.torch.compiling.whole_calls import keep_calls_whole
from graphconv.torch.compiling.writes import (
    WithWrites,
    read_and_written_arguments,
    rebinds_a_tensor,
    taken_out_writes,
    written_arguments,
)
from graphconv.torch.options import Options, parse_options
from graphconv.torch.tensor_subclasses import has_plain_data, plain

_WHAT = 'torch.compile(backend="graphconv")'
_DEFAULTS = {
    "algorithm": "auto",
    "tolerance": None,
    "workspace_limit": None,
    "cache_weights": False,
    "check_data": True,
}
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """PyTorch takes `mode` or `options`, and not both, so the mode may be an option too."""
    given: dict[str, Any] = _DEFAULTS | {"mode": mode or "default"} | dict(options or {})
    if unknown := given.keys() - {*_DEFAULTS, "mode"}:
        raise InvalidValueError(
            f"{_WHAT}: option {min(unknown)!r} is unknown: use {', '.join(_DEFAULTS)} or mode"
        )
    if (mode := given.pop("mode")) not in _MODES:
        raise InvalidValueError(f"{_WHAT}: mode={mode!r} is unknown: use {', '.join(_MODES)}")
    cache_weights = truth_value(given.pop("cache_weights"), f"{_WHAT}: cache_weights")
    settings = torch._inductor.list_mode_options(mode).copy()
    captures = settings.pop("triton.cudagraphs", False)
    return _compile(module, example_inputs, parse_options(_WHAT, **given), cache_weights, settings, captures)


def compile_for_preview(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """With cached weights, as a model is deployed, and without waiting for Inductor."""
    return _compile(module, example_inputs, Options(), True, None, False)


def _compile(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, cache_weights: bool,
    inductors_settings: Mapping[str, Any] | None, captures: bool,
) -> Callable[..., Any]:  # fmt: skip
    if _is_transformed(module.graph):
        return module
    is_training = torch.is_grad_enabled() and any(
        example.requires_grad for node, example in _tensors(module.graph) if node.op.startswith("call_")
    )
    dynamos = module.graph.find_nodes(op="placeholder")
    keeps_writes = is_training or rebinds_a_tensor(module.graph)
    forwards: list[tuple[fx.Graph, list[int]]] = []
    backwards: list[Dependence] = []

    def compile_aten(traced: fx.GraphModule, _: Sequence[Any], *, part: str) -> Callable[..., Any]:
        graph, trains = traced.graph, part != "inference"
        _mark_arguments(graph, dynamos)
        for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
            node.target = aten.clone.default  # the constant becomes an argument of its stage
        writes = taken_out_writes(graph) if keeps_writes else []
        for node in written_arguments(graph, writes):
            node.meta.pop(ROLE, None)  # it is a state: caching it would take a new plan for each call
        if part == "forward":
            _donate_no_buffers()
            needed = (_dynamos_index(node) for node in read_and_written_arguments(graph, writes))
            forwards.append((graph, [index for index in needed if index is not None]))
        elif part == "backward":
            backwards.append(Dependence.of(graph))
        pipeline = Pipeline(
            traced, partition(graph, options, trains=trains), options, cache_weights and not trains,
            Leftovers(inductors_settings), frees_arguments=part == "backward",
        )  # fmt: skip
        run = UnlessBatched(pipeline, traced) if part == "backward" else pipeline
        if writes:
            return WithWrites(run, writes)
        if captures and not trains and can_be_captured(graph, pipeline):
            return CapturedPipeline(graph, pipeline, cache_weights)
        return run

    for each in module.modules():
        if is_training and isinstance(each, fx.GraphModule):
            spare_idle_biases(each.graph)
            if options.algorithm == "auto" and options.tolerance is None:
                fold_upsampling(each.graph)
    keep_calls_whole(module, CALLS if is_training else {})
    compiler = aot_autograd(
        inference_compiler=functools.partial(compile_aten, part="inference"),
        fw_compiler=functools.partial(compile_aten, part="forward"),
        bw_compiler=lambda *arguments: compile_aten(*arguments, part="backward"),
        partition_fn=functools.partial(split_joint_graph, options),
        decompositions=decompositions(trains=is_training),
        keep_inference_input_mutations=keeps_writes,
    )
    # Or a checkpoint's draws would take a generator as an argument, which a stage cannot hand to Inductor.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        compiled: Callable[..., Any] = compiler(module, example_inputs)
    for forward, overwritten in forwards:
        compiled = AsInEagerMode(compiled, module, forward, overwritten, backwards)
    return _beneath_subclasses(compiled, example_inputs)


def _donate_no_buffers() -> None:
    """No stage writes over a saved tensor. If PyTorch thinks that one may, it refuses retain_graph=True."""
    metadata: Any = TracingContext.get().fw_metadata
    if metadata.bw_donated_idxs:
        metadata.bw_donated_idxs.clear()


def _beneath_subclasses(compiled: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo has traced what a subclass such as MetaTensor does with each call, so it must not see ours."""
    places = {
        index
        for index, example in enumerate(examples)
        if has_plain_data(example) and type(example) is not Tensor and not isinstance(example, nn.Parameter)
    }
    if not places:
        return compiled
    return lambda *given: compiled(*[plain(each) if at in places else each for at, each in enumerate(given)])


def _mark_arguments(graph: fx.Graph, dynamos: Sequence[fx.Node]) -> None:
    """Gives them their names and roles from Dynamo's placeholders."""
    for node in graph.find_nodes(op="get_attr"):
        node.meta[ROLE] = PARAMETER
    for node in graph.find_nodes(op="placeholder"):
        index = _dynamos_index(node)
        example = None if index is None else dynamos[index].meta.get("example_value")
        if index is None or not isinstance(example, Tensor):
            continue
        path = re.sub(r"_(modules|parameters|buffers)_", ".", str(dynamos[index].target))
        node.meta[NAME] = re.sub(r"^[LG]_(self\.)?", "", path).rstrip("_")
        if isinstance(example, nn.Parameter):
            node.meta[ROLE] = PARAMETER
        elif "_buffers_" in str(dynamos[index].target):
            node.meta[ROLE] = BUFFER


def _dynamos_index(argument: fx.Node) -> int | None:
    """A tensor subclass or a group of aliases is handed over in other tensors, which have no number."""
    description = argument.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def _tensors(graph: fx.Graph) -> list[tuple[fx.Node, Tensor]]:
    examples = ((node, node.meta.get("example_value")) for node in graph.nodes)
    return [(node, example) for node, example in examples if isinstance(example, Tensor)]


def _is_transformed(graph: fx.Graph) -> bool:
    """By torch.func or forward-mode differentiation, whose batch axes and tangents a plan would drop."""
    return (
        forward_ad._current_level >= 0
        or any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in graph.nodes)
        or any(torch._C._functorch.is_functorch_wrapped_tensor(example) for _, example in _tensors(graph))
    )
