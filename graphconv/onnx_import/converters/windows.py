"""Convolutions, pooling, and reductions as pooling."""

import math
from collections.abc import Sequence
from typing import Any

from graphconv.errors import InvalidValueError
from graphconv.onnx_import.site import Converter, Site, axis_in
from graphconv.operations import Value
from graphconv.problems import parse_padding

_SAME = ("SAME_UPPER", "SAME_LOWER")


def _per_axis(site: Site, name: str, length: int, default: int) -> list[int]:
    entries = list(site.attribute(name, [default] * length))
    if len(entries) != length or min(entries, default=default) < default:
        raise InvalidValueError(f"{name}={entries} must be {length} numbers of at least {default}")
    return entries


def _geometry(site: Site, window: Sequence[int]) -> dict[str, Any]:
    """The stride, the dilation and the padding, as the graph's methods take them."""
    space = site.operand(0).shape[2:]
    if len(window) != len(space) or list(site.attribute("kernel_shape", window)) != list(window):
        raise InvalidValueError(
            f"the window {tuple(window)} does not suit kernel_shape, or the input {site.operand(0).shape}"
        )
    strides, dilations = (_per_axis(site, name, len(space), 1) for name in ("strides", "dilations"))
    mode = site.attribute("auto_pad") or "NOTSET"
    if mode in _SAME:
        upper = parse_padding("same", space, _reaches(window, dilations), tuple(strides), "auto_pad")
        padding = [pair if mode == "SAME_UPPER" else pair[::-1] for pair in upper]
    elif mode in ("NOTSET", "VALID"):
        pads = _per_axis(site, "pads", 2 * len(space), 0) if mode == "NOTSET" else [0] * 2 * len(space)
        padding = list(zip(pads[: len(space)], pads[len(space) :], strict=True))
    else:
        raise InvalidValueError(f"auto_pad={mode!r} is unknown")
    return {"stride": strides, "dilation": dilations, "padding": padding}


def _reaches(window: Sequence[int], dilations: Sequence[int]) -> tuple[int, ...]:
    return tuple((length - 1) * step + 1 for length, step in zip(window, dilations, strict=True))


def _conv(site: Site) -> Value:
    x, weight, groups = site.value(0), site.value(1), site.attribute("group", 1)
    geometry = _geometry(site, weight.shape[2:])
    return site.graph.conv(x, weight, site.parameter(2), groups=groups, **geometry, name=site.name())


def _conv_transpose(site: Site) -> Value:
    x, weight = site.value(0), site.value(1)
    space, geometry, mode = x.shape[2:], _geometry(site, weight.shape[2:]), site.attribute("auto_pad")
    extras = _per_axis(site, "output_padding", len(space), 0)
    wanted = site.attribute("output_shape", [])[-len(space) :]
    if not wanted and mode in _SAME:
        wanted = [size * step for size, step in zip(space, geometry["stride"], strict=True)]
    reaches = _reaches(weight.shape[2:], geometry["dilation"])
    for axis, size in enumerate(wanted):
        excess = (space[axis] - 1) * geometry["stride"][axis] + reaches[axis] + extras[axis] - size
        total = max(excess, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        geometry["padding"][axis] = (before, total - before)
        extras[axis] += total - excess
    return site.graph.conv_transpose(
        x, weight, site.parameter(2),
        groups=site.attribute("group", 1), output_padding=extras, **geometry, name=site.name(),
    )  # fmt: skip


def _pooling(site: Site) -> dict[str, Any]:
    window = site.attribute("kernel_shape")
    # auto_pad alone decides the size of the result.
    rounds_up = bool(site.attribute("ceil_mode")) and site.attribute("auto_pad") not in _SAME
    return {"kernel_size": window, "ceil_mode": rounds_up, **_geometry(site, window), "name": site.name()}


def _average_pool(site: Site) -> Value:
    counts_padding = bool(site.attribute("count_include_pad"))
    return site.graph.avg_pool(site.value(0), count_include_pad=counts_padding, **_pooling(site))


def _pool_whole(site: Site, x: Value, axes: Sequence[int]) -> Value:
    """Over some of the spatial axes, which stay with a size of 1."""
    spatial = list(enumerate(x.shape))[2:]
    if "Max" in site.node.kind:
        return site.graph.max_pool(
            x, [size if axis in axes else 1 for axis, size in spatial], name=site.name()
        )
    sizes = [1 if axis in axes else size for axis, size in spatial]
    return site.graph.adaptive_avg_pool(x, sizes, name=site.name())


def _global_pool(site: Site) -> Value:
    return _pool_whole(site, site.value(0), range(2, len(site.value(0).shape)))


def _reduce(site: Site) -> Value:
    x = site.value(0)
    rank = len(x.shape)
    given = site.integers(1, "axes")
    if not rank or (not given and site.attribute("noop_with_empty_axes")):
        return x
    axes = sorted({axis_in(axis, rank) for axis in given or range(rank)})
    others = [axis for axis in range(rank) if axis not in axes]
    kept = [x.shape[axis] for axis in others]
    if axes[0] >= 2 and rank <= 5:
        pooled = _pool_whole(site, x, axes)
    else:
        rows = (math.prod(kept), 1, math.prod(x.shape[axis] for axis in axes))
        pooled = _pool_whole(site, site.reshape(site.permute(x, others + axes), rows), [2])
    if site.node.kind == "ReduceSum":
        pooled = site.scale(pooled, math.prod(x.shape[axis] for axis in axes))
    with_ones = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return site.reshape(pooled, with_ones if site.attribute("keepdims", 1) else kept)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "MaxPool": lambda site: site.graph.max_pool(site.value(0), **_pooling(site)),
    "ReduceMax": _reduce,
    "ReduceMean": _reduce,
    "ReduceSum": _reduce,
}
