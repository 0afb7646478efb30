"""The back end's forward and backward passes give eager PyTorch's gradients, from plans."""

import collections
import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from graphconv.api.plans import plan_graph, schedule_of
from graphconv.nodes.hopper import convolution
from graphconv.numerics.winograd.keeping import KeptForm
from graphconv.planning.selection.keeping import Keeping
from graphconv.runtime.discovery import resolve_device
from graphconv.torch.compiling import levels, pipeline
from graphconv.torch.compiling.planned import PlannedStage
from graphconv.torch.compiling.traced import device_of, is_random, is_view
from graphconv.torch.compiling.training import keeping, portions
from graphconv.torch.runners import plan_options
from graphconv.verification.simulation import simulate
from tests.torch.cases import assert_close, strict_and_fresh  # noqa: F401
from tests.torch.gradients import (
    TOLERANCE,
    Composed,
    assert_as_eager,
    assert_within_twice_eagers_error,
    compiled,
    conv,
    plans_among,
    state_after_backward,
    unet,
)
from tests.torch.gradients import fresh_dynamo as fresh_dynamo
from tests.torch.gradients import stages as stages


def test_a_unet_with_every_norm_is_one_plan_each_way(device, stages):
    assert_as_eager(unet(), torch.randn(2, 8, 8, 8) + 1, device)
    assert len(plans_among(stages)) == 2
    assert all(isinstance(run, PlannedStage) or all(map(is_view, run.stage.nodes)) for run in stages)


@pytest.fixture
def simulated():
    """The stages' schedules for an H100, whose simulations take the place of the CPU's plans."""
    gpu, schedules = resolve_device("h100", None, "test"), []

    def simulate_stage(run, arguments):
        if not isinstance(run, PlannedStage):
            return run(arguments)
        call, finishes = run.translated(arguments, torch.device("cpu"))
        schedule = schedule_of(plan_graph(call.graph, gpu, plan_options(gpu, None, "test")))
        schedules.append(schedule)
        given = dict(zip(run.stage.sources, arguments, strict=True))
        tensors = (given[node] if prepare is None else prepare(given[node]) for node, prepare in call.inputs)
        feed = {
            name: tensor.detach().float().numpy().astype(buffer.spec.dtype.numpy)
            for (name, buffer), tensor in zip(schedule.inputs.items(), tensors, strict=True)
        }
        results = [
            torch.from_numpy(each.astype("float32")).to(getattr(torch, each.dtype.name))
            for each in simulate(schedule, feed).values()
        ]
        return [finish(each) if finish else each for finish, each in zip(finishes, results, strict=True)]

    token = pipeline.observer.set(simulate_stage)
    yield schedules
    pipeline.observer.reset(token)


def test_a_gpus_backward_plan_passes_twice_over_each_norm(monkeypatch, simulated):
    """For its sums, and for its input's gradient. The rest is in epilogues. The plans are simulated."""
    monkeypatch.setattr(convolution, "FEWEST_POINTS_PER_PART", 0)
    model = nn.Sequential(
        conv(64, 64, bias=False), nn.InstanceNorm2d(64, affine=True), nn.LeakyReLU(),
        conv(64, 64, bias=False), nn.GroupNorm(8, 64), nn.SiLU(), conv(64, 64, bias=False),
    ).to(torch.bfloat16)  # fmt: skip
    x = torch.randn(2, 64, 5, 7).to(torch.bfloat16, memory_format=torch.channels_last)
    model.to(memory_format=torch.channels_last)
    assert_within_twice_eagers_error(model, x, dtype=None, draws=1, algorithm="implicit_gemm_bf16_wgmma")
    forward, backward = (
        collections.Counter(
            node.kind for node in each.nodes if any(b.spec.size == x.numel() for b in node.buffers)
        )
        for each in simulated
    )
    assert forward == {"implicit_gemm": 3, "elementwise": 2}
    assert backward == {"implicit_gemm": 6, "reduction": 2, "elementwise": 2}
    # Only the SiLU's gradient is an epilogue. The leaky ReLU's signs come from what the norm reads anyway.
    assert sum(bool(node.writer.epilogue) for node in simulated[1].nodes if node.kind == "implicit_gemm") == 1


@pytest.fixture
def keeps_all(monkeypatch):
    """The algorithm with which each layer keeps all that its gradients can read, however small it is."""

    def ways(problem, gradients, *terms):
        roles = (role for role in "wx" if any(role in each.roles[:2] for each in gradients))
        forms = tuple(KeptForm(role, (2, 2), True) for role in roles)
        return [Keeping(forms, 1e-5, sum(form.spec(problem).nbytes for form in forms))]

    monkeypatch.setattr(keeping, "planned_device", lambda device: resolve_device("h100", None, "test"))
    monkeypatch.setattr(keeping, "ways_to_keep", ways)
    monkeypatch.setattr(keeping, "MOST_SHARE_OF_MEMORY", 100)
    return ["winograd_2x2_fp16_m16", "winograd_2x2_fp16_m32_x"]


