"""Gives a rank's graph its fastest form for the CPU. What it computes changes only in rounding."""

from collections.abc import Iterator

from matex_comm.runtime import settings, world
from matex_comm.tensorflow import partition, private
from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import Graph, Node
from matex_comm.tensorflow.kernels import forms, fusion, order, trials

_MOST_THREADS = 2  # of a rank for which a formula, on one thread, beats TensorFlow's ops


def has_trials() -> bool:
    """Not under determinism, as a time may differ from run to run."""
    is_fixed = private.determinism.is_op_determinism_enabled()
    return settings.current().kernels == "auto" and not is_fixed


def improve(plan: partition.Plan) -> None:
    """A collective. All ranks make the same choices, as they must round alike."""
    graphs, threads = list(dict.fromkeys(_open(plan.graph))), world.current().threads
    # An op in one of TF 1's branches may not run, and no op that waits for it would.
    branches = set[Node]().union(*(ir.conditional(graph.nodes) for graph in graphs))

    def is_open(node: Node) -> bool:
        return _is_open(node) and node not in branches

    if has_trials():
        timed = (n for graph in graphs for n in graph.nodes if n.op in forms.TIMED and is_open(n))
        found = ((n, forms.problem(n, shapes)) for n in timed if (shapes := plan.likely_shapes(n)))
        problems = {node: problem for node, problem in found if problem}
        chosen = trials.fastest(dict.fromkeys(problems.values()))
        choices = {node: (problem, chosen[problem]) for node, problem in problems.items()}
        for graph in graphs:
            forms.restate(graph, choices)
    # A TF 1 graph leaves its reads and writes unordered, so no read may be put off.
    for graph in graphs if plan.graph.template and threads <= _MOST_THREADS else ():
        fusion.fuse(graph, is_open, plan.origins)
        if threads == 1 and settings.current().overlap:
            order.overlap_sums(graph)
        if threads == 1:
            order.one_at_a_time(graph, is_open)


def _is_open(node: Node) -> bool:
    return {reading.COMPILE, reading.MUST_COMPILE, ir.OWN}.isdisjoint(node.attrs)


def _open(graph: Graph) -> Iterator[Graph]:
    """The graphs that all ranks run, and that XLA does not compile."""
    if not graph.compiled:
        yield graph
        for body in (body for node in filter(_is_open, graph.nodes) for body in node.bodies):
            yield from _open(body)
