"""Asking each node whether it takes over its neighbour's work."""

import functools
from collections.abc import Mapping, Sequence

from graphconv.core.tensors import POINTER_ALIGNMENT
from graphconv.nodes.base import Buffer, Node
from graphconv.nodes.fusion import SecondResult, is_all_of_its_memory, lies_like
from graphconv.planning.node_fusion.dataflow import Dataflow, Origin
from graphconv.planning.structure import with_buffers


def fuse_epilogues(flow: Dataflow) -> None:
    """A node that applies an expression to another's result becomes that node's epilogue."""
    for node in flow.nodes():
        for source in node.reads if flow.is_alone(node) else ():
            if _fuse_epilogue(flow, node, source):
                break


def read_borders_in_place(flow: Dataflow) -> None:
    """A tensor is not padded if its readers can find the border's elements within it."""
    for node in flow.nodes():
        if not flow.is_alone(node) or (padding := node.as_padding()) is None:
            continue
        source, border, padded = padding
        if flow.is_output(padded) or not is_all_of_its_memory(padded) or source.storage is padded.storage:
            continue
        answers = {each: each.with_border(padded, source, border) for each in flow.readers(padded)}
        if _all_take_over(flow, node, answers):
            flow.note_origin(padded, Origin(source, border=border))


def fuse_prologues(flow: Dataflow) -> None:
    """A node works an operand out as it loads it, and the nodes that made that operand go."""
    for given in flow.nodes():
        node: Node | None = given
        while node is not None:
            node = next(filter(None, map(functools.partial(_fuse_prologue, flow, node), node.reads)), None)


def read_ends_in_place(flow: Dataflow) -> None:
    """A concatenation's first or last planes are not copied if its readers can take them as they lie."""
    for node in flow.nodes():
        if not flow.is_alone(node) or (copy := node.as_copy()) is None:
            continue
        source, part = copy
        whole = part.storage
        ends = flow.origin(whole).ends.with_part(part, source)
        if ends is None or source.storage is whole or flow.is_output(whole):
            continue
        if _all_take_over(flow, node, {each: each.with_ends(whole, ends) for each in flow.readers(whole)}):
            flow.note_origin(whole, Origin(whole, ends=ends))


def join_nodes(flow: Dataflow) -> None:
    """The last node of one convolution and the first of the next become one."""
    for node in flow.nodes():
        if not (node.may_join(flow.device) and flow.is_alone(node)):
            continue
        for operand in node.reads:
            producer = flow.producer(operand)
            if producer is None or not producer.may_join(flow.device) or not flow.is_alone(producer):
                continue
            keeps_result = not flow.serves_only(operand, node)
            joined = producer.joined_with(node, flow.device, keeps_result=keeps_result)
            if isinstance(joined, str):
                _note_refusal(flow, node, producer, joined)
            else:
                flow.remove(node)
                flow.exchange(producer, joined)
                if not keeps_result:
                    flow.note_origin(operand, Origin(operand, recomputed_by=producer))
                break


def fuse_second_results(flow: Dataflow) -> None:
    """Where others read a result too, its writer stores both that and an expression of it."""
    for node in flow.nodes():
        for source in node.reads if flow.is_alone(node) else ():
            if _fuse_second_result(flow, node, source):
                break


def gather_statistics(flow: Dataflow) -> None:
    """A node takes the statistics of its result as it stores it, which spares another a pass over it."""
    for node in flow.nodes():
        if node.measures is None or not flow.is_alone(node):
            continue
        statistic, tensor = node.measures
        # Of the nodes that write a shared buffer, only the one that writes this very tensor will accept.
        # A GPU's kernel numbers its parts within one launch, so it must not be sliced.
        for writer in [
            each for each in flow.writers(tensor) if flow.is_alone(each) or not flow.device.is_gpu
        ]:
            new_buffer = functools.partial(flow.new_buffer, writer)
            answer = writer.with_statistic(tensor, statistic, new_buffer, flow.device)
            if not isinstance(answer, str):
                flow.exchange(writer, answer[0])
                _hand_over(flow, node, answer[1])
                break
            if writer is flow.producer(tensor):
                _note_refusal(flow, node, writer, answer)


