"""The threads that run plans: our own, or PyTorch's."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphconv.core import interrupts
from graphconv.core.errors import DeviceError
from graphconv.core.interrupts import uninterrupted
from graphconv.nodes.cpu.code.language import WORD_BYTES
from graphconv.runtime.cpu.walking import (
    ACQUIRE,
    IS_DISMISSED,
    LOCK,
    RELEASE,
    SEAT_BYTES,
    SEATS,
    TICKS_PER_MICROSECOND,
    YIELD,
    Visit,
    join_in,
    lead,
    read_counter,
    serve,
    take_slices,
)
from graphconv.runtime.discovery import MOST_THREADS


class Crew:
    def __init__(self) -> None:
        self._words = np.zeros((SEATS + (MOST_THREADS + 1) * SEAT_BYTES) // WORD_BYTES, np.int64)
        self._words = self._words[-self._words.ctypes.data % SEAT_BYTES // WORD_BYTES :]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))  # its threads outlive the interpreter
        # Python's own locks are the one way to sleep that every system has. They need no GIL.
        for field, name in ((ACQUIRE, "PyThread_acquire_lock"), (RELEASE, "PyThread_release_lock")):
            self._words[field // WORD_BYTES] = _address_of(ctypes.pythonapi[name])
        self._words[YIELD // WORD_BYTES] = _address_of(
            ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
        )
        self._words[TICKS_PER_MICROSECOND // WORD_BYTES] = _ticks_per_microsecond()
        self._address, self._size = self._words.ctypes.data, 0
        self._work, self._serve, self._lead = take_slices(), serve(), lead()

    def grow(self, workers: int) -> None:
        while self._size < workers:
            with uninterrupted():
                lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
                ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
                self._words[(SEATS + self._size * SEAT_BYTES + LOCK) // WORD_BYTES] = lock
                self._fill_seat(self._size)
                self._size += 1

    def _fill_seat(self, worker: int) -> None:
        if worker:
            _start(_function(self._serve, 3), self._address, worker, self._work)

    def walk(self, steps: int, count: int, run: int) -> None:
        """`steps` is a table with the address of each `StepEntry`."""
        _function(self._lead, 5)(self._address, steps, count, run, self._work)


class BorrowedCrew(Crew):
    """It has no threads, and seats those of the caller's OpenMP team for the length of each walk."""

    def _fill_seat(self, worker: int) -> None:
        pass

    def walk(self, steps: int, count: int, run: int) -> None:
        team = _pytorch_team()
        assert team is not None
        self._words[IS_DISMISSED // WORD_BYTES] = 0
        visit = Visit(
            self._address, self._size, steps, count, run, self._work, self._serve, self._lead, team.number
        )
        words = (ctypes.c_int64 * len(visit))(*visit)
        _function(team.parallel, 4)(join_in(), ctypes.addressof(words), 0, 0)


class _Team(NamedTuple):
    """The addresses of OpenMP's functions."""

    parallel: int
    number: int


@functools.cache
def _pytorch_team() -> _Team | None:
    """None unless PyTorch was built with GNU's OpenMP, as it is on Linux."""
    with contextlib.suppress(AttributeError, OSError):
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        return _Team(*(_address_of(library[name]) for name in ("GOMP_parallel", "omp_get_thread_num")))
    return None


_idle: dict[type[Crew], list[Crew]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def walk(steps: int, count: int, run: int, workers: int, beside_pytorch: bool) -> None:
    """Threads are started on demand and kept. Runs that overlap have a crew each.

    PyTorch's threads spin for milliseconds after each of its operations, and would take half of every core.
    """
    borrows = beside_pytorch and 1 < workers <= sys.modules["torch"].get_num_threads() and _pytorch_team()
    # After a fork OpenMP would wait for ever for threads that are gone.
    kind = BorrowedCrew if borrows and not interrupts.is_forked_child else Crew
    idle = _idle.setdefault(kind, [])
    try:
        crew = idle.pop()
    except IndexError:
        crew = kind()
    try:
        crew.grow(workers)
        crew.walk(steps, count, run)
    finally:
        idle.append(crew)


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _function(address: int, parameters: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameters)(address)


@functools.cache
def _ticks_per_microsecond() -> int:
    """Roughly. An interruption can only make a trial too low."""
    read, ticks = _function(read_counter(), 1), ctypes.c_int64()

    def trial() -> float:
        began = time.perf_counter()
        read(ctypes.addressof(ticks))
        first = ticks.value
        while time.perf_counter() < began + 1e-4:
            read(ctypes.addressof(ticks))
        return (ticks.value - first) / (time.perf_counter() - began) / 1e6

    return max(1, *(round(trial()) for _ in range(5)))


def _start(function: Callable[..., None], *arguments: int) -> None:
    try:
        threading.Thread(target=function, args=arguments, name="graphconv worker", daemon=True).start()
    except RuntimeError as error:
        raise DeviceError(f"run: a worker thread cannot be started ({error}): plan with threads=1") from error
