"""A backward pass over a batch of gradients, as for a vectorised Jacobian. A plan would drop that axis."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graphconv.torch.compiling.stages import in_pytorch
from graphconv.torch.compiling.traced import is_incoming_gradient


class UnlessBatched:
    def __init__(self, run: Callable[[Sequence[Any]], Sequence[Any]], module: fx.GraphModule) -> None:
        self._run, self._module, self._boxed_call = run, module, True
        arguments = module.graph.find_nodes(op="placeholder")
        self._gradients = [index for index, node in enumerate(arguments) if is_incoming_gradient(node)]

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if any(is_batched(arguments[index]) for index in self._gradients):
            results: Sequence[Any] = self._in_pytorch(*arguments)
            return results
        return self._run(arguments)

    @functools.cached_property
    def _in_pytorch(self) -> fx.GraphModule:
        graph = copy.deepcopy(self._module.graph)
        for node in graph.nodes:
            node.target = in_pytorch(node.target)
        return fx.GraphModule(self._module, graph)


def is_batched(gradient: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_functorch_wrapped_tensor(gradient)
