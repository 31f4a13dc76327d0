"""On every rank: each op and each generated graph, divided, against itself run whole.

Usage: partition_checks.py OUTCOMES [NAME ...]
"""

import json
import sys
import traceback
import zlib
from unittest import mock

import numpy as np
import partition_graphs
import partition_ops
import tensorflow as tf

import matex_comm
from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.tensorflow import partition
from matex_comm.tensorflow.partition import rules
from matex_comm.tensorflow.partition.emission import taps
from matex_comm.tensorflow.partition.rules import base

SIZE = world.current().size
RULED = set(rules.RULES)
divided, notices = set(), []
log.notice = notices.append


@base.rule("DebugGradientIdentity", heavy=True)
def _begin_a_split(op):
    """A heavy op that does nothing, along the axis in its name."""
    axis = int(op.node.name.split("cut_")[-1][0])
    axes = [a if a == axis else None for a in range(op.rank(0))]
    return base.Rule([axes], [axes], [op.shape(0)], arithmetic=lambda _: 1)


class Watched(partition.Planner):
    def __init__(self, *args):
        super().__init__(*args)
        divided.update(node.op for node, step in self.steps.items() if step.span)


partition.Planner = Watched


def cut(x, axis):
    return tf.raw_ops.DebugGradientIdentity(input=x, name=f"cut_{axis}")


def compare(got, want, tolerance):
    got, want = ([np.asarray(x) for x in tf.nest.flatten(each)] for each in (got, want))
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    for ours, theirs in zip(got, want):
        room = tolerance * max(1, np.abs(theirs.astype(complex)).max(initial=0))
        np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), 0, room)
    return zlib.crc32(b"".join(x.tobytes() for x in got))


def check_op(name):
    """Cut each input along each axis, and then the output, which pulls the cut back."""
    dice = partition_ops.Dice([SIZE, zlib.crc32(name.encode())])
    function, inputs = partition_ops.MAKERS[name](dice)
    inputs = [tf.constant(x) for x in inputs]
    want = function(*inputs)
    shapes = [*(x.shape for x in inputs), tf.nest.flatten(want)[0].shape]
    cuts = [(i, axis) for i, s in enumerate(shapes) for axis, n in enumerate(s) if n >= SIZE]
    cuts = cuts[:: 1 + len(cuts) // (8 if SIZE == 2 else 4)]

    def all_cuts(*xs):
        results = []
        for place, axis in cuts:
            first, *rest = tf.nest.flatten(
                function(*(cut(x, axis) if i == place else x for i, x in enumerate(xs)))
            )
            results.append([cut(first, axis) if place == len(xs) else first, *rest])
        return results

    is_static = (SIZE + len(name)) % 2
    shapes = [[n if is_static or n < 5 else None for n in x.shape] for x in inputs]
    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, inputs)]
    before = _core.statistics()["divided_arithmetic"]
    got = tf.function(all_cuts, input_signature=specs, autograph=False)(*inputs)
    assert _core.statistics()["divided_arithmetic"] > before, "the spans were off"
    return compare(got, [want] * len(cuts), 2e-5)


def check_graph(number):
    """One plan must serve uneven shares, too few rows, and a length that breaks its guards."""
    run, rng = partition_graphs.graph([SIZE, number], number), np.random.default_rng(number)
    is_static = (number + SIZE) % 3 == 0
    specs = [tf.TensorSpec([11 if is_static else None, partition_graphs.WIDTH], tf.float64)] * 2
    function, digests = tf.function(run, input_signature=specs, autograph=False), []
    for lengths in [(11, 11)] if is_static else [(11, 11), (SIZE, SIZE), (1, 1), (7, 1)]:
        x, y = (rng.normal(size=(n, partition_graphs.WIDTH)) for n in lengths)
        before = _core.statistics()["divided_arithmetic"]
        got = function(x, y)
        assert _core.statistics()["divided_arithmetic"] > before or 1 in lengths, "not divided"
        with matex_comm.alone():
            digests.append(compare(got, function(x, y), 1e-9))
    return digests


def check_taps(number):
    """A convolution and its gradients, written as products of matrices."""
    dice = partition_ops.Dice([SIZE, number])
    kernel, strides = ([dice.one_of(1, 2, 3) for _ in range(2)] for _ in range(2))
    padding, size = dice.one_of("SAME", "SAME", "VALID"), [dice.one_of(1, 2, 4, 5) for _ in kernel]
    size = list(map(max, size, kernel)) if padding == "VALID" else size
    function, inputs = partition_ops.with_gradients(
        lambda x, w: tf.nn.conv2d(x, w, strides, padding),
        [dice.values([7, *size, 3]), dice.values([*kernel, 3, 2])],
    )
    specs = [tf.TensorSpec(x.shape) for x in inputs]
    for place in (0, 2) if number % 2 else ():
        specs[place] = tf.TensorSpec([None, *inputs[place].shape[1:]])
    with (
        mock.patch.multiple(taps, _FEWEST_WEIGHTS=1, _MOST_POSITIONS=9999),
        mock.patch.object(taps, "write", wraps=taps.write) as write,
    ):
        got = tf.function(function, input_signature=specs, autograph=False)(*inputs)
    assert write.call_count == 3
    return compare(got, function(*map(tf.constant, inputs)), 2e-5)


def main():
    path, *chosen = sys.argv[1:]
    checks = {name: (check_op, name) for name in partition_ops.MAKERS}
    # More ranks take longer on few cores, so they get fewer graphs.
    numbers = range(SIZE % 2, len(partition_graphs.MOVES), {2: 1, 3: 2}.get(SIZE, 4))
    checks |= {f"graph {number}": (check_graph, number) for number in numbers}
    checks |= {f"taps {number}": (check_taps, number) for number in range(60 // SIZE)}
    failures = {}
    for name, (check, argument) in checks.items():
        if chosen and not any(name.startswith(each) for each in chosen):
            continue
        try:
            digests = check(argument)
            assert not notices, notices
        except Exception:
            digests, failures[name] = None, traceback.format_exc()
            notices.clear()
        if any(theirs != digests for theirs in world.current().allgather(digests, name)):
            failures.setdefault(name, "the ranks' results are not bit for bit the same")
    outcomes = {
        "failures": failures,
        "checked": len(checks),
        "without a case": sorted(RULED - set(partition_ops.MAKERS) - partition_ops.UNCUT),
        "never divided": sorted(RULED - divided - partition_ops.UNCUT - partition_ops.SHAPE_ONLY),
    }
    with open(path, "w") as file:
        json.dump(outcomes, file, indent=1)


if __name__ == "__main__":
    main()
