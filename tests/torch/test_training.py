"""Converted and compiled models train as PyTorch's do: on real data, and across two processes."""

import copy
import datetime
import functools
import itertools
import os
import statistics

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import graphconv.torch as gct
from graphconv.torch.compiling import leftovers
from tests.marks import slow
from tests.torch.cases import assert_close, chosen_variants, strict_and_fresh  # noqa: F401
from tests.torch.gradients import compiled

SEEDS = range(3)
BATCH, EPOCHS, TRAINING_IMAGES = 64, 4, 1280


@functools.cache
def digits():
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(data.images, dtype=torch.float32)[order, None] / 8 - 1, torch.tensor(data.target)[
        order
    ]


def classifier(seed, activation=nn.ReLU, pool=nn.MaxPool2d):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), activation(), nn.Conv2d(16, 16, 3, padding=1), activation(),
        pool(2), nn.Flatten(), nn.Linear(256, 10),
    )  # fmt: skip


def trained(model, device, dtype, epochs=EPOCHS):
    """The last epoch's mean loss."""
    images, labels = (tensor.to(device) for tensor in digits())
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    autocast = functools.partial(torch.autocast, device, dtype, enabled=dtype is not None)
    for _ in range(epochs):
        losses = []
        for batch in torch.randperm(TRAINING_IMAGES).to(device).split(BATCH):
            with autocast():
                loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
    return statistics.mean(losses)


def accuracy_after_training(model, device, dtype):
    images, labels = (tensor.to(device) for tensor in digits())
    trained(model, device, dtype)
    with torch.no_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
        guesses = model(images[TRAINING_IMAGES:]).argmax(dim=1)
    return (guesses == labels[TRAINING_IMAGES:]).float().mean().item()


@functools.cache
def pytorch_accuracies(device):
    return [accuracy_after_training(classifier(seed), device, None) for seed in SEEDS]


@pytest.mark.parametrize("dtype", [slow(None), torch.bfloat16, slow(torch.float16)], ids=str)
@pytest.mark.slow
def test_training_with_winograd_converges_as_pytorchs_does(dtype, device):
    theirs = pytorch_accuracies(device)
    ours = [
        accuracy_after_training(gct.convert(classifier(seed), algorithm="winograd"), device, dtype)
        for seed in SEEDS
    ]
    operations = {row.operation for plan in gct.plans() for row in plan.explain()}
    assert operations == {"0", "2", "conv_transpose1", "conv_backward_weights1"}
    assert all(variant.startswith("winograd") for variant in chosen_variants())
    assert min(ours) > 0.95
    assert abs(statistics.mean(ours) - statistics.mean(theirs)) <= max(theirs) - min(theirs)


def normalized_classifier(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1),
        nn.GroupNorm(4, 16), nn.SiLU(), nn.Flatten(), nn.Linear(256, 10),
    )  # fmt: skip


def test_the_back_ends_final_loss_lies_within_the_spread_of_pytorchs(device):
    torch.compiler.reset()
    theirs, ours = (
        [trained(wrap(normalized_classifier(seed)), device, torch.bfloat16, 2) for seed in SEEDS]
        for wrap in (lambda model: model, compiled)
    )
    assert len(gct.plans()) == 2
    assert max(theirs) < 0.2
    assert min(theirs) <= statistics.mean(ours) <= max(theirs)


@pytest.mark.parametrize("fault", [1e3, float("inf"), float("nan")])
def test_grad_scaler_sees_overflow_and_skips_the_step(fault, device):
    """With 1e3 every dy is finite in float16, and only the weight gradient's sum is not."""
    layer = gct.convert(nn.Conv2d(16, 16, 3, padding=1, bias=False).to(device), algorithm="winograd")
    optimizer, scaler = torch.optim.SGD(layer.parameters(), lr=1e-6), torch.amp.GradScaler(device, 32.0)
    x = torch.rand(BATCH, 16, 8, 8, device=device)

    def changes_the_weight(dy):
        before = layer.weight.detach().clone()
        with torch.autocast(device, torch.float16):
            y = layer(x)
        optimizer.zero_grad()
        scaler.scale((y.float() * dy).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return not torch.equal(layer.weight, before)

    dy = torch.full_like(x, 0.1)
    assert changes_the_weight(dy)
    dy[3, 5, 4, :] = fault
    assert not changes_the_weight(dy)
    assert scaler.get_scale() == 16


def take_steps(model, share):
    images, labels = digits()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in torch.arange(5 * BATCH).split(BATCH):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch[share]]), labels[batch[share]]).backward()
        optimizer.step()


class Own(nn.Sequential):
    """Under DistributedDataParallel, Dynamo starts only in a `forward` that is not PyTorch's."""

    def forward(self, x):
        return super().forward(x)


def train_one_rank(rank, converted, plain, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), world_size=2, rank=rank)
    converted, plain = copy.deepcopy((converted, plain))  # as they arrived, the other process shares them
    take_steps(nn.parallel.DistributedDataParallel(converted), slice(rank, None, 2))
    results = [(converted.state_dict(), len(gct.plans()))]
    gct.clear_caches()
    leftovers.compile_with_inductor = lambda module, *_: module.forward
    dist._DEFAULT_FIRST_BUCKET_BYTES = 512
    in_buckets = nn.parallel.DistributedDataParallel(Own(*plain), bucket_cap_mb=0.001)
    take_steps(compiled(in_buckets, fullgraph=False), slice(rank, None, 2))
    torch.save([*results, (plain.state_dict(), len(gct.plans()))], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_processes_train_as_one_does(tmp_path):
    """The model is smooth, because half batches round differently from whole ones.

    The gradients of ReLU and max pooling jump at a tie. Where two values lie within a rounding of one, the
    runs can take different sides, and a single such case moves a weight gradient by some 1e-3.
    """
    plain = classifier(0, nn.Tanh, nn.AvgPool2d)
    converted = gct.convert(copy.deepcopy(plain), algorithm="winograd")
    start, alone = copy.deepcopy(plain.state_dict()), copy.deepcopy(plain)
    take_steps(alone, slice(None))
    torch.multiprocessing.spawn(train_one_rank, (converted, plain, tmp_path), nprocs=2)
    for rank in range(2):
        states, plans = zip(*torch.load(tmp_path / f"{rank}.pt"), strict=True)
        assert plans == (5, 4)  # compiled, each convolution is in a bucket of its own
        for state, (name, expected) in itertools.product(states, alone.state_dict().items()):
            assert_close(state[name] - start[name], expected - start[name], 2e-5)
