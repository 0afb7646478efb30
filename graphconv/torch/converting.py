"""`convert`: each convolution module goes to graphconv or stays on PyTorch, whichever is faster."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from graphconv.api.plans import options_of
from graphconv.core.algorithms import AlgorithmLike
from graphconv.core.errors import InvalidTypeError, InvalidValueError
from graphconv.core.sizes import truth_value
from graphconv.reports import Profile
from graphconv.reports.tables import Column, Table, name_column, number_column
from graphconv.reports.wording import format_seconds
from graphconv.solvers.variant_names import check_spelling
from graphconv.torch import modules
from graphconv.torch.caches import NAME, StorageKey, forget_checks, place_of, release_memory, runners_by_place
from graphconv.torch.choosing import LayerChoice, choose
from graphconv.torch.examples import Example
from graphconv.torch.model_names import unwrapped, without_wrappers
from graphconv.torch.modules import LayerOptions
from graphconv.torch.options import parse_options
from graphconv.torch.overrides import detour
from graphconv.torch.runners import Runner
from graphconv.torch.tensor_subclasses import has_plain_data

Model = TypeVar("Model", bound=nn.Module)

_CHOICE = "graphconv_choice"


def convert(
    model: Model,
    example_inputs: Any = None,
    *,
    algorithm: AlgorithmLike = "auto",
    tolerance: float | None = None,
    workspace_limit: int | str | None = None,
    cache_weights: bool = False,
    check_data: bool = True,
) -> Model:
    """Swap the model's convolutions for graphconv's where those are faster, in place, and return it.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keywords. The model is timed on it in its
    present mode, with gradients if it is training. Without it, every convolution is swapped untimed.
    `cache_weights` keeps transformed filters between calls that need no gradients; on a GPU, follow a write
    through `.data` with `clear_caches()`. With `check_data`, each layer measures its error on the data that
    it meets, and moves to a safer variant if it must. `explain(model)` says what was chosen and why.
    """
    _check_model(model, "convert")
    options = LayerOptions(
        parse_options("convert", algorithm, tolerance, workspace_limit, check_data),
        truth_value(cache_weights, "convert: cache_weights"),
    )
    check_spelling(options.options.algorithm.split(","), "convert")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise InvalidValueError("convert: the model has lazy modules without shapes: run it once first")
    paths = {layer: path for path, layer in model.named_modules() if modules.is_convolution(layer)}
    for layer, path in paths.items():
        vars(layer)[NAME] = type(unwrapped(model)).__name__, without_wrappers(path)
    refusals = {layer: detour(layer) for layer in paths}
    layers = [layer for layer, reason in refusals.items() if reason is None]
    if example_inputs is None:
        choices = dict.fromkeys(layers, LayerChoice(True, "not timed: there were no example inputs"))
    else:
        before = {layer: modules.options_of(layer) for layer in layers}
        try:
            choices = choose(Example(model, example_inputs), layers, options)
        finally:
            for layer, earlier in before.items():
                modules.swap(layer, earlier)
            release_memory()  # which the layers that lost may have taken
    forget_checks(layers)  # the example need not be like the data to come
    for layer, reason in refusals.items():
        if reason is None:
            modules.swap(layer, options if choices[layer].converted else None)
        elif modules.options_of(layer) is not None:
            continue  # it is as an earlier call left it, once the replacement is undone
        # As plain data, so that a model with no converted layer unpickles without graphconv.
        vars(layer)[_CHOICE] = dict(vars(choices[layer] if reason is None else LayerChoice(False, reason)))
    return model


def explain(model: Any, *example_inputs: Any, device: Any = None) -> Table[Any]:
    """What `convert` chose for each convolution of the model, and why.

    With example inputs, what the `torch.compile` back end makes of it: each plan, and each stretch between
    two with the operations that caused it. The model may then be a function too, compiled or not. It runs
    twice, and the second run is timed. With a `device`, such as "h100", it runs once in PyTorch, and the
    plans' times on that device are predicted; a model on the meta device then costs no work at all.
    """
    if example_inputs:
        # It brings in Dynamo, which takes seconds.
        from graphconv.torch.compiling.explaining import explain_compiled

        return explain_compiled(model, example_inputs, device)
    if device is not None:
        raise InvalidValueError("explain: device= previews the torch.compile back end: give example inputs")
    _check_model(model, "explain")
    runners = runners_by_place()
    rows = [
        replace(_present_choice(module, runners), layer=name)
        for name, module in model.named_modules()
        if modules.is_convolution(module)
    ]
    columns: list[Column[LayerChoice]] = [
        name_column("layer", lambda row: row.layer),
        Column("runs on", lambda row: "graphconv" if row.converted else "PyTorch"),
        Column("variant", lambda row: row.variant),
        number_column("graphconv", lambda row: row.seconds, format_seconds),
        number_column("PyTorch", lambda row: row.torch_seconds, format_seconds),
        Column("reason", lambda row: row.reason),
    ]
    return Table(rows, columns, tone=lambda row: "good" if row.converted else "")


def profile(model: Any, *inputs: Any, repeats: int = 10) -> Profile:
    """Where a whole model's time goes, layer by layer: in its plans, and in PyTorch between them.

    The model is a module, a method such as `vae.decode`, or a function. It is run as it is: converted,
    compiled or neither, without gradients, and twice for each repeat.
    """
    from graphconv.torch.profiling import profile_model  # it brings in Dynamo

    return profile_model(model, inputs, repeats)


def _present_choice(module: nn.Module, runners: Mapping[StorageKey, list[Runner]]) -> LayerChoice:
    """Since `convert`, a method may have been replaced, and a check may have moved the layer."""
    if _CHOICE not in vars(module):
        return LayerChoice(False, "convert has not seen it")
    choice = LayerChoice(**vars(module)[_CHOICE])
    if not choice.converted:
        return choice
    if reason := detour(module):
        return replace(choice, converted=False, reason=reason)
    # Compiled code knows a layer by its first parameter.
    owners = [module, *filter(has_plain_data, itertools.islice(module.parameters(), 1))]
    plans = dict.fromkeys(runner.plan for owner in owners for runner in runners.get(place_of(owner), []))
    chosen = [(plan, row) for plan in plans for row in plan.explain() if row.chosen]
    variants = dict.fromkeys(row.variant for _, row in chosen)
    moves = dict.fromkeys(row.reason for plan, row in chosen if options_of(plan).moves)
    return replace(choice, variant=", ".join(variants), reason="; ".join([choice.reason, *moves]))


def _check_model(model: object, what: str) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"{what}: expected a torch.nn.Module, not a {type(model).__name__}")
