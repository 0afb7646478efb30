"""A tensor is not padded in place where the convolution that reads it needs no border in memory."""

from collections.abc import Mapping
from dataclasses import replace

from graphconv.core.devices import Device
from graphconv.core.names import UniqueNames
from graphconv.ir.operations import Convolution, Operation, Pad, Program, View, readers_in
from graphconv.ir.views import Holder
from graphconv.nodes.base import Buffer
from graphconv.planning.lowering.context import LoweringContext
from graphconv.planning.lowering.convolutions import Method, lower_convolution
from graphconv.planning.lowering.operations import lower_operation
from graphconv.planning.node_fusion.dataflow import Dataflow
from graphconv.planning.node_fusion.fusing import read_borders_in_place


def without_needless_borders(
    program: Program, methods: Mapping[Operation, Method], device: Device
) -> Program:
    """The convolution then takes over the pad, and with it perhaps the work before that."""
    pads = [each for each in program.operations if isinstance(each, Pad) and each.in_place]
    if not (pads and program.fuses_nodes and device.is_gpu):
        return program
    readers, producers = readers_in(program), {each.result: each for each in program.operations}

    def is_needless(pad: Pad) -> bool:
        # These have been planned for the strides that the source has within the padded tensor.
        neighbours = [producers.get(pad.source), *(each for each in readers[pad.source] if each is not pad)]
        if any(isinstance(each, Convolution | View | Holder) for each in neighbours):
            return False
        if pad.result in program.outputs.values() or len(readers[pad.result]) != 1:
            return False
        (conv,) = readers[pad.result]
        return isinstance(conv, Convolution) and _reads_border(conv, methods[conv], pad, device)

    apart: dict[Operation, Operation] = {
        pad: replace(pad, in_place=False) for pad in pads if is_needless(pad)
    }
    return replace(program, operations=tuple(apart.get(each, each) for each in program.operations))


def _reads_border(conv: Convolution, method: Method, pad: Pad, device: Device) -> bool:
    buffers = {value: Buffer(value.name, value.spec) for value in (pad.source, *conv.operands, conv.result)}
    context = LoweringContext(conv.name, buffers, UniqueNames(), device)
    steps = [
        *lower_operation(pad, context),
        *lower_convolution(conv, method.variant, method.in_flight, context),
    ]
    flow = Dataflow(steps, [buffers[conv.result]], context.names, device)
    read_borders_in_place(flow)
    return not flow.writers(buffers[pad.result])
