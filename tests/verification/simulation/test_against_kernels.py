"""The references tell the truth: each kernel leaves in memory what its node's reference does."""

import importlib.util
from dataclasses import replace

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.dtypes import DType
from graphconv.nodes.hopper.config import not_hopper
from graphconv.planning.schedule import Arena
from graphconv.runtime.discovery import find_gpu
from graphconv.runtime.executor import random_array
from graphconv.verification.measurement import measure_error
from graphconv.verification.simulation import simulated_memory
from tests.harness import to_torch
from tests.verification.simulation.test_graphs import EVERY_KERNEL, plan_of

# The order of a sum may change a rounding to fp16. A wrong place or scale changes far more.
INTERMEDIATE_TOLERANCE = 1e-3


def run_on_device(plan, inputs):
    """The float32 outputs, and the bytes of a workspace that started as NaN."""
    import torch

    workspace = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8, device="cuda")
    outputs = plan.run({name: to_torch(array, "cuda") for name, array in inputs.items()}, workspace=workspace)
    return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}, workspace.cpu().numpy()


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_KERNEL)
def test_every_buffer_holds_what_the_simulation_says(name):
    if name in ("wgmma", "fused", "rows", "thin", "packed taps") and (refusal := not_hopper(find_gpu(0))):
        pytest.skip(refusal)
    if name == "scikit-cuda" and not importlib.util.find_spec("skcuda"):
        pytest.skip("needs the skcuda extra")
    plan, tolerance = plan_of(name, "cuda"), EVERY_KERNEL[name][2]
    # With no reuse, every intermediate is still there after the run.
    apart = Arena.stacked(plan._schedule.workspace.records, len(plan._schedule.steps))
    schedule = replace(plan._schedule, workspace=apart)
    inputs = {port: random_array(buffer.spec) for port, buffer in schedule.inputs.items()}
    outputs, workspace = run_on_device(gcv.Plan(schedule, plan._options), inputs)
    simulated = simulated_memory(schedule, inputs)

    for buffer, record in apart.records.items():
        spec, expected = buffer.spec, simulated[buffer].astype(np.float64)
        found = np.ndarray(spec.shape, spec.dtype.numpy, workspace, record.offset, spec.byte_strides)
        if spec.dtype is DType.INT32:
            np.testing.assert_array_equal(found, expected, err_msg=buffer.name)
        elif spec.dtype is not DType.UINT8:  # bytes are addresses, or a kernel's own scratch
            written = ~np.isnan(expected)
            error = measure_error(found[written], expected[written])
            assert error.l2 <= max(INTERMEDIATE_TOLERANCE, tolerance), buffer.name
    for port, buffer in schedule.outputs.items():
        assert measure_error(outputs[port], simulated[buffer].astype(np.float64)).l2 <= tolerance, port
