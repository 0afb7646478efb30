"""What comes after a network's convolutions, as PyTorch exports it and as ONNX Runtime computes it."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxruntime import quantization
from torch import nn

import graphconv as gcv
from benchmarks import models
from tests.harness import normal
from tests.marks import slow
from tests.onnx_import.judging import assert_as_onnx_runtime, by_onnx_runtime, on_a_simulated_gpu, refusal


def probabilities(y):
    return F.local_response_norm(y, 5, alpha=0.3).mean((2, 3)).softmax(1)


def labels(y):
    return F.interpolate(y, scale_factor=2, mode="bilinear").argmax(1)


def mask(y):
    return (y.sigmoid() > 0.5) & ~(y.amin(1, keepdim=True) < -1)


def boxes_from_distributions(y):
    sides, scores = y.flatten(2).split((16, 8), 1)
    distances = (
        sides.unflatten(1, (4, 4)).transpose(1, 2).softmax(1) * torch.arange(4.0)[:, None, None]
    ).sum(1)
    before, after = distances.chunk(2, 1)
    return torch.cat([(after - before) / 2, after + before, scores.sigmoid()], 1)


def boxes_in_place(y):
    rows = y.unflatten(1, (3, 8)).permute(0, 1, 3, 4, 2).sigmoid()
    rows[..., 0:2] = rows[..., 0:2] * 2 - 0.5
    rows[..., 2:4] = (rows[..., 2:4] * 2) ** 2
    return rows.flatten(1, 3)


def places_of_peaks(y):
    index = y.flatten(2).argmax(2)
    return torch.stack([index % 6, torch.div(index, 6, rounding_mode="trunc")], -1).int()


def attention(y):
    query, key, value = F.normalize(y, dim=1).flatten(2).unflatten(1, (3, 2, 4)).unbind(1)
    return torch.einsum("bhcm,bhnm->bhcn", value, (query.transpose(2, 3) @ key).softmax(-1))


def samples(y):
    return (y.flatten(1).tanh() * 32767).clamp(-32767, 32767).round().to(torch.int16)


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = nn.Conv2d(3, 24, 3), head

    def forward(self, x):
        return self.head(self.conv(x))


HEADS = labels, mask, boxes_from_distributions, boxes_in_place, places_of_peaks, attention, samples


@pytest.mark.parametrize(
    ("head", "dynamo"),
    [*((head, False) for head in HEADS), (probabilities, True), *(slow(head, True) for head in HEADS)],
)
@pytest.mark.sampled
def test_heads_import_whole(head, dynamo, device, tmp_path):
    inputs = {"x": normal((2, 3, 7, 8))}
    path = models.export(
        Headed(head).eval(), torch.from_numpy(inputs["x"]), tmp_path / "m.onnx", dynamo=dynamo
    )
    shapes, bound = {"x": (2, 3, 7, 8)}, 4e-5 if head is samples else 1e-5  # there, one step
    assert_as_onnx_runtime(path, inputs, device, bound, input_shapes=shapes)
    if not dynamo and device == "cpu":
        simulated = on_a_simulated_gpu(gcv.from_onnx(path, input_shapes=shapes), inputs)
        for name, expected in by_onnx_runtime(path, **inputs).items():
            np.testing.assert_allclose(simulated[name], expected, atol=bound * expected.max())


@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", ["", "<axis = 2>"])
def test_a_softmax_takes_all_later_axes_until_opset_13(save, kind, opset, axis):
    path = save(f"m (float[2, 3, 4, 5] x) => (float[] y) {{ y = {kind} {axis} (x) }}", opset)
    assert_as_onnx_runtime(path, {"x": normal((2, 3, 4, 5))})


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint16", "int32", "int64"])
def test_integers_in_and_out_beside_a_convolution(save, device, dtype):
    text = f"""m (float[2, 8, 40, 36] x, {dtype}[2, 8, 40, 36] skip)
    => (float[] y, {dtype}[] turned, {dtype}[] z) {{
        c = Conv (x, w) s = Cast <to = 1> (skip) y = Add (c, s)
        turned = Transpose <perm = [0, 2, 3, 1]> (skip)
        peaks = ReduceMax <axes = [1]> (s) z = CastLike (peaks, skip)
    }}"""
    skip = np.random.default_rng(0).integers(-30000, 30000, (2, 8, 40, 36))
    inputs = {
        "x": normal(skip.shape, scale=1e4),
        "skip": skip > 2e4 if dtype == "bool" else skip.astype(dtype),
    }
    path = save(text, 17, w=normal((8, 8, 1, 1)))
    plan = assert_as_onnx_runtime(path, inputs, device)
    np.testing.assert_allclose(on_a_simulated_gpu(gcv.from_onnx(path), inputs)["z"], plan.run(inputs)["z"])
    with pytest.raises(TypeError, match=f"is float64, and the plan is for {dtype}"):
        plan.run(inputs | {"skip": skip.astype(np.float64)})


def test_quotients_and_remainders_of_integers_are_exact(save, device):
    text = """m (int64[4000] a, int64[4000] b) => (int64[] q, int64[] r, int64[] c) {
        q = Div (a, b) r = Mod (a, b) c = Mod <fmod = 1> (a, b)
    }"""
    rng = np.random.default_rng(0)
    b = (2 ** rng.uniform(0, 20, 4000)).astype(np.int64) * rng.choice([-1, 1], 4000)
    a = rng.integers(-(2**23), 2**23, 4000) // b * b + rng.integers(-1, 2, 4000)
    assert_as_onnx_runtime(save(text), {"a": a, "b": b}, device, bound=0)


def test_integers_stay_exact_among_half_floats(save):
    text = """m (float[2, 3001] x) => (int64[] index, int64[] code) {
        index = ArgMax <axis = 1> (x) above = Greater (x, zero) code = Where (above, large, small)
    }"""
    x = np.zeros((2, 3001), np.float16)
    x[0, 2999] = x[1, 3000] = 1
    path = save(text, zero=np.float32(0), large=np.int64(70001), small=np.int64(-2049))
    results = gcv.plan(gcv.from_onnx(path, dtype="float16"), device="cpu").run({"x": x})
    assert results["index"].tolist() == [[2999], [3000]]
    assert np.array_equal(results["code"], np.where(x > 0, 70001, -2049))


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_branch_that_data_decides(save, shift):
    text = """m (float[6] x) => (float[] y) {
        total = ReduceSum (x) positive = Greater (total, zero)
        y = If (positive) <then_branch = a () => (float[] p) { p = Sqrt (x) },
            else_branch = b () => (float[] q) { q = ELSE (x) }>
    }"""
    x = normal((6,), scale=0.1) + np.float32(shift)
    assert_as_onnx_runtime(save(text.replace("ELSE", "Neg"), zero=np.float32(0)), {"x": x})
    assert "equal shapes" in refusal(save(text.replace("ELSE", "ReduceMax"), zero=np.float32(0)))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bchw,bnc->bnhw", [(2, 3, 4, 5), (2, 6, 3)]),
        ("...ik,...jk", [(2, 1, 4, 5), (2, 3, 6, 5)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("abc,db->d", [(2, 3, 4), (5, 3)]),
        ("ab,ab->ab", [(2, 3), (2, 3)]),
    ],
)
def test_sums_of_products(save, equation, shapes):
    inputs = {f"x{index}": normal(shape, seed=index) for index, shape in enumerate(shapes)}
    declared = ", ".join(f"float{list(array.shape)} {name}" for name, array in inputs.items())
    text = f'm ({declared}) => (float[] y) {{ y = Einsum <equation = "{equation}"> ({", ".join(inputs)}) }}'
    assert_as_onnx_runtime(save(text), inputs)


def test_a_dynamically_quantised_model(device, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Linear(9, 20)), normal((2, 3, 9, 9))
    plain = models.export(model.eval(), torch.from_numpy(x), tmp_path / "plain.onnx", dynamo=False, opset=17)
    quantization.quantize_dynamic(
        plain, path := tmp_path / "bytes.onnx", weight_type=quantization.QuantType.QUInt8
    )
    assert {"ConvInteger", "MatMulInteger"} <= {node.op_type for node in onnx.load(path).graph.node}
    assert_as_onnx_runtime(path, {"x": x}, device, 1e-4, input_shapes={"x": x.shape})
    assert "overflow float16" in refusal(path, input_shapes={"x": x.shape}, dtype="float16")


@pytest.mark.parametrize(
    "arguments", ["<axis = 1> (x, three)", "<axis = -1> (x, lengths)", "<keepdims = 0> (x)"]
)
def test_parts_of_a_sequence(save, arguments):
    text = f"""m (float[2, 7] x) => (float[] y, float[] z) {{
        parts = SplitToSequence {arguments} y = SequenceAt (parts, first) z = SequenceAt (parts, last)
    }}"""
    numbers = {"three": 3, "lengths": [1, 4, 2], "first": 0, "last": -1}
    path = save(text, **{name: np.int64(number) for name, number in numbers.items()})
    assert_as_onnx_runtime(path, {"x": normal((2, 7))}, bound=0)


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.layers = nn.Conv1d(3, 8, 3), kind(8, 12, num_layers=2, bidirectional=True)

    def forward(self, x):
        return self.layers(self.conv(x).permute(2, 0, 1))[0].log_softmax(2)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size")
def test_recurrent_layers_after_convolutions(kind, device, tmp_path):
    x = normal((2, 3, 7))
    path = models.export(Reader(kind).eval(), torch.from_numpy(x), tmp_path / "m.onnx", dynamo=False)
    assert_as_onnx_runtime(path, {"x": x}, device, input_shapes={"x": x.shape})


@pytest.mark.parametrize(
    ("steps", "node", "words"),
    [
        (1025, "(x, w, w)", "1 to 1024 are supported"),
        (3, "(x, w, w, , lengths)", "must all have the full length"),
        (3, "<clip = 1.0> (x, w, w)", "clip is not supported"),
        (3, '<activations = ["Softsign"]> (x, w, w)', "must be among sigmoid, tanh, relu"),
    ],
)
def test_what_a_recurrent_layer_cannot_have(save, steps, node, words):
    text = f"m (float[{steps}, 2, 4] x) => (float[] y) {{ y = RNN {node} }}"
    assert words in refusal(save(text, w=normal((1, 4, 4)), lengths=np.int32([3, 2])))
