"""A graph's stages, run one after the other."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch.autograd import profiler

from graphconv.torch.compiling.leftovers import Leftovers, LeftoverStage
from graphconv.torch.compiling.lengths.symbols import plain_symbols, symbols_in_shapes
from graphconv.torch.compiling.planned import PlannedStage
from graphconv.torch.compiling.stages import Stage
from graphconv.torch.compiling.traced import example_of, is_argument
from graphconv.torch.options import Options
from graphconv.torch.tensors import picker
from graphconv.torch.watching import range_named

AnyStage = PlannedStage | LeftoverStage

# While it is set, it makes the stages' calls.
observer: contextvars.ContextVar[Callable[[AnyStage, Sequence[Any]], Sequence[Any]] | None] = (
    contextvars.ContextVar("graphconv_observer", default=None)
)


class _Step(NamedTuple):
    run: AnyStage
    sources_of: Callable[[Sequence[Any]], Sequence[Any]]
    last_reads: list[int]


class Pipeline:
    """It keeps a call's values in a list: the arguments, the constants, and then each stage's outputs."""

    def __init__(
        self, module: fx.GraphModule, stages: Sequence[Stage], options: Options, cache_weights: bool,
        leftovers: Leftovers, *, frees_arguments: bool = False,
    ) -> None:  # fmt: skip
        """If it `frees_arguments` it empties their list, so that each goes after its last use."""
        graph, self._frees_arguments = module.graph, frees_arguments
        self._boxed_call = (
            True  # AOTAutograd hands over one list. Its wrappers copy the instance's attributes.
        )
        given = sorted(filter(is_argument, graph.nodes), key=lambda node: node.op != "placeholder")
        (results,) = graph.output_node().args
        assert isinstance(results, Sequence)
        literals = [result for result in results if not isinstance(result, fx.Node)]
        self._constants = [getattr(module, node.target) for node in given if node.op == "get_attr"] + literals
        slots = {node: index for index, node in enumerate(given)}
        made = (node for stage in stages for node in stage.outputs)
        slots |= {node: index for index, node in enumerate(made, len(given) + len(literals))}
        of_literals = iter(range(len(given), len(given) + len(literals)))
        self._results_of = picker(
            [slots[result] if isinstance(result, fx.Node) else next(of_literals) for result in results]
        )

        # Inductor needs the symbols from which its inputs' sizes are made, and so do a plan's windows.
        symbols = [node for node in given if isinstance(example_of(node), torch.SymInt)]
        for stage in stages:
            if stage.device is None:
                stage.sources = list(dict.fromkeys([*symbols, *stage.sources]))
            else:
                needed = symbols_in_shapes(stage.sources)
                own = (symbols[index] for index, symbol in plain_symbols(symbols) if symbol in needed)
                stage.sources = list(dict.fromkeys([*stage.sources, *own]))
        last_readers = {source: stage for stage in stages for source in stage.sources}
        for result in graph.output_node().all_input_nodes:
            last_readers.pop(result, None)
        self._steps = [
            _Step(
                PlannedStage(stage, options, cache_weights)
                if stage.device
                else LeftoverStage(stage, leftovers),
                picker([slots[source] for source in stage.sources]),
                [slots[source] for source in stage.sources if last_readers.get(source) is stage],
            )
            for stage in stages
        ]

    @property
    def stages(self) -> list[AnyStage]:
        return [step.run for step in self._steps]

    def __call__(self, arguments: Sequence[Any], calls: int = 1) -> Sequence[Any]:
        values, observe = [*arguments, *self._constants], observer.get()
        if self._frees_arguments:
            cast(list[Any], arguments).clear()
        if profiler._is_profiler_enabled and observe is None:
            observe = functools.partial(_in_a_range, calls)
        for run, sources_of, last_reads in self._steps:
            values += run(sources_of(values), calls) if observe is None else observe(run, sources_of(values))
            for slot in last_reads:
                values[slot] = None
        return self._results_of(values)


def _in_a_range(calls: int, run: AnyStage, arguments: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(run, PlannedStage):
        return run(arguments, calls)
    with range_named(run.title):
        return run(arguments, calls)
