"""How Hopper's copy engine sees a buffer. The executor has the driver encode it."""

import ctypes
from dataclasses import dataclass

from graphconv.core.tensors import POINTER_ALIGNMENT, Shape, TensorSpec, channels_last_order
from graphconv.nodes.base import Buffer
from graphconv.nodes.launch.layout_checks import PADDING_FIELD

# A map's place in a kernel's arguments, which must be a multiple of MAP_ALIGNMENT.
EncodedMap = ctypes.c_uint8 * 128
MAP_ALIGNMENT = 64

LONGEST_BOX = 256
LONGEST_STRIDE = 8
# By the number of spatial axes, the bits that hold each corner's offset, and each tap's.
WINDOW_BITS = {1: 16, 2: 8, 3: 5}


@dataclass(frozen=True)
class Windows:
    """Their first corners run from `lower` past the start of each spatial axis to `upper` past its end."""

    lower: Shape
    upper: Shape
    stride: Shape


@dataclass(frozen=True)
class TensorMap:
    """Axes run from the slowest to the fastest, which is contiguous and has no stride here.

    With `windows` the axes are (sample, space..., channel), and `box` is (windows, channels).
    float32 values are rounded to TF32 on their way.
    """

    buffer: Buffer
    shape: Shape
    strides: Shape
    box: Shape
    windows: Windows | None = None
    is_swizzled: bool = True  # as wgmma reads it, by the bytes along the box's fastest axis


def images_strides(images: TensorSpec, grid: Shape) -> Shape | None:
    """A map's, for (samples, channels, space...) whose points count as `grid`. None if it can have no map."""
    channels = images.shape[1]
    return _map_strides(images.permuted(channels_last_order(len(images.shape))).reshaped((*grid, channels)))


def planes_strides(images: TensorSpec, space: Shape) -> Shape | None:
    """The same for channels-first images whose points count as (planes, rows, columns).

    The map's axes are (samples, planes, rows, channels, columns).
    """
    seen = images.reshaped((*images.shape[:2], *space))
    return _map_strides(seen and seen.permuted((0, 2, 3, 1, 4)))


def _map_strides(seen: TensorSpec | None) -> Shape | None:
    if seen is None or seen.strides[-1] != 1:
        return None
    is_aligned = all(stride > 0 and stride % POINTER_ALIGNMENT == 0 for stride in seen.byte_strides[:-1])
    return seen.strides[:-1] if is_aligned else None


def images_map(images: Buffer, grid: Shape, box: Shape, windows: Windows | None = None) -> TensorMap:
    strides = images_strides(images.spec, grid)
    assert strides is not None, "a solver packs what no map can have"
    return TensorMap(images, (*grid, images.spec.shape[1]), strides, box, windows)


def planes_map(images: Buffer, space: Shape, box: Shape) -> TensorMap:
    strides = planes_strides(images.spec, space)
    assert strides is not None, "a solver packs what no map can have"
    (samples, channels), (*outer, width) = images.spec.shape[:2], space
    return TensorMap(images, (samples, *outer, channels, width), strides, box, is_swizzled=False)


def padded_to_map_alignment(fields: tuple[tuple[str, type], ...]) -> tuple[tuple[str, type], ...]:
    """A struct's fields, and the bytes that C++ adds to one that holds a map."""
    unpadded = type("Unpadded", (ctypes.Structure,), {"_fields_": fields})
    return (*fields, (PADDING_FIELD, ctypes.c_uint8 * (-ctypes.sizeof(unpadded) % MAP_ALIGNMENT)))
