"""A stage that a plan computes: one plan for each set of shapes that it meets, or for their windows."""

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from graphconv.api.plans import Plan
from graphconv.core.errors import GraphConvError, warn
from graphconv.core.tensors import Shape
from graphconv.torch import caches
from graphconv.torch.compiling.arithmetic import is_arithmetic
from graphconv.torch.compiling.layers import WEIGHT_GRADIENT
from graphconv.torch.compiling.lengths.choosing import Lengths
from graphconv.torch.compiling.results import Form, add_output
from graphconv.torch.compiling.stages import Stage
from graphconv.torch.compiling.traced import (
    BUFFER,
    ONLY_SAVED,
    ROLE,
    UnsupportedError,
    example_of,
    hinted,
    is_fixed,
    is_member,
    layer_name,
)
from graphconv.torch.compiling.training.gradients import CONVOLUTION_GRADIENTS
from graphconv.torch.compiling.translation import Origin, Translation
from graphconv.torch.compiling.vocabulary import converter_of, is_convolution
from graphconv.torch.options import Options, float32_tolerances
from graphconv.torch.runners import Runner, title_of
from graphconv.torch.tensors import picker, signature

Finish = Callable[[Tensor], Tensor] | None

# A buffer that changes more often than this, while the parameters do not, is a state and not a weight.
_MOST_CHANGES_OF_A_BUFFER = 1


class PlannedStage:
    def __init__(self, stage: Stage, options: Options, cache_weights: bool) -> None:
        assert stage.device is not None
        self.stage, self.device, self.options = stage, stage.device, options
        self.caches_weights = cache_weights
        self.title = title_of([layer_name(node) or "conv" for node in stage.nodes if is_convolution(node)])
        self._last_runner: Callable[[], _StageRunner | None] = lambda: None
        sources = list(enumerate(stage.sources))
        self._weights = [index for index, node in sources if ROLE in node.meta and is_fixed(example_of(node))]
        self._terms = [node for node in stage.sources if _is_a_varying_term(node, stage)]
        # Dynamo's guards vouch for the shapes and strides of the rest.
        self._varying = [
            (index, _is_one if node in self._terms else _key)
            for index, node in sources
            if not is_fixed(example_of(node)) or (node.op == "placeholder" and ONLY_SAVED in node.meta)
        ]
        self._work = options, stage.described_without_names()
        self._changes: collections.Counter[int] = collections.Counter()
        self._stamps: dict[int, Hashable] = {}
        self._unplanned: set[Hashable] = set()
        self._hold(self._weights if cache_weights else [])
        lengths = Lengths(stage, self._terms, self._outline)
        # Whether a call runs in windows depends on the calls before it, and so do its last bits.
        self.lengths = lengths if lengths.vary and options.check_data and not stage.trains else None

    def __call__(self, arguments: Sequence[Any], calls: int = 1) -> Sequence[Tensor]:
        """The outputs from the sources. It stands for so many `calls`, in the count to the next check."""
        if self.lengths is None or (windows := self.lengths.windows(arguments)) is None:
            return self._run(arguments, calls, False)
        run = functools.partial(self._run, calls=calls, is_window=True)
        covering, length, lengths, ahead = windows
        if ahead is not None:
            run(covering.window(arguments, 0, ahead))
        return run(arguments) if len(lengths) == 1 else covering.run(run, arguments, length, lengths)

    def visit_plans(
        self, arguments: Sequence[Any], visit: "Callable[[_StageRunner, list[Tensor]], None]"
    ) -> None:
        """Makes the call, and shows `visit` the Runner and the inputs of the whole, or of each window."""
        windows = self.lengths and self.lengths.windows(arguments)

        def run(given: Sequence[Any]) -> Sequence[Tensor]:
            results = self._run(given, 0, windows is not None)
            if runner := self.last_runner:
                visit(runner, runner.inputs_from(given))
            return results

        if windows and len(windows.lengths) > 1:
            windows.covering.run(run, arguments, windows.length, windows.lengths)
        else:
            run(arguments)

    def _run(self, arguments: Sequence[Any], calls: int, is_window: bool) -> Sequence[Tensor]:
        key = (
            self._key,
            float32_tolerances(self.device),
            *[of(arguments[index]) for index, of in self._varying],
        )
        runner = caches.unchanged_runner(self._held_of(arguments), key, calls) if self._is_holding else None
        if runner is None and (runner := self._find_runner(arguments, key, is_window)) is None:
            return self.run_in_pytorch(arguments)
        assert isinstance(runner, _StageRunner)
        self._last_runner = weakref.ref(runner)
        return runner.from_sources(arguments, calls)

    @property
    def last_runner(self) -> "_StageRunner | None":
        return self._last_runner()

    @property
    def last_plan(self) -> Plan | None:
        runner = self._last_runner()
        return None if runner is None else runner.plan

    def translated(
        self, arguments: Sequence[Any], device: torch.device, *, holds: bool = True, has_data: bool = True
    ) -> tuple[Translation, list[Finish]]:
        stage, given = self.stage, dict(zip(self.stage.sources, arguments, strict=True))
        constants = {stage.sources[index] for index in self._held if holds}
        variables = {node for node in self._terms if not _is_one(given[node])}
        call = Translation(given, device, self.options, constants, variables, has_data=has_data)
        try:
            for node in stage.nodes:
                if node.users:
                    call.add(node, converter_of(node.target))
                    if stage.trains and _is_a_convolutions_image(node):
                        call.turn_channels_last(node)
            images = {_without_channels(shape) for node in stage.nodes for shape in _images_of(node, call)}
            is_image = {
                node: _without_channels(call.shape(node)) in images
                or (stage.trains and call.stored(node).spec.channels_last)
                for node in stage.outputs
            }
            finishes = []
            for node in stage.outputs:
                with call.naming_after(node):
                    finishes.append(
                        add_output(call, node, channels_last=node in stage.between_plans and is_image[node])
                    )
            return call, finishes
        except GraphConvError as error:
            raise UnsupportedError(str(error)) from error

    def _outline(self, arguments: Sequence[Any]) -> Translation:
        """The graph with no data, and its weights as inputs."""
        return self.translated(hinted(arguments), self.device, holds=False, has_data=False)[0]

    def _hold(self, weights: list[int]) -> None:
        self._held, self._held_of, self._is_holding = weights, picker(weights), False
        self._key = sys.intern(repr((self._work, weights)))  # text is hashed only once

    def _find_runner(
        self, arguments: Sequence[Any], key: tuple[Hashable, ...], is_window: bool
    ) -> Runner | None:
        if key in self._unplanned:
            return None
        if self._held and (held := self._still_held(arguments)) != self._held:
            self._hold(held)
            key = self._key, *key[1:]
        # Equal blocks may share their compiled code, and then only their weights tell them apart.
        owner = arguments[self._weights[0]] if self._weights else self
        layer = caches.Layer((caches.place_of(owner),), self.options.check_data, is_window)
        try:
            if self._held:
                make = functools.partial(_StageRunner, self, arguments, True)
                if runner := caches.runner_holding(
                    self._held_of(arguments), key, make, layer, leaves_a_shortcut=True
                ):
                    self._is_holding = True
                    return runner
            return caches.cached_runner(key, functools.partial(_StageRunner, self, arguments, False), layer)
        except UnsupportedError as error:
            self._unplanned.add(key)
            warn(f"torch.compile: at these sizes a part of the model runs eagerly: {error}")
            return None

    def _still_held(self, arguments: Sequence[Any]) -> list[int]:
        held = [index for index in self._held if caches.can_be_cached(arguments[index])]
        earlier, self._stamps = self._stamps, {
            index: (arguments[index].data_ptr(), arguments[index]._version) for index in held
        }  # fmt: skip
        changed = [index for index in held if earlier.get(index, self._stamps[index]) != self._stamps[index]]
        if all(self.stage.sources[index].meta[ROLE] == BUFFER for index in changed):
            self._changes.update(changed)
        return [index for index in held if self._changes[index] <= _MOST_CHANGES_OF_A_BUFFER]

    def run_in_pytorch(self, arguments: Sequence[Any]) -> list[Tensor]:
        self._last_runner = lambda: None
        results = zip(self.stage.outputs, self.module(*arguments), strict=True)
        return [Form.of(node, result.shape).copy_of(result) for node, result in results]

    @functools.cached_property
    def module(self) -> fx.GraphModule:
        return self.stage.as_module()


