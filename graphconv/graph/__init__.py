"""The graph builder. Each call checks its arguments at once and returns a value of known shape."""

from graphconv import reports
from graphconv.graph.base import snapshot
from graphconv.graph.convolving import ConvolutionMethods
from graphconv.graph.elementwise import ElementwiseMethods
from graphconv.graph.normalizing import NormMethods
from graphconv.graph.resampling import ResamplingMethods
from graphconv.graph.shaping import ShapeMethods

__all__ = ["Graph", "snapshot"]


class Graph(ConvolutionMethods, ElementwiseMethods, NormMethods, ResamplingMethods, ShapeMethods):
    """Operations on named inputs and constants. `graphconv.plan` turns it into something that runs."""

    def __repr__(self) -> str:
        return reports.graph_text(snapshot(self))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return reports.graph_mimebundle(snapshot(self))
