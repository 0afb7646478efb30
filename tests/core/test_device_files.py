import re
import shutil

import pytest

from graphconv.core import devices
from graphconv.core.device_files import CPU_FILE, FOLDER, USUAL_GPU_FILE
from graphconv.core.devices import PRESETS, costs_of_model, describe_cpu, read_presets
from graphconv.core.errors import InvalidValueError


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "device_data")


def copy_with(folder, source, target, *changes):
    text = (folder / f"{source}.toml").read_text("utf-8")
    for old, new in changes:
        text, count = re.subn(old, new, text, count=1)
        assert count
    (folder / f"{target}.toml").write_text(text, "utf-8")


def test_ceilings_follow_from_the_files():
    h100 = PRESETS["h100"]
    assert (h100.bandwidth, h100.fp16_flops) == pytest.approx((3.017e12, 792e12), rel=1e-3)
    assert (h100.cache_bytes, h100.shared_memory_bytes) == (50 << 20, 227 << 10)
    assert (describe_cpu(2).bandwidth, describe_cpu(64).bandwidth) == (24e9, 100e9)


def test_a_new_file_is_a_new_preset(folder):
    copy_with(folder, "l4", "L40-S", ("NVIDIA L4", "NVIDIA L40S"), ("processors = 58", "processors = 142"))
    presets = read_presets(folder)
    assert presets.keys() - PRESETS.keys() == {"l40s"}
    assert presets["l40s"].processors == 142
    assert presets["l40s"].is_preset
    assert presets["l40s"].gpu_costs == PRESETS["h100"].gpu_costs


@pytest.mark.parametrize(
    ("name", "launch_seconds"),
    [("NVIDIA L4", 1), ("NVIDIA L4-24GB", 1), ("NVIDIA L4 Max Q", 2), ("NVIDIA L40S", None), ("Other", None)],
)
def test_a_gpu_takes_the_constants_of_its_model(folder, monkeypatch, name, launch_seconds):
    for seconds, model in enumerate(("L4", "L4 Max"), 1):
        changes = ("NVIDIA H100", f"NVIDIA {model}"), (r"launch_seconds = \S+", f"launch_seconds = {seconds}")
        copy_with(folder, "h100", model.lower(), *changes)
    monkeypatch.setattr(devices, "PRESETS", read_presets(folder))
    usual = PRESETS["h100"].gpu_costs.streaming.launch_seconds
    assert costs_of_model(name).streaming.launch_seconds == (launch_seconds or usual)


@pytest.mark.parametrize(
    ("source", "old", "new", "message"),
    [
        ("l4", "processors = 58\n", "", "new.toml: device lacks processors"),
        ("l4", "processors = 58", "processors = 58\ncores = 1", "new.toml: device has no use for cores"),
        ("l4", "processors = 58", "processors = 5.8", "device.processors must be a whole number"),
        ("l4", "megahertz = 2040", "megahertz = 0", "device.megahertz must be above zero"),
        ("l4", r"\[8, 9\]", "8.9", "device.compute_capability must be two whole numbers"),
        ("l4", '"h100"', '"h1000"', "h1000.toml cannot be read"),
        ("l4", '"h100"', '"new"', "new.toml: costs lacks streaming"),
        ("l4", r"\[device\]", "[device", "new.toml cannot be read"),
        ("h100", r"copy = \S+", "copy = nan", "costs.implicit_gemm.copy must be a number"),
        ("h100", r"copy = \S+", 'copy = "1"', "costs.implicit_gemm.copy must be a number"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(folder, source, old, new, message):
    copy_with(folder, source, "new", (old, new))
    with pytest.raises(InvalidValueError, match=message):
        read_presets(folder)


@pytest.mark.parametrize("path", [CPU_FILE, USUAL_GPU_FILE], ids=lambda path: path.name)
def test_every_constant_has_a_comment(path):
    lines = path.read_text("utf-8").partition("\n[costs.")[2].splitlines()
    constants = [line for line in lines if re.match(r"\w+ = ", line)]
    assert constants
    assert [line for line in constants if "  # " not in line] == []
