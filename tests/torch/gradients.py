"""What the tests of training through the back end share."""

import collections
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
    model.zero_grad()
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, dtype, dtype is not None):
        y = first_tensor((model if call is None else call)(x, *others))
    target = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y.device)
    (y - target).square().sum().backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    buffers = {name: each for name, each in model.named_buffers() if each.any()}
    return {"result": y, "input": x.grad, **gradients, **buffers}


def assert_within_twice_eagers_error(model, x, *others, dtype=torch.bfloat16, draws=3, **settings):
    """Each parameter's, against float64. That of one with few elements strays, so there are several draws."""
    twin, wide, fast = copy.deepcopy(model), copy.deepcopy(model).double(), compiled(model, **settings)
    ours, theirs = collections.Counter(), collections.Counter()
    for draw in range(draws):
        x = torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(draw))
        exact = state_after_backward(wide, x.double(), *(each.double() for each in others))
        eager = state_after_backward(twin, x, *others, dtype=dtype)
        found = state_after_backward(model, x, *others, call=fast, dtype=dtype)
        # A compiled graph gives zeros to the parameters of a result that the loss does not read.
        assert not any(found[name].any() for name in found.keys() - exact.keys())
        for squares, state in ((ours, found), (theirs, eager)):
            squares.update({name: (state[name] - exact[name]).square().sum().item() for name in exact})
    misses = {
        name: (ours[name] ** 0.5, theirs[name] ** 0.5) for name in ours if not ours[name] <= 4 * theirs[name]
    }
    assert not misses, misses
