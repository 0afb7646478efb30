"""A graph's norms. Their parameters may be of any float type, and the result is of the input's."""

from graphconv.core.dtypes import DType
from graphconv.core.errors import InvalidValueError
from graphconv.core.sizes import whole_number
from graphconv.core.tensors import TensorSpec
from graphconv.graph.base import GraphBase, label
from graphconv.ir.norm_arguments import checked_eps
from graphconv.ir.operations import Normalization, NormStatistics, Value


class NormMethods(GraphBase):
    def batch_norm(
        self,
        input: Value,
        running_mean: Value,
        running_var: Value,
        weight: Value | None = None,
        bias: Value | None = None,
        *,
        eps: float = 1e-5,
        name: str | None = None,
    ) -> Value:
        """As in inference: the statistics are the given ones."""
        what = label("batch_norm", name)
        channels = self._channels(what, input)
        self._check_per_channel(what, channels, running_mean=running_mean, running_var=running_var)
        return self._normalize(
            "batch_norm", input, channels, weight, bias, eps, name, running_mean, running_var
        )

    def group_norm(
        self,
        input: Value,
        num_groups: int,
        weight: Value | None = None,
        bias: Value | None = None,
        *,
        eps: float = 1e-5,
        name: str | None = None,
    ) -> Value:
        what = label("group_norm", name)
        channels = self._channels(what, input)
        groups = whole_number(num_groups, f"{what}: num_groups", minimum=1)
        if channels % groups:
            raise InvalidValueError(
                f"{what}: num_groups={groups} must divide the input's {channels} channels"
            )
        return self._normalize("group_norm", input, groups, weight, bias, eps, name)

    def instance_norm(
        self,
        input: Value,
        *,
        weight: Value | None = None,
        bias: Value | None = None,
        eps: float = 1e-5,
        name: str | None = None,
    ) -> Value:
        """By each sample's own statistics. With running statistics it is `batch_norm`."""
        channels = self._channels(label("instance_norm", name), input, least_axes=3)
        return self._normalize("instance_norm", input, channels, weight, bias, eps, name)

    def _normalize(
        self,
        kind: str,
        input: Value,
        groups: int,
        weight: Value | None,
        bias: Value | None,
        eps: float,
        name: str | None,
        mean: Value | None = None,
        variance: Value | None = None,
    ) -> Value:
        what = label(kind, name)
        given = {role: value for role, value in (("weight", weight), ("bias", bias)) if value is not None}
        self._check_per_channel(what, input.shape[1], **given)
        eps = checked_eps(eps, f"{what}: eps")
        result = self._result(kind, name, input.spec)
        return self._append(
            Normalization(result.name, input, result, kind, groups, eps, weight, bias, mean, variance)
        )

    def _channels(self, what: str, input: Value, least_axes: int = 2) -> int:
        self._check_floats(what, input=input)
        if len(input.shape) < least_axes or 0 in input.shape[1:]:
            raise InvalidValueError(
                f"{what}: the input has shape {input.shape}; it must be (N, C, space...) with at least "
                f"{least_axes} axes, and only the batch may be empty"
            )
        return input.shape[1]

    def _check_per_channel(self, what: str, channels: int, **parameters: Value) -> None:
        self._check_floats(what, **parameters)
        for role, value in parameters.items():
            if value.shape != (channels,):
                raise InvalidValueError(
                    f"{what}: {role} has shape {value.shape}, and needs one value for each channel: "
                    f"{(channels,)}"
                )


def norm_statistics(
    graph: NormMethods, input: Value, groups: int, eps: float, joins_samples: bool, name: str
) -> Value:
    kind = NormStatistics.kind
    shape = 2 if joins_samples else 2 * input.shape[0], graph._channels(label(kind, name), input)
    eps = checked_eps(eps, f"{label(kind, name)}: eps")
    result = graph._result(kind, name, TensorSpec.dense(shape, DType.FLOAT32))
    return graph._append(NormStatistics(result.name, input, result, groups, eps, joins_samples))
