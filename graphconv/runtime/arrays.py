"""What a run needs of each array library: an array's memory, new arrays, and the current stream."""

import functools
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.core.array_libraries import (
    Library,
    check_dense,
    is_lazy,
    library_of,
    to_numpy,
    with_values_in_memory,
)
from graphconv.core.dtypes import DType, dtype_name
from graphconv.core.errors import InvalidTypeError, InvalidValueError
from graphconv.core.tensors import TensorSpec
from graphconv.runtime.array_views import DEFAULT_STREAM, HOST, View

_DLPACK_CUDA = 2

# Naming a type takes microseconds, which a run cannot spare.
_cached_dtype_name = functools.lru_cache(maxsize=64)(dtype_name)


class ArrayKind(ABC):
    brings_threads = False  # whether a run on the CPU should borrow PyTorch's
    has_exact_views = False  # whether a host array's values surely lie where its `view` says
    is_mutable = True
    # Without streams to order on, a run must wait for its inputs and for its results.
    has_streams = True

    @abstractmethod
    def view(self, array: Any) -> View: ...

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """A view of a host array, or a copy of one on a GPU."""
        return to_numpy(array, "the array")

    def is_lazy(self, array: Any) -> bool:
        """Whether its memory holds something other than its values."""
        return False

    def is_read_only(self, array: Any) -> bool:
        """Of a host array."""
        return not self.to_numpy(array).flags.writeable

    def resolved(self, array: Any, stream: Any) -> Any:
        """A lazy array's values in memory, for a run on `stream`, or if that is None the current one."""
        raise NotImplementedError

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        """A host result as an array of this kind."""
        return array

    def empty(self, spec: TensorSpec, like: Any, stream: int | None) -> Any:
        """A new array on the GPU of `like`, safe to write on `stream`, or if that is None the current one."""
        raise InvalidTypeError(f"graphconv cannot make a {type(like).__name__} for a result: pass out=")

    def current_stream(self, device: int) -> int:
        return DEFAULT_STREAM


def _strided_view(address: int, array: Any, device: int) -> View:
    """For libraries whose strides count bytes."""
    itemsize = array.dtype.itemsize
    strides = tuple([stride // itemsize for stride in array.strides])
    if device != HOST and (address % itemsize or any(stride % itemsize for stride in array.strides)):
        raise InvalidValueError("a GPU array's address and strides must be multiples of its element size")
    return View(address, array.shape, strides, _cached_dtype_name(array.dtype), device)


class _NumPy(ArrayKind):
    def view(self, array: Any) -> View:
        return _strided_view(array.ctypes.data, array, HOST)


class _PyTorch(ArrayKind):
    brings_threads = has_exact_views = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._dtypes = {dtype: getattr(self._torch, dtype.value) for dtype in DType}

    def view(self, array: Any) -> View:
        check_dense(array)
        name = _cached_dtype_name(array.dtype)
        return View(array.data_ptr(), array.shape, array.stride(), name, array.get_device())

    def is_lazy(self, array: Any) -> bool:
        return is_lazy(array)

    def is_read_only(self, array: Any) -> bool:
        return False

    def resolved(self, array: Any, stream: Any) -> Any:
        if stream is None or not array.is_cuda:
            return with_values_in_memory(array)
        with self._on_stream(stream_handle(stream), array.device):
            return with_values_in_memory(array)

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        if _cached_dtype_name(array.dtype) == DType.BFLOAT16:
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)

    def empty(self, spec: TensorSpec, like: Any, stream: int | None) -> Any:
        torch = self._torch
        if stream is not None:
            with self._on_stream(stream, like.device):
                return self.empty(spec, like, None)
        return torch.empty_strided(
            spec.shape, spec.strides, dtype=self._dtypes[spec.dtype], device=like.device
        )

    def current_stream(self, device: int) -> int:
        # What torch.compile's own kernels call: the public route builds a Stream, at 20 times the cost.
        handle: int = self._torch._C._cuda_getCurrentRawStream(device)
        return handle

    def _on_stream(self, stream: int, device: Any) -> Any:
        """The caching allocator's blocks are only free on the stream that they were taken on."""
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device))


class _CuPy(ArrayKind):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def view(self, array: Any) -> View:
        return _strided_view(array.data.ptr, array, array.data.device_id)

    def empty(self, spec: TensorSpec, like: Any, stream: int | None) -> Any:
        cuda = self._cupy.cuda
        if stream is not None:
            with like.device, self._stream_of(stream):
                return self.empty(spec, like, None)
        with like.device:
            return self._cupy.ndarray(
                spec.shape, spec.dtype.numpy, cuda.alloc(spec.nbytes), spec.byte_strides
            )

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def _stream_of(self, handle: int) -> Any:
        cuda = self._cupy.cuda
        if not handle:
            return cuda.Stream.null
        if hasattr(cuda.Stream, "from_external"):  # from CuPy 14 on
            return cuda.Stream.from_external(_StreamHandle(handle))
        return cuda.ExternalStream(handle)


class _PyCUDA(ArrayKind):
    def view(self, array: Any) -> View:
        from graphconv.runtime.cuda import driver

        address = 0 if array.gpudata is None else int(array.gpudata)
        return _strided_view(address, array, driver.device_of(address))

    def empty(self, spec: TensorSpec, like: Any, stream: int | None) -> Any:
        return type(like)(spec.shape, spec.dtype.numpy, like.allocator, strides=spec.byte_strides)


class _DLPack(ArrayKind):
    """Any other library, through the standard protocol."""

    has_streams = False

    def view(self, array: Any) -> View:
        if array.__dlpack_device__()[0] != _DLPACK_CUDA:
            return _NumPy().view(self.to_numpy(array))
        from graphconv.runtime.cuda import driver

        return driver.dlpack_view(array)


class _Jax(_DLPack):
    is_mutable = False

    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        return self._jax.device_put(array, like.device)

    def empty(self, spec: TensorSpec, like: Any, stream: int | None) -> Any:
        # Nobody else has seen this array yet, so writing to it breaks no promise of JAX's.
        return self._jax.numpy.zeros(spec.shape, spec.dtype.numpy, device=like.device).block_until_ready()


class _StreamHandle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


_KINDS: dict[Library, type[ArrayKind]] = {
    Library.NUMPY: _NumPy,
    Library.PYTORCH: _PyTorch,
    Library.CUPY: _CuPy,
    Library.PYCUDA: _PyCUDA,
    Library.JAX: _Jax,
    Library.DLPACK: _DLPack,
}
_kinds: dict[type, ArrayKind] = {}


def kind_of(array: Any, what: str) -> ArrayKind:
    return _kinds.get(type(array)) or _kinds.setdefault(type(array), _KINDS[library_of(array, what)]())


def device_label(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


def stream_handle(stream: Any) -> int:
    """The CUDA handle of a PyTorch, CuPy, PyCUDA or cuda.core stream; a handle stays as it is."""
    if isinstance(stream, int) and not isinstance(stream, bool):
        return stream
    for attribute in ("cuda_stream", "ptr", "handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if (torch := sys.modules.get("torch")) and isinstance(stream, torch.Stream):
        if stream.device.type != "cuda":
            raise InvalidValueError(f"stream is on {stream.device}: give one on the plan's GPU")
        known_by = {key: getattr(stream, key) for key in ("stream_id", "device_index", "device_type")}
        return int(torch.cuda.Stream(**known_by).cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InvalidTypeError(
        f"stream is a {type(stream).__name__}: give a PyTorch, CuPy, PyCUDA or cuda.core stream, "
        "or its handle"
    )
