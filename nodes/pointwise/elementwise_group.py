"""Elementwise stages that are too small for a launch each, such as those on a norm's coefficients."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphconv.core.dtypes import WIDE_INTEGER_DTYPES, DType
from graphconv.core.sizes import ceil_div
from graphconv.ir.expressions import Expression, symbols
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.fusion import distinct_bytes, is_all_of_its_memory, is_same_view
from graphconv.nodes.launch.cuda_printer import declare_expression
from graphconv.nodes.launch.launches import Constants, Launch, kernel_launch
from graphconv.nodes.launch.nests import nest_constants, nest_sizes, sizes_type
from graphconv.nodes.launch.vectors import operand_kind
from graphconv.nodes.pointwise.elementwise import ElementwiseMap, loop_nest

_THREADS = 128
# Up to here a launch takes longer than its work, even with one element for each thread.
_MOST_ELEMENTS = 1 << 16
_MOST_RESULTS, _MOST_OPERANDS = 8, 16


@functools.cache
def _arguments_type(axes: int, results: int, operands: int, numbers: int) -> type[ctypes.Structure]:
    class Tensor(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * axes))

    class Arguments(ctypes.Structure):
        _fields_ = (
            ("results", Tensor * results),
            ("operands", Tensor * operands),
            ("sizes", sizes_type(axes)),
            ("elements", ctypes.c_uint32),
            ("numbers", ctypes.c_float * numbers * results),
        )

    return Arguments


@dataclass(frozen=True, eq=False, kw_only=True)
class ElementwiseGroup(Node):
    """On a GPU. Each expression of the operands gives one float32 result, and those have one shape."""

    kind = "elementwise"

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    expressions: tuple[Expression, ...]
    taken_over: tuple[str, ...] = ()

    @classmethod
    def of(cls, node: Node) -> "ElementwiseGroup | None":
        """A group of one, if the node could be in any."""
        if type(node) is not ElementwiseMap or node.y.spec.dtype is not DType.FLOAT32:
            return None
        is_apart = is_all_of_its_memory(node.y) and node.y.storage not in node.reads
        has_integers = any(each.spec.dtype in WIDE_INTEGER_DTYPES for each in node.operands)
        if node.extent > _MOST_ELEMENTS or has_integers or not (is_apart and node.expression):
            return None
        return cls(
            operation=node.operation, label=node.label, operands=node.operands, results=(node.y,),
            expressions=(node.expression,), taken_over=node.taken_over,
        )  # fmt: skip

    def followed_by(self, later: "ElementwiseGroup") -> "ElementwiseGroup | None":
        """Where the later one reads a result of this one, it takes its formula instead."""
        if later.results[0].spec.shape != self.results[0].spec.shape or {*later.writes} & {*self.buffers}:
            return None
        places = symbols(len(self.operands) + len(later.operands))
        operands, terms = list(self.operands), []
        known = [
            *zip(self.operands, places, strict=False),
            *((y, each(*places)) for y, each in zip(self.results, self.expressions, strict=True)),
        ]
        for operand in later.operands:
            term = next((term for buffer, term in known if is_same_view(buffer, operand)), None)
            if term is None:
                if operand.storage in self.writes:
                    return None
                term = places[len(operands)]
                operands.append(operand)
            terms.append(term)
        expressions = (*self.expressions, *(Expression.of(each(*terms)) for each in later.expressions))
        fits = len(expressions) <= _MOST_RESULTS and len(operands) <= _MOST_OPERANDS
        if not (fits and all(each.is_short for each in expressions)):
            return None
        return replace(
            self, operands=tuple(operands), results=self.results + later.results, expressions=expressions,
            taken_over=(*self.taken_over, later.operation.rpartition(".")[2], *later.taken_over),
        )  # fmt: skip

    @property
    def absorbed(self) -> Sequence[str]:
        return self.taken_over

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(*self.operands)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(*self.results)

    @property
    def extent(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return self.results[0].spec.size * sum(len(each.functions) for each in self.expressions)

    @property
    def bytes_moved(self) -> int:
        return sum(map(distinct_bytes, (*self.results, *self.operands)))

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.pointwise.reference import elementwise_group

        elementwise_group(self, memory)

    def cuda_launch(self, span: Span) -> Launch:
        count, elements = len(self.results), self.results[0].spec.size
        axes = loop_nest(*(each.spec for each in (*self.results, *self.operands)))
        tensors = tuple((None, strides) for strides in zip(*(axis.strides for axis in axes), strict=True))
        numbers = max(1, *(len(each.numbers) for each in self.expressions))  # C++ has no empty arrays
        arguments = _arguments_type(len(axes), count, len(self.operands), numbers)(
            results=tensors[:count],
            operands=tensors[count:],
            sizes=nest_sizes([axis.size for axis in axes]),
            elements=elements,
            numbers=tuple(each.numbers for each in self.expressions),
        )
        constants: Constants = {
            "AXES": len(axes),
            "RESULTS": count,
            "NUMBERS": numbers,
            "THREADS": _THREADS,
            **nest_constants(elements),
        }
        roles = {"results": self.results, "operands": self.operands}
        lists = {"Operands": [operand_kind(each.spec.dtype, 1, 0, 1) for each in self.operands]}
        formulas = (
            "template <> " + declare_expression(f"Formula<{index}>", each, {} if index else lists)
            for index, each in enumerate(self.expressions)
        )
        return kernel_launch(
            "elementwise_group",
            constants,
            arguments,
            {f"{role}.{index}.data": each for role, own in roles.items() for index, each in enumerate(own)},
            blocks=ceil_div(elements, _THREADS),
            block=(_THREADS, 1),
            declarations="\n".join(["template <int> struct Formula;", *formulas]),
        )
