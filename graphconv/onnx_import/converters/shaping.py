"""The nodes that only move elements. Slices are crops: padding by negative amounts."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphconv.errors import InvalidValueError
from graphconv.onnx_import.site import Converter, Site, axis_in
from graphconv.operations import Value
from graphconv.sizes import ceil_div

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
# Each piece of a concatenation is a node.
_MOST_PIECES = 64


def _reshape(site: Site) -> Value:
    x, shape = site.value(0), site.integers(1, "shape")
    if not site.attribute("allowzero"):
        shape = [size or x.shape[axis_in(axis, len(x.shape))] for axis, size in enumerate(shape)]
    return site.reshape(x, shape)


def _flatten(site: Site) -> Value:
    x, axis = site.value(0), site.attribute("axis", 1)
    axis = axis if axis == len(x.shape) else axis_in(axis, len(x.shape))
    return site.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(site: Site) -> Value:
    x = site.value(0)
    axes = [axis_in(axis, len(x.shape)) for axis in site.integers(1, "axes")]
    if any(x.shape[axis] != 1 for axis in axes):
        raise InvalidValueError(f"axes {axes} of shape {x.shape} must have a size of 1")
    kept = [size for axis, size in enumerate(x.shape) if (axis not in axes if axes else size != 1)]
    return site.reshape(x, kept)


def _unsqueeze(site: Site) -> Value:
    x, given = site.value(0), site.integers(1, "axes")
    shape = list(x.shape)
    for axis in sorted(axis_in(axis, len(x.shape) + len(given)) for axis in given):
        shape.insert(axis, 1)
    return site.reshape(x, shape)


def _transpose(site: Site) -> Value:
    x = site.value(0)
    return site.permute(x, site.attribute("perm", range(len(x.shape))[::-1]))


def _expand(site: Site) -> Value:
    x = site.value(0)
    shape = np.broadcast_shapes(x.shape, site.integers(1, "shape"))
    x = site.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = _grown(site, x, axis, size)
    return x


def _grown(site: Site, x: Value, axis: int, size: int) -> Value:
    """An axis of 1, broadcast. One product for each axis keeps the constants smaller than the result."""
    ones = np.broadcast_to(1.0, (size,) + (1,) * (len(x.shape) - axis - 1))
    return site.mul(x, site.constant(ones))


def _joined(site: Site, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else site.graph.cat(parts, dim=axis, name=site.name())


def _concat(site: Site) -> Value:
    return _joined(site, [site.value(index) for index in range(len(site.operands))], site.attribute("axis"))


def _tile(site: Site) -> Value:
    x, repeats = site.value(0), site.integers(1, "repeats")
    if len(repeats) != len(x.shape) or min(repeats, default=1) < 1:
        raise InvalidValueError(f"repeats={repeats} must be {len(x.shape)} numbers of at least 1")
    for axis, count in enumerate(repeats):
        if count > 1:
            before, (size, *after) = x.shape[:axis], x.shape[axis:]
            row = site.reshape(x, (math.prod(before), 1, size * math.prod(after)))
            x = site.reshape(_grown(site, row, 1, count), (*before, count * size, *after))
    return x


def _padded(
    site: Site,
    x: Value,
    amounts: Mapping[int, tuple[int, int]],
    mode: str = "constant",
    fill: float | None = None,
) -> Value:
    flat = [amount for axis in reversed(range(len(x.shape))) for amount in amounts.get(axis, (0, 0))]
    return site.graph.pad(x, flat, mode=mode, value=fill, name=site.name()) if any(flat) else x


def _cropped(site: Site, x: Value, kept: Mapping[int, range]) -> Value:
    """Everything from each range's first place to its last."""
    return _padded(site, x, {axis: (-part[0], part[-1] + 1 - x.shape[axis]) for axis, part in kept.items()})


def _sliced(site: Site, x: Value, kept: Mapping[int, range]) -> Value:
    """Forward steps along spatial axes are a pooling with windows of 1."""
    if not all(kept.values()):
        raise InvalidValueError("an empty slice is not supported")
    spatial = range(2, len(x.shape) if len(x.shape) <= 5 else 0)
    steps = {axis: part.step for axis, part in kept.items() if len(part) > 1 and part.step != 1}
    picked = [axis for axis, step in steps.items() if step < 0 or axis not in spatial]
    x = _cropped(site, x, {axis: part for axis, part in kept.items() if axis not in picked})
    strides = [1 if axis in picked else steps.get(axis, 1) for axis in spatial]
    if max(strides, default=1) > 1:
        x = site.graph.max_pool(x, 1, stride=strides, name=site.name())
    for axis in picked:
        x = _picked(site, x, axis, kept[axis])
    return x


