"""A small language whose statements write LLVM IR as Python runs them.

Arithmetic on a `Value` writes an instruction. Python's own `if` and `for` choose and unroll while the code is
written; `when` and `loop` happen when it runs. Integers have 64 bits, and addresses are integers.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# A `Value` or a Python number. In a record: whatever `records.Tables` turns into one integer.
Word: TypeAlias = Any


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return not self.element.startswith("i")

    @property
    def bits(self) -> int:
        return {"half": 16, "float": 32, "double": 64}.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """As the names of LLVM's intrinsics spell it."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_float else 'i'}{self.bits}"

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)


INTEGER, FLOAT, DOUBLE = Type("i64"), Type("float"), Type("double")
WORD_BYTES = 8


def _operator(on_integers: str, on_floats: str = "", *, reflected: bool = False) -> Callable[..., Value]:
    def apply(own: Value, other: Word) -> Value:
        left, right = alike(other, own) if reflected else alike(own, other)
        instruction = on_floats if left.type.is_float else on_integers
        result = left.type.of("i1") if "cmp" in instruction else left.type
        return emit(result, f"{instruction} {left}, {right.name}")

    return apply


class Value:
    """A scalar or a vector. Division and shifts are unsigned, and comparisons signed."""

    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str) -> None:
        self.type, self.name = type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when its code runs: use when() or select()")

    def __neg__(self) -> Value:
        return emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __divmod__(self, other: Word) -> tuple[Value, Value]:
        return self // other, self % other

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", reflected=True)
    __mod__, __lshift__, __rshift__ = _operator("urem"), _operator("shl"), _operator("lshr")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def cast(self, instruction: str, element: str) -> Value:
        target = self.type.of(element)
        return self if target == self.type else emit(target, f"{instruction} {self} to {target}")

    def lane(self, index: Word) -> Value:
        return emit(Type(self.type.element), f"extractelement {self}, {as_value(index)}")


class _Function:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.numbers = itertools.count()


_current: contextvars.ContextVar[_Function] = contextvars.ContextVar("function")


def module_text(name: str, parameters: int, write: Callable[..., None], attributes: str) -> str:
    """A function of so many integers, whose body `write` writes."""
    function, arguments = _Function(), [Value(INTEGER, f"%a{index}") for index in range(parameters)]
    token = _current.set(function)
    try:
        write(*arguments)
    finally:
        _current.reset(token)
    head = f"define void @{name}({', '.join(map(str, arguments))}) nounwind {attributes} {{"
    return "\n".join([*function.declarations, head, *function.allocations, *function.lines, "ret void", "}"])


def statement(text: str) -> None:
    _current.get().lines.append(text)


def emit(type: Type, instruction: str) -> Value:
    function = _current.get()
    name = f"%v{next(function.numbers)}"
    function.lines.append(f"{name} = {instruction}")
    return Value(type, name)


def intrinsic(name: str, result: Type | None, *arguments: Value) -> Any:
    types = ", ".join(str(argument.type) for argument in arguments)
    _current.get().declarations[f"declare {result or 'void'} @llvm.{name}({types})"] = None
    text = f"call {result or 'void'} @llvm.{name}({', '.join(map(str, arguments))})"
    return emit(result, text) if result else statement(text)


# Values.


def constant(type: Type, number: float) -> Value:
    text = str(number)
    if type.is_float:
        with np.errstate(over="ignore"):
            exact = float(np.float32(number)) if type.bits == 32 else number
        text = f"0x{struct.pack('>d', exact).hex()}"
    return Value(type, f"splat ({type.element} {text})" if type.lanes else text)


def as_value(word: Word, type: Type = INTEGER) -> Value:
    """A number takes the type, and a scalar its lanes."""
    if not isinstance(word, Value):
        return constant(type, word)
    if word.type.lanes or not type.lanes:
        return word
    vector = type.of(word.type.element)
    first = emit(vector, f"insertelement {vector} poison, {word}, i32 0")
    return shuffle(first, first, [0] * type.lanes)


