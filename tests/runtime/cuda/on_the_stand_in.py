"""The whole CUDA executor over the stand-in driver. `test_contexts.py` runs this with each library."""

import gc
import importlib.util
import itertools
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import driver as api

import graphconv as gcv
from graphconv.api.plans import started
from graphconv.core.errors import DeviceError, OutOfMemoryError
from graphconv.graph import snapshot
from graphconv.nodes.base import Memory
from graphconv.runtime import discovery, free_memory
from graphconv.runtime.free_memory import free_and_total
from graphconv.verification import reference
from tests.harness import conv_graph, normal
from tests.planning.tiling.networks import assert_same_everywhere
from tests.runtime.cuda import stand_in

DRIVER = stand_in.Driver()
sys.setdlopenflags(os.RTLD_LAZY)  # PyCUDA names many more of the driver's functions than it calls here
for package, modules in {"nvmath": ["nvmath.bindings", "nvmath.bindings.cublas"], "nvtx": []}.items():
    if not importlib.util.find_spec(package):
        sys.modules.update({name: mock.MagicMock(__spec__=mock.Mock()) for name in (package, *modules)})

from graphconv.runtime.cuda import blocks, driver, legs, releases, resources, transfers  # noqa: E402
from graphconv.runtime.cuda.binding import bound_arguments  # noqa: E402
from graphconv.runtime.cuda.launcher import Launcher  # noqa: E402
from graphconv.runtime.cuda.status import checked  # noqa: E402

X = normal((8, 64, 32, 32), "float16", channels_last=True)
WEIGHT = normal((64, 64, 3, 3), "float16", scale=0.04)
PROGRAMMATIC_EDGE = (1, 0, 1)


@pytest.fixture(autouse=True)
def no_misuse():
    DRIVER.failures.clear()
    DRIVER.launches.clear()
    yield
    gc.collect()
    DRIVER.finish_all()
    faults, DRIVER.faults = DRIVER.faults, []
    assert not faults, "\n".join(faults)
    assert int(checked(api.cuCtxGetCurrent())) == 0


@pytest.fixture
def gpu():
    return driver.open_gpu(0)


@pytest.fixture
def stream(gpu):
    with gpu:
        return transfers.SideStream(gpu)


def new_plan():
    """Two launches of a Hopper kernel, whose arguments hold tensor maps."""
    graph = gcv.Graph()
    x, w = graph.input("x", X.shape, X.dtype, channels_last=True), graph.constant("w", WEIGHT)
    graph.output("y", graph.conv(graph.conv(x, w, padding=1), w, padding=1))
    return gcv.plan(graph, algorithm="implicit_gemm_fp16")


def memory(gpu, size=X.nbytes):
    return driver.Allocation(gpu, size, "a test", "free some")


def as_planned(executor, arrays, workspace):
    addresses = executor._addresses([each.address for each in arrays], workspace.address)
    with executor._gpu:
        return [
            stand_in.Launch(
                launch.kernel.name, (launch.blocks, 1, 1), (*launch.block, 1), launch.shared_bytes,
                bytes(bound_arguments(launch, addresses)),
            )
            for launch in (work.launch for work in executor._work)
        ]  # fmt: skip


def test_checking_the_releases_does_not_start_the_driver():
    """It comes first, as planning must leave workers free to fork."""
    releases.check_driver()
    assert "cuDriverGetVersion" in DRIVER.calls
    assert "cuInit" not in DRIVER.calls


def test_the_library_is_the_one_asked_for(gpu):
    assert gpu.context.library == os.environ["EXPECTED_LIBRARY"]
    assert ("pycuda.driver" in sys.modules) == (gpu.context.library == "PyCUDA")
    device = discovery.find_gpu(0)
    assert (device.name, device.processors, device.index) == ("NVIDIA H100 80GB HBM3", 132, 0)
    with pytest.raises(DeviceError, match="the driver sees 1 GPU,"):
        discovery.find_gpu(1)


