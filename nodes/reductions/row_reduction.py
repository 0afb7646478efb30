"""Reductions along rows, and an expression over what they found, in one pass over memory."""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.tensors import Shape
from graphconv.ir.expressions import Expression
from graphconv.ir.reducers import Reducer, Stage
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.cost import streaming_seconds
from graphconv.nodes.fusion import distinct_bytes, lies_like
from graphconv.nodes.launch.cuda_printer import declare_expression
from graphconv.nodes.launch.launches import Constants, Launch, kernel_launch
from graphconv.nodes.launch.nests import nest_constants, nest_sizes, sizes_type
from graphconv.nodes.launch.vectors import operand_kind
from graphconv.nodes.reductions.rows import THREADS, Rows, Teams

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.records import Call


@functools.cache
def _arguments_type(
    outer: int, inner: int, operands: int, stages: int, numbers: int
) -> type[ctypes.Structure]:
    per_outer, per_inner = ctypes.c_int64 * outer, ctypes.c_int64 * inner

    class Tensor(ctypes.Structure):
        _fields_ = (
            ("data", ctypes.c_void_p),
            ("outer", per_outer),
            ("inner", per_inner),
            ("twin", ctypes.c_int64),
        )

    class Arguments(ctypes.Structure):
        _fields_ = (
            ("operands", Tensor * operands),
            ("y", Tensor),
            ("outer_sizes", sizes_type(outer)),
            ("inner_sizes", sizes_type(inner)),
            ("rows", ctypes.c_int64),
            ("length", ctypes.c_int64),
            ("round_step", ctypes.c_int64),
            ("part_stride", ctypes.c_int64),
            ("part_blocks", ctypes.c_uint32),
            ("share", ctypes.c_float),
            ("numbers", ctypes.c_float * numbers * (stages + 1)),
        )

    return Arguments