def alike(*words: Word) -> list[Value]:
    widest = None
    for word in words:
        if isinstance(word, Value) and (widest is None or word.type.lanes > widest.lanes):
            widest = word.type
    return [as_value(word, widest or INTEGER) for word in words]


def vector_of(scalars: Sequence[Value]) -> Value:
    vector = Value(Type(scalars[0].type.element, len(scalars)), "poison")
    for index, scalar in enumerate(scalars):
        vector = emit(vector.type, f"insertelement {vector}, {scalar}, i32 {index}")
    return vector


def lane_numbers(numbers: Sequence[int]) -> Value:
    return Value(Type("i32", len(numbers)), f"<{', '.join(f'i32 {number}' for number in numbers)}>")


def first_lanes(count: Value, lanes: int) -> Value:
    return lane_numbers(range(lanes)) < count.cast("trunc", "i32")


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    return emit(
        Type(first.type.element, len(lanes)), f"shufflevector {first}, {second}, {lane_numbers(lanes)}"
    )


def halves(vector: Value) -> tuple[Value, Value]:
    lanes = range(vector.type.lanes)
    return shuffle(vector, vector, lanes[: len(lanes) // 2]), shuffle(
        vector, vector, lanes[len(lanes) // 2 :]
    )


def sum_of_lanes(vector: Value) -> Value:
    while vector.type.lanes > 1:
        low, high = halves(vector)
        vector = low + high
    return vector.lane(0)


def select(condition: Value, chosen: Word, otherwise: Word) -> Value:
    chosen, otherwise = alike(chosen, otherwise)
    return emit(chosen.type, f"select {condition}, {chosen}, {otherwise}")


def least(first: Word, second: Word) -> Value:
    """The second, if either is NaN. So does `most`."""
    return select(first < second, first, second)


def most(first: Word, second: Word) -> Value:
    return select(first > second, first, second)


def ceil_div(dividend: Word, divisor: Word) -> Word:
    return (dividend + (divisor - 1)) // divisor


def multiply_add(left: Word, right: Word, addend: Word) -> Value:
    """One instruction where the processor has it."""
    operands = alike(left, right, addend)
    result: Value = intrinsic(f"fmuladd.{operands[0].type.suffix}", operands[0].type, *operands)
    return result


def dot(left: Iterable[Word], right: Iterable[Word]) -> Word:
    return sum(first * second for first, second in zip(left, right, strict=True))


def digits(number: Value, sizes: Sequence[Word]) -> list[Value]:
    """The number's place on each axis, with the last the fastest."""
    places: list[Value] = []
    for size in reversed(sizes[1:]):
        number, place = divmod(number, size)
        places.insert(0, place)
    return [number, *places]


# Memory. With a `count`, only so many lanes are touched, and the others load as zeros.


def pointer(address: Value) -> Value:
    return address.cast("inttoptr", "ptr")


def load(address: Value, type: Type = INTEGER, count: Value | None = None) -> Value:
    if count is None:
        return emit(type, f"load {type}, {pointer(address)}, align 1")
    arguments = pointer(address), constant(Type("i32"), 1), first_lanes(count, type.lanes), constant(type, 0)
    loaded: Value = intrinsic(f"masked.load.{type.suffix}.p0", type, *arguments)
    return loaded


def store(address: Value, word: Word, count: Value | None = None) -> None:
    value = as_value(word)
    if count is None:
        return statement(f"store {value}, {pointer(address)}, align 1")
    arguments = value, pointer(address), constant(Type("i32"), 1), first_lanes(count, value.type.lanes)
    intrinsic(f"masked.store.{value.type.suffix}.p0", None, *arguments)


def stream(address: Value, vector: Value) -> None:
    """A store past the caches, which need not read the line first. The address is a multiple of its size."""
    size = vector.type.lanes * vector.type.bits // 8
    statement(f"store {vector}, {pointer(address)}, align {size}, !nontemporal !{{i32 1}}")


def entry(table: Value, index: Word) -> Value:
    return load(table + index * WORD_BYTES)


def set_entry(table: Value, index: Word, word: Word) -> None:
    store(table + index * WORD_BYTES, word)


def prefetch(address: Value) -> None:
    """Into the second-level cache. Any address will do."""
    intrinsic("prefetch.p0", None, pointer(address), *(constant(Type("i32"), flag) for flag in (0, 2, 1)))


def _allocated(what: str) -> str:
    function = _current.get()
    name = f"%v{next(function.numbers)}"
    function.allocations.append(f"{name} = alloca {what}")
    return name


def stack(size: int) -> Value:
    """The address of so many bytes."""
    return emit(INTEGER, f"ptrtoint ptr {_allocated(f'[{size} x i8], align 64')} to i64")


def table_of(words: Sequence[Word]) -> Value:
    table = stack(len(words) * WORD_BYTES)
    for index, word in enumerate(words):
        set_entry(table, index, word)
    return table


class Variable:
    """A value that changes in a loop or a branch."""

    def __init__(self, first: Word) -> None:
        self._type = as_value(first).type
        self._name = _allocated(str(self._type))
        self.value = first

    @property
    def value(self) -> Word:
        return emit(self._type, f"load {self._type}, ptr {self._name}")

    @value.setter
    def value(self, word: Word) -> None:
        statement(f"store {as_value(word, self._type)}, ptr {self._name}")


# Control.


def call(function: Value, *arguments: Word) -> None:
    statement(f"call void {pointer(function).name}({', '.join(str(as_value(each)) for each in arguments)})")


def _labels(count: int) -> list[str]:
    return [f"b{next(_current.get().numbers)}" for _ in range(count)]


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    body, end = _labels(2)
    statement(f"br {condition}, label %{body}, label %{end}\n{body}:")
    yield
    statement(f"br label %{end}\n{end}:")


@contextlib.contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    body, end = _labels(2)
    statement(f"br {condition()}, label %{body}, label %{end}\n{body}:")
    yield
    statement(f"br {condition()}, label %{body}, label %{end}\n{end}:")


def loop(start: Word, stop: Word, step: Word = 1) -> Iterator[Value]:
    """Python passes through the body of `for index in loop(...)` once, and must not leave it early."""
    index = Variable(start)
    with while_(lambda: index.value < stop):
        current = index.value
        yield current
        index.value = current + step


def nest(sizes: Sequence[Word]) -> Iterator[tuple[Value, ...]]:
    """Loops within loops, the last innermost."""
    if not sizes:
        yield ()
        return
    for index in loop(0, sizes[0]):
        for others in nest(sizes[1:]):
            yield index, *others


def pieces(total: Word, length: Word) -> Iterator[tuple[Value, Value]]:
    """The start and the length of each. The last may be short."""
    for start in loop(0, total, length):
        yield start, least(total - start, length)


def vectors(total: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """The body is written twice: for whole vectors, and with the `count` of what they leave over."""
    rest = total % lanes
    whole = total - rest
    for start in loop(0, whole, lanes):
        yield start, None
    with when(rest > 0):
        yield whole, rest


def cases(value: Value, options: Iterable[int]) -> Iterator[int]:
    """The body is written for each option, and runs for the one that equals the value."""
    numbers = list(options)
    end, *labels = _labels(1 + len(numbers))
    targets = " ".join(f"i64 {number}, label %{label}" for number, label in zip(numbers, labels, strict=True))
    statement(f"switch {value}, label %{end} [{targets}]")
    for number, label in zip(numbers, labels, strict=True):
        statement(f"{label}:")
        yield number
        statement(f"br label %{end}")
    statement(f"{end}:")


def branches(condition: Value) -> Iterator[bool]:
    """The body is written for both outcomes."""
    return map(bool, cases(condition.cast("zext", "i64"), (1, 0)))
