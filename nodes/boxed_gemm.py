"""Convolution on the CPU as one matrix product for each box, with im2col before it or col2im after."""

from dataclasses import dataclass

from graphconv.nodes.base import Memory, Span
from graphconv.nodes.boxed_stage import BoxedStage


@dataclass(frozen=True, eq=False, kw_only=True)
class BoxedGemm(BoxedStage):
    kind = "boxed_gemm"

    def run_cpu(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.cpu.boxed_gemm import run

        run(self, memory, span)
