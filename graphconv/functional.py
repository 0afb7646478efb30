"""One-call functions. Each builds a graph of one operation, and keeps its plan for the next call."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from graphconv.activations import ActivationLike
from graphconv.algorithms import AlgorithmLike
from graphconv.dtypes import parse_dtype
from graphconv.errors import InvalidTypeError
from graphconv.graph import Graph
from graphconv.planning.options import PlanOptions
from graphconv.plans import Plan, schedule_graph
from graphconv.problems import PaddingLike, PerAxis
from graphconv.runtime.arrays import View, device_label, kind_of
from graphconv.runtime.discovery import resolve_device
from graphconv.tensors import Shape, TensorSpec

_CACHED_PLANS = 128


class _Operand(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    strides: Shape


class _Settings:
    """Keyword arguments as a cache key. They are compared by type too: padding=True must not pass for 1."""

    def __init__(self, **values: Any) -> None:
        self.values = values
        self._key = tuple(map(_frozen, values.values()))

    def __hash__(self) -> int:
        try:
            return hash(self._key)
        except TypeError as error:
            raise InvalidTypeError(
                f"conv: options must be numbers, text or sequences of them ({error})"
            ) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Settings) and self._key == other._key


def conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: ActivationLike = None,
    out_dtype: Any = None,
    device: str | None = None,
    algorithm: AlgorithmLike = "auto",
    tolerance: float | None = None,
    workspace_limit: int | str | None = None,
    constant_limit: int | str | None = None,
    fuse: bool = True,
    threads: int | None = None,
    out: Any = None,
    stream: Any = None,
    workspace: Any = None,
) -> Any:
    """Convolve as `torch.nn.functional.conv1d` to `conv3d` do. The result is of the input's kind and memory order.

    The weights may change between calls, so every call transforms them. For fixed weights, build a Graph
    with `g.constant`. The options are those of `graphconv.plan`; `device` defaults to the input's.
    """
    arrays = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
    views = _views(arrays)
    if len(views["input"].shape) + 1 == len(views["weight"].shape) > 2:
        arrays["input"] = input[None]
        views = _views(arrays)
    is_batched = arrays["input"] is input
    plan = _conv_plan(
        tuple(_Operand(name, tuple(view.shape), view.dtype, view.strides) for name, view in views.items()),
        _Settings(
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            activation=activation,
            out_dtype=out_dtype,
        ),
        _Settings(device=device_label(views["input"].device) if device is None else device, threads=threads),
        _Settings(
            algorithm=algorithm,
            tolerance=tolerance,
            workspace_limit=workspace_limit,
            constant_limit=constant_limit,
            fuse=fuse,
        ),
    )
    if out is None:
        result = plan.run(arrays, stream=stream, workspace=workspace)["result"]
        return result if is_batched else result[0]
    kind_of(out, "conv: out")
    plan.run(arrays, out={"result": out if is_batched else out[None]}, stream=stream, workspace=workspace)
    return out


def _views(arrays: dict[str, Any]) -> dict[str, View]:
    return {name: kind_of(array, f"conv: {name}").view(array) for name, array in arrays.items()}


@functools.lru_cache(maxsize=_CACHED_PLANS)
def _conv_plan(
    operands: tuple[_Operand, ...], geometry: _Settings, place: _Settings, options: _Settings
) -> Plan:
    graph = Graph()
    values = []
    for name, shape, dtype, strides in operands:
        spec = TensorSpec(shape, parse_dtype(dtype, f"conv: {name}"), strides)
        values.append(graph.input(name, shape, spec.dtype, channels_last=spec.channels_last))
    graph.output("result", graph.conv(*values, **geometry.values))
    device = resolve_device(**place.values, operation="conv")
    schedule = schedule_graph(graph, device, PlanOptions.parse("conv", **options.values))
    return Plan(schedule, shares_workspace=True)


def _frozen(value: object) -> object:
    if isinstance(value, Iterable) and not isinstance(value, str | type):
        return type(value), tuple(map(_frozen, value))
    return type(value), value
