"""convert and the back end against eager PyTorch, on random models, through their public names alone."""

import pytest
import torch

import graphconv.torch as gct
from graphconv.torch.backend import compile_graph
from tests.marks import quick
from tests.torch.cases import strict_and_fresh  # noqa: F401
from tests.torch.random_models import RandomModel

if "graphconv" not in torch.compiler.list_backends():  # a checkout that is not installed has no entry point
    torch._dynamo.register_backend(compile_graph, "graphconv")


def strides_that_matter(tensor):
    """Along an axis of length 1, PyTorch's own trace and its eager kernels disagree."""
    return [stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if length > 1]


def forms(tensors):
    """Each one's type and place in memory, and the first of them whose memory it shares."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [
        (each.dtype, each.shape, strides_that_matter(each), each.storage_offset(), storages.index(storage))
        for each, storage in zip(tensors, storages, strict=True)
    ]


def assert_as_eager(model, module, call=None):
    print(model.source, module, sep="\n")
    (results, gradients), (expected, wanted) = model.outcome(module, call), model.outcome(model.module())
    assert forms(results) == forms(expected)
    assert [form[:3] for form in forms(gradients)] == [form[:3] for form in forms(wanted)]
    for result, reference in zip(results + gradients, expected + wanted, strict=True):
        # The inputs are of size 1, and so are the terms of a result that has cancelled.
        error = (result.double() - reference.double()).norm()
        assert error <= model.tolerance * max(reference.double().norm(), reference.numel() ** 0.5)


@pytest.mark.parametrize("seed", quick(10, range(24)))
def test_a_converted_model(seed, device):
    model = RandomModel(seed, device, trains=seed % 3 != 0)
    module = gct.convert(model.module(), cache_weights=seed % 2 == 0)
    assert_as_eager(model, module)
    assert gct.plans()


@pytest.mark.parametrize("seed", quick(5, range(100, 112)))
def test_a_compiled_model(seed, device):
    torch.compiler.reset()
    model = RandomModel(seed, device, trains=seed % 6 == 4)
    module = gct.convert(model.module()) if seed % 4 == 3 else model.module()
    options = {"cache_weights": seed % 2 == 0}
    compiled = torch.compile(module, backend="graphconv", dynamic=seed % 6 == 5, options=options)
    assert_as_eager(model, module, compiled)
    assert gct.plans()