def test_each_replay_gives_the_kernels_their_own_arrays(gpu, stream):
    _, executor = started(new_plan())
    assert DRIVER.launches, "the setup has run"
    assert all(work.launch.tensor_maps for work in executor._work)
    DRIVER.launches.clear()
    workspace, runs = memory(gpu), [[memory(gpu), memory(gpu)] for _ in range(3)]
    for arrays in runs:
        executor.run_in_place(stream.handle, [each.address for each in arrays], workspace.address)
    assert not DRIVER.launches, "a run must not wait for the GPU"
    DRIVER.finish_all()
    assert DRIVER.launches == [each for arrays in runs for each in as_planned(executor, arrays, workspace)]
    assert DRIVER.edges[-1] == PROGRAMMATIC_EDGE


def test_a_run_joins_its_callers_capture(gpu, stream):
    _, executor = started(new_plan())
    DRIVER.launches.clear()
    workspace, arrays = memory(gpu), [memory(gpu), memory(gpu)]
    with gpu:
        checked(api.cuStreamBeginCapture(stream.handle, driver.RELAXED_CAPTURE))
        executor.run_in_place(stream.handle, [each.address for each in arrays], workspace.address)
        memory(gpu)  # freeing it must not wait for the stream that is being captured
        graph = checked(api.cuStreamEndCapture(stream.handle))
        checked(api.cuGraphLaunch(checked(api.cuGraphInstantiate(graph, 0)), stream.handle))
        stream.synchronize()
    assert DRIVER.launches == as_planned(executor, arrays, workspace)


@pytest.mark.parametrize("has_pools", [True, False])
def test_host_arrays_go_there_and_back(has_pools, monkeypatch):
    plan, run = new_plan(), DRIVER._run
    before = len(DRIVER.memory)

    def copy_instead(node):
        run(node)
        x, y = sorted(address for address, data in DRIVER.memory.items() if len(data) == X.nbytes)[:2][::-1]
        DRIVER.memory[y][:] = DRIVER.memory[x]

    started(plan)
    monkeypatch.setattr(DRIVER, "_run", copy_instead)
    if not has_pools:
        DRIVER.failures["cuMemAllocAsync"] = stand_in.NOT_SUPPORTED
    with ThreadPoolExecutor(1) as other_thread:
        assert np.array_equal(other_thread.submit(plan.run, {"x": X}).result()["y"], X)
    del plan
    gc.collect()
    assert len(DRIVER.memory) == before


def test_constants_are_copied_in_across_and_out(gpu):
    data = np.arange(200, dtype=np.uint8)
    with gpu:
        block = blocks.GpuBlock(gpu, 256)
        gpu.context.upload(block.address + 16, data, gpu.stream)
        assert np.array_equal(block.compacted(64, [(20, 8, 50)]).read(10, 40), data[6:46])


@pytest.mark.parametrize("on_default_stream", [True, False])
def test_memory_is_freed_only_after_the_runs_that_use_it(gpu, stream, on_default_stream):
    _, executor = started(new_plan())
    DRIVER.launches.clear()
    workspace, arrays = memory(gpu), [memory(gpu), memory(gpu)]
    handle = 0 if on_default_stream else stream.handle
    executor.run_in_place(handle, [each.address for each in arrays], workspace.address)
    count = len(DRIVER.memory)
    del executor, workspace
    gc.collect()
    assert (len(DRIVER.launches), len(DRIVER.memory) < count) == (2, True)


def test_freeing_waits_for_each_threads_own_default_stream(gpu, monkeypatch):
    """They all have one handle."""
    recorded, awaited = [], []

    def note():
        with gpu.lock, gpu:
            gpu.note_run(int(api.CU_STREAM_PER_THREAD))

    monkeypatch.setattr(gpu, "_latest_runs", {})
    monkeypatch.setattr(api, "cuEventRecord", lambda event, stream: recorded.append(int(event)) or (0,))
    monkeypatch.setattr(api, "cuEventSynchronize", lambda event: awaited.append(int(event)))
    note()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(note).result()
    memory(gpu)
    assert len(set(recorded)) == 2
    assert set(awaited) == set(recorded)


def test_pinned_copies_on_two_streams_follow_their_event(gpu, stream):
    device = memory(gpu, 64)
    with gpu:
        source, target = transfers.pinned_bytes(gpu, 64), transfers.pinned_bytes(gpu, 64)[32:].view("int32")
        other, copied = transfers.SideStream(gpu), transfers.Event(gpu)
        gc.collect()
        assert (len(DRIVER.pinned), copied.has_passed()) == (2, True)
        source[:] = range(64)
        transfers.copy_to_device(device.address, source, stream.handle)
        copied.mark(stream.handle)
        copied.hold_back(other.handle)
        transfers.copy_to_host(target, device.address, other.handle)
        assert (copied.has_passed(), target.any()) == (False, False)
        other.synchronize()
        assert copied.has_passed()
    assert target.tobytes() == bytes(range(32))
    del source, target
    assert not DRIVER.pinned