class _StageRunner(Runner):
    def __init__(self, planned: PlannedStage, arguments: Sequence[Any], holds: bool, **checking: Any) -> None:
        call, finishes = planned.translated(arguments, planned.device, holds=holds)
        super().__init__(
            call.graph, planned.device, planned.options.workspace_limit, "torch.compile", **checking
        )
        stage, like = planned.stage, checking.get("like")
        self.origins: dict[str, Origin] = (
            like.origins if like else call.origins_in([*stage.sources, *stage.nodes])
        )
        places = {source: index for index, source in enumerate(planned.stage.sources)}
        self._inputs_of = picker([places[each.node] for each in call.inputs])
        self._preparations = [(index, each.prepare) for index, each in enumerate(call.inputs) if each.prepare]
        self._finishes = [(index, finish) for index, finish in enumerate(finishes) if finish]
        self.trust(
            {
                index: arguments[places[node]]
                for index, (node, prepare) in enumerate(call.inputs)
                if ROLE in node.meta and prepare is None
            }
        )

    def inputs_from(self, arguments: Sequence[Any]) -> list[Tensor]:
        inputs = list(self._inputs_of(arguments))
        for index, prepare in self._preparations:
            inputs[index] = prepare(inputs[index])
        return inputs

    def from_sources(self, arguments: Sequence[Any], calls: int) -> list[Tensor]:
        results = self(
            self.inputs_from(arguments) if self._preparations else self._inputs_of(arguments), calls
        )
        for index, finish in self._finishes:
            results[index] = finish(results[index])
        return results


def _is_a_varying_term(node: fx.Node, stage: Stage) -> bool:
    """Such as a step's number, for each of whose values a plan of its own would be a waste."""
    return isinstance(example_of(node), torch.SymInt | torch.SymFloat) and all(
        is_arithmetic(user) and node in user.args[:2] for user in node.users if user in stage.nodes
    )


def _is_one(term: float) -> bool:
    """A factor that stays 1 should still cost nothing."""
    return term == 1


def _key(argument: Any) -> Hashable:
    return signature(argument) if isinstance(argument, Tensor) else argument


def _is_a_convolutions_image(node: fx.Node) -> bool:
    """Its result or its data gradient."""
    if is_member(node):
        return node.all_input_nodes[0].target is CONVOLUTION_GRADIENTS and not node.args[1]
    return is_convolution(node) and node.target not in (CONVOLUTION_GRADIENTS, WEIGHT_GRADIENT)


def _images_of(node: fx.Node, call: Translation) -> list[Shape]:
    """The shapes of a convolution's result. In training, of what it reads too: its gradients read that."""
    if not is_convolution(node):
        return []
    if isinstance(example_of(node), Tensor):
        first = node.all_input_nodes[0]
        return [call.shape(node), *[call.shape(first)] * (ONLY_SAVED in first.meta)]
    return list(map(call.shape, node.all_input_nodes[:2]))


def _without_channels(shape: Sequence[int]) -> Hashable:
    return *shape[:1], *shape[2:]
