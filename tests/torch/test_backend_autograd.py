"""To autograd, a compiled call's results behave as eager mode's do."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from graphconv.torch.compiling.training.replays import _Replay
from tests.torch.cases import assert_close, strict_and_fresh  # noqa: F401
from tests.torch.gradients import TOLERANCE, Composed, compiled, conv, fresh_dynamo  # noqa: F401


def two_heads(x, first, norm, second, head, spare):
    hidden = second(F.relu(norm(first(x)), inplace=True)).tanh()
    return spare(hidden), hidden.sum().detach(), head(hidden).flatten(1)


def by_chosen_tensors(loss, kept, model):
    return torch.autograd.grad(loss, [*kept, model.layers[0].weight])


def by_one_activation(loss, kept, model):
    return torch.autograd.grad(loss, kept[1])


def by_retaining(loss, kept, model):
    for each in kept:
        each.retain_grad()
    (loss + kept[1].square().sum()).backward()
    return [each.grad for each in kept]


def by_a_hook_that_changes_it(loss, kept, model):
    kept[1].register_hook(torch.relu)
    kept.clear()
    loss.backward()
    return []


def by_a_penalty(loss, kept, model):
    (gradient,) = torch.autograd.grad(loss, kept[0], create_graph=True)
    kept[1].retain_grad()  # so that the next pass needs a replay too, while it frees this one
    gradient.square().sum().backward()
    return [gradient]


def by_nothing(loss, kept, model):
    (loss + kept[0].square().sum()).backward()
    return []


WAYS = (
    by_chosen_tensors,
    by_one_activation,
    by_retaining,
    by_a_hook_that_changes_it,
    by_a_penalty,
    by_nothing,
)


def test_kept_activations_get_their_gradients_and_an_unread_head_none(device, monkeypatch):
    """One compilation serves all the ways of asking."""
    ours = Composed(two_heads, conv(bias=False), nn.BatchNorm2d(8), conv(), conv(), conv())
    models = {"eager": copy.deepcopy(ours).double(), "ours": ours.to(device)}
    x, kept, replays, run_again = torch.randn(2, 8, 6, 6), [], [], _Replay._run_again
    calls = {"eager": lambda: models["eager"](x.double()), "ours": lambda: fast(x.to(device))}
    fast = compiled(ours)
    monkeypatch.setattr(_Replay, "_run_again", lambda *given: replays.append(way) or run_again(*given))
    for model in models.values():
        for layer in model.layers[1:3]:
            layer.register_forward_hook(lambda module, given, result: kept.append(result))
    for way in WAYS:
        found = {}
        for name, model in models.items():
            model.zero_grad()
            kept.clear()
            asked = way(calls[name]()[2].square().sum(), kept, model)
            found[name] = [*asked, *(each.grad for each in model.parameters()), *model.buffers()]
        assert [each is None for each in found["ours"]] == [each is None for each in found["eager"]], way
        for mine, exact in zip(found["ours"], found["eager"], strict=True):
            if exact is not None:
                assert_close(mine.double(), exact.double(), TOLERANCE)
    assert set(replays) == set(WAYS) - {by_nothing}


def test_a_result_may_be_written_to_though_a_later_one_came_from_it(device):
    def forward(x, first, second):
        early = first(x)
        return early, second(early * 2)

    ours, x = Composed(forward, conv(), conv()), torch.randn(2, 8, 6, 6)
    eager = copy.deepcopy(ours).double()
    for results in (eager(x.double()), compiled(ours.to(device))(x.to(device))):
        results[0].relu_().sum().backward()
    for mine, exact in zip(ours.parameters(), eager.parameters(), strict=True):
        assert (mine.grad is None) == (exact.grad is None)
        if exact.grad is not None:
            assert_close(mine.grad, exact.grad, TOLERANCE)