@pytest.mark.parametrize(("share", "kept"), [(4, 2), (0.5, 1)])
def test_transforms_are_kept_while_there_is_room(share, kept, monkeypatch, simulated, keeps_all):
    monkeypatch.setattr(keeping, "MOST_SHARE_OF_MEMORY", share)
    model = nn.Sequential(conv(32, 32), nn.Tanh(), conv(32, 32)).to(memory_format=torch.channels_last)
    x = torch.randn(2, 32, 4, 4).to(memory_format=torch.channels_last)
    assert_within_twice_eagers_error(model, x, draws=1, algorithm=keeps_all)
    forward, backward = (collections.Counter(node.kind for node in each.nodes) for each in simulated)
    assert (forward["filter_transform"], forward["input_transform"]) == (2, 2)
    assert (backward["filter_transform"], backward["input_transform"]) == (2 - kept, 6 - kept)
    assert all(
        each.operation.result.dtype == "float32"
        for each in simulated[1].choices
        if each.operation.is_weight_gradient
    )


def test_each_call_keeps_its_own_transforms(simulated, keeps_all):
    """A layer that is called twice, a frozen one and a constant filter, with two calls pending."""

    def forward(x, shared, frozen):
        return F.conv2d(frozen(shared(shared(x).tanh())), x.new_full((8, 8, 3, 3), 1 / 64), padding=1) * 2

    def gradients(call, model):
        x = images.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, call is not model):
            loss = (call(x) - call(2 * x.flip(0))).float().square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad, model.layers[0].weight.grad

    model, images = Composed(forward, conv(), conv().requires_grad_(False)), torch.randn(2, 8, 4, 4)
    twin = copy.deepcopy(model)
    found = gradients(compiled(model, algorithm=keeps_all), model)
    for ours, eager in zip(found, gradients(twin, twin), strict=True):
        assert (ours - eager).norm() < 0.03 * eager.norm()
    assert [len(each.operation.kept_forms) for each in simulated[0].choices] == [2, 2, 1, 0]


def test_room_goes_to_what_saves_most_for_its_bytes():
    ways = [[Keeping("wx", 9, 8), Keeping("w", 8, 2)], [Keeping("w", 5, 5)], [Keeping("w", 6, 3)]]
    assert [[way and way.forms for way in keeping.within_room(ways, room)] for room in (4, 11, 16)] == [
        ["w", None, None], ["w", "w", "w"], ["wx", "w", "w"],
    ]  # fmt: skip


@pytest.mark.gpu
@pytest.mark.parametrize("in_pytorch", [False, True])
def test_a_layer_with_heavy_weights_keeps_their_transform(in_pytorch, monkeypatch):
    """Also if the forward pass falls back to PyTorch, while the backward pass does not."""

    def note(run, arguments):
        if isinstance(run, PlannedStage) and in_pytorch and not plans:
            plans.append(None)
            return run.run_in_pytorch(arguments)
        results = run(arguments)
        plans.extend(plans_among([run]))
        return results

    monkeypatch.setattr(keeping, "MOST_SHARE_OF_MEMORY", 1)
    model, plans = conv(1280, 1280).to("cuda", memory_format=torch.channels_last), []
    x = torch.randn(2, 1280, 32, 32, device="cuda").to(memory_format=torch.channels_last)
    token = pipeline.observer.set(note)
    with torch.autograd.set_multithreading_enabled(False):
        assert_within_twice_eagers_error(model, x, draws=1)
    pipeline.observer.reset(token)
    assert any(each.operation.kept_forms for each in schedule_of(plans[-1]).choices)
    assert "filter_transform" not in {node.kind for node in schedule_of(plans[-1]).nodes}


def test_every_geometry(device):
    def forward(x, strided, transposed, row, volume):
        x = transposed(strided(x).tanh())
        return volume(row(x.flatten(2)).unflatten(2, (2, 3, -1)))

    model = Composed(
        forward, nn.Conv2d(4, 8, (3, 2), (2, 3), (2, 0), (2, 1), groups=2),
        nn.ConvTranspose2d(8, 4, 3, 2, 1, (1, 0), groups=2), nn.Conv1d(4, 4, 4, padding="same"),
        nn.Conv3d(4, 2, 2, bias=False),
    )  # fmt: skip
    model.layers[2].weight.requires_grad_(False)
    assert_as_eager(model, torch.randn(2, 4, 6, 10), device)


@pytest.mark.gpu
@pytest.mark.inductor
@pytest.mark.filterwarnings("error:.*Inductor failed")
def test_inductor_takes_pooling_and_linear_layers_around_a_checkpoints_attention(stages):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x).tanh()

    def forward(x, first, norm, second, linear):
        x = second(F.max_pool2d(norm(first(x)).relu(), 3, 2, 1))
        return linear(checkpoint(attend, x, use_reentrant=False).mean((2, 3)))

    model = Composed(forward, conv(bias=False), nn.BatchNorm2d(8), conv(), nn.Linear(8, 5))
    assert_as_eager(model, torch.randn(2, 8, 16, 16), "cuda", tolerance=2e-4)
    assert "Inductor" in {getattr(run, "runs_on", None) for run in stages}


