"""How values pass into and out of the bodies of loops and branches."""

from typing import NamedTuple

from matex_comm.tensorflow.graphs.ir import Graph, Node

# Ours: the backward function of a call under a tape, as a body that runs at some later time.
LATER = "_Later"
MEASURES = ("Shape", "ShapeN", "Size", "Rank")  # these read no values, so they take any placement


class Flow(NamedTuple):
    feeds: list[int | None]  # for each argument of a body, the op's input; None for new data
    results: list[Graph]  # the bodies whose outputs are the op's
    loops: bool  # whether those outputs are also the next turn's arguments


def flow_of(node: Node) -> Flow | None:
    if not node.bodies or node.bodies[0].compiled:
        return None
    inputs, args = len(node.inputs), len(node.bodies[0].args)
    if node.op.endswith("While"):
        return Flow(list(range(inputs)), node.bodies[1:], True)
    if node.op.endswith(("If", "Case")):
        return Flow(list(range(1, inputs)), node.bodies, False)
    return (
        Flow([*[None] * (args - inputs), *range(inputs)], [], False) if node.op == LATER else None
    )
