"""Each op and each generated graph, divided, against itself run whole.

Usage: partition_checks.py OUTCOMES [NAME ...], such as `graph N` or `exact N` for any N.
"""

import json
import re
import sys
import traceback
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import on_workers
import partition_exact
import partition_graphs
import partition_ops
import partition_windows
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.serving import orders
from matex_comm.tensorflow.calls import functions
from matex_comm.tensorflow.graphs import products
from matex_comm.tensorflow.kernels import forms, trials
from matex_comm.tensorflow.partition import rules
from matex_comm.tensorflow.partition.planning import costs, meshes
from matex_comm.tensorflow.partition.rules import base, draws
from matex_comm.tensorflow.served import caller

SIZE = world.current().size
USUAL_FEWEST, TRY = forms._FEWEST, trials._try
RULED = set(rules.RULES)
divided, windowed, shifted, notices = set(), set(), set(), []


def prepare():
    """On every rank."""

    @base.rule("DebugGradientIdentity", heavy=True)
    def begin_a_split(op):
        """A heavy op that does nothing, along the axes in its name."""
        named = re.match(r"\d+", op.node.name.split("cut_")[-1])[0]
        axes = [a if str(a) in named else None for a in range(op.rank(0))]
        return base.Rule([axes], [axes], [op.shape(0)], arithmetic=lambda _: 1)

    def watched(analysis, places, prices):
        """From 4 ranks on, and where their number allows, the mesh has two axes."""
        division = choose(analysis, places, prices)
        if SIZE > 2 and SIZE % 2 == 0:
            mesh = meshes.of_groups(division.sizes, 2, places, prices)
            division = mesh if mesh.is_sound() else division
        for node in division.steps:
            for _, step in division.cuts(node):
                divided.add(node.op)
                windows = getattr(division.analysis.rules.get(node), "windows", ())
                windowed.update([node.op] * bool(windows))
                shifted.update([node.op] * (step.label in windows))
        return division

    choose, meshes.choose, log.notice = meshes.choose, watched, notices.append
    costs.LARGE = draws._SHORTEST_RUN = products._LARGE_TRANSFORM = 0  # so these tensors count
    if SIZE == 5:  # with unequal cores
        world.current().cores = [1, 3, 1, 2, 8]


def prefer(form):
    """Even for the smallest op. None restores the usual choice."""
    forms._FEWEST = 0 if form else USUAL_FEWEST
    trials._try = (lambda each: form if form in each.forms() else forms.STOCK) if form else TRY
    trials._chosen.clear()
    caller.forget_plans()


def everywhere(function, *args):
    where = str(Path(__file__).parent), Path(__file__).stem, function.__name__, *args
    with orders.turn() as turn:
        turn.beside((on_workers.call, where), lambda: function(*args))


def undivided():
    """The script's own graphs then run, as they do without a launcher."""
    return mock.patch.object(functions, "_call", lambda *args: args[-1]())


def cut(x, axis):
    return tf.raw_ops.DebugGradientIdentity(input=x, name=f"cut_{axis}")


def compare(got, want, tolerance):
    got, want = ([np.asarray(x) for x in tf.nest.flatten(each)] for each in (got, want))
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    for ours, theirs in zip(got, want):
        room = tolerance * max(1, np.abs(theirs.astype(complex)).max(initial=0))
        np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), 0, room)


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
    compare(got, [want] * len(cuts), 2e-5)


def check_graph(number):
    """One plan must serve uneven shares, too few rows, and a length that breaks its guards."""
    run, rng = partition_graphs.graph([SIZE, number], number), np.random.default_rng(number)
    is_static = (number + SIZE) % 3 == 0
    specs = [tf.TensorSpec([11 if is_static else None, partition_graphs.WIDTH], tf.float64)] * 2
    function = tf.function(run, input_signature=specs, autograph=False)
    for lengths in [(11, 11)] if is_static else [(11, 11), (SIZE, SIZE), (1, 1), (7, 1)]:
        x, y = (rng.normal(size=(n, partition_graphs.WIDTH)) for n in lengths)
        before = _core.statistics()["divided_arithmetic"]
        got = function(x, y)
        assert _core.statistics()["divided_arithmetic"] > before or 1 in lengths, "not divided"
        with undivided():
            compare(got, function(x, y), 1e-9)


