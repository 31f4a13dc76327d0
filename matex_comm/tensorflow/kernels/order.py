"""Fixes the order of a graph's costly ops, for a rank that has one core."""

from collections.abc import Callable

from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.graphs.ir import Graph, Node
from matex_comm.tensorflow.kernels import fusion
from matex_comm.tensorflow.partition.emission.bodies import is_collective
from matex_comm.tensorflow.partition.rules import HEAVY


def overlap_sums(graph: Graph) -> None:
    """Post each sum as early as it can be, if there is a heavy op that it can then travel behind.
    In backprop that is a kernel's gradient, for which the next normalization does not wait."""
    nodes, graph.nodes = graph.nodes, []
    since: list[Node] = []  # the last collective
    for node in nodes:
        if node.op == "MatexSum":
            needed = ir.ancestors([node], within=set(since))
            if any(_is_heavy(each) for each in since if each not in needed):
                post = Node("MatexPost", "matex/MatexPost", node.inputs, node.attrs)
                post.control, node.control = node.control, [post]
                graph.nodes += [*filter(needed.__contains__, since), post]
                since = [each for each in since if each not in needed]
        since.append(node)
        if node.bodies or (is_collective(node) and node.op != "MatexStart"):
            graph.nodes += since
            since = []
    graph.nodes += since


def one_at_a_time(graph: Graph, is_open: Callable[[Node], bool]) -> None:
    """Left to itself, TensorFlow takes them in an order that differs between ranks. Rank 0's two
    threads would also evict each other's data, and one would spin while the other has work."""
    latest: list[Node] = []
    for node in filter(is_open, graph.nodes):
        if _is_heavy(node) or is_collective(node) or node.op == fusion.FORMULA:
            node.control, latest = node.control + latest, [node]


def _is_heavy(node: Node) -> bool:
    return node.op in HEAVY or (node.op.startswith(("Core", "_Mkl")) and node.op != fusion.FORMULA)
