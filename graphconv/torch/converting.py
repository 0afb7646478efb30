"""`convert`: each convolution module goes to graphconv or stays on PyTorch, whichever is faster."""

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from graphconv.algorithms import AlgorithmLike
from graphconv.errors import InvalidTypeError, InvalidValueError, LimitError, UnknownAlgorithmError
from graphconv.reports.tables import Column, Table, name_column, number_column
from graphconv.reports.wording import format_seconds
from graphconv.sizes import truth_value
from graphconv.torch import modules
from graphconv.torch.caches import release_memory
from graphconv.torch.examples import Example, LayerCall
from graphconv.torch.functional import refusal
from graphconv.torch.modules import LayerOptions
from graphconv.torch.options import parse_options
from graphconv.torch.tensors import signature
from graphconv.torch.timing import Contender, seconds_per_call

Model = TypeVar("Model", bound=nn.Module)

# A smaller gain is within the noise of the timing.
_LEAST_SPEEDUP = 1.03
_CHOICE = "graphconv_choice"


@dataclass(frozen=True)
class LayerChoice:
    """A row of `explain`. The times are for all of the layer's calls in one run of the model."""

    converted: bool
    reason: str
    seconds: float | None = None
    torch_seconds: float | None = None
    layer: str = ""


def convert(
    model: Model,
    example_inputs: Any = None,
    *,
    algorithm: AlgorithmLike = "auto",
    tolerance: float | None = None,
    workspace_limit: int | str | None = None,
    cache_weights: bool = False,
) -> Model:
    """Swap the model's convolutions for graphconv's where those are faster, in place, and return it.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keywords. The model is timed on it in its
    present mode, with gradients if it is training. Without it, every convolution is swapped untimed.
    `cache_weights` keeps transformed filters between calls that need no gradients; a write through `.data`
    must then be followed by `clear_caches()`. `explain(model)` says what was chosen and why.
    """
    _check_model(model, "convert")
    options = LayerOptions(
        parse_options("convert", algorithm, tolerance, workspace_limit),
        truth_value(cache_weights, "convert: cache_weights"),
    )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise InvalidValueError("convert: the model has lazy modules without shapes: run it once first")
    convolutions = filter(modules.is_convolution, model.modules())
    refusals = {layer: modules.refusal_to_swap(layer) for layer in convolutions}
    layers = [layer for layer, reason in refusals.items() if reason is None]
    if example_inputs is None:
        choices = dict.fromkeys(layers, LayerChoice(True, "not timed: there were no example inputs"))
    else:
        before = {layer: modules.options_of(layer) for layer in layers}
        try:
            choices = _choose(Example(model, example_inputs), layers, options)
        finally:
            for layer, earlier in before.items():
                modules.swap(layer, earlier)
            release_memory()  # which the layers that lost may have taken
    for layer, reason in refusals.items():
        if reason is None:
            modules.swap(layer, options if choices[layer].converted else None)
        # As plain data, so that a model with no converted layer unpickles without graphconv.
        vars(layer)[_CHOICE] = dict(vars(choices[layer] if reason is None else LayerChoice(False, reason)))
    return model


def explain(model: nn.Module) -> Table[LayerChoice]:
    """What `convert` chose for each convolution of the model, and why."""
    _check_model(model, "explain")
    unseen = vars(LayerChoice(False, "convert has not seen it"))
    rows = [
        replace(LayerChoice(**vars(module).get(_CHOICE, unseen)), layer=name)
        for name, module in model.named_modules()
        if modules.is_convolution(module)
    ]
    columns: list[Column[LayerChoice]] = [
        name_column("layer", lambda row: row.layer),
        Column("runs on", lambda row: "graphconv" if row.converted else "PyTorch"),
        number_column("graphconv", lambda row: row.seconds, format_seconds),
        number_column("PyTorch", lambda row: row.torch_seconds, format_seconds),
        Column("reason", lambda row: row.reason),
    ]
    return Table(rows, columns, tone=lambda row: "good" if row.converted else "")


def _check_model(model: object, what: str) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"{what}: expected a torch.nn.Module, not a {type(model).__name__}")


def _choose(
    example: Example, layers: Sequence[nn.Module], options: LayerOptions
) -> dict[nn.Module, LayerChoice]:
    _swap_all(layers, None)
    timed: dict[Hashable, LayerChoice] = {}
    choices = {}
    with example.leaving_no_trace():
        for layer, calls in example.layer_calls(layers).items():
            counts = collections.Counter(calls)
            key = _likeness(layer), frozenset(counts.items())
            if key not in timed:
                timed[key] = _time_layer(layer, counts, options)
                modules.swap(layer, None)
            choices[layer] = timed[key]
        winners = [layer for layer in layers if choices[layer].converted]
        if winners and (objection := _objection_of_the_whole(example, winners, options)):
            choices |= {
                layer: replace(choices[layer], converted=False, reason=objection) for layer in winners
            }
    return choices


def _likeness(layer: Any) -> tuple[Any, ...]:
    """Layers that share it take the same time on the same input."""
    parameters = [(signature(parameter), parameter.requires_grad) for parameter in layer.parameters()]
    return type(layer), layer.extra_repr(), tuple(parameters)


def _time_layer(layer: Any, calls: Mapping[LayerCall, int], options: LayerOptions) -> LayerChoice:
    if not calls:
        return LayerChoice(False, "the example inputs do not reach it")
    if reason := refusal(layer.weight):
        return LayerChoice(False, reason)
    ours = theirs = 0.0
    for call, count in calls.items():
        replay = call.replay(layer)
        contenders = [
            Contender(functools.partial(modules.swap, layer, way), replay) for way in (options, None)
        ]
        try:
            with call.context():
                seconds = seconds_per_call(contenders, [call.device])
        except UnknownAlgorithmError:
            raise
        except (InvalidValueError, LimitError) as error:
            return LayerChoice(False, str(error))
        ours, theirs = ours + count * seconds[0], theirs + count * seconds[1]
    wins = theirs >= _LEAST_SPEEDUP * ours
    return LayerChoice(wins, f"{theirs / ours:.2f} times PyTorch's speed", ours, theirs)


def _objection_of_the_whole(example: Example, winners: Sequence[nn.Module], options: LayerOptions) -> str:
    """A layer alone can hide the host's time behind the GPU's, and a model bound by the host cannot."""
    contenders = [Contender(functools.partial(_swap_all, winners, way), example) for way in (options, None)]
    ours, theirs = seconds_per_call(contenders, example.devices)
    if ours <= theirs:
        return ""
    return f"faster alone, but the whole model took {format_seconds(ours)} against {format_seconds(theirs)}"


def _swap_all(layers: Sequence[nn.Module], options: LayerOptions | None) -> None:
    for layer in layers:
        modules.swap(layer, options)
