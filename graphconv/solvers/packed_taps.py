"""A network's first convolution has too few channels for the tensor cores. Some of its taps become channels.

One kernel gathers all the taps on chip: see nodes/direct/stem.py. The other variants copy x first. Along each
axis a window of x is packed into one point: either the whole filter's, or one stride's worth, which leaves a
shorter filter of stride 1. A 7×7 filter of stride 2 on 3 channels is then 4×4 on 12.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.direct.stem import StemConv
from graphconv.nodes.gemm.tap_pack import TapPack
from graphconv.nodes.hopper.config import not_hopper
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.solvers.base import ConvBuffers, Solver, Variant, unsupported_device
from graphconv.solvers.direct.words import words_variants
from graphconv.solvers.implicit_gemm.hopper import hopper_variants
from graphconv.solvers.implicit_gemm.patch_weights import patch_weights_variants
from graphconv.solvers.implicit_gemm.resident import resident_variants
from graphconv.solvers.operands.data_gradient import as_forward
from graphconv.solvers.operands.rearranging import copy_step
from graphconv.solvers.retelling import Retold

_STEP_TERMS = 16  # of one product on the tensor cores
_MOST_CHANNELS, _MOST_TERMS = 8, 64


def window_of(problem: ConvProblem) -> Shape:
    """Whole filters go in while they fill a step that is begun, and the width's last, as a halo serves it."""
    window = list(map(min, problem.stride, problem.filter_shape))
    room = round_up(problem.group_in_channels * math.prod(window), _STEP_TERMS)
    for axis, taps in enumerate(problem.filter_shape):
        if problem.group_in_channels * math.prod(window) // window[axis] * taps <= room:
            window[axis] = taps
    return tuple(window)


def as_packed(problem: ConvProblem) -> ConvProblem:
    window, ones = window_of(problem), (1,) * problem.rank
    terms = round_up(problem.group_in_channels * math.prod(window), _STEP_TERMS)
    taps = tuple(map(ceil_div, problem.filter_shape, window))
    space = (outputs + count - 1 for outputs, count in zip(problem.y.shape[2:], taps, strict=True))
    x = TensorSpec.activations((problem.x.shape[0], terms, *space), problem.x.dtype, channels_last=True)
    w = TensorSpec.activations((problem.w.shape[0], terms, *taps), problem.w.dtype, channels_last=True)
    return ConvProblem(x, w, problem.y, ones, ((0, 0),) * problem.rank, ones, 1, problem.direction)


@dataclass(frozen=True)
class PackedTapsVariant(Retold):
    problem: ConvProblem
    device: Device

    @property
    def name(self) -> str:
        return self.inner.name.replace("implicit_gemm", PackedTaps.name)

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        problem, packed, window = self.problem, as_packed(self.problem), window_of(self.problem)
        x, w = conv.new_buffer("x_taps", packed.x), conv.new_buffer("w_taps", packed.w)
        before = tuple(before for before, _ in problem.padding)
        of_x = TapPack(
            operation=conv.operation,
            label="x",
            x=conv.x,
            y=x,
            window=window,
            stride=problem.stride,
            padding=before,
        )
        inner = self.inner.lower(replace(conv, problem=packed, x=x, w=w), in_flight)
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return [Step.whole(of_x), *inner, *self._unpacking(conv, w)]
        of_w = replace(of_x, label="w", x=conv.w, y=w, stride=window, padding=(0,) * problem.rank)
        return [Step.whole(of_w), Step.whole(of_x), *inner]

    def _unpacking(self, conv: ConvBuffers, packed: Buffer) -> list[Step]:
        """Into a filter of whole windows, and from there without the taps that fill those up."""
        window, (filters, channels), taps = (
            window_of(self.problem),
            self.problem.w.shape[:2],
            packed.spec.shape[2:],
        )
        filled = (filters, channels, *map(operator.mul, taps, window))
        whole = conv.new_buffer(
            "w_windows", TensorSpec.activations(filled, packed.spec.dtype, channels_last=True)
        )
        shape, source, target = [filters, channels], [*packed.spec.strides[:2]], [*whole.spec.strides[:2]]
        for axis, (count, size) in enumerate(zip(taps, window, strict=True)):
            shape += count, size
            source += packed.spec.strides[2 + axis], channels * math.prod(window[axis + 1 :])
            target += size * whole.spec.strides[2 + axis], whole.spec.strides[2 + axis]
        return [
            copy_step(conv, "unpack", packed.view(shape, source), whole.view(shape, target), self.device),
            copy_step(conv, "crop", whole.view(conv.w.spec.shape, whole.spec.strides), conv.w, self.device),
        ]


class PackedTaps(Solver):
    name = "packed_taps"

    @property
    def suffixes(self) -> tuple[str, ...]:
        kernels = "mma", "wgmma", "halo", "wgmma_streamk", "halo_streamk", "resident", "patches"
        return (
            "tf32_mma",
            "split_mma",
            *(f"{form}_{kernel}" for form in ("fp16", "bf16") for kernel in kernels),
        )

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device):
            return refusal
        if not device.is_gpu or problem.is_integer:
            return "needs a GPU, and floats"
        if problem.direction is Direction.BACKWARD_DATA and set(problem.stride) != {1}:
            return "needs stride 1 for a data gradient"
        forward = as_forward(problem)
        if forward.groups > 1 or forward.group_in_channels > _MOST_CHANNELS or set(forward.dilation) != {1}:
            return f"needs at most {_MOST_CHANNELS} input channels, one group and no dilation"
        if any(self.variants(problem, device)):
            return None
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return _refusal_to_copy(problem, device) or "leaves a filter that the Hopper GEMM does not take"
        return "needs a filter and a tile of x that fit in shared memory"

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        yield from words_variants(self.name, StemConv, problem, device)
        if _refusal_to_copy(problem, device) is None:
            packed = as_packed(problem)
            for variants in (hopper_variants, resident_variants, patch_weights_variants):
                yield from (PackedTapsVariant(each, problem, device) for each in variants(packed, device))


def _refusal_to_copy(problem: ConvProblem, device: Device) -> str | None:
    if refusal := not_hopper(device):
        return refusal
    if problem.direction is Direction.BACKWARD_DATA or problem.x.dtype.itemsize != 2:
        return "needs 16-bit tensors for a weight gradient"
    packed = as_packed(problem)
    if math.prod(window_of(problem)) == 1 or packed.x.shape[1] > _MOST_TERMS:
        return f"needs two or more taps that fit in {_MOST_TERMS} channels"
    padded = (
        size + sum(map(abs, pads)) for size, pads in zip(problem.x.shape[2:], problem.padding, strict=True)
    )
    if max(packed.x.size // _STEP_TERMS, *padded, *problem.stride) > INDEX_LIMIT // 2:
        return f"counts its points up to {INDEX_LIMIT // 2:,}: split the input"
    return None