def _picked(site: Site, x: Value, axis: int, places: Sequence[int]) -> Value:
    """A piece for each stretch of neighbouring places."""
    pieces: list[range] = []
    for place in places:
        start = pieces.pop().start if pieces and pieces[-1].stop == place else place
        pieces.append(range(start, place + 1))
        if len(pieces) > _MOST_PIECES:
            raise InvalidValueError(f"it takes more than {_MOST_PIECES} separate pieces of axis {axis}")
    return _joined(site, [_cropped(site, x, {axis: piece}) for piece in pieces], axis)


def _pad(site: Site) -> Value:
    x, pads, mode = site.value(0), site.integers(1, "pads"), site.attribute("mode", "constant")
    axes = [axis_in(axis, len(x.shape)) for axis in site.integers(3, "axes") or range(len(x.shape))]
    if len(pads) != 2 * len(axes):
        raise InvalidValueError(f"pads={pads} must have two numbers for each of {len(axes)} axes")
    amounts = {axis: (pads[index], pads[len(axes) + index]) for index, axis in enumerate(axes)}
    if mode != "constant":  # ONNX crops first, and so reflects only what is left
        x = _padded(site, x, {axis: (min(a, 0), min(b, 0)) for axis, (a, b) in amounts.items()})
        amounts = {axis: (max(a, 0), max(b, 0)) for axis, (a, b) in amounts.items()}
    fill = site.number(2, "value") if mode == "constant" else None
    return _padded(site, x, amounts, _PAD_MODES.get(mode, mode), fill)


def _slice(site: Site) -> Value:
    x, starts, ends = site.value(0), site.integers(1, "starts"), site.integers(2, "ends")
    axes = [axis_in(axis, len(x.shape)) for axis in site.integers(3, "axes") or range(len(starts))]
    bounds = zip(axes, starts, ends, site.integers(4, "steps") or [1] * len(starts), strict=True)
    return _sliced(site, x, {axis: range(x.shape[axis])[start:end:step] for axis, start, end, step in bounds})


def _split(site: Site) -> list[Value]:
    x, count = site.value(0), len(site.node.outputs)
    axis = axis_in(site.attribute("axis", 0), len(x.shape))
    size, share = x.shape[axis], ceil_div(x.shape[axis], count)
    lengths = site.integers(1, "split") or [*[share] * (count - 1), size - share * (count - 1)]
    if len(lengths) != count or sum(lengths) != size:
        raise InvalidValueError(f"split={lengths} must be {count} lengths that add up to {size}")
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [_sliced(site, x, {axis: range(start, end)}) for start, end in edges]


def _gather(site: Site) -> Value:
    x, indices = site.value(0), site.integers(1, "indices")
    axis = axis_in(site.attribute("axis", 0), len(x.shape))
    size = x.shape[axis]
    if not indices or not -size <= min(indices) <= max(indices) < size:
        raise InvalidValueError(f"it needs one or more indices, all within the axis of {size}")
    picked = _picked(site, x, axis, [index % size for index in indices])
    return site.reshape(picked, (*x.shape[:axis], *site.operand(1).shape, *x.shape[axis + 1 :]))


def _depth_to_space(site: Site) -> Value:
    x, block = site.value(0), site.attribute("blocksize")
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if site.attribute("mode", "DCR") == "DCR":
        shape, axes = (batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2)
    else:
        shape, axes = (batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3)
    moved = site.permute(site.reshape(x, shape), axes)
    return site.reshape(moved, (batch, depth, height * block, width * block))


def _space_to_depth(site: Site) -> Value:
    x, block = site.value(0), site.attribute("blocksize")
    batch, channels, height, width = x.shape
    blocks = site.reshape(x, (batch, channels, height // block, block, width // block, block))
    axes = (0, 3, 5, 1, 2, 4) if site.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return site.reshape(
        site.permute(blocks, axes), (batch, channels * block**2, height // block, width // block)
    )


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
