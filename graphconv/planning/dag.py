"""The DAG of nodes, and the order in which the steps run."""

from collections.abc import Sequence

import networkx as nx

from graphconv.nodes.base import Step


def build_dag(setup: Sequence[Step], steps: Sequence[Step]) -> "nx.DiGraph[str]":
    """Nodes carry `kind`, `operation`, `flops`, `bytes` and `step`, which is None for those that run once.

    An edge carries the names of the `buffers` that pass along it.
    """
    dag: nx.DiGraph[str] = nx.DiGraph()
    numbered = [*((None, step) for step in setup), *enumerate(steps)]
    nodes = [(index, node) for index, step in numbered for node in step.nodes]
    writers = {buffer: node.name for _, node in nodes for buffer in node.writes}
    for index, node in nodes:
        dag.add_node(
            node.name,
            kind=node.kind,
            operation=node.operation,
            flops=node.flops,
            bytes=node.bytes_moved,
            step=index,
        )
        for buffer in dict.fromkeys(node.reads):
            if buffer in writers:
                earlier = dag.get_edge_data(writers[buffer], node.name, {"buffers": ()})["buffers"]
                dag.add_edge(writers[buffer], node.name, buffers=(*earlier, buffer.name))
    nx.freeze(dag)
    return dag


def order_steps(steps: Sequence[Step]) -> tuple[Step, ...]:
    """A topological order that keeps to the order given wherever it can."""
    writers = {buffer: index for index, step in enumerate(steps) for buffer in step.writes}
    dependencies: nx.DiGraph[int] = nx.DiGraph()
    dependencies.add_nodes_from(range(len(steps)))
    dependencies.add_edges_from(
        (writers[buffer], index)
        for index, step in enumerate(steps)
        for buffer in step.reads
        if buffer in writers
    )
    return tuple(steps[index] for index in nx.lexicographical_topological_sort(dependencies))
