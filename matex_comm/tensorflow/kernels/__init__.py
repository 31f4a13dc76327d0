"""Gives a rank's graph its fastest form for the CPU. What it computes changes only in rounding."""

from collections.abc import Iterator

from matex_comm.runtime import settings, world
from matex_comm.tensorflow import partition, private
from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import Graph, Node
from matex_comm.tensorflow.kernels import forms, fusion, order, trials

_MOST_THREADS = 2  # of a rank for which a formula, on one thread, beats TensorFlow's ops


def improve(plan: partition.Plan) -> None:
    """A collective. All ranks make the same choices, as they must round alike."""
    graphs = list(dict.fromkeys(_open(plan.graph)))
    nodes = [node for graph in graphs for node in graph.nodes if _is_open(node)]
    if not private.determinism.is_op_determinism_enabled():  # a time may differ from run to run
        timed = (node for node in nodes if node.op in forms.TIMED and node in plan.likely)
        found = ((node, forms.problem(node, plan.likely[node]())) for node in timed)
        problems = {node: problem for node, problem in found if problem}
        chosen = trials.fastest(set(problems.values()))
        choices = {node: (problem, chosen[problem]) for node, problem in problems.items()}
        for graph in graphs:
            forms.restate(graph, choices)
    # A TF 1 graph leaves its reads and writes unordered, so no read may be put off.
    if plan.graph.template and world.current().threads <= _MOST_THREADS:
        for graph in graphs:
            fusion.fuse(graph, _is_open, plan.origins)
            if world.current().threads == 1:
                if settings.current().overlap:
                    order.overlap_sums(graph)
                order.one_at_a_time(graph)


def _is_open(node: Node) -> bool:
    return {reading.COMPILE, reading.MUST_COMPILE, ir.OWN}.isdisjoint(node.attrs)


def _open(graph: Graph) -> Iterator[Graph]:
    """The graphs that all ranks run, and that XLA does not compile."""
    if not graph.compiled:
        yield graph
        for body in (body for node in filter(_is_open, graph.nodes) for body in node.bodies):
            yield from _open(body)
