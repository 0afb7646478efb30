"""The batched GEMM: M = factor · V Uᵀ, for each position in the tile and each group."""

from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.engines import Engine
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.gemm import cost
from graphconv.nodes.launch.launches import GemmLaunch, Launch, Matrices


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchedGemm(Node):
    """Units are rows, and a span uses V and M from row 0; or, `by_matrix`, the (position, group) pairs.

    V and U may be transposed views, which is how a weight gradient sums over tiles.
    """

    kind = "gemm"

    v: Buffer
    u: Buffer
    m: Buffer
    rows: int
    factor: float
    by_matrix: bool = False
    engine: Engine = Engine.BLAS
    heuristic: int = 0
    pointer_table: Buffer | None = None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.v, self.u, self.pointer_table)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.m)

    @property
    def matrices(self) -> int:
        return self.u.spec.shape[0] * self.u.spec.shape[1]

    @property
    def columns(self) -> int:
        return self.u.spec.shape[2]

    @property
    def depth(self) -> int:
        return self.u.spec.shape[3]

    @property
    def extent(self) -> int:
        return self.matrices if self.by_matrix else self.rows

    @property
    def flops(self) -> int:
        return 2 * self.matrices * self.rows * self.columns * self.depth

    @property
    def bytes_moved(self) -> int:
        row_bytes = self.depth * self.v.spec.dtype.itemsize + self.columns * self.m.spec.dtype.itemsize
        return self.matrices * self.rows * row_bytes + self.u.spec.nbytes

    @property
    def uses_tensor_cores(self) -> bool:
        return self.u.spec.dtype is DType.FLOAT16

    def seconds(self, units: int, device: Device) -> float:
        return cost.batched_gemm_seconds(self, units, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.gemm.reference import batched_gemm

        batched_gemm(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        return self.library_launch(span)

    def library_launch(self, span: Span) -> GemmLaunch:
        first, count, rows = (*span, self.rows) if self.by_matrix else (0, self.matrices, span.length)

        def stack(buffer: Buffer) -> Matrices:
            # On the GPU a position's groups are dense, so one stride steps through both.
            _, matrix_stride, row_stride, column_stride = buffer.spec.strides
            column_major = column_stride != 1
            line_stride = column_stride if column_major else row_stride
            return Matrices(buffer, first * matrix_stride, matrix_stride, line_stride, column_major)

        return GemmLaunch(
            left=stack(self.v),
            right=stack(self.u),
            product=stack(self.m),
            count=count,
            rows=rows,
            columns=self.columns,
            depth=self.depth,
            factor=self.factor,
            engine=self.engine,
            heuristic=self.heuristic,
            pointer_table=self.pointer_table,
        )
