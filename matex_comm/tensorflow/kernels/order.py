"""Fixes the order of a graph's costly ops, for a rank that has one core."""

from matex_comm.tensorflow.graphs.ir import Graph, Node
from matex_comm.tensorflow.partition.rules import HEAVY

_OURS = ("Matex", "Core", "_Mkl")


def one_at_a_time(graph: Graph) -> None:
    """Rank 0 has two threads for its graphs. On one core they would evict each other's data, and
    one would spin in a collective while the other has work."""
    latest: list[Node] = []
    for node in graph.nodes:
        if node.op in HEAVY or (node.op.startswith(_OURS) and node.op != "MatexCount"):
            node.control, latest = node.control + latest, [node]
