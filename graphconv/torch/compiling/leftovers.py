"""The stages that no plan computes. Inductor compiles them, and where it cannot, they run eagerly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext, detect_fake_mode, tracing

from graphconv.core.errors import warn
from graphconv.torch.compiling.moves import FILLS
from graphconv.torch.compiling.results import Form
from graphconv.torch.compiling.stages import Stage
from graphconv.torch.compiling.traced import (
    ONLY_SAVED,
    example_of,
    handles_a_generator,
    is_host_scalar,
    is_member,
    is_view,
    tensors_of,
)

INDUCTOR, EAGER = "Inductor", "eager PyTorch"

_SETTINGS = {
    "freezing": False,  # which would take a stage's weights for good
    "fallback_random": True,  # so that a seed gives what it gives in eager mode
}


class Leftovers:
    """Those of one graph, of which equal ones share their code."""

    def __init__(self, settings: Mapping[str, Any] | None) -> None:
        """They are Inductor's. With None, everything runs eagerly."""
        self._settings = settings
        self._compiled: dict[str, Callable[..., Any] | None] = {}

    def compiled(self, stage: Stage) -> Callable[..., Any] | None:
        if self._settings is None or not any(map(_is_worth_compiling, stage.nodes)):
            return None
        if (work := stage.described_without_names()) not in self._compiled:
            self._compiled[work] = self._tried(stage, {**self._settings, **_SETTINGS})
        return self._compiled[work]

    def _tried(self, stage: Stage, settings: dict[str, Any]) -> Callable[..., Any] | None:
        try:
            return compile_with_inductor(stage.as_module(), list(map(example_of, stage.sources)), settings)
        except RestartAnalysis:
            raise
        except Exception as error:  # Inductor's errors share no base: no compiler, no Triton, an operator
            cause = str(error).strip().partition("\n")[0]
            warn(f"torch.compile: Inductor failed, so a part that no plan computes runs eagerly: {cause}")
            return None


class LeftoverStage:
    def __init__(self, stage: Stage, leftovers: Leftovers) -> None:
        compiled = leftovers.compiled(stage)
        self.stage, self.runs_on = stage, EAGER if compiled is None else INDUCTOR
        self._function = compiled or stage.as_module().forward
        self._saved = [
            (index, node)
            for index, node in enumerate(stage.sources)
            if node.op == "placeholder" and ONLY_SAVED in node.meta
        ]

    def __call__(self, arguments: Sequence[Any], calls: int = 1) -> Sequence[Any]:
        if self._saved:  # a plan of the forward pass may have left them in another order
            arguments = list(arguments)
            for index, node in self._saved:
                arguments[index] = Form.of(node, arguments[index].shape).copy_of(arguments[index])
        results: Sequence[Any] = self._function(*arguments)
        return results


def compile_with_inductor(
    module: fx.GraphModule, examples: list[Any], settings: dict[str, Any]
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    # The context that is there describes the whole graph's arguments.
    context = TracingContext(detect_fake_mode(examples))
    with tracing(context), torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        return cast(Callable[..., Any], compile_fx(module, examples, config_patches=settings))


def _is_worth_compiling(node: fx.Node) -> bool:
    return not (
        is_view(node) or is_member(node) or handles_a_generator(node) or node.target in FILLS
    ) and any(not (is_host_scalar(result) or result.is_meta) for result in tensors_of(node))
