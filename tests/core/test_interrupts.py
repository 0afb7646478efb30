"""Ctrl-C and forks, in the middle of work that must not be cut in two."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from graphconv.core.interrupts import uninterrupted
from tests import ROOT

# Calls `act` once, in the middle of the first import of the package that the command line names.
MID_IMPORT = """
import os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
import numpy as np
import graphconv as gcv

def convolve():
    y = gcv.conv(np.ones((1, 8, 9), "float32"), np.ones((2, 8, 3), "float32"), device="cpu", threads=1)
    assert (y == 24).all()

class Hook:
    seen = 0
    def find_spec(self, name, *_):
        self.seen += name.startswith(sys.argv[1] + ".")
        if self.seen == 20:
            self.seen += 1
            act()

sys.meta_path.insert(0, Hook())
"""
INTERRUPT = """
act = lambda: signal.raise_signal(signal.SIGINT)
try:
    convolve()
except KeyboardInterrupt:
    convolve()
else:
    sys.exit("the interrupt was lost")
"""
FORK = """
importing = threading.Event()
act = lambda: (importing.set(), time.sleep(0.2))
threading.Thread(target=convolve).start()
assert importing.wait(60)
if not (child := os.fork()):
    signal.alarm(100)
    convolve()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")
@pytest.mark.parametrize("package", ["llvmlite", "networkx"])
@pytest.mark.parametrize("event", [INTERRUPT, FORK], ids=["interrupt", "fork"])
def test_later_runs_survive_an_event_in_the_first_ones_imports(event, package):
    command = [sys.executable, "-c", MID_IMPORT + event, package]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


HELD_LOCKS = """
import functools, gc
convolve()
locks = [
    each.lock for each in gc.get_objects()
    if type(each) is functools.cached_property and each.func.__module__.startswith("graphconv.")
]
assert locks
held = threading.Event()
hold = lambda: ([lock.acquire() for lock in locks], held.set(), time.sleep(60))
threading.Thread(target=hold, daemon=True).start()
assert held.wait(60)
if not (child := os.fork()):
    signal.alarm(30)
    gcv.conv(np.ones((1, 8, 11), "float32"), np.ones((2, 8, 3), "float32"), device="cpu", threads=1)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cached properties have no locks")
def test_a_child_plans_though_another_thread_was_in_a_cached_property():
    command = [sys.executable, "-c", MID_IMPORT + HELD_LOCKS, "no package"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="needs signals")
@pytest.mark.parametrize(("presses", "expected"), [(1, ["inner", "outer"]), (2, [])])
def test_one_interrupt_waits_for_the_end_and_a_second_does_not(presses, expected):
    done, earlier = [], signal.signal(signal.SIGINT, signal.default_int_handler)

    @uninterrupted()
    def work():
        with uninterrupted():
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            done.append("inner")
        done.append("outer")

    with pytest.raises(KeyboardInterrupt):
        work()
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert done == expected
