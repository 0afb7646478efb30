"""graphconv: convolutions as small dataflow graphs, at an error you state, with nothing hidden."""

from graphconv.errors import GraphConvError
from graphconv.functional import conv
from graphconv.graph import Graph
from graphconv.plans import Plan, plan
from graphconv.reports import Profile, load_profile

__version__ = "0.1.0"

__all__ = ["Graph", "GraphConvError", "Plan", "Profile", "conv", "load_profile", "plan"]
