"""What the tests of training through the back end share."""

import copy

import torch

from graphconv.torch.backend import compile_graph


def compiled(model, dynamic=False, fullgraph=True, **options):
    return torch.compile(model, backend=compile_graph, fullgraph=fullgraph, dynamic=dynamic, options=options)


def first_tensor(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def state_after_backward(model, x, *others, call=None, dtype=None):
    """The result, the gradients and the buffers, by name."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, dtype, dtype is not None):
        y = first_tensor((model if call is None else call)(x, *others))
    target = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y.device)
    (y - target).square().sum().backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    buffers = {name: each for name, each in model.named_buffers() if each.any()}
    return {"result": y, "input": x.grad, **gradients, **buffers}


def assert_within_twice_eagers_error(model, *inputs, dtype=torch.bfloat16, **settings):
    wide = (each.double() if each.is_floating_point() else each for each in inputs)
    exact = state_after_backward(copy.deepcopy(model).double(), *wide)
    eager = state_after_backward(copy.deepcopy(model), *inputs, dtype=dtype)
    found = state_after_backward(model, *inputs, call=compiled(model, **settings), dtype=dtype)
    assert found.keys() == exact.keys()
    ours, theirs = (
        {name: float((each[name].detach().double() - exact[name].detach()).norm()) for name in exact}
        for each in (found, eager)
    )
    misses = {name: (ours[name], theirs[name]) for name in exact if not ours[name] <= 2 * theirs[name]}
    assert not misses, misses
