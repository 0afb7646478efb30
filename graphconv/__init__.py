"""graphconv: convolutions as small dataflow graphs, at an error you state, with nothing hidden."""

from graphconv.errors import GraphConvError
from graphconv.functional import conv
from graphconv.graph import Graph
from graphconv.plans import Plan, plan

__version__ = "0.1.0"

__all__ = ["Graph", "GraphConvError", "Plan", "conv", "plan"]
