"""The native code with which a crew of threads walks a table of steps, without Python or its lock.

The caller leads. It deals each step's slices out in equal runs, one to each seat, so that a thread tends to
meet the data that it wrote in the step before. A thread that is done takes slices from the others, and the
step ends with its last slice. So nobody waits for a thread that has not woken up.

It does wait for a thread that lost its core in the middle of a slice. So the leader keeps an account of the
time that sharing saves, and when that is overdrawn it works alone for a while.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphconv.ir.expressions import MOST_OPERANDS
from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    INTEGER,
    WORD_BYTES,
    Type,
    Value,
    Variable,
    Word,
    as_value,
    call,
    constant,
    emit,
    entry,
    intrinsic,
    least,
    load,
    loop,
    most,
    pointer,
    set_entry,
    stack,
    store,
    when,
    while_,
)
from graphconv.nodes.cpu.code.records import read

# In microseconds. A waiting thread spins, then offers its core to others between looks, and then sleeps.
_SPINNING, _YIELDING = 100, 400
# What is saved covers a rare loss of a scheduler's turn. A debt is paid with a multiple of it spent alone.
_MOST_CREDIT, _MOST_DEBT, _LONGEST_ALONE = 30_000, 2_000, 2_000_000
_ALONE_PER_DEBT = 16


class RegionOffset(NamedTuple):
    """A buffer is `offset` bytes into one of a run's regions, and each worker's copy `copy_bytes` further."""

    region: Word
    offset: Word
    copy_bytes: Word


class NodeEntry(NamedTuple):
    kernel: Word
    job: Word
    buffers: Word
    places: Word
    timer: Word  # of the workers' time in it; the next one is for its step's own


class StepEntry(NamedTuple):
    nodes: Word
    count_of_nodes: Word
    workers: Word
    start: Word
    end: Word
    slice_length: Word


class Run(NamedTuple):
    regions: Word
    timers: Word  # a table for each worker, in ticks of the processor's counter; or 0
    timer_count: Word


# Fields of a crew and of its seats, in bytes. What different threads write lies two cache lines apart.
STEP, RUN, WORKERS, EPOCH, IS_DISMISSED, ACQUIRE, RELEASE, YIELD = range(0, 64, WORD_BYTES)
TICKS_PER_MICROSECOND, CREDIT, ALONE_SINCE, ALONE_FOR, LEADERS_SLICES = range(64, 104, WORD_BYTES)
UNFINISHED, SEATS, SEAT_BYTES = 128, 256, 128
# A ticket has the step's epoch in its upper half, and the seat's slices that are left in its lower.
TICKET, END, IS_ASLEEP, LOCK = range(0, 32, WORD_BYTES)
_HALF = 2**32 - 1


class Visit(NamedTuple):
    crew: Word
    seats: Word
    steps: Word
    count_of_steps: Word
    run: Word
    work: Word
    serve: Word
    lead: Word
    own_number: Word


def _watch(address: Value) -> Value:
    return emit(INTEGER, f"load atomic i64, {pointer(address)} seq_cst, align 8")


def _change(operation: str, address: Value, word: Word) -> Value:
    """It gives what was there before."""
    return emit(INTEGER, f"atomicrmw {operation} {pointer(address)}, {as_value(word)} seq_cst")


def _seat(crew: Value, worker: Word) -> Word:
    return crew + SEATS + worker * SEAT_BYTES


def _now() -> Value:
    ticks: Value = intrinsic("readcyclecounter", INTEGER)
    return ticks


@routine
def read_counter(place: Value) -> None:
    store(place, _now())


def _wait(crew: Value, seat: Value, is_over: Callable[[], Value]) -> None:
    """Spin, and then sleep. Whoever clears the flag of a sleeper owes it a release of its lock."""
    since, microsecond = Variable(_now()), load(crew + TICKS_PER_MICROSECOND)
    with while_(lambda: is_over() ^ 1):
        if compiling.target.is_x86:
            intrinsic("x86.sse2.pause", None)
        elif compiling.target.is_arm:
            intrinsic("aarch64.isb", None, constant(Type("i32"), 15))
        waited = _now() - since.value
        with when(waited > _SPINNING * microsecond):
            call(load(crew + YIELD))
        with when(waited > _YIELDING * microsecond):
            _change("xchg", seat + IS_ASLEEP, 1)
            sleeps = Variable(1)
            with when(is_over()):
                sleeps.value = 1 - _change("xchg", seat + IS_ASLEEP, 0)
            with when(sleeps.value > 0):
                call(load(crew + ACQUIRE), load(seat + LOCK), 1)
            since.value = _now()


def _wake(crew: Value, seat: Value) -> None:
    with when(_watch(seat + IS_ASLEEP) > 0), when(_change("xchg", seat + IS_ASLEEP, 0) > 0):
        call(load(crew + RELEASE), load(seat + LOCK))


def _next_epoch(crew: Value) -> Value:
    epoch: Value = load(crew + EPOCH) + 1 & _HALF
    store(crew + EPOCH, epoch)
    return epoch


def _deal(crew: Value, worker: Value, epoch: Value, first: Word, end: Word) -> None:
    seat = _seat(crew, worker)
    store(seat + END, end)
    _change("xchg", seat + TICKET, epoch << 32 | end - first)
    _wake(crew, seat)


@contextlib.contextmanager
def _timed(run: Run, worker: Word, timer: Value) -> Iterator[None]:
    def count(sign: int) -> None:
        with when(run.timers.differs(0)):
            index = worker * run.timer_count + timer
            set_entry(run.timers, index, entry(run.timers, index) + _now() * sign)

    count(-1)
    yield
    count(1)


def _do_slice(step: StepEntry, run: Run, worker: Word, index: Value) -> None:
    addresses, start = stack((MOST_OPERANDS + 8) * WORD_BYTES), step.start + index * step.slice_length
    for each in loop(0, step.count_of_nodes):
        node = read(NodeEntry, step.nodes, each)
        for buffer in loop(0, node.buffers):
            place = read(RegionOffset, node.places, buffer)
            set_entry(
                addresses, buffer, entry(run.regions, place.region) + place.offset + worker * place.copy_bytes
            )
        with _timed(run, worker, node.timer):
            call(node.kernel, node.job, addresses, start, least(step.end - start, step.slice_length))


@routine
def take_slices(crew: Value, worker: Value, epoch: Value) -> None:
    """A thread may come when the step is long over, so it trusts the crew's fields only with a slice."""
    workers = _watch(crew + WORKERS)
    for turn in loop(0, workers):
        seat, done = _seat(crew, (worker + turn) % workers), Variable(0)
        ticket = Variable(_watch(seat + TICKET))
        with while_(lambda: (ticket.value >> 32).equals(epoch) & (ticket.value & _HALF > 0)):  # noqa: B023
            seen = ticket.value
            exchange = f"cmpxchg {pointer(seat + TICKET)}, {seen}, {seen - 1} seq_cst seq_cst"
            with when(emit(Type("i1"), f"extractvalue {{i64, i1}} {emit(INTEGER, exchange).name}, 1")):
                step, run = read(StepEntry, load(crew + STEP)), read(Run, load(crew + RUN))
                _do_slice(step, run, worker, load(seat + END) - (seen & _HALF))
                done.value += 1
            ticket.value = _watch(seat + TICKET)
        with when(worker.equals(0)):
            store(crew + LEADERS_SLICES, load(crew + LEADERS_SLICES) + done.value)
        with when(done.value > 0), when(_change("sub", crew + UNFINISHED, done.value).equals(done.value)):
            _wake(crew, _seat(crew, 0))


