"""ONNX's own node tests, for every kind of node that from_onnx converts."""

import importlib
import pkgutil
import re

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import graphconv as gcv
from graphconv.onnx_import.converters import converters
from graphconv.onnx_import.model import OLDEST_OPSET
from tests.harness import run_poisoned

# Any input of these may be computed. The others' inputs after the first are settings, and must be constant.
TAKES_TENSORS = re.compile(
    "Add|.*Normalization|Concat|Clip|Div|Gemm|MatMul|Max|Min|Mul|PRelu|Sub|Sum|Where|Equal|Einsum|Mod|.*Integer"
)

TENSOR_TYPES = (
    "float32",
    "float16",
    "bfloat16",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "int64",
    "bool",
)

# These must be refused, and all other cases whose first input and output have a type of ours must pass.
REFUSED = re.compile(
    "training_mode|training_dropout(?!_zero)|empty_features|pad_to_empty|"
    "empty_set(?!_non)|pad_negative_pads|peepholes|pow_types_int|mod_.*float|scatternd_|tf_crop|downsample.*antialias"
)
# The expected values of these differ from those of ONNX Runtime, with which graphconv sides.
DISPUTED = re.compile(
    "count_include_pad_is_1_ceil_mode_is_True|downsample_scales_(linear|cubic)_align_corners"
)


def as_array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def cases(kind):
    """Importing a module registers its cases. collect_testcases takes seconds to import them all."""
    with np.errstate(all="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in (kind.lower(), kind.lower().removesuffix("alization")):
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    for case in node_cases._NodeTestCases:
        inputs, outputs = ([as_array(data) for data in side] for side in case.data_sets[0])
        is_ours = all(str(getattr(side[0], "dtype", None)) in TENSOR_TYPES for side in (inputs, outputs))
        if [node.op_type for node in case.model.graph.node] == [kind] and is_ours:
            yield case, inputs, outputs


def check(kind, device, path, first_constant):
    passed = 0
    for case, arrays, outputs in cases(kind):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        model.opset_import[0].version = max(model.opset_import[0].version, OLDEST_OPSET)
        named = [
            (entry.name, np.asarray(array)) for entry, array in zip(model.graph.input, arrays, strict=True)
        ]
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in named[first_constant:]
        )
        if kind in ("Dropout", "LayerNormalization", "MaxPool"):  # their other outputs are for training
            del model.graph.output[1:]
        onnx.save(model, path)
        if REFUSED.search(case.name):
            with pytest.raises(gcv.GraphConvError, match=kind):
                gcv.from_onnx(path)
            continue
        inputs = dict(named[:first_constant])
        if DISPUTED.search(case.name):
            import onnxruntime

            outputs = onnxruntime.InferenceSession(path).run(None, inputs)
        results = run_poisoned(gcv.plan(gcv.from_onnx(path), device=device), inputs, device)
        for entry, expected in zip(model.graph.output, outputs, strict=False):
            result = results[entry.name]
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), case.name
            result, expected = result.astype(np.float64), expected.astype(np.float64)
            # The cases' own bounds leave no room for sums that nearly cancel.
            floor = 1e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(result, expected, case.rtol, floor, err_msg=case.name)
        passed += 1
    return passed


@pytest.mark.parametrize(("kind", "at_least"), [("Conv", 6), ("ConvTranspose", 11)])
def test_convolutions(device, kind, at_least, tmp_path):
    for first_constant in (1, 9):
        assert check(kind, device, tmp_path / "case.onnx", first_constant) >= at_least


@pytest.mark.parametrize("kind", sorted(converters().keys() - {"Conv", "ConvTranspose", "SequenceAt"}))
@pytest.mark.sampled
def test_other_nodes(kind, tmp_path):
    for first_constant in (1, 9) if TAKES_TENSORS.fullmatch(kind) else (1,):
        assert check(kind, "cpu", tmp_path / "case.onnx", first_constant) > 0
