"""The CPU executor: threads, interrupts, forks, memory and errors."""

import gc
import itertools
import multiprocessing
import signal
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.devices import describe_cpu
from graphconv.core.dtypes import DType
from graphconv.core.errors import InvalidValueError, OutOfMemoryError
from graphconv.runtime.cpu import crews, memory, programs, walking
from graphconv.runtime.cpu.ceilings import measured_cpu

SHAPE = (2, 32, 40, 40)
PATIENCE = 60  # seconds after which a wait counts as a deadlock


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def make_plan(shape=SHAPE, **options):
    g = gcv.Graph()
    w = g.constant("w", normal((shape[1], shape[1], 3, 3)) / shape[1])
    hidden = g.conv(g.input("x", shape, "float32"), w, padding=1, activation="relu")
    g.output("y", g.conv(hidden, w, padding=1))
    return gcv.plan(g, device="cpu", **options)


@pytest.fixture
def before_each_stretch(monkeypatch):
    """Each step of a plan that is started later is a stretch, or several."""

    def install(hook):
        walk = crews.Crew.walk
        monkeypatch.setattr(crews.Crew, "walk", lambda *arguments: (hook(), walk(*arguments)))

    monkeypatch.setattr(programs, "_STRETCH_FLOPS", 1e6)
    return install


def test_one_thread_stays_on_the_callers(monkeypatch):
    monkeypatch.setattr(crews, "_idle", {})
    threads = threading.active_count()
    make_plan(threads=1).run({"x": normal(SHAPE)})
    assert threading.active_count() <= threads


def test_a_whole_plan_is_one_call_of_native_code(monkeypatch):
    plan, counts = make_plan(threads=2), []
    plan.run({"x": normal(SHAPE)})
    monkeypatch.setattr(crews.Crew, "walk", lambda crew, steps, count, run: counts.append(count))
    plan.run({"x": normal(SHAPE)})
    assert counts == [len(plan._schedule.steps)]


