"""The plans that are kept between calls: bounded in number, and never holding weights that have changed."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from graphconv.plans import Plan
from graphconv.torch.runners import Runner
from graphconv.torch.workspaces import workspace_of
from graphconv.tuning import store

# Training takes three for each distinct layer.
MOST_PLANS = 1024
# Each holds its own transformed filters.
MOST_PLANS_OF_WEIGHTS = 4


class RunnerCache:
    """The most recently used runners."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._runners: collections.OrderedDict[Hashable, Runner] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Runner]) -> Runner:
        key = key, store.saves  # so that a call after tuning takes the tuned choice
        with self._lock:
            if (runner := self._runners.get(key)) is not None:
                self._runners.move_to_end(key)
                return runner
        runner = make()
        with self._lock:
            self._runners[key] = runner
            if len(self._runners) > self._size:
                self._runners.popitem(last=False)
        return runner

    def plans(self) -> list[Plan]:
        with self._lock:
            return [runner.plan for runner in self._runners.values()]

    def clear(self) -> None:
        with self._lock:
            self._runners.clear()


shared_runners = RunnerCache(MOST_PLANS)

# By the first weight's storage, so that they go when it does, and then by their user and its place there.
_Snapshots = dict[Hashable, tuple[list[Hashable], RunnerCache]]
_snapshots: weakref.WeakKeyDictionary[torch.UntypedStorage, _Snapshots] = weakref.WeakKeyDictionary()
_fused_steps: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def can_be_cached(weight: Tensor) -> bool:
    """A tensor made under inference_mode does not count its changes."""
    return not weight.is_inference()


def runners_holding(weights: Sequence[Tensor], user: Hashable) -> RunnerCache:
    """The runners that have `weights` as constants. There are none once PyTorch has counted a change."""
    _count_fused_steps()
    state = list(map(_state_of, weights))
    snapshots = _snapshots.setdefault(weights[0].untyped_storage(), {})
    place = user, weights[0].storage_offset()
    if place not in snapshots or snapshots[place][0] != state:
        snapshots[place] = state, RunnerCache(MOST_PLANS_OF_WEIGHTS)
    return snapshots[place][1]


def plans() -> list[Plan]:
    """Every plan that is cached for the functions, converted models and compiled models."""
    holders = [cache for snapshots in list(_snapshots.values()) for _, cache in list(snapshots.values())]
    return [plan for cache in (shared_runners, *holders) for plan in cache.plans()]


def clear_caches() -> None:
    """Drop the plans and their cached weights, and give the GPU workspaces back to PyTorch's allocator."""
    shared_runners.clear()
    _snapshots.clear()
    workspace_of.cache_clear()


def _state_of(weight: Tensor) -> Hashable:
    # An address would not do: the allocator gives a dead tensor's to the next.
    storage = weight.untyped_storage()
    identity = weakref.ref(storage)
    return identity, weight.storage_offset(), weight._version, _fused_steps.get(storage)


@functools.cache
def _count_fused_steps() -> None:
    """From now on. A fused optimiser writes to its parameters without raising their version."""

    def count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if group.get("fused"):
                for storage in (parameter.untyped_storage() for parameter in group["params"]):
                    _fused_steps[storage] = _fused_steps.get(storage, 0) + 1

    register_optimizer_step_post_hook(count)
