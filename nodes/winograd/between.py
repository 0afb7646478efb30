"""On a small image: one layer's output transform and the next one's input transform, in one kernel."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div, round_up
from graphconv.nodes.base import Buffer, Memory, Node, Span
from graphconv.nodes.fusion import is_all_of_its_memory, is_same_view
from graphconv.nodes.launch.fused import FUSED_CONSTANTS
from graphconv.nodes.launch.launches import RANGE_CONSTANTS, WARP, Launch, kernel_launch
from graphconv.nodes.winograd import cost
from graphconv.nodes.winograd.input_transform import InputArguments, WinogradInput
from graphconv.nodes.winograd.output_transform import OutputArguments, WinogradOutput
from graphconv.nodes.winograd.stage import MOST_CLUSTER

# Small blocks, so that some load while others compute. With a fourth, their registers would spill.
RESIDENT_BLOCKS, _MOST_WARPS = 3, 4
# A block has far more to do than one of either transform alone, so a part-filled wave costs more.
_FEWEST_WAVES = 2


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("output", OutputArguments),
        ("input", InputArguments),
        ("block_channels", ctypes.c_int32),
        ("output_tiles", ctypes.c_int32),
        ("input_tiles", ctypes.c_int32),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradBetween(Node):
    """Neither layer has groups. y passes through shared memory, and is written only where others need it.

    The node is one unit.
    """

    kind = "output_input_transform"

    output: WinogradOutput
    input: WinogradInput
    writes_y: bool
    most_cluster: int  # blocks that may share a sample

    @property
    def absorbed(self) -> Sequence[str]:
        return self.output.absorbed

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.output.reads

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (*(self.output.writes if self.writes_y else ()), *self.input.writes)

    @property
    def extent(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return self.output.flops + self.input.flops

    @property
    def bytes_moved(self) -> int:
        return (
            self.output.bytes_moved
            + self.input.bytes_moved
            - (1 if self.writes_y else 2) * self.output.y.spec.nbytes
        )

    @property
    def _vec_size(self) -> int:
        return max(self.output.vec_size, self.input.vec_size)

    @property
    def _items(self) -> int:
        """A block's tiles, times its runs of a warp's channels."""
        tiles = max(self.output.extent, self.input.extent) // self.output.tiling.batch
        return tiles * self.block_channels // (WARP * self._vec_size)

    @property
    def _warps(self) -> int:
        """The fewest that take the items in as many turns as the most would."""
        return ceil_div(self._items, ceil_div(self._items, _MOST_WARPS))

    @property
    def block_channels(self) -> int:
        return round_up(ceil_div(self.input.columns, self.most_cluster), WARP * self._vec_size)

    @property
    def cluster(self) -> int:
        return ceil_div(self.input.columns, self.block_channels)

    @property
    def image_bytes(self) -> int:
        y = self.output.y.spec
        return math.prod(y.shape[2:]) * self.block_channels * y.dtype.itemsize

    def seconds(self, units: int, device: Device) -> float:
        return cost.between_seconds(self, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.winograd.reference import output_input_transform

        output_input_transform(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        stages: dict[str, WinogradOutput | WinogradInput] = {"output": self.output, "input": self.input}
        launches = {name: stage.cuda_launch(Span(0, stage.extent)) for name, stage in stages.items()}
        samples = self.output.tiling.batch
        arguments = _Arguments(
            output=launches["output"].arguments,
            input=launches["input"].arguments,
            block_channels=self.block_channels,
            output_tiles=self.output.extent // samples,
            input_tiles=self.input.extent // samples,
        )
        unused = {"input.x"} if self.writes_y else {"input.x", "output.y"}
        pointers = {
            f"{name}.{field}": buffer
            for name, launch in launches.items()
            for field, buffer in launch.pointers.items()
        }
        constants = {
            **RANGE_CONSTANTS,
            **FUSED_CONSTANTS,
            "RANK": len(self.output.tiling.axes),
            "CLUSTER": self.cluster,
            "WRITES_Y": self.writes_y,
            "THREAD_LIMIT": _MOST_WARPS * WARP,
            "RESIDENT_BLOCKS": RESIDENT_BLOCKS,
        }
        launch = kernel_launch(
            "winograd_between",
            constants,
            arguments,
            {path: buffer for path, buffer in pointers.items() if path not in unused},
            blocks=samples * self.cluster,
            block=(WARP * self._warps, 1),
            declarations="\n".join(
                f"namespace {name} {{\n{launch.kernel.constants}\n}}" for name, launch in launches.items()
            ),
            shared_bytes=self.image_bytes,
        )
        return replace(launch, cluster=self.cluster)


def join(output: WinogradOutput, reader: Node, device: Device, *, keeps_result: bool) -> Node | str:
    if not isinstance(reader, WinogradInput) or not (output.may_join(device) and reader.may_join(device)):
        return "joins only the next layer's plain input transform, on a small image"
    if not (is_same_view(output.y, reader.x) and is_all_of_its_memory(output.y)):
        return "writes the tensor in another shape"
    between = WinogradBetween(
        operation=output.operation,
        output=output,
        input=reader,
        writes_y=keeps_result,
        most_cluster=MOST_CLUSTER if device.has_large_clusters else 1,
    )
    if RESIDENT_BLOCKS * between.image_bytes > device.shared_memory_bytes:
        return "has too little shared memory for the image"
    if output.tiling.batch * between.cluster < _FEWEST_WAVES * RESIDENT_BLOCKS * device.processors:
        return "is faster apart on so small a batch"
    return between