def _all_take_over(flow: Dataflow, node: Node, answers: Mapping[Node, Node | str]) -> bool:
    """The node goes if none of its readers refuses."""
    willing = {old: new for old, new in answers.items() if not isinstance(new, str)}
    for reader, answer in answers.items():
        if isinstance(answer, str):
            _note_refusal(flow, node, reader, answer)
    if not willing or len(willing) < len(answers):
        return False
    flow.remove(node)
    for old, new in willing.items():
        flow.exchange(old, new)
    return True


def _hand_over(flow: Dataflow, measurer: Node, gathered: Sequence[Buffer]) -> None:
    for old, new in measurer.given_statistic(gathered, flow.readers(measurer.writes[0])).items():
        if new is None:
            flow.remove(old)
        else:
            flow.exchange(old, new)


def _fuse_epilogue(flow: Dataflow, node: Node, source: Buffer) -> bool:
    producer = flow.producer(source)
    if producer is None or not flow.serves_only(source, node) or (offer := node.as_epilogue(source)) is None:
        return False
    epilogue, result = offer
    step = flow.step_of(producer)
    # The producer runs later than it did, and writes where the node did.
    can_move = (
        producer is step.nodes[-1] and producer.writes == (source,) and result.storage not in step.reads
    )
    if not (can_move and lies_like(source, result) and result.offset % POINTER_ALIGNMENT == 0):
        return False
    fused = producer.with_epilogue(source, epilogue)
    if isinstance(fused, str):
        _note_refusal(flow, node, producer, fused)
        return False
    flow.move_onto(producer, node)
    flow.exchange(producer, with_buffers(fused, {source: result}))
    return True


def _fuse_second_result(flow: Dataflow, node: Node, source: Buffer) -> bool:
    producer = flow.producer(source)
    if producer is None or not flow.is_alone(producer) or (offer := node.as_epilogue(source)) is None:
        return False
    second = SecondResult(*offer)
    # The work is done earlier than it was, when only what is given can be relied on.
    if any(map(flow.writers, second.fused.operands)) or second.result.offset % POINTER_ALIGNMENT:
        return False
    fused = producer.with_second_result(source, second)
    if isinstance(fused, str):
        return False
    flow.remove(node)
    flow.exchange(producer, fused)
    return True


def _fuse_prologue(flow: Dataflow, node: Node, operand: Buffer) -> Node | None:
    producer = flow.producer(operand)
    if producer is None or not flow.is_alone(producer) or flow.is_output(operand):
        return None
    others = [each for each in flow.readers(operand) if each is not node]
    if node.repairs or not all(each.repairs for each in others):
        return None
    if (offer := producer.as_prologue()) is None:
        return None
    source, prologue, result = offer
    if not is_all_of_its_memory(result) or not set(producer.reads).isdisjoint(flow.step_of(node).writes):
        return None
    fused = node.with_prologue(result, source, prologue, flow.device)
    if isinstance(fused, str):
        _note_refusal(flow, producer, node, fused)
        return None
    repairs = {each: each.with_prologue(result, source, prologue, flow.device) for each in others}
    if not _all_take_over(flow, producer, {node: fused} | repairs):
        return None
    flow.note_origin(operand, Origin(source, prologue))
    if fused.idle_copy is None:
        return fused
    original, copy = fused.idle_copy
    flow.remove(fused)
    flow.redirect({copy: original})
    return None


def _note_refusal(flow: Dataflow, left_alone: Node, refuser: Node, reason: str) -> None:
    note, earlier = f"{refuser.name} {reason}", flow.refusals.get(left_alone)
    flow.refusals[left_alone] = note if earlier is None or note in earlier else f"{earlier}; {note}"
