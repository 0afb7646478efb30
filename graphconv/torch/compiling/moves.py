"""Converters of the operators that only move or make elements. They leave a narrow value narrow."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphconv.ir.decompositions import ROWS
from graphconv.ir.operations import Value
from graphconv.torch.compiling import whole_calls
from graphconv.torch.compiling.arithmetic import apply_row
from graphconv.torch.compiling.traced import aten, example_of, hinted, require
from graphconv.torch.compiling.translation import CONVERTERS, Translation, converts


@converts(aten.clone.default, aten.alias.default, aten.detach.default)
def _same(call: Translation, input: Any, *, memory_format: Any = None) -> Value:
    """Inside a plan, the planner chooses how memory lies."""
    return call.stored(input)


@converts(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def _convert(call: Translation, input: Any, dtype: Any = None, **placement: Any) -> Value:
    """Widening waits for a reader that needs it, so that a round trip through float32 costs nothing."""
    if call.dtype == torch.bool:
        return apply_row(call, ROWS["ne"], input, 0)
    value = call.stored(input)
    return value if call.dtype == torch.float32 else call.as_type(value, call.dtype)


@converts(aten.copy.default)
def _copy(call: Translation, input: Any, source: Any, non_blocking: bool = False) -> Value:
    return _expand(call, _convert(call, source), call.shape(input))


@converts(aten.view.default, aten._unsafe_view.default, aten.unsqueeze, aten.squeeze)
def _reshape(call: Translation, input: Any, *arguments: Any) -> Value:
    return _with_shape(call, call.stored(input), call.evaluated(call.blank).shape)


@converts(aten.as_strided.default)
def _as_strided(call: Translation, input: Any, size: Any, stride: Any, storage_offset: Any = None) -> Value:
    """Global pooling ends in one, which changes only the strides of axes of one element."""
    source, result = example_of(input), example_of(call.node)
    is_same = hinted((source.shape, source.storage_offset())) == hinted(
        (result.shape, result.storage_offset())
    )
    steps = zip(size, hinted(source.stride()), hinted(result.stride()), strict=False)
    require(is_same and all(length == 1 or old == new for length, old, new in steps), "it reads memory anew")
    return call.stored(input)


@converts(aten.permute.default)
def _permute(call: Translation, input: Any, dims: Sequence[int]) -> Value:
    return call.graph.permute(call.stored(input), dims, name=call.name)


@converts(aten.transpose.int, aten.t.default)
def _transpose(call: Translation, input: Any, first: int = 0, second: int = -1) -> Value:
    dims = list(range(len(call.shape(input))))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(call, input, dims)


@converts(aten.expand.default)
def _expand(call: Translation, input: Any, size: Sequence[int], *, implicit: bool = False) -> Value:
    value = input if isinstance(input, Value) else call.stored(input)
    return value if tuple(size) == value.shape else call.graph.expand(value, size, name=call.name)


@converts(aten.slice.Tensor)
def _slice(
    call: Translation,
    input: Any,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    value = call.stored(input)
    if len(range(value.shape[dim])[start:end:step]) == value.shape[dim]:
        return value
    return call.graph.slice(value, dim, start, end, step, name=call.name)


@converts(aten.select.int)
def _select(call: Translation, input: Any, dim: int, index: int) -> Value:
    shape = list(call.shape(input))
    index %= shape.pop(dim)
    return _with_shape(call, _slice(call, input, dim, index, index + 1), shape)


@converts(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
def _split(call: Translation, input: Any, sizes: Any, dim: int = 0) -> tuple[Value, ...]:
    return call.graph.split(call.stored(input), sizes, dim)


@converts(aten.unbind.int)
def _unbind(call: Translation, input: Any, dim: int = 0) -> tuple[Value, ...]:
    return tuple(_select(call, input, dim, index) for index in range(call.shape(input)[dim]))


@converts(aten.flip.default)
def _flip(call: Translation, input: Any, dims: Sequence[int]) -> Value:
    return call.graph.flip(call.stored(input), dims, name=call.name)


@converts(aten.roll.default)
def _roll(call: Translation, input: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    require(dims, "it rolls the flattened tensor")
    value = call.stored(input)
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % value.shape[dim]:
            parts = [call.graph.slice(value, dim, cut), call.graph.slice(value, dim, 0, cut)]
            value = _joined(call, parts, dim)
    return value


@converts(aten.repeat.default)
def _repeat(call: Translation, input: Any, repeats: Sequence[int]) -> Value:
    return call.graph.repeat(call.stored(input), repeats, name=call.name)


@converts(aten.cat.default)
def _cat(call: Translation, tensors: Sequence[Any], dim: int = 0) -> Value:
    return _joined(call, [call.stored(each) for each in tensors if 0 not in call.shape(each)], dim)


@converts(aten.stack.default)
def _stack(call: Translation, tensors: Sequence[Any], dim: int = 0) -> Value:
    return call.graph.stack(list(map(call.stored, tensors)), dim, name=call.name)


@converts(aten.slice_scatter.default)
def _slice_scatter(
    call: Translation, input: Any, part: Any, dim: int = 0, start: int | None = None, end: int | None = None,
    step: int = 1,
) -> Value:  # fmt: skip
    """What writing to a part of a tensor becomes."""
    length = call.shape(input)[dim]
    written = range(length)[start:end:step]
    if not written:
        return call.stored(input)
    require(step == 1 or len(written) == 1, "it writes every other element")
    before = [_slice(call, input, dim, 0, written[0])] if written[0] else []
    after = [_slice(call, input, dim, written[-1] + 1)] if written[-1] + 1 < length else []
    return _joined(call, [*before, part if isinstance(part, Value) else call.stored(part), *after], dim)


@converts(aten.select_scatter.default)
def _select_scatter(call: Translation, input: Any, part: Any, dim: int, index: int) -> Value:
    shape = list(call.shape(input))
    index, shape[dim] = index % shape[dim], 1
    return _slice_scatter(call, input, _with_shape(call, call.stored(part), shape), dim, index, index + 1)


@converts(aten.constant_pad_nd.default)
def _constant_pad(call: Translation, input: Any, amounts: Sequence[int], value: float = 0) -> Value:
    if not any(amounts):
        return call.stored(input)
    source = call.value(input) if value else call.stored(input)
    fill = bool(value) if call.dtype == torch.bool else value
    return call.graph.pad(source, amounts, value=float(fill), name=call.name)


@converts(whole_calls.pad)
def _pad(call: Translation, input: Any, amounts: Sequence[int], mode: str) -> Value:
    source = call.stored(input)
    return call.graph.pad(source, amounts, mode=mode, name=call.name) if any(amounts) else source


def _filled(call: Translation, size: Sequence[int], value: float, **placement: Any) -> Tensor:
    return torch.full((), value, dtype=call.dtype, device=call.data_device).expand(size)


def _filled_like(call: Translation, input: Any, value: float, **placement: Any) -> Tensor:
    return _filled(call, call.shape(input), value)


def _filled_anew(
    call: Translation, input: Any, size: Sequence[int], value: float, **placement: Any
) -> Tensor:
    return _filled(call, size, value)


def _scalar(call: Translation, value: float, **placement: Any) -> Tensor:
    return _filled(call, (), value)


def _unwritten(call: Translation, input: Any, size: Sequence[int], stride: Any, **placement: Any) -> Tensor:
    """A converted layer's gradient is copied into one, to give it other strides."""
    return _filled(call, size, 0)


# The operators that read no data, whose results need be stored nowhere.
FILLS: dict[Any, Any] = {aten.scalar_tensor.default: _scalar, aten.new_empty_strided.default: _unwritten}
for _pattern, _fill in (("{}", _filled), ("{}_like", _filled_like), ("new_{}", _filled_anew)):
    FILLS[getattr(aten, _pattern.format("full")).default] = _fill
    for _name, _value in (("zeros", 0), ("ones", 1)):
        FILLS[getattr(aten, _pattern.format(_name)).default] = functools.partial(_fill, value=_value)
CONVERTERS.update(FILLS)


def _with_shape(call: Translation, value: Value, shape: Sequence[int]) -> Value:
    return value if tuple(shape) == value.shape else call.graph.reshape(value, shape, name=call.name)


def _joined(call: Translation, parts: Sequence[Value], dim: int) -> Value:
    return parts[0] if len(parts) == 1 else call.graph.cat(parts, dim=dim, name=call.name)
