"""Direct convolution on the CPU: each box's sums are kept in vector registers."""

from dataclasses import dataclass

from graphconv.nodes.base import Memory, Span
from graphconv.nodes.boxed_stage import BoxedStage


@dataclass(frozen=True, eq=False, kw_only=True)
class BoxedDot(BoxedStage):
    kind = "boxed_dot"

    def run_cpu(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.cpu.boxed_dot import run

        run(self, memory, span)
