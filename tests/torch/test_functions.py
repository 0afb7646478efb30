"""graphconv.torch's functions against PyTorch's in float64, and under PyTorch's modes."""

import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import graphconv as gcv
import graphconv.torch as gct
from graphconv.torch import caches
from tests.torch.cases import TOLERANCES, assert_close, chosen_variants, strict_and_fresh  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def operands(device, dtype=torch.float32, *, requires_grad=False):
    shapes = (2, 16, 12, 12), (16, 16, 3, 3), (16,)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=requires_grad) for shape in shapes]


def widened(*tensors):
    return [None if tensor is None else tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gaps(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 1]


def drawn_case(seed, device):
    draw = random.Random(seed)
    rank, transposed, groups = 1 + seed % 3, seed % 2, draw.choice([1, 1, 2])
    dtype = draw.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])

    def per_axis(*choices):
        return tuple(draw.choice(choices) for _ in range(rank))

    inputs, outputs, taps = (
        groups * draw.choice([1, 3, 8]),
        groups * draw.choice([4, 8]),
        per_axis(1, 2, 3, 3),
    )
    arguments = {"stride": per_axis(1, 1, 2), "padding": per_axis(0, 1, 2), "dilation": per_axis(1, 1, 2)}
    if transposed:
        limits = map(max, arguments["stride"], arguments["dilation"])
        arguments["output_padding"] = [draw.randrange(limit) for limit in limits]
    elif draw.random() < 0.4:
        arguments |= {"stride": 1, "padding": draw.choice(["same", "same", "valid"])}
    x = torch.randn(draw.choice([1, 3]), inputs, *per_axis(7, 8, 11), device=device).to(dtype)
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    w = torch.randn(*channels, *taps, device=device).to(dtype)
    x, w = (draw.choice([torch.clone, channels_last, with_gaps])(tensor) for tensor in (x, w))
    bias = torch.randn(outputs, device=device).to(dtype) if draw.random() < 0.5 else None
    name = f"conv{'_transpose' * transposed}{rank}d"
    return name, [x[0] if seed % 5 == 0 else x, w, bias], arguments | {"groups": groups}


def sweep():
    yield from (("cpu", seed) for seed in range(60))
    yield from (pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(12))


@pytest.mark.parametrize(("place", "seed"), list(sweep()))
@pytest.mark.sampled
def test_results_and_gradients_match_float64(place, seed):
    name, tensors, arguments = drawn_case(seed, place)
    exact = widened(*tensors)
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor is not None]
    y, expected = getattr(gct, name)(*tensors, **arguments), getattr(F, name)(*exact, **arguments)
    dy = [with_gaps, torch.clone, lambda dy: dy[..., :1].expand(dy.shape)][seed // 2 % 3](torch.randn_like(y))
    gradients = torch.autograd.grad(y, leaves, dy)
    wanted = torch.autograd.grad(expected, exact[: len(leaves)], dy.cpu().double())
    for result, reference in zip((y, *gradients), (expected, *wanted), strict=True):
        assert result.dtype == tensors[0].dtype
        assert_close(result, reference, TOLERANCES[result.dtype])


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_output_padding_of_a_whole_stride_has_gradients(padding):
    x, w, _ = operands("cpu", requires_grad=True)
    arguments = {"padding": padding, "dilation": 3, "output_padding": (2, 1)}
    exact = widened(x, w)
    gct.conv_transpose2d(x, w, **arguments).square().sum().backward()
    F.conv_transpose2d(*exact, **arguments).square().sum().backward()
    assert_close(x.grad, exact[0].grad)
    assert_close(w.grad, exact[1].grad)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_gradients_have_gradients(name):
    def penalty_gradients(function, x, w, bias):
        y = function(x, w, bias, stride=2, padding=1)
        first = torch.autograd.grad(y.square().sum(), (x, w), create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), (x, w, bias))

    tensors = operands("cpu", requires_grad=True)
    expected = penalty_gradients(getattr(F, name), *widened(*tensors))
    for result, reference in zip(penalty_gradients(getattr(gct, name), *tensors), expected, strict=True):
        assert_close(result, reference)


