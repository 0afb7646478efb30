"""A sum that several blocks share: partial results in the workspace, and a node that adds them up."""

from graphconv.core.dtypes import DType
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Step
from graphconv.nodes.gemm.split_sum import SplitSum
from graphconv.nodes.launch.result_writer import ResultWriter
from graphconv.solvers.base import ConvBuffers

# A block's sum is kept this short for accuracy's sake, whatever the time or the workspace.
MOST_TERMS_PER_SPLIT = 1 << 16


def split_writer(
    conv: ConvBuffers, splits: int, order: Shape | None = None
) -> tuple[ResultWriter, list[Step]]:
    """Where a kernel that splits its sums that many ways writes, and the steps that must follow it.

    `order` is the memory order of a partial result, by default the result's.
    """
    final = ResultWriter(conv.result)
    if splits == 1:
        return final, []
    result = conv.result.spec
    dtype = DType.INT32 if conv.problem.sources[0].dtype is DType.INT8 else DType.FLOAT32
    axes = (0, *(axis + 1 for axis in order or result.order))
    partials = conv.new_buffer("partials", TensorSpec.dense((splits, *result.shape), dtype, axes))
    total = SplitSum(operation=conv.operation, partials=partials, writer=final)
    return ResultWriter(partials.view(result.shape, partials.spec.strides[1:]), splits=splits), [
        Step.whole(total)
    ]
