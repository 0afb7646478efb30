"""Filling in the addresses in a kernel's arguments."""

import ctypes
from collections.abc import Mapping

from graphconv.nodes.base import Buffer
from graphconv.nodes.launches import KernelLaunch, address_of, pointer_field


def bound_arguments(launch: KernelLaunch, addresses: Mapping[Buffer, int]) -> ctypes.Structure:
    """A copy of the kernel's arguments with the pointers filled in."""
    arguments = type(launch.arguments).from_buffer_copy(launch.arguments)
    for field, buffer in launch.pointers.items():
        setattr(*pointer_field(arguments, field), address_of(buffer, addresses))
    return arguments
