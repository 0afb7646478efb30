"""Some variants are offered only at some sizes. An excerpt may lack them, and must still be measured."""

from types import SimpleNamespace

import pytest

import graphconv as gcv
from graphconv.planning.probing.excerpts import excerpt_of
from graphconv.tuning.data.measuring import _namesake


@pytest.mark.parametrize(
    ("algorithm", "taps", "twin"),
    [
        ("winograd_rows_fp16_4_turned", 11, "winograd_rows_fp16_4"),
        ("implicit_gemm_fp16_halo_streamk", 7, "implicit_gemm_fp16_halo"),
        ("implicit_gemm_tf32_planar_streamk_turned", 1, "implicit_gemm_tf32_wgmma"),
    ],
)
def test_such_a_variant_is_measured_as_its_plain_twin(algorithm, taps, twin):
    graph = gcv.Graph()
    x, w = (
        graph.input("x", (3, 512, 4096), "float32"),
        graph.constant("w", shape=(512, 512, taps), dtype="float32"),
    )
    graph.output("y", graph.conv(x, w, padding=taps // 2))
    schedule = gcv.plan(graph, device="h100", algorithm=algorithm, tolerance=4e-3)._schedule
    (choice,) = schedule.choices
    sample = SimpleNamespace(problem=excerpt_of(choice.operation.problem, (1,)).problem)
    assert _namesake(choice.estimate.variant, sample, schedule.device).name == twin
