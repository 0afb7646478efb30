"""What the tests of graphconv.torch share."""

import pytest
import torch

import graphconv.torch as gct

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}


@pytest.fixture(autouse=True)
def strict_and_fresh():
    """Seeded, with TF32 off and no plan left over. On such small tensors more threads would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gct.clear_caches()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.set_num_threads(threads)


def relative_error(result, expected):
    assert result.shape == expected.shape
    result, expected = result.detach().cpu().double(), expected.detach().cpu().double()
    return ((result - expected).norm() / expected.norm()).item()


def assert_close(result, expected, tolerance=1e-5):
    assert relative_error(result, expected) <= tolerance


def chosen_variants():
    return [row.variant for plan in gct.plans() for row in plan.explain() if row.chosen]


def kinds_of(plan):
    """The kinds of node that each run of the plan launches."""
    return [node["kind"] for _, node in plan.dag.nodes(data=True) if node["step"] is not None]