@dataclass(frozen=True, eq=False, kw_only=True)
class RowReduction(Node):
    """Computes what ir.operations.Reduction describes. Units are rows.

    With `parts` above 1, on a GPU, y has one more axis at its front. It gets the totals of so many parts of
    each row, where those of a mean are already divided by the whole length. The parts take the row's rounds
    in turn.
    """

    kind = "reduction"

    operands: tuple[Buffer, ...]
    y: Buffer
    shape: Shape
    axes: Shape
    stages: tuple[Stage, ...]
    expression: Expression
    parts: int = 1

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(*self.operands)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.y)

    @property
    def overwritable(self) -> tuple[Buffer, ...]:
        """A row is written once its totals are known, each element by the last to read it."""
        if not self.writes_rows:
            return ()
        others = (
            each for each in self.operands if each.offset != self.y.offset or not lies_like(each, self.y)
        )
        elsewhere = present(*others)
        return tuple(buffer for buffer in self.reads if buffer not in elsewhere)

    @property
    def extent(self) -> int:
        return self.rows.number

    @property
    def flops(self) -> int:
        reducing = sum(1 + len(stage.expression.functions) for stage in self.stages)
        return math.prod(self.shape) * reducing + self.y.spec.size * len(self.expression.functions)

    @property
    def bytes_moved(self) -> int:
        return sum(map(distinct_bytes, (self.y, *self.operands)))

    @property
    def writes_rows(self) -> bool:
        """Whether y has an element for each of a row's, and not one for the whole."""
        return self.y.spec.shape == self.shape and self.rows.length > 1

    @functools.cached_property
    def rows(self) -> Rows:
        first_part = self.y.view(self.y.spec.shape[1:], self.y.spec.strides[1:]) if self.parts > 1 else self.y
        return Rows.of(self.operands, first_part, self.shape, self.axes)

    @functools.cached_property
    def gpu_rows(self) -> Rows:
        return self.rows if self.writes_rows or len(self.stages) > 1 else self.rows.in_twins()

    @functools.cached_property
    def teams(self) -> Teams:
        return Teams.of(self.gpu_rows)

    @property
    def round_length(self) -> int:
        teams = self.teams
        return teams.members * teams.packs * (1 if self.rows.side_by_side else teams.vec_size)

    def seconds(self, units: int, device: Device) -> float:
        """A GPU reads a row again for each stage if registers cannot hold it. The CPU widens it each time."""
        passes = len(self.stages) + self.writes_rows
        if device.is_gpu:
            again = (passes - 1) * distinct_bytes(self.rows.leader) if self.teams.rounds > 1 else 0
            return streaming_seconds(self, units, device) * (1 + again / self.bytes_moved)
        return max(
            streaming_seconds(self, units, device),
            units * self.rows.length * passes * device.cpu_costs.values.gather_seconds / 2,
        )

    def cpu_call(self) -> "Call":
        from graphconv.nodes.cpu.kernels.row_reduction import call

        return call(self)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.reductions.reference import row_reduction

        row_reduction(self, memory)

    def cuda_launch(self, span: Span) -> Launch:
        assert span.length == self.extent, "a GPU takes all rows at once"
        rows, teams = self.gpu_rows, self.teams
        expressions = [*(stage.expression for stage in self.stages), self.expression]
        numbers = max(1, *(len(each.numbers) for each in expressions))  # C++ has no empty arrays
        outer, inner = (
            zip(*(axis.strides for axis in nest), strict=True) for nest in (rows.outer, rows.inner)
        )
        twin = rows.twins.strides if rows.twins else (0,) * len(rows.fastest.strides)
        _, *operands, y = ((None, *strides) for strides in zip(outer, inner, twin, strict=True))
        arguments = _arguments_type(
            len(rows.outer), len(rows.inner), len(operands), len(self.stages), numbers
        )(
            operands=tuple(operands),
            y=y,
            outer_sizes=nest_sizes([axis.size for axis in rows.outer]),
            inner_sizes=nest_sizes([axis.size for axis in rows.inner]),
            rows=rows.number,
            length=rows.length,
            round_step=self.parts * self.round_length,
            part_stride=self.y.spec.strides[0] if self.parts > 1 else 0,
            part_blocks=teams.blocks,
            share=1 / rows.length,
            numbers=tuple(each.numbers for each in expressions),
        )
        constants: Constants = {
            "Result": DType.FLOAT32 if self.y.spec.dtype is DType.INT32 else self.y.spec.dtype,
            "OUTER_AXES": len(rows.outer),
            "INNER_AXES": len(rows.inner),
            "STAGES": len(self.stages),
            "NUMBERS": numbers,
            "THREADS": THREADS,
            "MEMBERS": teams.members,
            "PACKS": teams.packs,
            "TWINS": teams.twins,
            "VEC_SIZE": teams.vec_size,
            "STORE_SIZE": self._store_size(),
            "SIDE_BY_SIDE": rows.side_by_side,
            "HOLDS_ROWS": teams.rounds == 1,
            "WRITES_ROWS": self.writes_rows,
            "HAS_PARTS": self.parts > 1,
            **nest_constants(max(rows.number, rows.length)),
        }
        pointers = {f"operands.{index}.data": each for index, each in enumerate(self.operands)}
        return kernel_launch(
            "row_reduction",
            constants,
            arguments,
            pointers | {"y.data": self.y},
            blocks=teams.blocks * self.parts,
            block=(THREADS, 1),
            declarations=self._declarations(),
        )

    def _store_size(self) -> int:
        if self.rows.fastest.strides[-1] != 1:
            return 1
        part_stride = self.y.spec.strides[0] if self.parts > 1 else 0
        return math.gcd(self.gpu_rows.aligned_vec_size(self.y, -1), self.teams.vec_size, part_stride)

    def _declarations(self) -> str:
        rows, vec_size = self.gpu_rows, self.teams.vec_size
        kinds = [
            operand_kind(
                each.spec.dtype, vec_size, rows.fastest.strides[index], rows.aligned_vec_size(each, index)
            )
            for index, each in enumerate(self.operands, start=1)
        ]
        # What only the last expression reads waits until then, unless it is large and so comes from afar.
        reduced = {index for stage in self.stages for index in stage.expression.used_operands}
        is_early = (
            index in reduced or each.spec.shape == self.shape for index, each in enumerate(self.operands)
        )
        places = range(1, len(self.operands) + 1) if rows.twins else ()
        flags = {
            "EARLY": is_early,
            "STEADY": (not rows.varies_along_rows(index) for index in places),
            "TWIN": map(bool, rows.twins.strides[1:-1] if rows.twins else ()),
        }
        bits = {name: sum(flag << bit for bit, flag in enumerate(each)) for name, each in flags.items()}
        reducers = (f"Reducer::{stage.reducer.name}" for stage in self.stages)
        return "\n".join(
            [
                f"enum class Reducer {{ {', '.join(each.name for each in Reducer)} }};",
                f"constexpr Reducer REDUCERS[] = {{{', '.join(reducers)}}};",
                *(f"constexpr unsigned {name}_OPERANDS = {each}u;" for name, each in bits.items()),
                "template <int> struct Stage;",
                *(
                    "template <> " + declare_expression(f"Stage<{index}>", stage.expression, {})
                    for index, stage in enumerate(self.stages)
                ),
                declare_expression("Expression", self.expression, {"Operands": kinds}),
            ]
        )
