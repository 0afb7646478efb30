"""Batched GEMM by cuBLAS, through nvmath-python's bindings."""

import ctypes
from collections.abc import Mapping

from nvmath import CudaDataType, LibraryPropertyType
from nvmath.bindings import cublas

from graphconv.dtypes import DType
from graphconv.errors import DeviceError
from graphconv.nodes.base import Buffer
from graphconv.nodes.launches import GemmLaunch, Matrices, address_of

_DATA_TYPES = {DType.FLOAT16: CudaDataType.CUDA_R_16F, DType.FLOAT32: CudaDataType.CUDA_R_32F}


def cublas_version() -> str:
    parts = (
        LibraryPropertyType.MAJOR_VERSION,
        LibraryPropertyType.MINOR_VERSION,
        LibraryPropertyType.PATCH_LEVEL,
    )
    try:
        return ".".join(str(cublas.get_property(part)) for part in parts)
    except RuntimeError as error:
        raise DeviceError("cuBLAS was not found: install graphconv's cuda extra") from error


class Cublas:
    """A handle of our own, so that no other library's stream or math mode reaches it."""

    def __init__(self, stream: int) -> None:
        try:
            self._handle = cublas.create()
        except (RuntimeError, cublas.cuBLASError) as error:
            raise DeviceError(
                f"cuBLAS could not start ({error}): install graphconv's cuda extra, or free some GPU memory"
            ) from error
        cublas.set_stream(self._handle, stream)
        # Overlapping runs would share cuBLAS's own workspace, and batched GEMMs are as fast with none.
        cublas.set_workspace(self._handle, 0, 0)
        # Otherwise a split sum may be added up in fp16 where the product is fp16.
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def enqueue(self, gemm: GemmLaunch, addresses: Mapping[Buffer, int]) -> None:
        def operand(matrices: Matrices) -> tuple[int, int, int, int]:
            dtype = matrices.buffer.spec.dtype
            address = address_of(matrices.buffer, addresses) + matrices.offset * dtype.itemsize
            return address, _DATA_TYPES[dtype], matrices.line_stride, matrices.matrix_stride

        alpha, beta = ctypes.c_float(gemm.factor), ctypes.c_float(0)
        # fp32 means fp32: the pedantic type keeps environment variables from bringing in TF32.
        is_fp32 = gemm.left.buffer.spec.dtype is DType.FLOAT32
        try:
            # cuBLAS is column-major, so it computes productᵀ = right · leftᵀ.
            cublas.gemm_strided_batched_ex(
                self._handle,
                cublas.Operation.N if gemm.right.column_major else cublas.Operation.T,
                cublas.Operation.T if gemm.left.column_major else cublas.Operation.N,
                gemm.columns,
                gemm.rows,
                gemm.depth,
                ctypes.addressof(alpha),
                *operand(gemm.right),
                *operand(gemm.left),
                ctypes.addressof(beta),
                *operand(gemm.product),
                gemm.count,
                cublas.ComputeType.COMPUTE_32F_PEDANTIC if is_fp32 else cublas.ComputeType.COMPUTE_32F,
                cublas.GemmAlgo.DEFAULT,
            )
        except cublas.cuBLASError as error:
            raise DeviceError(
                f"cuBLAS failed on {gemm.count} products of {gemm.rows} rows: {error}"
            ) from error
