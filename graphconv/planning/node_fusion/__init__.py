"""Fusion between the nodes of neighbouring operations, once their variants are known.

The passes know no algorithm. They ask each node what it offers and what it takes: see `Node`.
"""

from graphconv.planning.node_fusion.dataflow import Dataflow
from graphconv.planning.node_fusion.fusing import (
    fuse_epilogues,
    fuse_prologues,
    fuse_second_results,
    gather_statistics,
    join_nodes,
    read_borders_in_place,
    read_ends_in_place,
)
from graphconv.planning.node_fusion.grouping import group_small_work
from graphconv.planning.node_fusion.sharing import share_preparations

# An epilogue is tried before a prologue, which is worked out again for each tile that overlaps.
PASSES = (
    share_preparations,
    fuse_epilogues,
    read_borders_in_place,
    fuse_prologues,
    read_ends_in_place,
    join_nodes,
    fuse_second_results,
    gather_statistics,
    group_small_work,
)


def fuse_nodes(flow: Dataflow) -> None:
    for fuse in PASSES:
        fuse(flow)
