"""The plans that are kept between calls: bounded in number, and never holding weights that have changed."""

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook

from graphconv.api.plan_cache import PlanCache
from graphconv.api.plans import Plan, schedule_of, set_caption
from graphconv.core.errors import warn
from graphconv.planning.selection.precedents import Precedents, with_choices
from graphconv.runtime.cpu.memory import SHARED_WORKSPACE
from graphconv.torch.runners import Runner
from graphconv.torch.tensors import PLAIN_TYPES
from graphconv.torch.weight_samples import WeightSample, sample_of
from graphconv.torch.workspaces import workspace_of
from graphconv.tuning import store

# Training takes three for each distinct layer.
MOST_PLANS = 1024
# Each may transform the filters in a way of its own.
MOST_PLANS_OF_WEIGHTS = 8
# Beside those. With the frequent lengths, enough for windows that differ 65,000-fold.
_MOST_PLANS_OF_WINDOWS = 64
_CARRIED = "carried"

# A converted module's attribute, with the fields of a GivenName as a plain tuple.
NAME = "graphconv_name"

# Takes Runner's keywords.
MakeRunner = Callable[..., Runner]
# An object and an offset in it. An address would not do: the allocator gives a dead tensor's to the next.
StorageKey = tuple[weakref.ref[Any], int | torch.SymInt]


class Layer(NamedTuple):
    """The caller of a plan, known by objects that it keeps between calls: its module, or its weights."""

    places: tuple[StorageKey, ...]
    checks_data: bool
    runs_windows: bool = False  # whose plans are few and last, so that each is worth a search

    @property
    def follows_precedents(self) -> bool:
        """They make the last bits depend on the shapes met before, which one that never checks must not."""
        return self.checks_data and not self.runs_windows


class GivenName(NamedTuple):
    model: str = ""
    layer: str = ""


def given_name(layer: Layer | None) -> GivenName:
    """What `convert` found a layer to be called."""
    owner = layer and layer.places[0][0]()
    return GivenName(*vars(owner).get(NAME, ())) if isinstance(owner, torch.nn.Module) else GivenName()


class _SharedPlan:
    """The plan of one problem. A layer that checks its data has a Runner of its own, which starts with it."""

    def __init__(self, unchecked: Runner) -> None:
        self.unchecked = unchecked
        self.layers: dict[Layer, Runner] = {}

    def add(self, layer: Layer, make: MakeRunner) -> Runner:
        for earlier in list(self.layers):
            if _is_gone(earlier.places):
                self.layers.pop(earlier, None)
        runner = make(checks_data=True, like=self.unchecked) if layer.checks_data else self.unchecked
        return self.layers.setdefault(layer, runner)


@dataclass
class _Snapshot:
    state: list[Hashable]  # the weights' addresses and counts of changes, when they were copied
    sample: WeightSample
    runners: PlanCache[Runner]
    has_overflowed: bool = False
    was_written: bool = False  # as the sample has shown
    stamp: Hashable = None  # as of the last look at `state`, and None once a weight is gone
    watchers: list[weakref.ref[UntypedStorage]] = field(default_factory=list)


class _Holder(NamedTuple):
    layer: Layer
    weights: tuple[StorageKey, ...]
    forms: tuple[Hashable, ...]  # two views may begin at one place


_recent: PlanCache[_SharedPlan] = PlanCache(MOST_PLANS)
# By the first weight's storage, so that they go when it does.
_snapshots: weakref.WeakKeyDictionary[UntypedStorage, dict[_Holder, _Snapshot]] = weakref.WeakKeyDictionary()
# By a problem and its weights' addresses.
_shortcuts: weakref.WeakValueDictionary[Hashable, _Snapshot] = weakref.WeakValueDictionary()
_records: weakref.WeakValueDictionary[Hashable, dict[Any, Any]] = weakref.WeakValueDictionary()
_version_of = operator.attrgetter("_version")
# Counts all optimisers' steps, and the times that the caches were emptied.
_upheavals = 0
# With the count of saves to the tuning store, after which they are out of date.
_precedents: tuple[int, Precedents] = 0, {}
_steps: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()


def place_of(owner: object) -> StorageKey:
    """Compiled code hands over a new alias of a tensor on each call, so a tensor is known by its memory."""
    if isinstance(owner, Tensor):
        return weakref.ref(owner.untyped_storage()), owner.storage_offset()
    return weakref.ref(owner), 0


