"""Making the U or V that a training step keeps. See numerics/winograd/keeping.py."""

from dataclasses import replace

from graphconv.core.devices import Device
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.winograd.filter_transform import WinogradFilter
from graphconv.numerics.winograd.domains import Domain
from graphconv.solvers.base import ConvBuffers, Kept
from graphconv.solvers.winograd import gpu, weights


def making_steps(conv: ConvBuffers, kept: Kept, device: Device, peak: Buffer | None) -> list[Step]:
    """Of a forward convolution. They read only the tensor that has the form's role."""
    tiling, domain = kept.form.tiling(conv.problem), Domain.FP16_M32
    if kept.form.role == "x":
        steps, transform = gpu.input_stage(conv, tiling, domain, device, tiling.tiles)
        return [*steps, Step.whole(replace(transform, v=kept.values, tile_exponents=kept.exponents))]
    scan = weights.whole_scan(conv, "U", "w", conv.w, device)
    filters = WinogradFilter(
        operation=conv.operation, tiling=tiling, domain=domain, w=conv.w, u=kept.values,
        channel_exponents=kept.exponents, peaks=peak or scan.peaks,
    )  # fmt: skip
    return [Step.whole(filters)] if peak else [Step.whole(scan), Step.whole(filters)]
