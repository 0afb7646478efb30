"""Work that neither Ctrl-C nor a fork may cut in two, such as a large import or a compilation.

A package that is left half imported stays broken, and a forked child would wait for ever for its locks.
"""

import collections
import contextlib
import functools

# Hooks run in reverse before a fork, and ours must wait before logging's takes the lock that imports need.
import logging  # noqa: F401
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

# In case the work itself waits for the thread that forks.
_LONGEST_WAIT_SECONDS = 120

is_forked_child = False

_changed = threading.Condition()
_busy: collections.Counter[int] = collections.Counter()  # by thread


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C takes effect at the end, and a second one at once. A fork on another thread waits."""
    thread = threading.get_ident()
    with _holding_interrupts():
        with _changed:
            _busy[thread] += 1
        try:
            yield
        finally:
            with _changed:
                _busy[thread] -= 1
                if not _busy[thread]:
                    del _busy[thread]
                _changed.notify_all()


@contextlib.contextmanager
def _holding_interrupts() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    is_outermost = threading.get_ident() not in _busy
    if not (is_outermost and callable(handler) and threading.current_thread() is threading.main_thread()):
        yield
        return
    held: list[tuple[int, Any]] = []

    def hold(number: int, frame: Any) -> None:
        if held:
            handler(*held.pop())
        else:
            held.append((number, frame))

    try:
        with contextlib.suppress(ValueError):  # an embedded interpreter may have no signals
            signal.signal(signal.SIGINT, hold)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held.pop())


def _wait_for_other_threads() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: _busy.keys() <= {threading.get_ident()}, _LONGEST_WAIT_SECONDS)


def _let_threads_go_on() -> None:
    with contextlib.suppress(RuntimeError):  # an interrupt came before the lock was taken
        _changed.release()


def _forget_other_threads() -> None:
    global _changed, is_forked_child
    is_forked_child = True
    _changed = threading.Condition()
    for thread in _busy.keys() - {threading.get_ident()}:
        del _busy[thread]
    if sys.version_info < (3, 12):
        _unlock_cached_properties()


def _unlock_cached_properties() -> None:
    """Each has one lock for all its instances, which a thread that was planning may have held."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("graphconv.", "networkx.classes.")) and module is not None:
            for owner in list(vars(module).values()):
                if issubclass(type(owner), type) and owner.__module__ == name:
                    for member in vars(owner).values():
                        if type(member) is functools.cached_property:
                            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_other_threads,
        after_in_parent=_let_threads_go_on,
        after_in_child=_forget_other_threads,
    )
