"""Filters as the fp32 blocks that a boxed stage multiplies by."""

from dataclasses import dataclass

from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.boxing import Boxing


@dataclass(frozen=True, eq=False, kw_only=True)
class FilterBlocks(Node):
    """Units are blocks of channels."""

    kind = "filter_blocks"

    boxing: Boxing
    w: Buffer
    blocks: Buffer

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.w)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.blocks)

    @property
    def extent(self) -> int:
        return self.boxing.blocks

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes_moved(self) -> int:
        return self.w.spec.nbytes + self.blocks.spec.nbytes

    def run_cpu(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.cpu.filter_blocks import run

        run(self, memory, span)