@routine
def serve(crew: Value, worker: Value, work: Value) -> None:
    seat, epoch = _seat(crew, worker), Variable(0)
    with while_(lambda: _watch(crew + IS_DISMISSED).equals(0)):
        _wait(crew, seat, lambda: (_watch(seat + TICKET) >> 32).differs(epoch.value))
        epoch.value = _watch(seat + TICKET) >> 32
        call(work, crew, worker, epoch.value)


@routine
def lead(crew: Value, steps: Value, count: Value, own_run: Value, work: Value) -> None:
    run = read(Run, own_run)
    store(crew + RUN, own_run)
    for index in loop(0, count):
        step = read(StepEntry, entry(steps, index))
        slices = (step.end - step.start + step.slice_length - 1) // step.slice_length
        with _timed(run, 0, read(NodeEntry, step.nodes).timer + 1):
            done = Variable(0)
            with while_(lambda: (done.value < slices) & ((step.workers < 2) | _is_alone(crew))):  # noqa: B023
                _do_slice(step, run, 0, done.value)
                done.value += 1
            with when(done.value < slices):
                store(crew + STEP, entry(steps, index))
                _share(crew, step.workers, done.value, slices - done.value, work)


def _is_alone(crew: Value) -> Value:
    """A counter that jumps back ends the time alone, too."""
    passed = _now() - load(crew + ALONE_SINCE)
    is_alone: Value = (passed >= 0) & (passed < load(crew + ALONE_FOR))
    return is_alone


def _share(crew: Value, workers: Value, first: Value, slices: Value, work: Value) -> None:
    began, epoch = _now(), _next_epoch(crew)
    store(crew + UNFINISHED, slices)
    store(crew + LEADERS_SLICES, 0)
    _change("xchg", crew + WORKERS, workers)
    for worker in loop(0, workers):
        _deal(crew, worker, epoch, *(first + each * slices // workers for each in (worker, worker + 1)))
    dealt = _now()
    call(work, crew, 0, epoch)
    alone = most(_now() - dealt, 0) * slices // most(load(crew + LEADERS_SLICES), 1)
    _wait(crew, _seat(crew, 0), lambda: _watch(crew + UNFINISHED).equals(0))
    _account(crew, alone - (_now() - began))


def _account(crew: Value, saved: Value) -> None:
    microsecond = load(crew + TICKS_PER_MICROSECOND)
    credit = least(load(crew + CREDIT) + saved, _MOST_CREDIT * microsecond)
    store(crew + CREDIT, credit)
    with when(credit < -_MOST_DEBT * microsecond):
        store(crew + CREDIT, 0)
        store(crew + ALONE_SINCE, _now())
        store(crew + ALONE_FOR, least(-credit * _ALONE_PER_DEBT, _LONGEST_ALONE * microsecond))


@routine
def join_in(own: Value) -> None:
    """What each thread of a borrowed team does."""
    visit = read(Visit, own)
    crew, worker = (
        visit.crew,
        emit(Type("i32"), f"call i32 {pointer(visit.own_number).name}()").cast("sext", "i64"),
    )
    with when(worker.equals(0)):
        call(visit.lead, crew, visit.steps, visit.count_of_steps, visit.run, visit.work)
        _change("xchg", crew + IS_DISMISSED, 1)
        epoch = _next_epoch(crew)
        for other in loop(1, visit.seats):
            _deal(crew, other, epoch, 0, 0)
    with when((worker > 0) & (worker < visit.seats)):
        call(visit.serve, crew, worker, visit.work)
