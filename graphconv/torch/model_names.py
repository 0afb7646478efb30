"""What a model calls its layers, found from the modules and weights that a call brings.

Equal layers share a plan, and equal blocks may share compiled code, so neither can hold the names.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from graphconv.torch.caches import StorageKey, place_of
from graphconv.torch.tensors import PLAIN_TYPES


class ModelNames:
    """Of a module, of the module of a method, or of a function, which has no layers of its own."""

    def __init__(self, model: Any) -> None:
        inner = unwrapped(model)
        owner = getattr(inner, "__self__", inner)
        self.root = owner if isinstance(owner, nn.Module) else None
        name = getattr(inner, "__name__", type(inner).__name__)
        self.model = name if owner is inner or self.root is None else f"{type(owner).__name__}.{name}"
        self.paths: dict[nn.Module, str] = {}  # the first of each, as `named_modules` has it
        self.modules: dict[str, nn.Module] = {}
        self._holders: dict[StorageKey, list[str]] = collections.defaultdict(list)
        for path, module in self.root.named_modules(remove_duplicate=False) if self.root else ():
            path = without_wrappers(path)
            self.paths.setdefault(module, path)
            self.modules[path] = module
            for tensor in itertools.chain(module.parameters(False), module.buffers(False)):
                if type(tensor) in PLAIN_TYPES and not tensor.is_sparse:
                    self._holders[place_of(tensor)].append(path.partition(".parametrizations.")[0])

    def holders_of(self, tensor: Tensor) -> Iterator[str]:
        """Every path of every module that has it as a parameter or a buffer."""
        if type(tensor) in PLAIN_TYPES and not tensor.is_sparse:
            yield from self._holders.get(place_of(tensor), ())

    def usual_path(self, path: str) -> str | None:
        """A module may have several. None if there is no such module."""
        return self.paths[self.modules[path]] if path in self.modules else None


def without_wrappers(path: str) -> str:
    """`torch.compile` puts a module inside one of its own, through which `get_submodule` sees."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def unwrapped(model: Any) -> Any:
    """What `torch.compile` and `functools.partial` were given."""
    if isinstance(model, functools.partial):
        return unwrapped(model.func)
    if isinstance(model, nn.Module):
        return getattr(model, "_orig_mod", model)
    inner = getattr(model, "_torchdynamo_orig_callable", None)
    is_bound = hasattr(model, "__self__")
    return model if inner is None or is_bound else unwrapped(inner)


def compiled_modules(root: nn.Module) -> Iterator[nn.Module]:
    """Those that are compiled themselves, and all inside them."""
    for module in root.modules():
        if getattr(module, "_compiled_call_impl", None) or is_compiled_function(
            getattr(module, "forward", None)
        ):
            yield from module.modules()


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
