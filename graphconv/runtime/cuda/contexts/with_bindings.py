"""Contexts, memory and launches through cuda-bindings, which installs with no compiler."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from cuda import bindings
from cuda.bindings import driver as api
from numpy.typing import NDArray

from graphconv.core.errors import DeviceError, OutOfMemoryError
from graphconv.nodes.launch.launches import KernelLaunch
from graphconv.runtime.cuda.contexts.base import NON_BLOCKING_STREAM, Context, OwnStream
from graphconv.runtime.cuda.status import checked

_LONGEST_NAME = 256
_STATIC_SHARED_MEMORY = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
_SHARED_MEMORY_LIMIT = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class _Stream(NamedTuple):
    handle: int

    def synchronize(self) -> None:
        checked(api.cuStreamSynchronize(self.handle))


class BindingsContext(Context):
    library, version, error = "cuda-bindings", bindings.__version__, DeviceError

    @staticmethod
    def start() -> int:
        checked(api.cuInit(0))
        return int(checked(api.cuDeviceGetCount()))

    @staticmethod
    def name_of(index: int) -> str:
        padded: bytes = checked(api.cuDeviceGetName(_LONGEST_NAME, checked(api.cuDeviceGet(index))))
        return padded.partition(b"\0")[0].decode()

    @staticmethod
    def attribute_of(index: int, key: str) -> int:
        attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{key}")
        return int(checked(api.cuDeviceGetAttribute(attribute, checked(api.cuDeviceGet(index)))))

    def __init__(self, index: int) -> None:
        self._index = index
        self._context = checked(api.cuDevicePrimaryCtxRetain(checked(api.cuDeviceGet(index))))
        self.handle = int(self._context)

    def push(self) -> None:
        checked(api.cuCtxPushCurrent(self._context))

    def pop(self) -> None:
        checked(api.cuCtxPopCurrent())

    def new_stream(self) -> OwnStream:
        return _Stream(int(checked(api.cuStreamCreate(NON_BLOCKING_STREAM))))

    def allocate(self, size: int) -> tuple[int, Callable[[], object]] | None:
        try:
            address = int(checked(api.cuMemAlloc(size)))
        except (OutOfMemoryError, OverflowError):
            return None
        return address, functools.partial(api.cuMemFree, address)

    def free_and_total_bytes(self) -> tuple[int, int]:
        free, total = checked(api.cuMemGetInfo())
        return free, total

    def upload(self, address: int, data: NDArray[np.uint8], stream: OwnStream) -> None:
        checked(api.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, stream.handle))

    def download(self, data: NDArray[np.uint8], address: int, stream: OwnStream) -> None:
        checked(api.cuMemcpyDtoHAsync(data.ctypes.data, address, data.nbytes, stream.handle))

    def copy(self, target: int, source: int, size: int, stream: OwnStream) -> None:
        checked(api.cuMemcpyDtoDAsync(target, source, size, stream.handle))

    def load(self, cubin: bytes, launch: KernelLaunch) -> Any:
        module = checked(api.cuModuleLoadData(cubin))
        function = checked(api.cuModuleGetFunction(module, launch.kernel.name.encode()))
        if launch.shared_bytes:
            most = self.attribute_of(self._index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            static = checked(api.cuFuncGetAttribute(_STATIC_SHARED_MEMORY, function))
            checked(api.cuFuncSetAttribute(function, _SHARED_MEMORY_LIMIT, most - static))
        return function

    def launch(
        self, function: Any, launch: KernelLaunch, arguments: ctypes.Structure, stream: OwnStream
    ) -> None:
        launch_kernel(function, launch, arguments, stream.handle)


def launch_kernel(function: Any, launch: KernelLaunch, arguments: ctypes.Structure, stream: Any) -> None:
    """The driver copies the one parameter to where the kernel has it."""
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
    grid, block = (launch.blocks, 1, 1), (*launch.block, 1)
    checked(
        api.cuLaunchKernel(
            function, *grid, *block, launch.shared_bytes, stream, ctypes.addressof(parameters), 0
        )
    )
