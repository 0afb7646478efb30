"""What the Hopper kernels that copy patches of x can do on the way in: a prologue, a border, and parts."""

import ctypes
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from graphconv.core.devices import Device
from graphconv.core.tensors import POINTER_ALIGNMENT, Shape, TensorSpec
from graphconv.ir.axis_maps import PadMode
from graphconv.nodes.base import Buffer, Node, present
from graphconv.nodes.fusion import Border, Ends, FusedExpression, Prologue, is_same_view
from graphconv.nodes.gemm.implicit_gemm import Operand
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.hopper.convolution import HopperConvolution
from graphconv.nodes.hopper.launch import DestinationArguments, hopper_launch
from graphconv.nodes.launch.borders import border_constants
from graphconv.nodes.launch.fused import FusedArguments, FusedLaunch
from graphconv.nodes.launch.launches import Constants, KernelLaunch
from graphconv.nodes.launch.tensor_maps import TensorMap, images_map, images_strides

# A thread holds the operands of a chunk of channels in registers: two of float32, or four of 16 bits.
_MOST_PROLOGUE_BYTES = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchConvolution(HopperConvolution):
    """`problem` is a forward convolution at stride 1. With a `border`, that is what its padding holds."""

    prologue: FusedExpression = field(default_factory=FusedExpression)
    border: Border = field(default_factory=Border)
    ends: Ends = field(default_factory=Ends)

    @abstractmethod
    def arranged(self, values: Sequence[int], fill: int) -> Shape:
        """One for each spatial axis, along the kernel's D, H and W."""

    @abstractmethod
    def map_grid(self, x: TensorSpec) -> Shape:
        """How the copy engine counts the points of x."""

    def fitted(self) -> Self | str:
        """With its tiles laid out again, after a change to what it reads."""
        return self

    @property
    def absorbed(self) -> Sequence[str]:
        return [*self.prologue.names, *self.border.names, *super().absorbed]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        x = self.left.packed
        others = (each for each in super().reads if each is not x.storage or not self.ends.cover(x))
        return (*others, *present(*self.ends), *self.prologue.reads)

    def with_prologue(
        self, operand: Buffer, source: Buffer, prologue: Prologue, device: Device
    ) -> Node | str:
        fused = prologue.fused.then(self.prologue)
        if prologue.factors or source.spec.dtype.itemsize != 2:
            return "takes a prologue only on 16-bit values, and without upsampling"
        if fused.varies_within_images:
            return "takes only operands that are the same throughout a sample's channel"
        if (
            sum(each.spec.dtype.itemsize for each in fused.operands if each.spec.strides[1])
            > _MOST_PROLOGUE_BYTES
        ):
            return "has no registers for so many operands"
        if refusal := self.cannot_read(operand, source) or fused.excess:
            return refusal
        node = replace(self, left=Operand(source), prologue=fused).fitted()
        if isinstance(node, str):
            return node
        own_pass = 2 * source.spec.nbytes / device.bandwidth + device.gpu_costs.streaming.launch_seconds
        is_quicker = node.seconds(1, device) < self.seconds(1, device) + own_pass
        return node if is_quicker else "loads each input too often for a prologue"

    def with_border(self, operand: Buffer, source: Buffer, border: Border) -> Node | str:
        problem = self.problem
        if border.mode is PadMode.CIRCULAR or self.border:
            return "reads one border, which is reflected or replicated"
        for amounts, own, taps, step in zip(
            border.amounts, problem.padding, problem.filter_shape, problem.dilation, strict=True
        ):
            farthest = max(amounts) * (2 if border.mode is PadMode.REFLECT else 1)
            if farthest and (any(own) or farthest > (taps - 1) * step):
                return "reads a border only where each window holds what it repeats"
        if refusal := self.cannot_read(operand, source):
            return refusal
        padding = tuple(
            amounts if any(amounts) else own
            for amounts, own in zip(border.amounts, problem.padding, strict=True)
        )
        problem = replace(problem, x=source.spec, padding=padding)
        return replace(self, problem=problem, left=Operand(source), border=border).fitted()

    def with_ends(self, operand: Buffer, ends: Ends) -> Node | str:
        if self.prologue or self.border:
            return "reads its input in parts only as it is"
        refusals = (self.cannot_read(operand, end) for end in filter(None, ends))
        return next(filter(None, refusals), None) or replace(self, ends=ends)

    def cannot_read(self, operand: Buffer, source: Buffer) -> str | None:
        if not is_same_view(operand, self.left.packed) or super().reads.count(operand.storage) > 1:
            return "reads only its input in another way"
        has_map = images_strides(source.spec, self.map_grid(source.spec)) is not None
        if source.spec.dtype != operand.spec.dtype or source.offset % POINTER_ALIGNMENT or not has_map:
            return "needs a source of the same type that is channels-last and aligned"
        return None

    @property
    def destination_arguments(self) -> DestinationArguments:
        arguments = self.destination.arguments
        arguments.strides.space = self.arranged(self.writer.result.spec.strides[2:], 0)
        arguments.writer.epilogue = self.writer.launch.arguments(lambda strides: self.arranged(strides, 0))
        return arguments

    @property
    def prologue_arguments(self) -> FusedArguments:
        return FusedLaunch(self.prologue).arguments()

    def x_maps(self, box: Shape) -> dict[str, TensorMap]:
        """A missing end gets the map of another part, since padding beyond it is still fetched."""
        x, (front, back) = self.left.packed, self.ends
        inner = (front or back or x) if self.ends.cover(x) else x
        parts = {"x": inner, "front": front or inner, "back": back or inner} if front or back else {"x": x}
        return {name: images_map(part, self.map_grid(part.spec), box) for name, part in parts.items()}

    def patch_launch(
        self,
        name: str,
        constants: Constants,
        arguments: ctypes.Structure,
        maps: Mapping[str, TensorMap],
        **pointers: Buffer,
    ) -> KernelLaunch:
        prologue = FusedLaunch(self.prologue)
        constants = {
            **border_constants(self.arranged(self.border.widths(self.problem.rank), 0), self.border.mode),
            "RANK": 3,
            "HAS_ENDS": any(self.ends),
            "HAS_PROLOGUE": bool(self.prologue),
            **constants,
        }
        return hopper_launch(
            name,
            constants,
            arguments,
            maps,
            self.destination,
            self.blocks,
            declarations=prologue.declaration("PrologueExpression", CHUNK),
            pointers={**pointers, **prologue.pointers("prologue")},
        )
