"""The partitioner: from a finished graph to the graph that one rank runs in its place.

Both have the same whole arguments, outputs and effects, but for the variables marked as shards. It
is a pure function, with no MPI in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from matex_comm.tensorflow.graphs import cudnn, ir, lowering, products, reading, rounding, updates
from matex_comm.tensorflow.graphs.ir import Graph, Node
from matex_comm.tensorflow.partition import agreement, sourcing
from matex_comm.tensorflow.partition.accelerators import batches, gpu_ops, preludes, programs
from matex_comm.tensorflow.partition.analysis import Analysis
from matex_comm.tensorflow.partition.containers import Containers
from matex_comm.tensorflow.partition.emission.emitter import Emitter
from matex_comm.tensorflow.partition.emission.traffic import Job
from matex_comm.tensorflow.partition.planning import meshes, variables, weights
from matex_comm.tensorflow.partition.planning.costs import Prices
from matex_comm.tensorflow.partition.planning.meshes import Division, Doubt


class Ranks(NamedTuple):
    rank: int
    size: int
    bucket_bytes: int = 4 << 20
    overlap: bool = True
    fuses: bool = True  # whether the core takes the optimizer's arithmetic over
    byte_cost: float = 0  # multiply-adds in the time that a sum takes for each byte
    on_gpu: bool = False  # where two ranks that run the same op may round apart
    on_one_host: bool = True
    rows: int | None = None  # of the data that the graph has been seen to get
    sources: sourcing.Sources | None = None  # None where every rank has run the script
    has_gpu_op: bool = False  # whether NCCL can serve a graph that is not compiled
    hosts: Sequence[str] = ()  # by rank
    cores: Sequence[int] = ()  # by rank


class Plan(NamedTuple):
    graph: Graph
    signature: int  # all ranks' must be equal
    doubt: Doubt  # for which `Ranks.rows` there may be a much better plan
    origins: dict[Node, tuple[Node, bool]]  # the op that each was written for, and if it is divided
    splits_text: str  # the mesh and what it cuts, in words
    division: Division

    def likely_shapes(self, node: Node) -> list[tuple[int, ...]] | None:
        """Those of the inputs and outputs of an op that is a rank's part of one of its kind."""
        source, _ = self.origins.get(node, (node, False))
        return self.division.likely_shapes(source) if source.op == node.op else None


def partition(graph: Graph, ranks: Ranks, identities: Sequence[int] = ()) -> Plan:
    """This uses the graph up."""
    may_shard = bool(graph.template and ranks.sources) and not ranks.on_gpu
    cudnn.hide_reserves(graph)
    lowering.lower(graph)
    products.restate(graph, ranks.size)
    if ranks.on_gpu:
        rounding.restate_scatters(graph)
    elif ranks.fuses and graph.template:  # a TF 1 graph leaves its reads and writes unordered
        if len(set(ranks.hosts)) < ranks.size:
            for caller, call in _programs(graph):
                updates.take_out(caller, call, ranks.rows)
        updates.fuse(graph, lambda shape: may_shard and weights.may_shard(shape, ranks.on_one_host))
    if ranks.sources:
        sourcing.mark(graph, ranks.sources)
    calls = [node for node in graph.walk() if node.op == reading.PROGRAM]
    shares_updates = ranks.on_one_host and any(node.op == updates.UPDATE for node in graph.walk())
    inner = [_program(node.bodies.pop(), ranks, shares_updates) for node in calls]
    plans = [plan for plan, _ in inner]
    for number, node in enumerate(calls):
        node.set(_number=number)
    plan = _divide(graph, graph.args, ranks, identities, may_shard, shares_updates)
    for caller, node in _programs(plan.graph):
        program, prelude = inner[node.attr("_number")]
        programs.call(caller, node, program.graph)
        if prelude:
            preludes.insert(caller, node, prelude)
    cudnn.restore_reserves(plan.graph)
    if ranks.on_gpu:
        batches.keep_on_host(plan.graph)
    if ranks.has_gpu_op and graph.template:  # a TF 1 session may hide the GPU
        gpu_ops.keep_on_gpu(plan.graph)
    return plan._replace(
        signature=hash(tuple(each.signature for each in (plan, *plans))),
        doubt=max(each.doubt for each in (plan, *plans)),
        splits_text=[plan, *plans][-1].splits_text,
    )


def _programs(top: Graph) -> list[tuple[Graph, Node]]:
    """The calls of compiled programs, each with its graph."""
    return [(each, n) for each in top.graphs() for n in each.nodes if n.op == reading.PROGRAM]


def _program(graph: Graph, ranks: Ranks, shares_updates: bool) -> tuple[Plan, Graph | None]:
    """With its prelude. If it cannot be one program, XLA takes each run of its ops."""
    plan = _divide(graph, [], ranks, (), False, shares_updates)
    if not (
        programs.has_fixed_sizes(graph, plan.division) and programs.can_compile(graph, plan.graph)
    ):
        return plan, None
    prelude = preludes.lift(plan.graph)
    programs.compile_whole(plan.graph, ranks.on_gpu)
    return plan, prelude


def _divide(
    graph: Graph,
    data: list[Node],
    ranks: Ranks,
    identities: Sequence[int],
    may_shard: bool,
    shares_updates: bool,
) -> Plan:
    containers = Containers(graph)
    held = ir.conditional(graph.nodes) | sourcing.own_in(graph)
    if not ranks.sources:
        agreement.compare_data(graph, data, containers, held)
    analysis = Analysis(graph, containers, held)
    shardable = variables.shardable(graph, analysis) if may_shard else ()
    prices = Prices(ranks.byte_cost, shares_updates, shardable, not ranks.on_one_host, ranks.rows)
    names = list(ranks.hosts or [""] * ranks.size)
    places = meshes.Places(ranks.rank, list(map(names.index, names)), ranks.cores)
    division = meshes.choose(analysis, places, prices)
    job = Job(division, ranks.rank, ranks.bucket_bytes, ranks.overlap, ranks.on_gpu)
    divided = Emitter(job, graph).emit([division.whole] * len(graph.outputs))
    identities = identities or range(len(graph.args))
    signature = agreement.signature(graph, identities, job.sent, divided)
    doubt = meshes.doubt(division, prices)
    return Plan(divided, signature, doubt, job.origins, division.describe(), division)
