"""Filling in the addresses in a kernel's arguments: its pointers, and its tensor maps."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping

from cuda.bindings import driver as api

from graphconv.nodes.base import Buffer
from graphconv.nodes.launch.launches import KernelLaunch, address_of, pointer_field
from graphconv.nodes.launch.tensor_maps import MAP_ALIGNMENT, EncodedMap, TensorMap
from graphconv.runtime.cuda.status import checked

_DATA_TYPES = {
    2: api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
}
# By the bytes in a line.
_SWIZZLES = {
    None: api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}

Setter = Callable[[int], object]


def bound_arguments(launch: KernelLaunch, addresses: Mapping[Buffer, int]) -> ctypes.Structure:
    """A copy of the kernel's arguments with the addresses filled in."""
    size = ctypes.sizeof(launch.arguments)
    memory = ctypes.create_string_buffer(size + MAP_ALIGNMENT)
    arguments = type(launch.arguments).from_buffer(memory, -ctypes.addressof(memory) % MAP_ALIGNMENT)
    ctypes.memmove(ctypes.addressof(arguments), ctypes.addressof(launch.arguments), size)
    for field, buffer in launch.pointers.items():
        setattr(*pointer_field(arguments, field), address_of(buffer, addresses))
    for field, tensor_map in launch.tensor_maps.items():
        encoded = _encode(tensor_map, address_of(tensor_map.buffer, addresses))
        ctypes.memmove(getattr(arguments, field), encoded.getPtr(), ctypes.sizeof(EncodedMap))
    return arguments


def setters(launch: KernelLaunch, arguments: ctypes.Structure) -> Iterator[tuple[Buffer, Setter]]:
    """For each address in the bound arguments: its buffer, and a function that changes it."""
    for field, buffer in launch.pointers.items():
        yield buffer, functools.partial(setattr, *pointer_field(arguments, field))
    for field, tensor_map in launch.tensor_maps.items():
        in_place = api.CUtensorMap(_ptr=ctypes.addressof(getattr(arguments, field)))
        yield tensor_map.buffer, functools.partial(_move_map, in_place)


def _move_map(encoded: api.CUtensorMap, address: int) -> None:
    checked(api.cuTensorMapReplaceAddress(encoded, address))


def _encode(tensor_map: TensorMap, address: int) -> api.CUtensorMap:
    """The driver lists axes from the fastest to the slowest."""
    rank, windows = len(tensor_map.shape), tensor_map.windows
    value_bytes = tensor_map.buffer.spec.dtype.itemsize
    tensor = (
        _DATA_TYPES[value_bytes],
        rank,
        address,
        [api.cuuint64_t(size) for size in reversed(tensor_map.shape)],
        [api.cuuint64_t(value_bytes * stride) for stride in reversed(tensor_map.strides)],
    )
    steps = (1, *reversed(windows.stride), 1) if windows else (1,) * rank
    traversal = (
        [api.cuuint32_t(step) for step in steps],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[value_bytes * tensor_map.box[-1] if tensor_map.is_swizzled else None],
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if windows is None:
        box = [api.cuuint32_t(size) for size in reversed(tensor_map.box)]
        return checked(api.cuTensorMapEncodeTiled(*tensor, box, *traversal))
    corners = list(reversed(windows.lower)), list(reversed(windows.upper))
    return checked(api.cuTensorMapEncodeIm2col(*tensor, *corners, *reversed(tensor_map.box), *traversal))
