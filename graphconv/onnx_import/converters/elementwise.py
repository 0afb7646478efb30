"""Arithmetic, activations, and the nodes that change nothing."""

import functools

import numpy as np
import onnx

from graphconv.errors import InvalidValueError
from graphconv.onnx_import.model import Known
from graphconv.onnx_import.signature import FLOAT_NAMES
from graphconv.onnx_import.site import Converter, Site
from graphconv.operations import Value


def _sum(site: Site) -> Value:
    return site.builder.value(functools.reduce(site.add, map(site.operand, range(len(site.operands)))))


def _subtract(site: Site) -> Value:
    other = site.operand(1)
    negated = site.constant(-other.array) if isinstance(other, Known) else site.scale(other, -1)
    return site.add(site.operand(0), negated)


def _divide(site: Site) -> Value:
    divisor = site.operand(1)
    if not isinstance(divisor, Known):
        raise InvalidValueError("only division by a constant is supported")
    with np.errstate(divide="ignore"):
        reciprocal = site.constant(1 / divisor.array.astype(np.float64))
    return site.mul(site.value(0), reciprocal)


def _clip(site: Site) -> Value:
    low, high = site.number(1, "min"), site.number(2, "max")
    if low is None and high is None:
        return site.value(0)
    if low is not None and high is not None:
        low = min(low, high)
    return site.graph.clamp(site.value(0), min=low, max=high, name=site.name())


def _leaky_relu(site: Site) -> Value:
    return site.graph.leaky_relu(
        site.value(0), negative_slope=site.attribute("alpha", 0.01), name=site.name()
    )


def _parametric_relu(site: Site) -> Value:
    graph, x, slope = site.graph, site.value(0), site.operand(1)
    if isinstance(slope, Known) and slope.array.size == 1:
        return graph.leaky_relu(x, negative_slope=float(slope.array.item()), name=site.name())
    negative = site.mul(graph.clamp(x, max=0, name=site.name()), slope)
    return site.add(graph.relu(x, name=site.name()), negative)


def _gelu(site: Site) -> Value:
    return site.graph.gelu(site.value(0), approximate=site.attribute("approximate", "none"), name=site.name())


def _ramp(site: Site, slope: float, offset: float) -> Value:
    line = site.add(site.scale(site.value(0), slope), site.constant(offset))
    return site.graph.clamp(line, min=0, max=1, name=site.name())


def _swish(site: Site) -> Value:
    x, slope = site.value(0), site.attribute("alpha", 1.0)
    if slope == 1:
        return site.graph.silu(x, name=site.name())
    return site.mul(x, site.graph.sigmoid(site.scale(x, slope), name=site.name()))


def _dropout(site: Site) -> Value:
    if site.number(2, "training_mode") and site.number(1, "ratio") != 0:
        raise InvalidValueError("it is in training mode: call eval() on the model before exporting it")
    return site.value(0)


def _cast(site: Site) -> Value:
    """The whole graph has one float type."""
    like = site.optional(1)
    if isinstance(like, Value):
        return site.value(0)
    target = like.array.dtype if like else onnx.helper.tensor_dtype_to_np_dtype(site.attribute("to"))
    if target.name not in FLOAT_NAMES:
        raise InvalidValueError(f"only casts between floats are supported, not to {target}")
    return site.value(0)


CONVERTERS: dict[str, Converter] = {
    "Add": _sum,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Div": _divide,
    "Dropout": _dropout,
    "Gelu": _gelu,
    "HardSigmoid": lambda site: _ramp(site, site.attribute("alpha", 0.2), site.attribute("beta", 0.5)),
    "HardSwish": lambda site: site.mul(site.value(0), _ramp(site, 1 / 6, 0.5)),
    "Identity": lambda site: site.value(0),
    "LeakyRelu": _leaky_relu,
    "Mul": lambda site: site.mul(site.operand(0), site.operand(1)),
    "Neg": lambda site: site.scale(site.value(0), -1),
    "PRelu": _parametric_relu,
    "Relu": lambda site: site.graph.relu(site.value(0), name=site.name()),
    "Sigmoid": lambda site: site.graph.sigmoid(site.value(0), name=site.name()),
    "Tanh": lambda site: site.graph.tanh(site.value(0), name=site.name()),
    "Sub": _subtract,
    "Sum": _sum,
    "Swish": _swish,
}