def test_a_draw_that_is_on_another_device_than_its_readers_comes_first(monkeypatch):
    """As on a GPU, where the generator's state is on the host."""

    def forward(x, first):
        return checkpoint(
            lambda x: F.dropout(x.sort().values, 0.5).cumsum(1).sin(), first(x), use_reentrant=False
        )

    monkeypatch.setattr(levels, "device_of", lambda node: None if is_random(node) else device_of(node))
    assert_as_eager(Composed(forward, conv()), torch.randn(2, 8, 8, 8), "cpu")


def test_a_checkpoint_saves_nothing_inside_and_draws_the_same_numbers_again(device, stages, monkeypatch):
    def forward(x, first, second):
        for _ in range(2):
            x = checkpoint(lambda x: second(F.dropout(first(x).tanh(), 0.5)), x, use_reentrant=False)
        return x

    monkeypatch.setattr(portions, "_LEAST_BYTES", 0)
    model, x = Composed(forward, conv(), conv()).to(device), torch.randn(2, 8, 8, 8, device=device)
    expected, saved = state_after_backward(copy.deepcopy(model), x), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        found = state_after_backward(model, x, call=compiled(model))
    for name in expected:
        assert_close(found[name], expected[name], TOLERANCE)
    assert len({each.data_ptr() for each in saved if each.shape == x.shape}) <= 3  # the loss saves one
    work = [run.title for run in stages if isinstance(run, PlannedStage)]
    assert work[4:] == ["layers.0", "layers.1", "layers.0"] * 2


def test_saved_tensors_go_as_the_backward_pass_proceeds(device, monkeypatch):
    monkeypatch.setattr(portions, "_LEAST_BYTES", 0)
    model = nn.Sequential(*(layer for _ in range(4) for layer in (conv(), nn.ReLU()))).to(device)
    x, images, alive = torch.randn(2, 8, 8, 8, device=device), [], []

    def note(run, arguments):
        results = run(arguments)
        images.extend(weakref.ref(each.untyped_storage()) for each in results if each.shape == x.shape)
        if isinstance(run, PlannedStage):
            alive.append(sum(image() is not None for image in images))
        return results

    token = pipeline.observer.set(note)
    with torch.autograd.set_multithreading_enabled(False):
        compiled(model)(x).sum().backward()
    pipeline.observer.reset(token)
    assert alive[:4] == [1, 2, 3, 4]
    assert alive[-1] <= 2


def test_a_grad_scaler_sees_an_overflow(device):
    model = nn.Sequential(conv(bias=False), nn.GroupNorm(2, 8)).to(device)
    fast, x = compiled(model), torch.randn(2, 8, 8, 8, device=device)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(device, 2.0**30, 2, 2**-24),
    )
    changes = []
    for _ in range(2):
        before = model[0].weight.detach().clone()
        with torch.autocast(device, torch.float16):
            loss = (fast(x).float() * x).mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changes.append(not torch.equal(model[0].weight, before))
    assert changes == [False, True]


def penalized(model, call, x):
    """The gradients of a gradient penalty, and what the step leaves in the buffers and the generator."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    results = call(x)
    score = sum(each.sin().sum() for each in (results if isinstance(results, tuple) else [results]))
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    (score + slope.square().sum()).backward()
    buffers = [each.float() for each in model.buffers()]
    return [x.grad, *(each.grad for each in model.parameters()), *buffers, torch.rand(3, device=x.device)]


def critic():
    def forward(x, first, norm, second):
        return second(F.dropout(norm(first(x)).tanh(), 0.3))

    spectral = nn.utils.parametrizations.spectral_norm(conv())
    spectral.parametrizations.weight.original.data.normal_()  # so that the power iteration has a way to go
    return Composed(forward, conv(bias=False), nn.BatchNorm2d(8), spectral)


def writer_of_its_argument():
    def forward(x, first, second):
        x = first(x)
        torch._dynamo.graph_break()
        y = second(x.tanh_())
        return y[:, :4], y[:, 4:], x

    return Composed(forward, conv(), conv())


@pytest.mark.parametrize("build", [critic, writer_of_its_argument])
def test_gradients_of_gradients(build, device):
    model, x = build().to(device), torch.randn(2, 8, 8, 8, device=device)
    twin = copy.deepcopy(model)
    found = penalized(model, compiled(model, fullgraph=False), x)
    for result, expected in zip(found, penalized(twin, twin, x), strict=True):
        assert_close(result, expected, 2e-4)


def test_a_retained_graph_serves_twice_and_hooks_run(device):
    model, x = nn.Sequential(conv(), nn.Tanh()).to(device), torch.randn(2, 8, 8, 8, device=device)
    (expected,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    model[0].weight.register_hook(torch.neg)
    fast = compiled(model)
    fast(x).sum().backward()
    loss = fast(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(model[0].weight.grad, -3 * expected, TOLERANCE)
