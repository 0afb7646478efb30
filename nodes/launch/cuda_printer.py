"""An expression as CUDA C++. What the printed code calls is in cuda_kernels/common/functions.cuh."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from graphconv.ir.expressions import Expression
from graphconv.ir.scalars import Function, Head, Literal

_FUNCTIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "quotient({}, {})",
    "neg": "-{}",
    "where_less": "{} < {} ? {} : {}",
    "where_equal": "{} == {} ? {} : {}",
    "abs": "fabsf({})",
    "sqrt": "square_root({})",
    "log": "logf({})",
    "pow": "powf({}, {})",
    "rint": "rintf({})",
    "fma": "fmaf({}, {}, {})",
    "power_of_two": "exp2f({})",
    "to_float16": "rounded_to<float16>({})",
    "to_bfloat16": "rounded_to<bfloat16>({})",
    # These have formulas, and CUDA has instructions that are faster.
    "exp": "expf({})",
    "expm1": "expm1f({})",
    "tanh": "tanhf({})",
    "erf": "erff({})",
    "sigmoid": "sigmoid({})",
    "normal_cdf": "normal_cdf({})",
}


# As long as so many others take, since they pass through the narrow units for special functions.
_SLOW_INSTRUCTIONS = 9
_QUICK = frozenset(("add", "sub", "mul", "neg", "where_less", "where_equal", "abs", "fma"))


@functools.lru_cache(maxsize=1024)
def instruction_count(expression: Expression) -> int:
    """Roughly, for the cost model."""
    return sum(
        1 if name in _QUICK else _SLOW_INSTRUCTIONS for name in expression.expanded(_FUNCTIONS).functions
    )


def declare_expression(name: str, expression: Expression, operand_lists: Mapping[str, Sequence[str]]) -> str:
    """A struct with `evaluate(values, numbers)`, and a list of Kinds under each of those names."""
    lists = (f"  using {title} = Kinds<{', '.join(kinds)}>;" for title, kinds in operand_lists.items())
    return "\n".join([f"struct {name} {{", *lists, _evaluator(expression.structure), "};"])


@functools.lru_cache(maxsize=1024)
def _evaluator(expression: Expression) -> str:
    lines: list[str] = []
    count = expression.operand_count

    def apply(head: Head, arguments: list[str]) -> str:
        if isinstance(head, Literal):
            return _literal(head.value)
        assert isinstance(head, Function)
        lines.append(f"    const float t{len(lines)} = {_FUNCTIONS[head.name].format(*arguments)};")
        return f"t{len(lines) - 1}"

    operands = [f"values[{index}]" for index in range(count)]
    operands += (f"numbers[{index}]" for index in range(len(expression.numbers)))
    result = expression.with_numbers_as_operands(count).expanded(_FUNCTIONS).fold(operands, apply)
    header = "  static float evaluate(const float* values, const float* numbers) {"
    return "\n".join([header, *lines, f"    return {result};", "  }"])


def _literal(value: float) -> str:
    rounded = np.float32(value)
    if not np.isfinite(rounded):
        return f"__uint_as_float({rounded.view(np.uint32):#x}u)"
    return f"({float(rounded)!r}f)"
