"""The partitioner: from a finished graph to the graph that one rank runs in its place.

Both have the same whole arguments, outputs and effects. It is a pure function, with no MPI in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from matex_comm.tensorflow.graphs import ir, lowering, updates
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition import agreement
from matex_comm.tensorflow.partition.analysis import Analysis
from matex_comm.tensorflow.partition.containers import Containers
from matex_comm.tensorflow.partition.emission.emitter import Emitter
from matex_comm.tensorflow.partition.emission.traffic import Job
from matex_comm.tensorflow.partition.placements import WHOLE
from matex_comm.tensorflow.partition.planner import Planner


class Ranks(NamedTuple):
    rank: int
    size: int
    bucket_bytes: int = 4 << 20
    overlap: bool = True
    fuses: bool = True  # whether the core takes the optimizer's arithmetic over
    byte_cost: float = 0  # multiply-adds in the time that a sum takes for each byte


class Plan(NamedTuple):
    graph: Graph
    signature: int  # all ranks' must be equal
    splits: dict[int, tuple[int, Value]]  # for each split input of LATER: its axis and its span
    origins: dict[Node, tuple[str, bool]]  # the op that each was written for, and if it is divided


def partition(graph: Graph, ranks: Ranks, identities: Sequence[int] = ()) -> Plan:
    """This uses the graph up."""
    lowering.lower(graph)
    if ranks.fuses and graph.template:  # a TF 1 graph leaves its reads and writes unordered
        updates.fuse(graph)
    containers = Containers(graph)
    held = ir.conditional(graph.nodes)
    agreement.compare_data(graph, graph.args, containers, held)
    planner = Planner(graph, Analysis(graph, containers, held), ranks.size, ranks.byte_cost)
    job = Job(planner, ranks.rank, ranks.bucket_bytes, ranks.overlap)
    emitter = Emitter(job, graph, {})
    divided = emitter.emit([WHOLE] * len(graph.outputs))
    signature = agreement.signature(graph, identities or range(len(graph.args)), job.sent)
    return Plan(divided, signature, emitter.splits, job.origins)