def test_workers_take_slices_and_sleep_when_idle():
    plan, x = make_plan(threads=3), normal(SHAPE)
    expected, own = plan.run({"x": x})["y"], time.thread_time()
    began, deadline = time.process_time(), time.monotonic() + PATIENCE
    while (time.process_time() - began) - (time.thread_time() - own) < 0.02:
        np.testing.assert_array_equal(plan.run({"x": x})["y"], expected)
        assert time.monotonic() < deadline
    seats = crews._idle[crews.Crew][-1]._words[walking.SEATS // 8 :].reshape(-1)[: 3 * 16].reshape(3, 16)
    while not seats[1:, walking.IS_ASLEEP // 8].all():
        time.sleep(0.001)
        assert time.monotonic() < deadline


def test_a_run_does_not_wait_for_threads_that_never_come(monkeypatch):
    x = normal(SHAPE)
    expected = make_plan(threads=4).run({"x": x})["y"]
    monkeypatch.setattr(crews, "_idle", {})
    monkeypatch.setattr(crews, "_start", lambda *arguments: None)
    np.testing.assert_array_equal(make_plan(threads=4).run({"x": x})["y"], expected)


def test_the_leader_works_alone_for_a_while_once_sharing_has_lost_time(monkeypatch):
    monkeypatch.setattr(crews, "_idle", {})
    monkeypatch.setattr(crews, "_start", lambda *arguments: None)
    plan, x = make_plan(threads=3), normal(SHAPE)
    expected = plan.run({"x": x})["y"]
    words = crews._idle[crews.Crew][-1]._words

    def shared_steps():
        earlier = words[walking.EPOCH // 8]
        np.testing.assert_array_equal(plan.run({"x": x})["y"], expected)
        return words[walking.EPOCH // 8] - earlier

    words[[walking.ALONE_FOR // 8, walking.TICKS_PER_MICROSECOND // 8]] = 0, 1 << 24  # for hours
    assert shared_steps() > 1
    words[walking.CREDIT // 8] = -(1 << 50)
    assert (shared_steps(), shared_steps()) == (1, 0)
    words[walking.ALONE_SINCE // 8] -= words[walking.ALONE_FOR // 8]
    assert shared_steps() > 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's OpenMP and fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_tensors_run_on_pytorchs_threads_except_after_a_fork(monkeypatch):
    torch = pytest.importorskip("torch")
    plans, x = [make_plan(threads=threads) for threads in (3, 2, 3)], torch.from_numpy(normal(SHAPE))
    (expected, *_), earlier = [plan.run({"x": x.numpy()})["y"] for plan in plans], torch.get_num_threads()

    def run_all():
        for plan in plans * 5:
            np.testing.assert_array_equal(plan.run({"x": x})["y"].numpy(), plan.run({"x": x})["y"].numpy())
        np.testing.assert_array_equal(plans[0].run({"x": x})["y"].numpy(), expected)

    monkeypatch.setattr(crews, "_idle", {})
    torch.set_num_threads(4)
    try:
        run_all()
        assert list(crews._idle) == [crews.BorrowedCrew]
        child = multiprocessing.get_context("fork").Process(target=run_all, daemon=True)
        child.start()
        child.join(PATIENCE)
    finally:
        torch.set_num_threads(earlier)
    assert child.exitcode == 0


def test_runs_reuse_their_threads():
    plan, x = make_plan(threads=3), normal(SHAPE)
    plan.run({"x": x})
    threads = threading.active_count()
    for _ in range(10):
        plan.run({"x": x})
    assert threading.active_count() <= threads


def test_threads_that_share_a_plan_get_their_own_results():
    plan = make_plan(threads=2)
    inputs = [normal(SHAPE, seed) for seed in range(4)]
    expected = [plan.run({"x": x})["y"] for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: plan.run({"x": x})["y"], inputs * 5))
    np.testing.assert_array_equal(results, expected * 5)


def test_runs_with_workspaces_of_their_own_overlap(before_each_stretch):
    plan, x = make_plan(threads=1), normal(SHAPE)
    expected = plan.run({"x": x})["y"]
    before_each_stretch(threading.Barrier(2, timeout=PATIENCE).wait)
    workspaces = np.full((2, plan.workspace_bytes), 0xFF, np.uint8)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda workspace: plan.run({"x": x}, workspace=workspace), workspaces):
            np.testing.assert_array_equal(result["y"], expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float64, DType.BFLOAT16.numpy])
@pytest.mark.parametrize("domain", ["fp32", "split"])
def test_a_run_stays_inside_a_barely_aligned_workspace(dtype, domain):
    shape = (1, 11, 9, 13)
    plan, x = make_plan(shape, algorithm=f"winograd_4x4_{domain}"), normal(shape)
    raw = np.full(plan.workspace_bytes + 1024, 0xFF, np.uint8)
    inside = slice(4, 4 + plan.workspace_bytes)
    y = plan.run({"x": x}, workspace=raw[inside].view(dtype))["y"]
    np.testing.assert_array_equal(y, plan.run({"x": x})["y"])
    assert (raw[inside] != 0xFF).any()
    assert (np.delete(raw, inside) == 0xFF).all()


def test_a_long_run_hears_an_interrupt_and_runs_again(before_each_stretch):
    plan, x, y = make_plan(threads=2), normal(SHAPE), np.zeros(SHAPE, np.float32)
    expected, calls = plan.run({"x": x})["y"], itertools.count()
    before_each_stretch(lambda: next(calls) == 1 and signal.raise_signal(signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        plan.run({"x": x}, out={"y": y})
    signal.signal(signal.SIGINT, earlier)
    assert not y.any()
    np.testing.assert_array_equal(plan.run({"x": x})["y"], expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_during_a_run_can_run(before_each_stretch):
    plan, x = make_plan(threads=2), normal(SHAPE)
    expected = plan.run({"x": x})["y"]
    running, may_go_on = threading.Event(), threading.Event()

    def pause():
        if not running.is_set():
            running.set()
            may_go_on.wait(PATIENCE)

    def in_child():
        np.testing.assert_array_equal(plan.run({"x": x})["y"], expected)

    before_each_stretch(pause)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plan.run, {"x": x})
        assert running.wait(PATIENCE)
        # Leave idle threads too, which the child must not count on.
        make_plan(threads=3).run({"x": x})
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        may_go_on.set()
    child.join(PATIENCE)
    assert child.exitcode == 0


@pytest.mark.parametrize("algorithm", ["winograd", "winograd_4x4_split", "implicit_gemm"])
def test_a_run_allocates_only_its_outputs(algorithm):
    plan = make_plan(threads=2, algorithm=algorithm)
    x, y = normal(SHAPE), np.empty(SHAPE, np.float32)
    x.flags.writeable = False
    plan.run({"x": x})
    tracemalloc.start()
    try:
        assert plan.run({"x": x}, out={"y": y})["y"] is y
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < y.nbytes // 10


def test_a_run_keeps_no_array_alive():
    plan, x = make_plan(threads=3), normal(SHAPE)
    references = weakref.ref(x), weakref.ref(plan.run({"x": x})["y"])
    del x
    assert [reference() for reference in references] == [None, None]


def misaligned(shape):
    return np.empty(4 * np.prod(shape) + 1, np.uint8)[1:].view(np.float32).reshape(shape)


def with_odd_strides(shape):
    # Divided by the element's size and rounded down, they are a dense array's.
    dense = np.empty(shape, np.float32).strides
    return np.ndarray(
        shape, np.float32, np.empty(8 * np.prod(shape), np.uint8), 0, (dense[0] + 1, *dense[1:])
    )


def reversed_rows(shape):
    return np.empty(shape, np.float32)[..., ::-1]


@pytest.mark.parametrize("make_array", [misaligned, with_odd_strides, reversed_rows])
def test_arrays_that_do_not_lie_as_planned_are_copied(make_array):
    plan, x, y = make_plan(), make_array(SHAPE), make_array(SHAPE)
    x[...] = normal(SHAPE)
    assert plan.run({"x": x}, out={"y": y})["y"] is y
    np.testing.assert_array_equal(y, plan.run({"x": normal(SHAPE)})["y"])


def test_results_are_of_the_inputs_kind():
    torch = pytest.importorskip("torch")
    plan, x = make_plan(), normal(SHAPE)
    workspace = torch.empty(plan.workspace_bytes // 2, dtype=torch.bfloat16)
    y = plan.run({"x": torch.from_numpy(x)}, workspace=workspace)["y"]
    assert isinstance(y, torch.Tensor)
    np.testing.assert_array_equal(y.numpy(), plan.run({"x": x})["y"])


def test_an_empty_batch_needs_no_workspace():
    shape = (0, 4, 8, 8)
    assert make_plan(shape).run({"x": normal(shape)}, workspace=np.empty(0))["y"].shape == shape


def test_one_call_plans_share_one_growing_workspace(monkeypatch):
    shared = memory.Workspace()
    monkeypatch.setattr("graphconv.runtime.cpu.executor.SHARED_WORKSPACE", shared)
    w, small, large = normal((7, 5, 3, 3)), normal((1, 5, 6, 7)), normal((1, 5, 60, 70))
    expected = gcv.conv(small, w)
    first_allocation = weakref.ref(shared._memory.base)
    gcv.conv(large, w)
    gc.collect()
    assert first_allocation() is None
    second_allocation = shared._memory
    np.testing.assert_array_equal(gcv.conv(small, w), expected)
    assert shared._memory is second_allocation


def test_a_stream_is_refused():
    with pytest.raises(InvalidValueError, match=r"stream=.*CPU"):
        make_plan().run({"x": normal(SHAPE)}, stream=0)


def test_too_large_an_output_names_the_mend():
    # Their sum takes 2^58 bytes, which is beyond any address space.
    inputs = {
        name: np.empty([1 << 14 if axis == name else 1 for axis in "abcd"], np.float32) for name in "abcd"
    }
    g = gcv.Graph()
    a, b, c, d = (g.input(name, array.shape, "float32") for name, array in inputs.items())
    g.output("y", g.add(g.add(a, b), g.add(c, d)))
    with pytest.raises(OutOfMemoryError, match=r"output 'y'.*smaller batch"):
        gcv.plan(g, device="cpu").run(inputs)


def test_too_large_a_workspace_names_the_mend_and_leaves_it_usable():
    workspace = memory.Workspace()
    workspace.address(1000)
    with pytest.raises(OutOfMemoryError, match="workspace_limit"):
        workspace.address(1 << 58)
    assert workspace.address(1000) == workspace._memory.ctypes.data
    assert workspace._memory.size == 1000


def test_too_many_constants_name_the_mend():
    g = gcv.Graph()
    w = g.constant("w", shape=(1 << 26, 1 << 26, 3, 3))
    g.output("y", g.conv(g.input("x", (1, 1 << 26, 3, 3), "float32"), w))
    with pytest.raises(OutOfMemoryError, match="constant_limit"):
        gcv.plan(g, device="cpu").profile()


def test_timings_cover_every_node_and_carry_measured_ceilings():
    plan = make_plan(threads=2)
    timings = plan._start().time(plan._signature.bind({"x": normal(SHAPE)}, None, None), repeats=3)
    assert list(timings.node_seconds) == [node.name for node in plan._schedule.nodes]
    for samples in (timings.total_seconds, *timings.node_seconds.values()):
        assert len(samples) == 3
        assert min(samples) > 0
    assert set(timings.versions) == {"numpy", "llvmlite"}
    assert len(timings.pace_seconds) == 3
    nominal = describe_cpu(2)
    assert timings.device == measured_cpu(nominal) != nominal
