"""Small elementwise nodes that follow one another become one launch."""

from graphconv.nodes.base import Node
from graphconv.nodes.pointwise.elementwise_group import ElementwiseGroup
from graphconv.planning.node_fusion.dataflow import Dataflow


def group_small_work(flow: Dataflow) -> None:
    last: Node | None = None
    group: ElementwiseGroup | None = None
    for node in flow.nodes() if flow.device.is_gpu else ():
        own = ElementwiseGroup.of(node) if flow.is_alone(node) else None
        if last and group and own and (group := group.followed_by(own)):
            flow.remove(node)
            flow.exchange(last, last := group)
        else:
            last, group = node, own
