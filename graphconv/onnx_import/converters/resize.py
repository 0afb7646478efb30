"""Resize, which reads the same places as ONNX Runtime does, also where its rounding decides a tie."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphconv.core.errors import InvalidValueError
from graphconv.core.tensors import channels_last_order
from graphconv.graph.resampling import interpolate_by
from graphconv.ir import decompositions
from graphconv.ir.axis_maps import AxisMap, Linear, Nearest, Quotient
from graphconv.ir.operations import Value
from graphconv.onnx_import.call import Call, Converter, axis_in
from graphconv.onnx_import.element_types import FLOAT_NAMES

# Places are worked out in float32.
LONGEST_AXIS = 2**24

# ONNX Runtime takes a place this near to a half for a tie.
_TIE = 1e-6
# What is added to a place before it is rounded down. No float32 place is within 2⁻²⁸ of a whole number.
_BIASES = {
    "floor": 0.0,
    "ceil": 1 - 2**-28,
    "round_prefer_ceil": 0.5 + _TIE,
    "round_prefer_floor": 0.5 - _TIE,
}


class _Axis(NamedTuple):
    size: int
    outputs: int
    scale: float


def resampled(call: Call, x: Value, maps: Mapping[int, AxisMap]) -> Value:
    """Along any axes. A graph resamples only those after the first two, so others are moved there."""
    rank = len(x.shape)
    if maps and 3 <= rank <= 5 and min(maps) >= 2:
        kind = type(next(iter(maps.values())))
        axes = [maps.get(axis) or _unchanged(kind, x.shape[axis]) for axis in range(2, rank)]
        return interpolate_by(call.graph, x, axes, call.name())
    if maps and 3 <= rank <= 5 and min(maps) >= 1 and max(maps) < rank - 1:  # the channels come last
        turned = call.permute(x, [0, rank - 1, *range(1, rank - 1)])
        turned = resampled(call, turned, {axis + 1: own for axis, own in maps.items()})
        return call.permute(turned, channels_last_order(rank))
    for axis, own in maps.items():
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        rows = call.reshape(x, (math.prod(before), own.size, math.prod(after)))
        x = call.reshape(resampled(call, rows, {1: own}), (*before, own.outputs, *after))
    return x


def _unchanged(kind: type[AxisMap], size: int) -> AxisMap:
    return (
        Quotient(size, size)
        if kind is Quotient
        else (Linear if kind is Linear else Nearest)(size, size, 1.0, 0.0)
    )


def _resize(call: Call) -> Value:
    x, mode = call.value(0), call.attribute("mode", "nearest")
    if mode not in ("nearest", "linear", "cubic"):
        raise InvalidValueError(f"mode={mode!r} is not supported: use nearest, linear or cubic")
    axes = _axes(call, x)
    if mode == "nearest":
        return resampled(call, x, _nearest_maps(call, axes))
    if call.attribute("antialias") and any(axis.scale < 1 for axis in axes.values()):
        raise InvalidValueError("antialias is not supported")
    if call.node.types[0] not in FLOAT_NAMES:
        raise InvalidValueError(f"it interpolates in {call.node.types[0]}: cast to a float first")
    if mode == "cubic":
        for index, axis in axes.items():
            x = _cubic(call, x, index, _places(call, axis))
        return x
    return resampled(call, x, {index: _linear_map(_places(call, axis)) for index, axis in axes.items()})


def _axes(call: Call, x: Value) -> dict[int, _Axis]:
    """Those that are resampled. If none changes its size the input is copied, whatever the scales."""
    named = [axis_in(axis, len(x.shape)) for axis in call.attribute("axes", range(len(x.shape)))]
    given = call.setting(1 if call.builder.opset < 11 else 2, "scales")
    wanted = call.integers(3, "sizes") if given is None else given.tolist()
    if len(wanted) != len(named):
        raise InvalidValueError(f"it needs a scale or a size for each of {len(named)} axes, and has {wanted}")
    sizes, entries = np.array([x.shape[axis] for axis in named], np.float32), np.array(wanted, np.float32)
    policy = call.attribute("keep_aspect_ratio_policy", "stretch")
    with np.errstate(all="ignore"):
        if given is not None:
            # Only a float32 product makes 0.7 of 10 come to 7.
            scales, lengths = entries, np.floor(entries * sizes)
        elif policy == "stretch":
            scales, lengths = entries / sizes, entries
        else:
            common = {"not_larger": np.min, "not_smaller": np.max}[policy](entries / sizes)
            scales, lengths = np.full_like(entries, common), np.floor(common * sizes + 0.5)
    if np.array_equal(lengths, sizes):
        return {}
    axes = {}
    for axis, scale, length in zip(named, scales.tolist(), lengths.tolist(), strict=True):
        size = x.shape[axis]
        if scale == 1 or size == length == 0:
            continue
        if not (1 <= length <= LONGEST_AXIS and 1 <= size <= LONGEST_AXIS):
            raise InvalidValueError(f"it makes an axis of {size} into {length}, and 1 to 2**24 are supported")
        axes[axis] = _Axis(size, int(length), scale)
    return axes


def _places(call: Call, axis: _Axis) -> Quotient:
    size, outputs, scale = axis
    default = "asymmetric" if call.builder.opset < 11 else "half_pixel"
    match transform := call.attribute("coordinate_transformation_mode", default):
        case "asymmetric":
            return Quotient(size, outputs, divisor=scale)
        case "align_corners":
            return Quotient(size, outputs, scale=size - 1, divisor=max(outputs - 1, 1))
        case "pytorch_half_pixel" if outputs == 1:
            return Quotient(size, outputs)
        case "half_pixel" | "pytorch_half_pixel":
            return Quotient(size, outputs, centre=0.5, divisor=scale, shift=-0.5)
        case "half_pixel_symmetric":
            covered = np.float32(outputs) / (np.float32(scale) * np.float32(size))
            shift = float(np.float32(size / 2) * (1 - covered)) - 0.5
            return Quotient(size, outputs, centre=0.5, divisor=scale, shift=shift, rounds_quotient=False)
        case "tf_half_pixel_for_nn":
            return Quotient(size, outputs, centre=0.5, divisor=scale)
    raise InvalidValueError(f"coordinate_transformation_mode={transform!r} is not supported")


def _nearest_maps(call: Call, axes: Mapping[int, _Axis]) -> Mapping[int, AxisMap]:
    maps = {}
    for index, axis in axes.items():
        if call.builder.opset < 11:
            rounding = "ceil" if axis.scale < 1 else "floor"
        else:
            rounding = call.attribute("nearest_mode", "round_prefer_floor")
        if rounding not in _BIASES:
            raise InvalidValueError(f"nearest_mode={rounding!r} is unknown")
        maps[index] = replace(_places(call, axis), bias=_BIASES[rounding])
    # PyTorch's map is quicker, and a convolution can take it over.
    for centre in (0.0, 0.5):
        plain = {
            index: Nearest(size, outputs, 1 / scale, centre) for index, (size, outputs, scale) in axes.items()
        }
        if all(np.array_equal(plain[index].taps().firsts, maps[index].taps().firsts) for index in axes):
            return plain
    return maps


def _linear_map(places: Quotient) -> Linear:
    """The same line. No tie matters here, so neither does the rounding."""
    step = places.scale / places.divisor
    first = places.centre * step + places.shift
    return Linear(places.size, places.outputs, step, first / (step - 1) if first else 0.0)


def _cubic(call: Call, x: Value, axis: int, places: Quotient) -> Value:
    """A weighted sum of the four nearest neighbours, by Keys's kernel."""
    slope, steps = call.attribute("cubic_coeff_a", -0.75), np.arange(-1, 3)
    neighbours = np.floor(places.places()) + steps[:, None]
    far = abs(neighbours - places.places())
    weights = np.where(
        far <= 1, ((slope + 2) * far - (slope + 3)) * far**2 + 1, slope * (((far - 5) * far + 8) * far - 4)
    )
    if call.attribute("exclude_outside"):
        weights *= (neighbours >= 0) & (neighbours < places.size)
        weights /= weights.sum(0)
    terms = (
        call.apply(
            decompositions.mul,
            resampled(call, x, {axis: replace(places, bias=float(step))}),
            call.constant(own.reshape(-1, *[1] * len(x.shape[axis + 1 :]))),
        )
        for step, own in zip(steps, weights, strict=True)
    )
    return functools.reduce(functools.partial(call.apply, decompositions.add), terms)


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
