"""This machine's ceilings for a roofline. Planning never uses them, so that it is repeatable."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from graphconv.core.devices import Device
from graphconv.core.interrupts import uninterrupted
from graphconv.runtime.stopwatch import wall_seconds

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.compiling import Target

# About 30 µs a trial, so that even on a busy machine some run from start to end with the core to themselves.
_ROUNDS = 4000
_TRIALS = 6000
# Source and target together outgrow the last-level cache.
_COPY_BYTES = 64 << 20
_LEAST_COPY_BYTES_PER_THREAD = 4 << 20
_PIECE_BYTES = 1 << 20
_COPIES = 384
# Not the very quickest: a thread that starts first has the memory to itself.
_QUICK_PERCENTILE = 5


class _Loop(NamedTuple):
    run: Callable[[int, float], float]  # takes the number of rounds and a factor
    flops_per_round: int
    engine: object  # which owns the code


def measured_cpu(device: Device) -> Device:
    """`device` with the rates that its threads can reach, measured once in a process.

    The arithmetic is one core's best rate of multiply-adds at full vector width, for each core. Two threads
    of one core share its units. Products of bfloat16 pairs, if it has them, stand in for tensor cores.
    """
    import psutil

    cores = min(device.processors, psutil.cpu_count(logical=False) or device.processors)
    single, paired = (cores * _core_rate(in_pairs) for in_pairs in (False, _host().has("avx512bf16")))
    paired = max(paired, cores * _matrix_rate())
    bandwidth = _copy_rate(device.processors)
    return dataclasses.replace(device, fp32_flops=single, fp16_flops=paired, bandwidth=bandwidth)


@functools.cache
def _core_rate(in_pairs: bool) -> float:
    loop = _multiply_adds(in_pairs)
    return loop.flops_per_round / _round_seconds(lambda rounds: loop.run(rounds, 0.5), _ROUNDS)


@functools.cache
def _matrix_rate() -> float:
    with uninterrupted():
        from graphconv.nodes.cpu.routines import matrix_unit

    if not matrix_unit.has_matrix_unit():
        return 0.0
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64)(matrix_unit.multiply_in_registers())
    return matrix_unit.ROUND_FLOPS / _round_seconds(run, _ROUNDS // 4)


def _round_seconds(run: Callable[[int], object], rounds: int) -> float:
    def best(count: int, trials: int) -> float:
        return min(wall_seconds(lambda: run(count)) for _ in range(trials))

    return (best(rounds + 1, _TRIALS) - best(1, _TRIALS // 10)) / rounds


@functools.cache
def _copy_rate(threads: int) -> float:
    """Bytes read and bytes written both count, as they do in a node's `bytes_moved`.

    The threads copy side by side, in pieces so short that other programs leave some undisturbed.
    """
    pieces = max(_COPY_BYTES // threads, _LEAST_COPY_BYTES_PER_THREAD) // _PIECE_BYTES
    source = np.ones((threads, pieces, _PIECE_BYTES), np.uint8)
    target = np.ones_like(source)
    seconds = np.empty((threads, _COPIES))

    def copy(worker: int) -> None:
        for index in range(_COPIES):
            place = worker, index % pieces
            seconds[worker, index] = wall_seconds(functools.partial(np.copyto, target[place], source[place]))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, range(threads)))
    return threads * 2 * _PIECE_BYTES / float(np.percentile(seconds, _QUICK_PERCENTILE))


def _host() -> "Target":
    with uninterrupted():
        from graphconv.nodes.cpu.code.compiling import host

    return host()


def _multiply_adds(in_pairs: bool) -> _Loop:
    """In LLVM's own language, as a compiler left to itself takes narrower vectors than the widest."""
    target = _host()
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Enough independent sums to hide each one's latency, and few enough for the registers.
    lanes, sums = target.lanes, target.registers * 3 // 4
    machine = llvm.Target.from_default_triple().create_target_machine(target.name, target.features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_source(lanes, sums, in_pairs)), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_float)
    return _Loop(
        signature(engine.get_function_address("multiply_adds")), (4 if in_pairs else 2) * lanes * sums, engine
    )


def _source(lanes: int, sums: int, in_pairs: bool) -> str:
    vector, each = f"<{lanes} x float>", range(sums)
    terms = f"<{2 * lanes} x bfloat>" if in_pairs else vector
    multiply_add = f"{vector} @llvm.{'x86.avx512bf16.dpbf16ps.512' if in_pairs else f'fmuladd.v{lanes}f32'}"

    def operands(total: str, factor: str) -> str:
        factors = [f"{terms} {factor}"] * 2
        return ", ".join([f"{vector} {total}", *factors] if in_pairs else [*factors, f"{vector} {total}"])

    starts = [f"<{', '.join([f'float {index + 2}.0'] * lanes)}>" for index in each]
    lines = [
        f"declare {multiply_add}({operands('', '')})",
        f"declare float @llvm.vector.reduce.fadd.v{lanes}f32(float, {vector})",
        "define float @multiply_adds(i64 %rounds, float %factor) {",
        "start:",
        f"%first = insertelement {vector} undef, float %factor, i32 0",
        f"%total0 = shufflevector {vector} %first, {vector} undef, <{lanes} x i32> zeroinitializer",
        f"%factors = bitcast {vector} %total0 to {terms}",
        "br label %loop",
        "loop:",
        "%done = phi i64 [0, %start], [%next, %loop]",
        *(f"%old{i} = phi {vector} [{starts[i]}, %start], [%new{i}, %loop]" for i in each),
        *(f"%new{i} = call {multiply_add}({operands(f'%old{i}', '%factors')})" for i in each),
        "%next = add i64 %done, 1",
        "%goes_on = icmp slt i64 %next, %rounds",
        "br i1 %goes_on, label %loop, label %end",
        "end:",
        *(f"%total{i + 1} = fadd {vector} %total{i}, %new{i}" for i in each),
        f"%result = call float @llvm.vector.reduce.fadd.v{lanes}f32(float 0.0, {vector} %total{sums})",
        "ret float %result",
        "}",
    ]
    return "\n".join(lines)