def cached_runner(problem: Hashable, make: MakeRunner, layer: Layer | None = None) -> Runner:
    """One that holds no weights. The least recently used problem makes room."""
    key = problem, _circumstances()
    shared = _recent.find(key) or _unsearched_or_new(key, make, layer)
    if layer is None:
        return shared.unchecked
    return shared.layers.get(layer) or shared.add(layer, make)


def record_of(work: Hashable) -> dict[Any, Any]:
    """One for all who do this work, for as long as any of them keeps it."""
    return _records.setdefault(work, collections.OrderedDict())  # a plain dict takes no weak reference


def can_be_cached(weight: Tensor) -> bool:
    """A tensor made under inference_mode does not count its changes, nor do we count a subclass's steps."""
    return type(weight) in PLAIN_TYPES and not weight.is_inference()


def stamp_of(weights: Sequence[Tensor]) -> Hashable:
    """It changes with whatever may outdate a plan that holds these weights, while they stay in place."""
    return _circumstances(), _upheavals, *map(_version_of, weights)


def unchanged_runner(weights: Sequence[Tensor], problem: Hashable, calls: int) -> Runner | None:
    """By the shortcut that `runner_holding` left. The problem must fix the weights' shapes and strides."""
    snapshot = _shortcuts.get((problem, *map(Tensor.data_ptr, weights)))
    if snapshot is None or snapshot.stamp != stamp_of(weights):
        return None
    snapshot.was_written |= snapshot.sample.shows_a_change(calls)
    return None if snapshot.was_written else snapshot.runners.find(problem)


def runner_holding(
    weights: Sequence[Tensor], problem: Hashable, make: MakeRunner, layer: Layer,
    *, leaves_a_shortcut: bool = False,
) -> Runner | None:  # fmt: skip
    """One that has `weights` as constants, made anew once a change to them is counted or seen.

    None if they have enough already: shapes that took turns would push each other out on every call.
    """
    _count_optimizer_steps()
    state = [
        _circumstances(),
        *[(weight.data_ptr(), weight._version, _steps.get(weight.untyped_storage())) for weight in weights],
    ]
    snapshots = _snapshots.setdefault(weights[0].untyped_storage(), {})
    forms = tuple([(weight.shape, weight.stride(), weight.is_neg()) for weight in weights])
    holder = _Holder(layer, tuple(map(place_of, weights)), forms)
    snapshot = snapshots.get(holder)
    if snapshot is None or snapshot.state != state or _was_written(snapshot, problem):
        for earlier in list(snapshots):
            if _is_gone(earlier.layer.places + earlier.weights):
                snapshots.pop(earlier, None)
        most = _MOST_PLANS_OF_WINDOWS if layer.runs_windows else MOST_PLANS_OF_WEIGHTS
        snapshot = snapshots[holder] = _Snapshot(state, sample_of(weights), PlanCache(most))
    if leaves_a_shortcut:
        _leave_shortcut(snapshot, weights, problem)
    runners = snapshot.runners
    if (runner := runners.find(problem)) is not None:
        return runner
    if not runners.is_full:
        return runners.add(problem, _made(make, layer, checks_data=layer.checks_data))
    if not snapshot.has_overflowed:
        snapshot.has_overflowed = True
        warn(
            f"cache_weights: a layer has met more than {runners.capacity} shapes, and for the later ones it "
            "transforms its filters on every call, which is slower: pad the inputs to fewer shapes"
        )
    return None


def plans() -> list[Plan]:
    """Every plan that is cached for the functions, converted models and compiled models.

    One that equal layers share has the names of the first that is still there, and lists the others.
    """
    users: dict[Plan, list[tuple[Layer, Runner]]] = {shared.unchecked.plan: [] for shared in _recent.values()}
    for layer, runner in _runners_of_layers():
        users.setdefault(runner.plan, []).append((layer, runner))
    for plan, entries in users.items():
        if entries:
            given, runner = given_name(entries[0][0]), entries[0][1]
            names = {runner.value_names[-1]: given.layer} if given.layer else runner.own_names
            _, *others = dict.fromkeys(given_name(layer).layer or each.title for layer, each in entries)
            set_caption(plan, given.model or runner.model, names, others)
    return list(users)


