"""Batch, instance, group and layer norm."""

import math

from graphconv.dtypes import DType
from graphconv.errors import InvalidValueError
from graphconv.onnx_import.model import Known
from graphconv.onnx_import.site import Converter, Site, axis_in
from graphconv.operations import Value


def _eps(site: Site) -> float:
    return float(site.attribute("epsilon", 1e-5))


def _batch_norm(site: Site) -> Value:
    if site.attribute("training_mode") or any(site.node.outputs[1:]):
        raise InvalidValueError("it is in training mode: call eval() on the model before exporting it")
    weight, bias, mean, variance = (
        site.builder.value(site.operand(index), DType.FLOAT32) for index in range(1, 5)
    )
    return site.graph.batch_norm(
        site.value(0), mean, variance, weight, bias, eps=_eps(site), name=site.name()
    )


def _instance_norm(site: Site) -> Value:
    return site.graph.instance_norm(
        site.value(0), weight=site.parameter(1), bias=site.parameter(2), eps=_eps(site), name=site.name()
    )


def _group_norm(site: Site) -> Value:
    x, groups = site.value(0), site.attribute("num_groups")

    def per_channel(index: int) -> Value | None:
        """Opset 18 has one value for each group."""
        operand = site.optional(index)
        if isinstance(operand, Known) and operand.shape == (groups,) != x.shape[1:2]:
            repeated = Known(operand.name, operand.array.repeat(x.shape[1] // groups))
            return site.builder.value(repeated, DType.FLOAT32)
        return site.parameter(index)

    return site.graph.group_norm(x, groups, per_channel(1), per_channel(2), eps=_eps(site), name=site.name())


def _layer_norm(site: Site) -> Value:
    """One group, in rows whose channels are the normalised axes."""
    x = site.value(0)
    axis = axis_in(site.attribute("axis", -1), len(x.shape))
    rows = site.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    weight, bias = (value and site.reshape(value, rows.shape[1:]) for value in map(site.parameter, (1, 2)))
    return site.reshape(
        site.graph.group_norm(rows, 1, weight, bias, eps=_eps(site), name=site.name()), x.shape
    )


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
}