def test_a_profile_and_a_search_time_their_launches(monkeypatch):
    monkeypatch.setattr("graphconv.runtime.cuda.cublaslt.cublas_version", lambda: "none")
    plan = new_plan()
    timings = started(plan)[1].time(plan._signature.bind({"x": X}, None, None), 2)
    assert timings.total_seconds == (5e-4, 5e-4)
    assert os.environ["EXPECTED_LIBRARY"] in timings.versions
    single = gcv.plan(conv_graph(X, WEIGHT, padding=1), algorithm="implicit_gemm_fp16")._schedule
    benchmarker = discovery.make_benchmarker(single.device)
    benchmarker.load(single, {buffer.name: X if buffer.name == "x" else WEIGHT for buffer in
                              (*single.inputs.values(), *single.constants)})  # fmt: skip
    runner = benchmarker.mount(single)
    assert np.isnan(runner.result()).all()
    assert runner.seconds() > 0
    benchmarker.close()


@pytest.mark.parametrize("size", [2**31, 2**70])
def test_lack_of_memory_is_told_with_what_is_free(gpu, size):
    assert free_and_total(discovery.find_gpu(0)) == (stand_in.MEMORY_BYTES,) * 2
    with pytest.raises(OutOfMemoryError, match=r"cuda:0 has 1(\.0+)? GiB free .* for a test: free some"):
        memory(gpu, size)


def test_the_drivers_failures_are_our_errors(gpu):
    DRIVER.failures["cuMemGetInfo"] = stand_in.UNKNOWN
    with pytest.raises(DeviceError, match=r"cuMemGetInfo|CUDA_ERROR_UNKNOWN"):
        free_and_total(discovery.find_gpu(0))
    DRIVER.failures["cuInit"] = stand_in.NOT_INITIALIZED
    with pytest.raises(DeviceError, match='start workers with "spawn"'):
        driver.device_count()


def test_a_driver_that_is_too_old_is_named_with_the_mend(gpu, monkeypatch):
    work = started(new_plan())[1]._work
    monkeypatch.setattr(releases, "nvrtc_version", lambda: "13.5")
    monkeypatch.setattr(DRIVER, "version", 12080)
    with pytest.raises(DeviceError, match=r"supports CUDA 12.8, and with NVRTC 13.5 .* 580 .* cuda12 extra"):
        discovery.find_gpu.__wrapped__(0)
    monkeypatch.setattr(DRIVER, "version", 13000)
    discovery.find_gpu.__wrapped__(0)
    DRIVER.failures |= dict.fromkeys(["cuModuleLoadData", "cuModuleLoadDataEx"], stand_in.INVALID_IMAGE)
    with pytest.raises(DeviceError, match=r'could not load hopper_\w+.* "nvidia-cuda-nvrtc==13.0.\*"'):
        Launcher(gpu).load(work)


def test_a_kernel_may_take_all_the_shared_memory_that_it_has_not_declared(gpu, monkeypatch):
    work = started(new_plan())[1]._work
    monkeypatch.setattr(DRIVER, "static_shared_bytes", 1024)
    Launcher(gpu).load(work)
    assert [*DRIVER.objects.values()][-1]["shared"] == 226 << 10


def test_the_driver_is_asked_whether_large_clusters_fit(gpu, monkeypatch):
    work = started(new_plan())[1]._work[0]
    clustered = [work._replace(launch=replace(work.launch, cluster=8))]
    Launcher(gpu).load(clustered)
    monkeypatch.setattr(DRIVER, "active_clusters", 0)
    with pytest.raises(DeviceError, match="cannot hold a cluster of 8 blocks"):
        Launcher(gpu).load(clustered)


