"""An executor for a GPU's schedule that needs no GPU, to test probes and moves for its variants."""

from dataclasses import replace

import numpy as np

from graphconv.api.plans import Plan
from graphconv.runtime.executor import Executor, Readout
from graphconv.tuning import checking
from graphconv.tuning.data import measuring
from graphconv.tuning.data.samples import choices_at_risk
from graphconv.tuning.data.watching import Watch
from graphconv.verification.simulation import simulate


def with_probe_steps(schedule, probes):
    """The probes' constants become inputs, and their other buffers outputs."""
    made = {buffer.name: buffer for buffer in probes.arena.records if buffer not in probes.constants}
    inputs = schedule.inputs | {buffer.name: buffer for buffer in probes.constants}
    return replace(schedule, steps=probes.steps, inputs=inputs, outputs=schedule.outputs | made)


class SimulatedExecutor(Executor, Readout):
    def __init__(self, schedule, probes=None):
        self.schedule, self.probes = schedule, probes

    def run(self, arguments, stream):
        inputs = {name: each.array for name, each in zip(self.schedule.inputs, arguments.inputs, strict=True)}
        if self.probes is None:
            return simulate(self.schedule, inputs)
        inputs |= {buffer.name: data for buffer, data in self.probes.constants.items()}
        outputs = simulate(with_probe_steps(self.schedule, self.probes), inputs)
        self.block = np.zeros(self.probes.arena.size, np.uint8)
        for buffer, record in self.probes.arena.records.items():
            spec = buffer.spec
            place = np.ndarray(spec.shape, spec.dtype.numpy, self.block, record.offset, spec.byte_strides)
            place[...] = (inputs | outputs)[buffer.name]
        return {name: outputs[name] for name in self.schedule.outputs}

    def with_probes(self, probes):
        probed = SimulatedExecutor(self.schedule, probes)
        return probed, probed

    def read(self, *, waits):
        return self.block[: self.probes.result_bytes]

    def time(self, arguments, repeats):
        raise NotImplementedError


def simulate_gpus(monkeypatch):
    monkeypatch.setattr(Plan, "_start", lambda plan: SimulatedExecutor(plan._schedule))
    for module in (checking, measuring):
        monkeypatch.setattr(module, "make_executor", lambda schedule, *_, **__: SimulatedExecutor(schedule))


def watched_steps(schedule):
    """A run's steps with the watch's among them."""
    choices = choices_at_risk(schedule)
    return (
        Watch(schedule, SimulatedExecutor(schedule), choices).executor.probes.steps
        if choices
        else schedule.steps
    )
