"""Small groups on the tensor cores. Those of fewer than 8 channels are merged into 8."""

from collections.abc import Iterator

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem, Direction
from graphconv.nodes.direct.grouped import WARP_CHANNELS, GroupedConv
from graphconv.solvers.base import Solver, Variant, unsupported_device
from graphconv.solvers.direct.words import words_variants

_GROUP_CHANNELS = (2, 4, 8, 16, 24, 32)


class Grouped(Solver):
    name = "grouped"

    @property
    def suffixes(self) -> tuple[str, ...]:
        forms = "fp16", "bf16", "tf32", "split"
        return tuple(f"{merged}{form}_mma" for merged in ("", "merged_") for form in forms)

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device):
            return refusal
        if not device.is_gpu or problem.is_integer:
            return "needs a GPU, and floats"
        is_strided_gradient = problem.direction is Direction.BACKWARD_DATA and set(problem.stride) != {1}
        if problem.direction is Direction.BACKWARD_WEIGHTS or is_strided_gradient:
            return "computes y, or dx at stride 1"
        if problem.groups == 1 or problem.rank != 2 or set(problem.dilation) != {1}:
            return "needs groups, an image and no dilation"
        channels = problem.group_in_channels
        is_square = channels == problem.group_out_channels and channels in _GROUP_CHANNELS
        if not is_square or problem.y.shape[1] % WARP_CHANNELS:
            return (
                f"needs channels in multiples of {WARP_CHANNELS}, and as many outputs as inputs in a group: "
                f"{', '.join(map(str, _GROUP_CHANNELS))}"
            )
        return (
            None if any(self.variants(problem, device)) else "needs a filter and a tile of x that fit on chip"
        )

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        prefix = f"{self.name}_merged" if problem.group_in_channels < WARP_CHANNELS else self.name
        return words_variants(prefix, GroupedConv, problem, device)
