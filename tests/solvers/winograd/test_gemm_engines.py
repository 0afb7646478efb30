"""Each library engine computes staged Winograd's GEMM, with each of its settings."""

import contextlib
import importlib.util
import sys
from unittest import mock

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.engines import Engine
from graphconv.core.errors import DeviceError
from graphconv.nodes.launch.launches import GemmLaunch
from graphconv.planning.selection import choice, estimates
from graphconv.runtime.cuda.scikit_cuda import ScikitCuda
from graphconv.solvers.winograd import staged as staged_winograd
from graphconv.solvers.winograd.gemm_engines import GemmEngine
from tests.harness import assert_within, conv_graph, normal, problem_error, run_poisoned

X, W = (3, 40, 17, 19), (48, 20, 3, 3)
GEOMETRY = {"padding": 1, "groups": 2}


@contextlib.contextmanager
def only(engine):
    """Staged Winograd offers this engine and setting alone."""

    def forget():
        estimates.offers.cache_clear()
        choice._options.cache_clear()
        choice._cheapest.cache_clear()

    forget()
    try:
        with mock.patch.object(staged_winograd, "engines_for", return_value=[engine]):
            yield
    finally:
        forget()


def plan(device, algorithm="winograd_2x2_fp32", **options):
    return gcv.plan(
        conv_graph(normal(X), normal(W), **GEOMETRY), device=device, algorithm=algorithm, **options
    )


def gemms(plan):
    launches = (
        node.cuda_launch(span)
        for step in plan._schedule.steps
        for span in step.spans()
        for node in step.nodes
    )
    return [launch for launch in launches if isinstance(launch, GemmLaunch)]


def variants(device, name):
    (chosen,) = plan(device)._schedule.choices
    return [offer.variant for offer in chosen.request.offers if offer.name == name]


def test_a_variant_is_offered_for_each_engine_that_applies():
    def engines(device, name):
        return {variant.engine for variant in variants(device, name)}

    assert engines("cpu", "winograd_2x2_fp32") == {Engine.BLAS}
    assert engines("a100", "winograd_2x2_fp32") == {Engine.CUBLASLT, Engine.SKCUDA}
    assert engines("a100", "winograd_2x2_split") == {Engine.CUBLASLT}
    assert [gemm.engine for gemm in gemms(plan("a100"))] == [Engine.CUBLASLT]


def test_only_cublaslt_has_settings():
    cublaslt, skcuda = variants("a100", "winograd_2x2_fp32")
    assert [v.settings["heuristic"] for v in (cublaslt, *cublaslt.alternatives())] == [0, 1, 2, 3, 4]
    assert {(v.name, v.engine) for v in cublaslt.alternatives()} == {(cublaslt.name, Engine.CUBLASLT)}
    assert (skcuda.settings, list(skcuda.alternatives())) == ({}, [])
    with only(GemmEngine(Engine.CUBLASLT, 3)):
        assert [gemm.heuristic for gemm in gemms(plan("a100"))] == [3]


def test_the_pointer_table_lies_in_the_workspace_and_is_filled_on_each_run():
    schedule = plan("a100", gemm="skcuda")._schedule
    (step,) = (step for step in schedule.steps if len(step.nodes) > 1)
    assert [node.kind for node in step.nodes] == ["pointer_table", "gemm"]
    assert step.nodes[1].pointer_table in schedule.workspace.records


def test_a_missing_scikit_cuda_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "skcuda.cublas", None)
    with pytest.raises(DeviceError, match="needs scikit-cuda: install graphconv's skcuda extra"):
        ScikitCuda(stream=0)


@pytest.fixture(params=[Engine.CUBLASLT, Engine.SKCUDA], ids=str)
def engine(request):
    if request.param is Engine.SKCUDA and not importlib.util.find_spec("skcuda"):
        pytest.skip("needs the skcuda extra")
    return request.param


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("direction", "limit"), [("forward", None), ("forward", "200KiB"), ("backward_weights", None)]
)
def test_an_engine_is_as_exact_as_fp32(engine, direction, limit):
    error, chosen = problem_error(
        direction, X, W, "float32", "cuda", channels_last=True, geometry=GEOMETRY,
        algorithm="winograd_2x2_fp32", workspace_limit=limit, gemm=engine,
    )  # fmt: skip
    assert chosen.estimate.variant.engine is engine
    assert (chosen.estimate.in_flight < chosen.estimate.variant.units) == (limit is not None)
    assert_within(error, 2e-6)  # TF32 would be a hundred times further off


@pytest.mark.gpu
def test_an_engine_follows_a_workspace_that_moves(engine):
    moved, inputs = plan("cuda", gemm=engine), {"x": normal(X)}
    np.testing.assert_array_equal(moved.run(inputs)["y"], run_poisoned(moved, inputs, "cuda")["y"])


@pytest.mark.gpu
def test_an_engine_takes_more_matrices_than_a_grid_axis_counts(engine):
    error, _ = problem_error(
        "forward", (1, 4200, 4, 4), (4200, 1, 3, 3), "float32", "cuda", channels_last=True,
        geometry={"padding": 1, "groups": 4200}, algorithm="winograd_2x2_fp32", gemm=engine,
    )  # fmt: skip
    assert_within(error, 2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("direction", "domain"), [("forward", "fp16_m16"), ("backward_weights", "fp16_m32")])
@pytest.mark.parametrize("heuristic", [0, 1])
def test_cublaslt_runs_its_ranked_algorithms(direction, domain, heuristic):
    with only(GemmEngine(Engine.CUBLASLT, heuristic)):
        error, _ = problem_error(
            direction, (2, 128, 16, 16), (128, 128, 3, 3), "float16", "cuda", channels_last=True,
            geometry={"padding": 1}, algorithm=f"winograd_2x2_{domain}",
        )  # fmt: skip
    assert_within(error, 1e-3)


@pytest.mark.gpu
def test_a_heuristic_that_does_not_exist_is_refused():
    with only(GemmEngine(Engine.CUBLASLT, 999)), pytest.raises(DeviceError, match="has no heuristic 999"):
        plan("cuda").run({"x": normal(X)})
