"""What the planner knows of a device. A description needs no hardware, so presets plan anywhere."""

import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from graphconv.core.costs import CpuCosts, GpuCosts
from graphconv.core.device_files import CPU_FILE, FOLDER, USUAL_GPU_FILE, CpuSheet, GpuSheet, read_device_file
from graphconv.core.processors import has_amx, usable_threads

MINIMUM_COMPUTE_CAPABILITY = (8, 0)

_CPU_SHEET, _CPU_COSTS = read_device_file(CPU_FILE, CpuSheet, CpuCosts)
_, _USUAL_GPU_COSTS = read_device_file(USUAL_GPU_FILE, GpuSheet, GpuCosts)


@dataclass(frozen=True)
class Device:
    """Rates are sustained ceilings per second, for the whole device."""

    kind: Literal["cpu", "cuda"]
    name: str
    processors: int  # multiprocessors, or CPU threads
    bandwidth: float
    fp32_flops: float
    fp16_flops: float  # tensor cores, accumulating in fp32
    cache_bytes: int  # a GPU's L2, or one CPU thread's share of the last level
    compute_capability: tuple[int, int] = (0, 0)
    shared_memory_bytes: int = 0  # the most one block may ask for
    index: int | None = None  # the CUDA ordinal; None for the CPU and for presets
    # None for the usual ones of its kind. They are compared and not hashed, as planning hashes devices often.
    costs: GpuCosts | CpuCosts | None = field(default=None, repr=False, hash=False)

    @property
    def gpu_costs(self) -> GpuCosts:
        return self.costs if isinstance(self.costs, GpuCosts) else _USUAL_GPU_COSTS

    @property
    def cpu_costs(self) -> CpuCosts:
        return self.costs if isinstance(self.costs, CpuCosts) else _CPU_COSTS

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    @property
    def is_preset(self) -> bool:
        return self.is_gpu and self.index is None

    @property
    def has_large_clusters(self) -> bool:
        """Whether 8 blocks surely fit one. CUDA promises less of small GPUs and of MIG's slices."""
        is_whole = self.processors >= _FEWEST_PROCESSORS_FOR_CLUSTERS and "MIG" not in self.name
        return self.compute_capability >= (9, 0) and is_whole

    def roofline_seconds(self, flops: float, bytes_moved: float, *, tensor_cores: bool) -> float:
        """No implementation of that much work is faster, unless its data stays in cache."""
        return max(
            flops / (self.fp16_flops if tensor_cores else self.fp32_flops), bytes_moved / self.bandwidth
        )

    def __str__(self) -> str:
        if not self.is_gpu:
            return f"cpu ({self.name}, {self.processors} thread{'s' if self.processors > 1 else ''})"
        return f"{self.name} (preset)" if self.is_preset else f"cuda:{self.index} ({self.name})"


# Shares of the nominal rates that an H100 sustains: 3.0 of 3.35 TB/s, and 790 of 1070 TFLOP/s.
_SUSTAINED_BANDWIDTH = 0.9
_SUSTAINED_ARITHMETIC = 0.74
# For a driver that reports a clock as zero, as a Jetson Thor's does of its memory. They are near an A100's.
_TYPICAL_CLOCK_HZ = 1.4e9
_TYPICAL_BANDWIDTH_PER_PROCESSOR = 14e9
# Parts whose tensor cores are slower than those of their compute capability: 148 and 70 TFLOP/s in all.
_SLOWED_TENSOR_CORES = {"h20": 1024, "a10g": 512}
# Below this, a GPU's groups of multiprocessors may be too small for a cluster of the portable size, 8.
_FEWEST_PROCESSORS_FOR_CLUSTERS = 64


def describe_gpu(
    name: str,
    *,
    compute_capability: tuple[int, int],
    processors: int,
    clock_hz: float,
    nominal_bandwidth: float,
    cache_bytes: int,
    shared_memory_bytes: int,
    index: int | None = None,
    costs: GpuCosts | None = None,
) -> Device:
    """Derive the ceilings from what the driver, or a data sheet, says of a GPU."""
    clocks = processors * (clock_hz or _TYPICAL_CLOCK_HZ) * _SUSTAINED_ARITHMETIC
    nominal_bandwidth = nominal_bandwidth or processors * _TYPICAL_BANDWIDTH_PER_PROCESSOR
    return Device(
        kind="cuda",
        name=name,
        processors=processors,
        bandwidth=nominal_bandwidth * _SUSTAINED_BANDWIDTH,
        fp32_flops=clocks * _fp32_flops_per_clock(compute_capability),
        fp16_flops=clocks * _tensor_flops_per_clock(name, compute_capability),
        cache_bytes=cache_bytes,
        compute_capability=compute_capability,
        shared_memory_bytes=shared_memory_bytes,
        index=index,
        costs=costs or costs_of_model(name),
    )