def check_exact(number):
    """On whole numbers nothing rounds, so all must be equal: results, errors and variables."""
    rng = np.random.default_rng([SIZE, number])
    ours, theirs = (partition_exact.Graph([SIZE, number], number) for _ in range(2))
    before = _core.statistics()["divided_arithmetic"]
    for lengths in [(11, 11), (SIZE, SIZE), (1, 1), (7, 1), (0, 0), (3, 4), (31, 31), (11, 11)]:
        x, y, aliased = *(partition_exact.batch(rng, n) for n in lengths), rng.random() < 0.3
        got = ours.run(x, y, aliased)
        with undivided():
            want = theirs.run(x, y, aliased)
        assert len(got) == len(want), (lengths, ours.moves, ours.failure, theirs.failure)
        for each in zip(got, want):
            np.testing.assert_array_equal(*each, err_msg=f"{lengths} {ours.moves}", strict=True)
        if isinstance(want[0], str) and ours.draws:  # whether a failed call has drawn is open
            tf.random.set_seed(1)
    assert _core.statistics()["divided_arithmetic"] > before or isinstance(want[0], str)


def check_kernels(number):
    """A convolution and its gradients, by the core or by oneDNN. Ranks get one row, or none."""
    dice = partition_ops.Dice([SIZE, number])
    kernel, strides = ([dice.one_of(1, 2, 3) for _ in range(2)] for _ in range(2))
    padding, size = dice.one_of("SAME", "SAME", "VALID"), [dice.one_of(1, 2, 4, 5) for _ in kernel]
    size = list(map(max, size, kernel)) if padding == "VALID" else size
    function, inputs = partition_ops.with_gradients(
        lambda x, w: tf.nn.conv2d(x, w, strides, padding),
        [dice.values([dice.one_of(1, 3, 7), *size, 3]), dice.values([*kernel, 3, 2])],
    )
    specs = [tf.TensorSpec(x.shape) for x in inputs]
    for place in (0, 2) if number % 2 else ():
        specs[place] = tf.TensorSpec([None, *inputs[place].shape[1:]])
    everywhere(prefer, forms.ONEDNN if number % 4 > 1 else forms.CORE)
    with mock.patch.object(forms, "write", wraps=forms.write) as write:
        got = tf.function(function, input_signature=specs, autograph=False)(*inputs)
    everywhere(prefer, None)
    assert write.call_count == 3
    compare(got, function(*map(tf.constant, inputs)), 2e-5)


def check_windows(number):
    """An op and its gradient, cut along space. Then the same plan with a guard that fails."""
    makers, dice = partition_windows.MAKERS, partition_ops.Dice([SIZE, number])
    forward, inputs = makers[number % len(makers)](dice)
    function, inputs = partition_ops.with_gradients(forward, list(map(tf.constant, inputs)))
    axes, is_open = (
        dice.one_of("01", "02", "12") if SIZE in (4, 6) else dice.one_of(1, 2),
        dice.flag(),
    )

    def both(x, other, *rest):
        *weights, dy = rest
        return function(cut(x + other, axes), *weights, dy + 0 * cut(dy, axes))

    x, *rest = inputs
    specs = [tf.TensorSpec(each.shape) for each in (x, x, *rest)]
    for place in (0, 1, -1) if is_open else ():
        specs[place] = tf.TensorSpec([None, *specs[place].shape[1:]])
    traced = tf.function(both, input_signature=specs, autograph=False)
    for other in (x * x, x[:1]) if is_open else (x * x,):
        compare(traced(x, other, *rest), function(x + other, *rest), 5e-5)


def names(size):
    """More ranks take longer on few cores, so they get fewer graphs."""
    step = {2: 1, 3: 2}.get(size, 4)
    return [
        *partition_ops.MAKERS,
        *(f"graph {n}" for n in range(size % 2, len(partition_graphs.MOVES), step)),
        *(f"exact {n}" for n in range(size % 2, len(partition_exact.MOVES), step)),
        *(f"kernels {n}" for n in range(40 // size)),
        *(f"windows {n}" for n in range((4 if size == 2 else 2) * len(partition_windows.MAKERS))),
    ]


def main():
    path, *chosen = sys.argv[1:]
    checks = {"graph": check_graph, "exact": check_exact, "kernels": check_kernels}
    checks, failures = checks | {"windows": check_windows}, {}
    everywhere(prepare)
    tf.random.set_seed(1)
    for name in chosen or names(SIZE):
        kind, _, number = name.partition(" ")
        try:
            checks[kind](int(number)) if number.isdecimal() else check_op(name)
            assert not notices, notices
        except Exception:
            failures[name] = traceback.format_exc()
            print(name, failures[name], file=sys.stderr)
            notices.clear()
    outcomes = {
        "failures": failures,
        "without a case": sorted(RULED - set(partition_ops.MAKERS) - partition_ops.UNCUT),
        "never cut along a window": sorted(windowed - shifted),
        "never divided": sorted(RULED - divided - partition_ops.UNCUT - partition_ops.SHAPE_ONLY),
    }
    with open(path, "w") as file:
        json.dump(outcomes, file, indent=1)


if __name__ == "__main__":
    main()
