"""A sum that several blocks share: partial results in the workspace, and a node that adds them up."""

from graphconv.dtypes import DType
from graphconv.nodes.base import Step
from graphconv.nodes.result_writer import ResultWriter
from graphconv.nodes.split_sum import SplitSum
from graphconv.solvers.base import Site
from graphconv.tensors import Shape, TensorSpec

# A block's sum is kept this short for accuracy's sake, whatever the time or the workspace.
MOST_TERMS_PER_SPLIT = 1 << 16


def split_writer(site: Site, splits: int, order: Shape | None = None) -> tuple[ResultWriter, list[Step]]:
    """Where a kernel that splits its sums that many ways writes, and the steps that must follow it.

    `order` is the memory order of a partial result, by default the result's.
    """
    final = ResultWriter(site.result, site.bias, site.residual, site.epilogue)
    if splits == 1:
        return final, []
    result = site.result.spec
    dtype = DType.INT32 if site.problem.sources[0].dtype is DType.INT8 else DType.FLOAT32
    axes = (0, *(axis + 1 for axis in order or result.order))
    partials = site.new_buffer("partials", TensorSpec.dense((splits, *result.shape), dtype, axes))
    total = SplitSum(operation=site.operation, partials=partials, writer=final)
    return ResultWriter(partials.view(result.shape, partials.spec.strides[1:]), splits=splits), [
        Step.whole(total)
    ]
