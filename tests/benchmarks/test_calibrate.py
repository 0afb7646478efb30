import itertools
import math
import multiprocessing
import random
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.calibrate import fitting, measuring, records, report
from benchmarks.calibrate.__main__ import main
from benchmarks.calibrate.constants import constants_of, with_constants, write_device_file
from benchmarks.calibrate.problems import Problem, candidates, draw_problems
from benchmarks.calibrate.samples import Sample, contests_of
from graphconv.core.costs import CpuCosts
from graphconv.core.device_files import CPU_FILE, FOLDER, CpuSheet, read_device_file
from graphconv.core.devices import PRESETS, describe_cpu, read_presets
from graphconv.planning.selection.tuned import VariantId
from graphconv.runtime.discovery import make_benchmarker, resolve_device
from tests.marks import slow

GPU = replace(PRESETS["h100"], name="NVIDIA H100 80GB HBM3", index=0)
CPU = describe_cpu(4)
TIMER_SECONDS = 3e-6


def scaled(device, factors):
    constants = constants_of(device)
    return with_constants(device, {name: constants[name] * factor for name, factor in factors.items()})


def write_synthetic(path, device, truth, problems, noise=0.0):
    """Times as `truth` predicts them. Noise comes with a few gross outliers."""
    rng = random.Random(0)

    def disturbed(seconds):
        return seconds * math.exp(rng.gauss(0, noise)) * (5 if rng.random() < noise else 1)

    records.start_file(path, device)
    for problem, schedules in itertools.islice(measuring.plan_problems(1, device), problems):
        trials = []
        for variant, schedule in schedules.items():
            times = list(map(disturbed, Sample(schedule.steps, 0, []).predicted_node_seconds(truth)))
            timed = [seconds + TIMER_SECONDS * device.is_gpu for seconds in times]
            trials.append(records.Trial(variant, records.outline_of(schedule), sum(times), timed))
        records.append(path, problem, trials)


def comments(path):
    return re.findall("#.*", path.read_text("utf-8"))


@pytest.mark.parametrize(
    ("device", "factors"),
    [
        slow(GPU, {"streaming.launch_seconds": 2, "streaming.efficiency": 0.6, "implicit_gemm.copy": 3}),
        slow(CPU, {"threads.wake_seconds": 3, "values.gather_seconds": 0.4, "values.transform_seconds": 6}),
    ],
    ids=["gpu", "cpu"],
)
def test_a_fit_recovers_changed_constants(tmp_path, device, factors):
    truth = scaled(device, factors)
    write_synthetic(tmp_path / "times", device, truth, problems=24, noise=0.02)
    fitted_on, held_out = fitting.split(contests_of(records.read(tmp_path / "times")))
    assert (len(fitted_on), len(held_out)) == (18, 6)
    fitted = fitting.fit(fitted_on, device)

    for name in factors:
        assert constants_of(fitted)[name] == pytest.approx(constants_of(truth)[name], rel=0.15)
    samples = [sample for contest in held_out for sample in contest]
    before, after = (np.median(abs(fitting.log_errors(samples, option))) for option in (device, fitted))
    assert after < 0.05 < 0.2 < before
    if device.is_gpu:  # no bare convolution has a prologue
        assert fitted.gpu_costs.winograd.prologue_passes == pytest.approx(
            GPU.gpu_costs.winograd.prologue_passes
        )


def test_kept_constants_stay_as_they_are(tmp_path):
    write_synthetic(
        tmp_path / "times", GPU, scaled(GPU, {"streaming.launch_seconds": 2}), problems=2, noise=0
    )
    contests, before = contests_of(records.read(tmp_path / "times")), GPU.gpu_costs
    after = fitting.fit(contests, GPU, ["hopper", "streaming.efficiency"]).gpu_costs
    assert (after.hopper, after.streaming.efficiency) == (before.hopper, before.streaming.efficiency)
    assert after.streaming.launch_seconds > 1.2 * before.streaming.launch_seconds
    with pytest.raises(ValueError, match="no constant or section 'hoper'"):
        fitting.fit(contests, GPU, ["hoper"])


def test_regret_is_zero_only_for_constants_that_choose_the_fastest(tmp_path):
    truth = scaled(GPU, {"hopper_resident.start_cycles": 100})
    write_synthetic(tmp_path / "times", GPU, truth, problems=6)
    contests = contests_of(records.read(tmp_path / "times"))
    assert report.regrets(contests, truth) == pytest.approx(0)
    # The cost model's choice is the first candidate.
    expected = [contest[0].seconds / min(sample.seconds for sample in contest) - 1 for contest in contests]
    assert max(expected) > 0.1
    assert report.regrets(contests, GPU) == pytest.approx(expected)