@pytest.mark.parametrize(
    ("kind", "extent", "order"),
    [
        ("conv", [], channels_last),
        ("conv_transpose", [1, 0], torch.clone),
        ("conv_backward_weights", [3, 3], torch.clone),
    ],
)
def test_opcheck(kind, extent, order, device):
    x, w, bias = operands(device)
    second, bias = (x[..., :6, :6] + 1, None) if kind == "conv_backward_weights" else (w, bias)
    tensors = [None if tensor is None else tensor.requires_grad_() for tensor in (order(x), second, bias)]
    arguments = (*tensors, extent, [2, 2], [1, 1, 1, 1], [1, 1], 1, "auto", None, None)
    verdicts = torch.library.opcheck(getattr(torch.ops.graphconv, kind).default, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize("with_gradients", [False, True])
def test_an_operator_called_by_name_is_seen_by_autograd_and_by_modes(with_gradients, device):
    x, w, bias = operands(device, requires_grad=True)
    arguments = (x, w, bias, [], [1, 1], [0, 0, 0, 0], [1, 1], 1, "auto", None, None)
    with torch.set_grad_enabled(with_gradients):
        unseen = torch.ops.graphconv.conv(*arguments)
        with FlopCounterMode(display=False) as counter:
            seen = torch.ops.graphconv.conv(*arguments)
    assert counter.get_total_flops() == 2 * seen.numel() * w[0].numel()
    for y in (unseen, seen):
        assert y.requires_grad == with_gradients
        assert_close(y, F.conv2d(*widened(x, w, bias)))


@pytest.mark.parametrize("seed", range(30))
def test_the_shape_functions_give_the_real_shapes_and_strides(seed):
    name, tensors, arguments = drawn_case(seed, "cpu")
    real = getattr(gct, name)(*tensors, **arguments)
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = [None if tensor is None else mode.from_tensor(tensor) for tensor in tensors]
        fake = getattr(gct, name)(*fakes, **arguments)
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.mark.parametrize("weight_order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("input_order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_the_memory_format_is_pytorchs(name, input_order, weight_order):
    x, w, _ = operands("cpu")
    x, w = x.to(memory_format=input_order).requires_grad_(), w.to(memory_format=weight_order)
    y, expected = getattr(gct, name)(x, w), getattr(F, name)(x, w)
    assert y.stride() == expected.stride()
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert dx.stride() == torch.autograd.grad(expected.sum(), x)[0].stride()


def test_meta_tensors_give_shapes():
    assert gct.conv2d(*operands("meta"), stride=2).shape == (2, 16, 5, 5)


def test_an_empty_batch_has_a_zero_weight_gradient():
    x, w, bias = operands("cpu", requires_grad=True)
    y = gct.conv2d(x[:0], w, bias)
    y.sum().backward()
    assert y.shape == (0, 16, 10, 10)
    assert not w.grad.any()


def test_autocast_computes_in_its_type_and_returns_gradients_in_the_leaves(device):
    tensors = operands(device, requires_grad=True)
    exact = widened(*tensors)
    with torch.autocast(device, torch.bfloat16):
        y = gct.conv2d(*tensors, padding=1)
    expected = F.conv2d(*exact, padding=1)
    dy = torch.randn_like(y)
    y.backward(dy)
    expected.backward(dy.cpu().double())
    assert y.dtype == torch.bfloat16
    assert_close(y, expected, 6e-3)  # the operands are rounded too
    for tensor, reference in zip(tensors, exact, strict=True):
        assert tensor.grad.dtype == torch.float32
        assert_close(tensor.grad, reference.grad, 6e-3)


def test_inference_mode(device):
    with torch.inference_mode():
        tensors = operands(device)
        first = gct.conv2d(*tensors, padding=1)
    assert_close(first, F.conv2d(*widened(*[tensor.clone() for tensor in tensors]), padding=1))
    assert not gct.conv2d(*operands(device), padding=1).is_inference()


def test_torch_compile_traces_both_passes_for_any_size(device):
    def loss(conv, x, w, bias):
        return conv(x, w, bias, stride=2, padding=1).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    _, w, bias = operands(device, requires_grad=True)
    for size in (12, 9):
        x = torch.randn(2, 16, size, size + 2, device=device, requires_grad=True)
        exact = widened(x, w, bias)
        results = torch.autograd.grad(compiled(gct.conv2d, x, w, bias), (x, w, bias))
        for result, expected in zip(results, torch.autograd.grad(loss(F.conv2d, *exact), exact), strict=True):
            assert_close(result, expected)


def test_the_tolerance_follows_pytorchs_tf32_setting(device):
    x, w, _ = operands(device)

    def tolerances(**options):
        gct.conv2d(x, w, **options)
        return gct.plans()[-1].check({"input": x, "weight": w})[0].tolerance

    assert tolerances() == 1e-5
    library = torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn
    earlier, library.conv.fp32_precision = library.conv.fp32_precision, "tf32"
    try:
        assert tolerances() == 1e-3
        assert tolerances(tolerance=1e-5) == 1e-5
    finally:
        library.conv.fp32_precision = earlier
    assert tolerances() == 1e-5


def test_options_reach_all_three_directions():
    x, w, _ = operands("cpu", requires_grad=True)
    gct.conv2d(x, w, algorithm=["winograd_2x2", "-direct"], workspace_limit="1MiB").sum().backward()
    assert [variant.startswith("winograd_2x2") for variant in chosen_variants()] == [True] * 3
    with pytest.raises(gcv.GraphConvError, match="smallest that would do"):
        gct.conv2d(x, w, algorithm="winograd", workspace_limit=1)


@pytest.mark.filterwarnings("ignore:the cache of 3 plans")
def test_new_shapes_keep_the_cache_bounded_and_never_tune(monkeypatch, default_store):
    monkeypatch.setattr(caches._recent, "capacity", 3)
    _, w, _ = operands("cpu")
    gct.conv2d(torch.randn(1, 16, 3, 3), w)
    (favourite,) = gct.plans()
    for size in range(4, 10):
        for x in torch.randn(1, 16, size, size), torch.randn(1, 16, 3, 3):
            assert_close(gct.conv2d(x, w), F.conv2d(*widened(x, w)))
    assert len(gct.plans()) == 3
    assert favourite in gct.plans()
    assert not default_store.exists()


def test_a_call_after_tuning_takes_the_tuned_choice():
    x, w, _ = operands("cpu")
    gct.conv2d(x, w)
    gct.plans()[0].tune(trials=2)
    gct.conv2d(x, w)
    (choice,) = (row for row in gct.plans()[-1].explain() if row.chosen)
    assert choice.measured_seconds > 0


def test_the_cpu_takes_as_many_threads_as_pytorch_does():
    x, w, _ = operands("cpu")
    for threads in (2, 1):
        torch.set_num_threads(threads)
        assert_close(gct.conv2d(x, w), F.conv2d(*widened(x, w)))
        assert f"{threads} thread" in repr(gct.plans()[-1])


def test_threads_do_not_share_a_workspace_at_once(device):
    cases = [operands(device) for _ in range(4)]
    results = {}

    def work(index):
        results[index] = [gct.conv2d(*cases[index], padding=1) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(cases))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, tensors in enumerate(cases):
        for result in results[index]:
            assert_close(result, F.conv2d(*widened(*tensors), padding=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: gct.conv2d(x.double(), w.double()), "not torch.float64"),
        (lambda x, w: gct.conv2d(x.numpy(), w), "give tensors"),
        (lambda x, w: gct.conv2d(x, w.half()), "convert one"),
        (lambda x, w: gct.conv2d(x, w.to("meta")), "meta"),
        (lambda x, w: gct.conv2d(x.to_sparse(), w), "dense"),
        (lambda x, w: gct.conv3d(x, w), "need 5 axes"),
        (lambda x, w: gct.conv2d(x[:, :3], w), "has 3 channels"),
        (lambda x, w: gct.conv2d(x, w, w[0, 0, 0]), "one value for each"),
        (lambda x, w: gct.conv2d(x, w, stride=0), "at least 1"),
        (lambda x, w: gct.conv2d(x, w, stride=(1, 1, 1)), "one entry for each"),
        (lambda x, w: gct.conv2d(x, w, padding=1.5), "whole number"),
        (lambda x, w: gct.conv2d(x, w, padding="full"), "unknown"),
        (lambda x, w: gct.conv2d(x, w, padding="same", stride=2), "needs stride=1"),
        (lambda x, w: gct.conv2d(x, w, groups=0), "at least 1"),
        (lambda x, w: gct.conv2d(x, w, algorithm="fft"), "unknown"),
        (lambda x, w: gct.conv2d(x, w, tolerance=0), "above zero"),
        (lambda x, w: gct.conv_transpose2d(x, w, output_padding=1), "below the stride"),
        (lambda x, w: torch.func.jvp(lambda x: gct.conv2d(x, w), (x,), (x,)), "torch.func"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(gcv.GraphConvError, match=message):
        call(*operands("cpu")[:2])


@pytest.mark.gpu
def test_work_is_ordered_on_a_side_stream():
    x, w, bias = operands("cuda")
    expected = F.conv2d(*widened(2 * x, w, bias), padding=1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gct.conv2d(x, w, bias, padding=1)
        torch.cuda._sleep(50_000_000)
        y = gct.conv2d(x.mul_(2), w, bias, padding=1)
    side.synchronize()
    assert_close(y, expected)


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes_after_the_caches_are_gone():
    tensors = operands("cuda", requires_grad=True)

    def step(conv, x, w, bias):
        y = conv(x, w, bias, padding=1)
        return y.detach(), *torch.autograd.grad(y, (x, w), y.detach())

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(gct.conv2d, *tensors)
    with torch.cuda.graph(graph):
        results = step(gct.conv2d, *tensors)
    gct.clear_caches()
    torch.cuda.empty_cache()
    for tensor in tensors:
        tensor.detach().normal_()
    graph.replay()
    for result, expected in zip(results, step(F.conv2d, *widened(*tensors)), strict=True):
        assert_close(result, expected, 2e-5)  # two convolutions deep


@pytest.mark.gpu
def test_layers_share_one_workspace_from_pytorchs_allocator():
    _, w, _ = operands("cuda")
    before = torch.cuda.memory_allocated()
    for size in range(40, 32, -1):
        gct.conv2d(torch.randn(8, 16, size, size, device="cuda"), w, padding=1, algorithm="implicit_gemm")
    largest = max(plan.workspace_bytes for plan in gct.plans())
    assert 0 < largest <= torch.cuda.memory_allocated() - before < 2 * largest + 2**20
    gct.clear_caches()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
def test_plans_follow_their_tensors_device():
    for place in ("cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))):
        tensors = operands(place)
        y = gct.conv2d(*tensors, padding=1)
        assert y.device == tensors[0].device
        assert_close(y, F.conv2d(*widened(*tensors), padding=1))
    with pytest.raises(gcv.GraphConvError, match="one device"):
        gct.conv2d(tensors[0], tensors[1].cpu())