def sheet_of(gpu: Device) -> GpuSheet:
    """The nominal figures that `describe_gpu` was given."""
    clocks = gpu.fp32_flops / _fp32_flops_per_clock(gpu.compute_capability) / _SUSTAINED_ARITHMETIC
    return GpuSheet(
        name=gpu.name,
        compute_capability=gpu.compute_capability,
        processors=gpu.processors,
        megahertz=round(clocks / gpu.processors / 1e6),
        gigabytes_per_second=round(gpu.bandwidth / _SUSTAINED_BANDWIDTH / 1e9),
        cache_mib=gpu.cache_bytes / 2**20,
        shared_memory_kib=gpu.shared_memory_bytes / 2**10,
    )


def costs_of_model(name: str) -> GpuCosts:
    """Those of the preset whose name leads this one by the most words: an L40 is no L4."""
    kin = [gpu for gpu in PRESETS.values() if _leads(gpu.name, name)]
    return max(kin, key=lambda gpu: len(gpu.name)).gpu_costs if kin else _USUAL_GPU_COSTS


def is_same_model(one: Device, other: Device) -> bool:
    """Whether choices made for one suit the other. A preset's name lacks the driver's last words."""
    if any(getattr(one, key) != getattr(other, key) for key in ("kind", "processors", "compute_capability")):
        return False
    return not one.is_gpu or _leads(one.name, other.name) or _leads(other.name, one.name)


def describe_cpu(threads: int | None = None) -> Device:
    """A typical core, times `threads`. Nothing is measured, so that planning is repeatable."""
    threads = threads or usable_threads()
    flops = _CPU_SHEET.thread_gigaflops * 1e9 * threads
    return Device(
        kind="cpu",
        name=platform.machine(),
        processors=threads,
        bandwidth=min(_CPU_SHEET.thread_gigabytes_per_second * threads, _CPU_SHEET.gigabytes_per_second)
        * 1e9,
        fp32_flops=flops,
        # Without a matrix unit, halves are widened to fp32.
        fp16_flops=_CPU_SHEET.thread_matrix_gigaflops * 1e9 * threads if has_amx() else flops,
        cache_bytes=int(_CPU_SHEET.thread_cache_mib * 2**20),
    )


def read_presets(folder: Path) -> dict[str, Device]:
    """A GPU for each file, from the oldest on. Its key is the file's name, in letters and digits alone."""
    gpus = {
        "".join(_words(path.stem)): _read_gpu(path)
        for path in sorted(folder.glob("*.toml"))
        if path.name != CPU_FILE.name
    }
    return dict(sorted(gpus.items(), key=lambda item: (item[1].compute_capability, item[1].bandwidth)))


def _read_gpu(path: Path) -> Device:
    return gpu_of_sheet(*read_device_file(path, GpuSheet, GpuCosts))


def gpu_of_sheet(sheet: GpuSheet, costs: GpuCosts | None = None) -> Device:
    return describe_gpu(
        sheet.name,
        compute_capability=sheet.compute_capability,
        processors=sheet.processors,
        clock_hz=sheet.megahertz * 1e6,
        nominal_bandwidth=sheet.gigabytes_per_second * 1e9,
        cache_bytes=int(sheet.cache_mib * 2**20),
        shared_memory_bytes=int(sheet.shared_memory_kib * 2**10),
        costs=costs,
    )


def _tensor_flops_per_clock(name: str, compute_capability: tuple[int, int]) -> int:
    if slowed := [_SLOWED_TENSOR_CORES[word] for word in _words(name) if word in _SLOWED_TENSOR_CORES]:
        return slowed[0]
    # GeForce parts accumulate in fp32 at half the rate of their professional kin.
    other = 512 if "GeForce" in name else 1024
    return {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}.get(compute_capability, other)


def _fp32_flops_per_clock(compute_capability: tuple[int, int]) -> int:
    return 128 if compute_capability <= (8, 0) else 256


def _leads(start: str, name: str) -> bool:
    return _words(name)[: len(_words(start))] == _words(start)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


PRESETS = read_presets(FOLDER)
