"""A kernel that stages its source in tiles can apply an expression on the way."""

from graphconv.core.devices import Device
from graphconv.nodes.base import Buffer
from graphconv.nodes.fusion import FusedExpression, Prologue, is_same_view, lies_like

# Halos and blocks of channels stage a value again. Beyond this, a pass of its own is quicker.
_MOST_STAGINGS = 2


def prologue_seconds(prologue: FusedExpression, values: float, device: Device) -> float:
    return values * len(prologue.expression.functions) * device.cpu_costs.values.function_seconds


def extended_prologue(
    staged: Buffer, own: FusedExpression, values: float, operand: Buffer, source: Buffer, more: Prologue
) -> FusedExpression | str:
    """For a node that applies `own` to that many values of `staged`, and is offered `more`."""
    fused = more.fused.then(own)
    if more.factors or not (is_same_view(operand, staged) and lies_like(source, operand)):
        return "takes a prologue only on a source of the same type and layout, without upsampling"
    if fused.varies_within_images:
        return "takes only operands that are the same throughout a sample's channel"
    if values > _MOST_STAGINGS * staged.spec.size:
        return "loads each input too often for a prologue"
    return fused.excess or fused