class Interpreted:
    """In place of a Recording: its work is queued as the nodes' references, on the stand-in's memory."""

    def __init__(self, launcher, work, addresses, movable=()):
        self._work, self._addresses, self._movable = work, dict(addresses), movable

    def replay(self, stream, moving):
        addresses = self._addresses | dict(zip(self._movable, moving, strict=True))
        DRIVER._queue(stream, lambda: self._run(addresses))

    def _run(self, addresses):
        for step in self._work:
            memory = Memory()
            for buffer in step.buffers:
                spec = buffer.spec
                data = DRIVER.bytes_at(addresses[buffer], spec.span_bytes)
                memory[buffer] = np.ndarray(spec.shape, spec.dtype.numpy, data, strides=spec.byte_strides)
            for span, node in itertools.product(step.spans(), step.nodes):
                node.run_reference(memory, span)


def volume_and_its_plan(**keywords):
    """No step runs in the setup, which only kernels could do."""
    graph, x = gcv.Graph(), normal((1, 2, 70, 90), "float32", channels_last=True)
    y = graph.max_pool(graph.input("x", x.shape, channels_last=True), 3, stride=1, padding=1)
    graph.output("y", graph.avg_pool(graph.sub(y, graph.mean(y, [2, 3], True)), 2))
    return x, gcv.plan(graph, **keywords), reference.evaluate(snapshot(graph), {"x": x})["y"]


@pytest.fixture
def interpreted_volume(monkeypatch):
    x, plan, expected = volume_and_its_plan(workspace_limit="10KiB")
    started(plan)
    for module, work in ((legs, "launches_of"), (resources, "work_of")):
        monkeypatch.setattr(module, "Recording", Interpreted)
        monkeypatch.setattr(module, work, lambda steps: steps if isinstance(steps, list) else [steps])
    own = resources.resources_of(0)
    monkeypatch.setattr(own, "copier", own._record_copy)
    monkeypatch.setattr(own.launcher, "load", lambda work: None)
    return x, plan, expected


@pytest.mark.parametrize("order", ["as planned", "another"])
def test_tiles_come_from_the_host_and_go_back(order, interpreted_volume, monkeypatch):
    x, plan, expected = interpreted_volume
    sizes, allocate = [], DRIVER.cuMemAlloc
    monkeypatch.setattr(DRIVER, "cuMemAlloc", lambda _, out, size: sizes.append(size) or allocate(out, size))
    monkeypatch.setattr(DRIVER, "cuMemAlloc", types.MethodType(DRIVER.cuMemAlloc, DRIVER))
    x, y = (x, None) if order == "as planned" else (np.ascontiguousarray(x), np.empty(expected.shape, "f"))
    for _ in range(2):
        assert_same_everywhere(plan.run({"x": x}, out=y if y is None else {"y": y})["y"], expected)
    assert 0 < max(sizes) <= 10 << 10 < x.nbytes / 4
    assert not DRIVER.pinned


def test_tiles_are_read_after_the_work_that_their_stream_has_queued(interpreted_volume, stream):
    x, plan, expected = interpreted_volume
    late = np.zeros_like(x)
    DRIVER._queue(stream.handle, lambda: np.copyto(late, x))
    assert_same_everywhere(plan.run({"x": late}, stream=stream.handle)["y"], expected)


@pytest.mark.parametrize("waits", [3, 20])
def test_a_run_in_tiles_survives_ctrl_c(waits, interpreted_volume, monkeypatch):
    x, plan, expected = interpreted_volume
    wait, count = transfers.Event.wait, itertools.count()

    def interrupted(event):
        wait(event)
        if next(count) == waits:
            raise KeyboardInterrupt

    monkeypatch.setattr(transfers.Event, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        plan.run({"x": x})
    assert not any(DRIVER._queues.values())
    assert_same_everywhere(plan.run({"x": x})["y"], expected)


def test_arrays_that_crowd_the_gpu_are_planned_to_stay_on_the_host(monkeypatch):
    monkeypatch.setattr(free_memory, "LEAST_WORTH_ASKING", 0)
    monkeypatch.setattr(free_memory, "free_and_total", lambda device: (40_000, 40_000))
    with pytest.warns(UserWarning, match="too little room for the inputs and outputs"):
        x, plan, _ = volume_and_its_plan()
    DRIVER.calls.clear()
    plan.run({"x": x})
    assert "cuMemAllocAsync" not in DRIVER.calls, "which would stage a whole array"
    assert DRIVER.calls.count("cuGraphLaunch") > 3 * DRIVER.calls.count("cuGraphInstantiateWithFlags")
