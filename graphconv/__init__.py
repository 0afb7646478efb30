"""graphconv: convolutions as small dataflow graphs, at an error you state, with nothing hidden."""

from graphconv.errors import GraphConvError
from graphconv.functional import conv, conv_backward_data, conv_backward_weights, conv_transpose
from graphconv.graph import Graph
from graphconv.onnx_import import from_onnx
from graphconv.planning.packing import pack
from graphconv.plans import Plan, plan
from graphconv.reports import Profile, load_profile

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "GraphConvError",
    "Plan",
    "Profile",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "from_onnx",
    "load_profile",
    "pack",
    "plan",
]
