"""Kinds of fault that users of other libraries report, and input that must be refused."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import graphconv as gcv
from graphconv.core.problems import Direction
from tests.harness import CLASSES, assert_within, normal, problem_error
from tests.peer import assert_close, fetched, placed, torch_conv, widened

SHAPES = {
    "batch over 65,535": ((70_000, 2, 3, 3), (2, 2, 3, 3), {"padding": 1}),
    "one input channel": ((2, 1, 12, 12), (8, 1, 3, 3), {"padding": 1}),
    "one output channel": ((2, 8, 12, 12), (1, 8, 3, 3), {"padding": 1}),
    "one position": ((5, 8, 1, 1), (8, 8, 3, 3), {"padding": 1}),
    "even filter": ((2, 8, 11, 12), (8, 8, 2, 4), {"padding": "same"}),
    "padding larger than the filter": ((2, 8, 6, 7), (8, 8, 3, 3), {"padding": [(4, 5), (7, 0)]}),
    "input size not implied by dy": ((2, 8, 14, 13), (8, 8, 3, 3), {"stride": (4, 3)}),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("fault", SHAPES)
@pytest.mark.sampled
def test_awkward_shapes(device, fault, direction, channels_last):
    x, w, geometry = SHAPES[fault]
    error, _ = problem_error(
        direction, x, w, "float32", device, channels_last=channels_last, geometry=geometry
    )
    assert_within(error, 1e-5)


def test_an_empty_batch_has_a_weight_gradient_of_zeros(device):
    x, w, dy = (placed(normal(shape), device) for shape in ((0, 4, 6, 6), (8, 4, 3, 3), (0, 8, 4, 4)))
    assert gcv.conv(x, w).shape == dy.shape
    assert gcv.conv_backward_data(dy, w, x.shape).shape == gcv.conv_transpose(dy, w).shape == x.shape
    dw = gcv.conv_backward_weights(x, dy, w.shape, out=placed(np.full(w.shape, np.nan, np.float32), device))
    assert not fetched(dw).any()


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 1, 6, 6), (2, 4, 1, 1), (2, 4, 6, 6)])
def test_results_follow_the_memory_order_even_where_it_is_ambiguous(device, shape, order):
    x = torch.empty(shape, device=device, memory_format=order).normal_()
    w = torch.randn(8, shape[1], 3, 3, device=device)
    y = gcv.conv(x, w, padding=2)
    assert y.is_contiguous(memory_format=order)
    assert gcv.conv_backward_weights(x, y, w.shape, padding=2).is_contiguous(memory_format=order)


@pytest.mark.parametrize(
    ("taps", "geometry", "padding"),
    [
        (3, {"dilation": 3}, [(3, 3), (3, 3)]),
        (2, {"dilation": 3}, [(1, 2), (1, 2)]),
        (2, {"stride": 4}, [(0, 0), (0, 1)]),
        (1, {"stride": 3}, [(0, 0), (0, 0)]),
    ],
)
def test_same_padding_with_dilation_or_a_stride_above_the_filter(device, taps, geometry, padding):
    x, w = normal((2, 8, 12, 13)), normal((8, 8, taps, taps))
    expected = torch_conv(widened(x), widened(w), padding=padding, **geometry).numpy()
    assert_close(gcv.conv(placed(x, device), placed(w, device), padding="same", **geometry), expected)


def test_same_padding_multiplies_a_transposed_convolutions_size_by_the_stride(device):
    x, w = normal((2, 8, 5, 6)), normal((8, 4, 4, 4))
    expected = functional.conv_transpose2d(widened(x), widened(w), stride=2, padding=1).numpy()
    assert_close(gcv.conv_transpose(placed(x, device), placed(w, device), stride=2, padding="same"), expected)


@pytest.mark.parametrize(
    ("direction", "x", "w"),
    [
        ("forward", (1, 4096, 10, 10), (16, 4096, 3, 3)),
        ("backward_data", (1, 16, 10, 10), (4096, 16, 3, 3)),
        ("backward_weights", (8, 12, 96, 96), (12, 12, 3, 3)),
    ],
)
def test_long_bfloat16_reductions_keep_the_tolerance(device, direction, x, w):
    error, _ = problem_error(direction, x, w, "bfloat16", device, channels_last=True, geometry={})
    assert_within(error, CLASSES["bf16"][1])


@pytest.mark.parametrize("algorithm", ["winograd", "implicit_gemm", "direct"])
def test_two_runs_give_the_same_bits(device, algorithm):
    groups = 16 if algorithm == "direct" else 1
    shapes = (8, 16, 40, 40), (16, 16 // groups, 3, 3)
    x, w = (placed(normal(shape), device) for shape in shapes)
    dy = placed(normal(shapes[0], seed=1), device)
    options = {"padding": 1, "groups": groups, "algorithm": algorithm}
    for run in (
        lambda: gcv.conv(x, w, **options),
        lambda: gcv.conv_backward_data(dy, w, x.shape, **options),
        lambda: gcv.conv_backward_weights(x, dy, w.shape, **options),
    ):
        assert len({fetched(run()).tobytes() for _ in range(3)}) == 1


def test_int32_results_wrap_and_int8_results_saturate(device):
    x = placed(np.full((1, 140_000, 1), -128, np.int8), device)
    assert fetched(gcv.conv(x, x)).item() == 140_000 * 128 * 128 - 2**32
    x, w = (placed(np.array(values, np.int8), device) for values in ([[[100, -100, 3]]], [[[2]]]))
    assert fetched(gcv.conv(x, w, out_dtype="int8")).tolist() == [[[127, -128, 6]]]


def as_type(array, dtype):
    return array.astype(dtype) if isinstance(array, np.ndarray) else array.to(getattr(torch, dtype))


def int8(*arrays):
    return [as_type(array, "int8") for array in arrays]


# Each takes x (2, 4, 8, 8), w (4, 4, 3, 3), and y of x's shape.
BAD_CALLS = {
    "has 4 channels": (ValueError, lambda x, w, y: gcv.conv(x, w[:, :3], padding=1, out=y)),
    "takes 3": (ValueError, lambda x, w, y: gcv.conv_transpose(x, w[:3], padding=1, out=y)),
    "more than the padded input": (ValueError, lambda x, w, y: gcv.conv(x, w, dilation=4, out=y)),
    "stride must be at least 1": (ValueError, lambda x, w, y: gcv.conv(x, w, stride=0, out=y)),
    "dy has shape": (ValueError, lambda x, w, y: gcv.conv_backward_data(x, w, y.shape, out=y)),
    "forward convolution's": (ValueError, lambda x, w, y: gcv.conv_backward_weights(x, y, w.shape, out=w)),
    "output_padding": (ValueError, lambda x, w, y: gcv.conv_transpose(x, w, output_padding=1, out=y)),
    "leaves a result": (ValueError, lambda x, w, y: gcv.conv_transpose(x, w, padding=5, out=y)),
    "astype": (TypeError, lambda x, w, y: gcv.conv(as_type(x, "float64"), w, padding=1, out=y)),
    "convert one": (TypeError, lambda x, w, y: gcv.conv_backward_weights(x, *int8(y), w.shape, padding=1)),
    "overlaps input 'input'": (ValueError, lambda x, w, y: gcv.conv(x, w, padding=1, out=x)),
    "overlaps input 'dy'": (
        ValueError,
        lambda x, w, y: gcv.conv_backward_data(y, w, x.shape, padding=1, out=y),
    ),
    "smaller batch|workspace_limit": (MemoryError, lambda x, w, y: gcv.conv(x, w, padding=2_000_000)),
    "no bias or activation": (ValueError, lambda x, w, y: gcv.conv(*int8(x, w), activation="relu")),
    "use int32 or int8": (TypeError, lambda x, w, y: gcv.conv(*int8(x, w), out_dtype="float32")),
    "out_dtype=int8": (TypeError, lambda x, w, y: gcv.conv(x, w, out_dtype="int8")),
    "name each axis once": (ValueError, lambda x, w, y: gcv.conv(x, w, layout="NHHC", out=y)),
    "names 5 axes": (ValueError, lambda x, w, y: gcv.conv(x, w, layout="NCDHW", out=y)),
    "must agree": (
        ValueError,
        lambda x, w, y: gcv.conv(x.reshape(2, 2, 2, 8, 8), w, layout="NGCHW", groups=1),
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_refused_and_changes_nothing(device, message):
    kind, call = BAD_CALLS[message]
    originals = normal((2, 4, 8, 8)), normal((4, 4, 3, 3)), normal((2, 4, 8, 8), seed=1)
    arrays = [placed(array.copy(), device) for array in originals]
    with pytest.raises(gcv.GraphConvError, match=message) as caught:
        call(*arrays)
    assert isinstance(caught.value, kind)
    for array, original in zip(arrays, originals, strict=True):
        np.testing.assert_array_equal(fetched(array), original)


@pytest.mark.gpu
def test_mixed_devices_are_refused_and_change_nothing():
    x, w = torch.ones(2, 4, 8, 8, device="cuda"), torch.ones(4, 4, 3, 3)
    out = torch.zeros_like(x)
    for call in (gcv.conv, gcv.conv_transpose):
        with pytest.raises(gcv.GraphConvError, match="move them to one device"):
            call(x, w, padding=1, out=out)
    with pytest.raises(gcv.GraphConvError, match="move them to one device"):
        gcv.conv_backward_weights(x, x.cpu(), w.shape, padding=1)
    assert not out.any()
