"""The constants of cuda_kernels/common/borders.cuh."""

from graphconv.core.tensors import Shape
from graphconv.ir.axis_maps import PadMode
from graphconv.nodes.launch.launches import Constants

_MODES = (PadMode.CONSTANT, PadMode.REFLECT, PadMode.REPLICATE, PadMode.CIRCULAR)


def border_constants(widths: Shape, mode: PadMode) -> Constants:
    """`widths` are those of the border along D, H and W."""
    pairs = zip(("DEPTH", "HEIGHT", "WIDTH"), widths, strict=True)
    return {f"{axis}_BORDER": _MODES.index(mode) if width else 0 for axis, width in pairs}