def test_measurements_outlive_the_constants_that_planned_them(tmp_path):
    earlier = scaled(CPU, {"threads.wake_seconds": 20})
    write_synthetic(tmp_path / "times", earlier, earlier, problems=6)
    measurements = records.read(tmp_path / "times")
    trials = sum(len(record.trials) for record in measurements.records)
    assert measurements.device == CPU
    assert sum(map(len, contests_of(measurements))) == trials
    assert sum(map(len, contests_of(replace(measurements, planned_with={})))) < trials


def test_the_fit_command_adds_a_device(tmp_path, capsys):
    folder = shutil.copytree(FOLDER, tmp_path / "device_data")
    gpu = replace(PRESETS["a100"], name='NVIDIA "A800" #2', index=0)
    truth = scaled(gpu, {"streaming.launch_seconds": 3})
    write_synthetic(tmp_path / "times", gpu, truth, problems=4)
    with (tmp_path / "times").open("a") as file:
        file.write('{"problem": {"direc')  # cut short at the deadline
    main(["fit", str(tmp_path / "times"), "--out", str(folder / "a800.toml")])

    assert "Regret on 1 held-out problems" in capsys.readouterr().out
    added = read_presets(folder)["a800"]
    assert replace(added, costs=gpu.costs, index=0) == gpu
    assert added.gpu_costs.streaming.launch_seconds == pytest.approx(
        truth.gpu_costs.streaming.launch_seconds, rel=0.1
    )
    assert set(comments(folder / "a800.toml")) >= set(comments(FOLDER / "h100.toml"))


def test_a_file_that_exists_keeps_its_description_and_comments(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "device_data")
    write_device_file(folder / "t4.toml", with_constants(GPU, {"direct.load_seconds": 5e-7}), "a test")
    t4 = read_presets(folder)["t4"]
    assert t4 == with_constants(PRESETS["t4"], {"direct.load_seconds": 5e-7})
    assert set(comments(folder / "t4.toml")) == {
        *comments(FOLDER / "t4.toml"),
        *comments(FOLDER / "h100.toml"),
    }

    write_device_file(folder / "cpu.toml", with_constants(CPU, {"values.line_seconds": 1e-8}), "a test")
    assert read_device_file(folder / "cpu.toml", CpuSheet, CpuCosts)[1].values.line_seconds == 1e-8
    assert comments(folder / "cpu.toml") == comments(CPU_FILE)


@pytest.mark.parametrize("text", ["notes\n", CPU_FILE.read_text("utf-8")], ids=["notes", "the CPU's"])
def test_other_files_are_refused_and_left_alone(tmp_path, text):
    path = tmp_path / "file"
    path.write_text(text, "utf-8")
    with pytest.raises(FileExistsError, match="not a cuda device's file"):
        write_device_file(path, GPU, "a test")
    with pytest.raises(SystemExit, match="File exists"):
        main(["measure", str(path), "--device", "cpu"])
    with pytest.raises(SystemExit, match="is not a file that `calibrate measure` wrote"):
        main(["fit", str(path)])
    assert path.read_text("utf-8") == text


@pytest.mark.parametrize("device", [GPU, CPU], ids=["gpu", "cpu"])
def test_problems_are_seeded_and_varied(device):
    problems = list(itertools.islice(draw_problems(0, device), 100))
    assert problems == list(itertools.islice(draw_problems(0, device), 100))
    for field, kinds in ("direction", 3), ("dtype", 4), ("channels_last", 2), ("rank", 3):
        assert len({getattr(problem, field) for problem in problems}) == kinds
    assert sum(problem.groups == problem.channels > 1 for problem in problems) >= 10


def test_every_node_of_every_candidate_is_timed(device, tmp_path):
    target = resolve_device(device, None, "test")
    problem = Problem("forward", "float32", True, 2, 32, 32, groups=1, rank=2, size=16, taps=3, stride=1)
    layer = problem.layer(target)
    options = candidates(layer, random.Random(0))[:3]
    schedules = {VariantId.of(option.variant): layer.schedule(option) for option in options}
    records.start_file(tmp_path / "times", target)
    records.append(
        tmp_path / "times", problem, measuring.time_candidates(make_benchmarker(target), schedules)
    )

    (contest,) = contests_of(records.read(tmp_path / "times"))
    assert [len(sample.node_seconds) for sample in contest] == [
        len(plan.nodes) for plan in schedules.values()
    ]
    assert all(min(sample.seconds, *sample.node_seconds) > 0 for sample in contest)


def test_the_deadline_ends_the_work_wherever_it_is(tmp_path):
    others = multiprocessing.active_children()
    with pytest.raises(SystemExit, match="the time ran out"):
        main(["measure", str(tmp_path / "times"), "--device", "cpu", "--threads", "3", "--seconds", "0.01"])
    assert set(multiprocessing.active_children()) <= set(others)
    assert records.read(tmp_path / "times").device == describe_cpu(3)
