"""An expression as instructions on vectors of floats."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.dtypes import DType
from graphconv.ir.expressions import Expression
from graphconv.ir.scalars import Function, Head, Literal
from graphconv.nodes.cpu.code.elements import rounded
from graphconv.nodes.cpu.code.language import (
    FLOAT,
    Type,
    Value,
    as_value,
    constant,
    emit,
    intrinsic,
    load,
    select,
)
from graphconv.nodes.cpu.code.sigmoid import sigmoid
from graphconv.nodes.cpu.layout import FLOAT_BYTES

# Floats of this size have no fraction, so adding it leaves a whole number in the low bits.
_ROUNDER = 1.5 * 2**23


def numbers_of(expression: Expression) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):  # a bound beyond float32 is no bound
        return np.array(expression.numbers, np.float32)


def length_of(expression: Expression) -> int:
    """About the instructions that it takes."""
    return sum(
        isinstance(each.head, Function)
        for each in expression.expanded(_PRIMITIVES.keys() - {"sigmoid"}).instructions
    )


def printer(expression: Expression, numbers: Value, lanes: int) -> Callable[[Sequence[Value]], Value]:
    """Call it ahead of the loops, as it loads the numbers. What it returns takes the operands."""
    floats, count = Type("float", lanes), expression.operand_count
    formula = expression.with_numbers_as_operands(count).expanded(_PRIMITIVES)
    given = [
        as_value(load(numbers + index * FLOAT_BYTES, FLOAT), floats)
        for index in range(len(expression.numbers))
    ]

    def apply(head: Head, arguments: list[Value]) -> Value:
        if isinstance(head, Literal):
            return constant(floats, head.value)
        assert isinstance(head, Function)
        return _PRIMITIVES[head.name](*arguments)

    return lambda operands: formula.fold([*operands[:count], *given], apply)


def _arithmetic(instruction: str, left: Value, right: Value) -> Value:
    """A product and a sum may become one instruction."""
    return emit(left.type, f"{instruction} contract {left}, {right.name}")


def _intrinsic(name: str, *operands: Value) -> Any:
    return intrinsic(f"{name}.{operands[0].type.suffix}", operands[0].type, *operands)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + (_ROUNDER + 127)).cast("bitcast", "i32") << 23).cast("bitcast", "float")


_PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(_arithmetic, f"f{name}") for name in ("add", "sub", "mul", "div")},
    **{name: functools.partial(_intrinsic, name) for name in ("sqrt", "log", "pow", "rint", "fma")},
    **{f"to_{dtype}": functools.partial(rounded, dtype) for dtype in (DType.FLOAT16, DType.BFLOAT16)},
    "neg": Value.__neg__,
    "abs": functools.partial(_intrinsic, "fabs"),
    "where_less": lambda left, right, chosen, otherwise: select(left < right, chosen, otherwise),
    "where_equal": lambda left, right, chosen, otherwise: select(left.equals(right), chosen, otherwise),
    "power_of_two": _power_of_two,
    "sigmoid": sigmoid,
}