def runners_by_place() -> dict[StorageKey, list[Runner]]:
    """The layers' Runners, one for each shape that they have met."""
    found: dict[StorageKey, list[Runner]] = {}
    for layer, runner in _runners_of_layers():
        for place in layer.places:
            found.setdefault(place, []).append(runner)
    return found


def forget_checks(owners: Sequence[object]) -> None:
    """So that these layers' next call is checked as a first one. The plans that they share stay."""
    _note_upheaval()
    places = set(map(place_of, owners))
    for shared in _recent.values():
        for layer in list(shared.layers):
            if places.intersection(layer.places):
                shared.layers.pop(layer, None)
    for snapshots in list(_snapshots.values()):
        for holder in list(snapshots):
            if places.intersection(holder.layer.places):
                snapshots.pop(holder, None)


def clear_caches() -> None:
    """Drop the plans and their cached weights, and free the workspaces."""
    global _precedents
    _precedents = store.saves, {}
    _records.clear()
    _recent.clear()
    release_memory()


def release_memory() -> None:
    _note_upheaval()
    _snapshots.clear()
    workspace_of.cache_clear()
    SHARED_WORKSPACE.release()


def _unsearched_or_new(key: Hashable, make: MakeRunner, layer: Layer | None) -> _SharedPlan:
    """A plan whose choices were carried over is kept apart, for the layers that may follow precedents."""
    if layer and layer.follows_precedents and (shared := _recent.find((_CARRIED, key))):
        return shared
    runner = _made(make, layer)
    is_carried = any(choice.is_carried for choice in schedule_of(runner.plan).choices)
    return _recent.add((_CARRIED, key) if is_carried else key, _SharedPlan(runner))


def _made(make: MakeRunner, layer: Layer | None, **keywords: Any) -> Runner:
    global _precedents
    saves, known = _precedents if _precedents[0] == store.saves else (store.saves, {})
    runner = make(precedents=known if layer and layer.follows_precedents else None, **keywords)
    if layer and layer.checks_data:
        _precedents = saves, with_choices(known, schedule_of(runner.plan).choices)
    return runner


def _runners_of_layers() -> Iterator[tuple[Layer, Runner]]:
    for shared in _recent.values():
        yield from (entry for entry in list(shared.layers.items()) if not _is_gone(entry[0].places))
    for snapshots in list(_snapshots.values()):
        for holder, snapshot in list(snapshots.items()):
            yield from ((holder.layer, runner) for runner in snapshot.runners.values())


def _leave_shortcut(snapshot: _Snapshot, weights: Sequence[Tensor], problem: Hashable) -> None:
    """It ends when a weight does, as the allocator may give that address to another."""
    own = weakref.ref(snapshot)

    def end(_: object) -> None:
        if (alive := own()) is not None:
            alive.stamp = None

    snapshot.stamp = stamp_of(weights)
    snapshot.watchers = snapshot.watchers or [weakref.ref(each.untyped_storage(), end) for each in weights]
    _shortcuts[problem, *map(Tensor.data_ptr, weights)] = snapshot


def _note_upheaval() -> None:
    global _upheavals
    _upheavals += 1


def _is_gone(places: Sequence[StorageKey]) -> bool:
    return any(reference() is None for reference, _ in places)


def _was_written(snapshot: _Snapshot, problem: Hashable) -> bool:
    """Before another plan copies the weights we wait for the answer, as all must hold what was sampled."""
    sample, runners = snapshot.sample, snapshot.runners
    will_copy = not runners.is_full and runners.find(problem) is None
    if not (snapshot.was_written or (sample.differs_now() if will_copy else sample.shows_a_change())):
        return False
    warn(
        "cache_weights: weights were written in a way that PyTorch does not count, such as through .data, "
        "and are now read again. On a GPU, earlier calls may have used the old ones: "
        "call graphconv.torch.clear_caches() after such a write"
    )
    return True


def _circumstances() -> Hashable:
    """A call after tuning takes the tuned choice, and one on the CPU as many threads as PyTorch now does."""
    return store.saves, torch.get_num_threads()


@functools.cache
def _count_optimizer_steps() -> None:
    """From now on. Fused optimisers, and those that write through `.data`, raise no parameter's version."""

    def count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        _note_upheaval()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if type(parameter) in PLAIN_TYPES and parameter.layout == torch.strided:
                    storage = parameter.untyped_storage()
                    _steps[storage] = _steps.get(storage, 0) + 1

    register_optimizer_step_post_hook(torch.compiler.disable(count))
