"""Each form of a heavy op against TensorFlow's own, and the choice among them."""

import time

import numpy as np
import pytest
import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.kernels import forms, trials

EQUATIONS = [
    *("ab,bc->ac", "ba,cb->ca", "abc,cde->abde", "abde,abc->cde", "aecd,abcd->acbe"),
    *("acbe,aecd->abcd", "abcd,cde->abe", "ab,b->a", "a,b->ab", "a,a->", "abc,adc->bd"),
    "...ab,...bc->...ac",
]


@pytest.fixture(autouse=True)
def small_ops_count(monkeypatch):
    monkeypatch.setattr(forms, "_FEWEST", 0)


def whole_numbers(random, shape):
    """Their sums are exact in any order, and they have ties."""
    return random.integers(-3, 4, shape).astype("float32")


def check(rewritten, op, inputs, shapes=None):
    """`shapes` stands for the inputs' where the plan has guessed those wrong."""
    want, tried = op(*inputs).numpy(), []
    likely = [*(shapes or (np.shape(x) for x in inputs)), tuple(max(n, 2) for n in want.shape)]
    for form in (forms.CORE, forms.ONEDNN):

        def rewrite(graph, form=form):
            [node] = [node for node in graph.nodes if node.op in forms.CORE_OPS]
            if (problem := forms.problem(node, likely)) and form in problem.forms():
                tried.append(form)
                forms.restate(graph, {node: (problem, form)})

        [got], _ = rewritten(op, inputs, rewrite)
        np.testing.assert_array_equal(got, want, form, strict=True)
    assert forms.CORE in tried


@pytest.mark.parametrize("equation", EQUATIONS)
@pytest.mark.parametrize("seed", range(4))
def test_an_einsum(rewritten, equation, seed):
    random, terms = np.random.default_rng(seed), equation.replace("...", "x").split("->")[0]
    lengths = dict(zip("abcdex", random.choice([1, 2, 3, 7], 6)))
    lengths["ab"[seed % 2]] *= seed < 3
    inputs = [whole_numbers(random, [lengths[k] for k in term]) for term in terms.split(",")]
    inputs = [x.astype("float64") for x in inputs] if seed == 1 else inputs
    shapes = [(4,) * x.ndim for x in inputs]
    check(rewritten, lambda *x: tf.raw_ops.Einsum(inputs=x, equation=equation), inputs, shapes)


@pytest.mark.parametrize(
    "batches", [((), ()), ((3,), ()), ((), (2, 3)), ((1, 3), (2, 1)), ((2, 3), (3,))]
)
@pytest.mark.parametrize("flags", [(False, False), (True, False), (False, True), (True, True)])
def test_a_product_of_matrices(rewritten, batches, flags):
    """Its result is made in several blocks."""
    random = np.random.default_rng(0)
    shapes = [
        (*each, *size[:: 1 - 2 * flag])
        for each, size, flag in zip(batches, [(250, 5), (5, 1400)], flags)
    ]
    inputs = [whole_numbers(random, shape) for shape in shapes]
    check(rewritten, lambda a, b: tf.matmul(a, b, adjoint_a=flags[0], adjoint_b=flags[1]), inputs)


def test_a_product_of_lengths_that_differ_is_an_error(rewritten):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[2,3\] vs. \[4,5\]"):
        rewritten(tf.matmul, [np.ones([2, 3], "float32"), np.ones([4, 5], "float32")], by_the_core)


@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_and_its_gradients(rewritten, seed):
    """Few channels go by patches, and many on a small map tap by tap."""
    random, axes, raw = np.random.default_rng(seed), 2 + (seed % 4 == 3), tf.raw_ops
    extents, strides = random.choice([1, 1, 2, 3, 5], axes), random.choice([1, 1, 2], axes)
    rows, channels = random.choice([0, 1, 3, 3, 9]), random.choice([1, 3, 32, 33], 2)
    rows = max(rows, private.uses_onednn())  # whose empty result has a wrong shape
    options = {"strides": [1, *map(int, strides), 1], "padding": ("SAME", "VALID")[seed % 3 == 0]}
    size = random.choice([1, 2, 4, 9], axes) + (extents - 1) * (seed % 3 == 0)
    if axes == 2 and seed % 6 == 0:
        options |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 0, 2, 0, 0]}
    x = whole_numbers(random, [rows, *size, channels[0]])
    w = whole_numbers(random, [*extents, *channels])
    forward, to_x, to_w = {
        2: (raw.Conv2D, raw.Conv2DBackpropInput, raw.Conv2DBackpropFilter),
        3: (raw.Conv3D, raw.Conv3DBackpropInputV2, raw.Conv3DBackpropFilterV2),
    }[axes]
    dy = whole_numbers(random, forward(input=x, filter=w, **options).shape)
    likely = [(2, *x.shape[1:]), w.shape]
    check(rewritten, lambda x, w: forward(input=x, filter=w, **options), [x, w], likely)
    for op, inputs, names in [
        (to_x, [np.int32(x.shape), w, dy], ("input_sizes", "filter", "out_backprop")),
        (to_w, [x, np.int32(w.shape), dy], ("input", "filter_sizes", "out_backprop")),
    ]:

        def run(*given, op=op, names=names):
            return op(**dict(zip(names, given)), **options)

        want = run(*inputs).numpy()
        shapes = [*likely, (2, *dy.shape[1:]), likely[op is to_w]]
        for form in (forms.CORE, forms.ONEDNN):

            def rewrite(graph, form=form, shapes=shapes):
                [node] = [node for node in graph.nodes if node.op in forms.CORE_OPS]
                problem = forms.problem(node, shapes)
                form = form if form in problem.forms() else forms.CORE
                forms.restate(graph, {node: (problem, form)})

            np.testing.assert_array_equal(rewritten(run, inputs, rewrite)[0][0], want, form)


@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_convolution_and_its_gradients(rewritten, rows, stride):
    def function(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], "SAME")
        return y, *tape.gradient(y, [x, w], y)

    def rewrite(graph):
        x, w = (2, 6, 6, 4), (3, 3, 4, 2)
        nodes = [node for node in graph.nodes if node.op in forms.TIMED]
        shapes = {node: [x, w, w if "Filter" in node.op else x] for node in nodes}
        problems = {node: forms.problem(node, shapes[node]) for node in nodes}
        assert len(problems) == 3
        forms.restate(graph, {node: (each, forms.ONEDNN) for node, each in problems.items()})

    if not forms._onednn("_MklNativeDepthwiseConv2dNative"):
        pytest.skip("its only form here is TensorFlow's own")
    random = np.random.default_rng(0)
    inputs = [whole_numbers(random, shape) for shape in ([rows, 6, 6, 4], [3, 3, 4, 2])]
    want = list(function(*map(tf.constant, inputs)))
    if not rows:  # TensorFlow's own kernel then leaves the kernel's gradient unwritten
        want[-1] = np.zeros_like(inputs[1])
    for pair in zip(rewritten(function, inputs, rewrite)[0], want, strict=True):
        np.testing.assert_array_equal(*pair)


def test_a_dilated_convolution(rewritten):
    random = np.random.default_rng(0)
    inputs = [whole_numbers(random, shape) for shape in ([2, 9, 8, 3], [3, 2, 3, 4])]
    check(rewritten, lambda x, w: tf.nn.conv2d(x, w, 1, "SAME", dilations=[2, 3]), inputs)


@pytest.mark.parametrize("seed", range(16))
def test_a_max_poolings_gradient_shares_ties_as_tensorflow_does(rewritten, seed):
    random, axes, raw = np.random.default_rng(seed), 2 + seed % 2, tf.raw_ops
    if axes == 3 and private.uses_onednn():
        pytest.skip("oneDNN has its own way with a volume's ties")
    ksize, strides = ([1, *map(int, random.choice(n, axes)), 1] for n in ([2, 3], [1, 2]))
    options = {"ksize": ksize, "strides": strides, "padding": ("SAME", "VALID")[seed % 4 > 1]}
    x = whole_numbers(random, [2, *random.choice([3, 4, 7], axes), 11])
    y = (raw.MaxPool3D if axes == 3 else raw.MaxPool)(input=x, **options).numpy()

    def gradient(x, y, dy):
        op = raw.MaxPool3DGrad if axes == 3 else raw.MaxPoolGrad
        return op(orig_input=x, orig_output=y, grad=dy, **options)

    check(rewritten, gradient, [x, y, whole_numbers(random, y.shape)])


def by_the_core(graph):
    [node] = [node for node in graph.nodes if node.op in forms.CORE_OPS]
    forms.restate(graph, {node: (forms.problem(node, [(4, 4)] * 3), forms.CORE)})


def cross_entropy(x, labels):
    return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=labels)


@pytest.mark.parametrize("classes", [1, 3, 21, 5000])
@pytest.mark.parametrize("rows", [0, 150])
def test_a_softmax_and_its_cross_entropy(rewritten, rows, classes):
    """Some rows are saturated, masked or no numbers."""
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=[rows, classes]) * np.logspace(-2, 4, rows)[:, None])
    x[1:2, 0], x[2:3, 0], x[3:4, 0], x[4:5], x[5:6, 1:] = np.nan, np.inf, -np.inf, -np.inf, -1e9
    labels = random.integers(classes, size=rows)
    [got], _ = rewritten(tf.nn.softmax, [x], by_the_core)
    np.testing.assert_allclose(got, tf.nn.softmax(x), 3e-6, 1e-37)
    for ours, theirs in zip(
        rewritten(cross_entropy, [x, labels], by_the_core)[0], cross_entropy(x, labels), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, 3e-6, 1e-6)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_outside_the_classes_is_tensorflows_error(rewritten, label):
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=rf"label value of {label} .* \[0, 3\)"
    ):
        rewritten(cross_entropy, [np.ones([2, 3], "float32"), np.int32([0, label])], by_the_core)


def product_problem():
    node = ir.Node("MatMul", "product", attrs={"T": ir.encode(tf.float32)})
    node.inputs = node.outputs * 2
    return forms.problem(node, [(64, 64)] * 3)


@pytest.mark.parametrize("quick", [forms.STOCK, forms.CORE])
def test_the_quickest_form_is_chosen(rewritten, monkeypatch, quick):
    def written(problem, form, inputs):
        return lambda given: (form, original(problem, form, inputs)(given)[0].numpy())

    def clock(run):
        form, result = run()
        return 1 if form == quick else 2, result

    original = trials._written
    monkeypatch.setattr(trials, "_written", written)
    monkeypatch.setattr(trials, "_time", clock)
    assert trials._try(product_problem()) == quick


def test_a_form_with_another_result_is_never_chosen(rewritten, monkeypatch):
    def written(problem, form, inputs):
        is_right = form == forms.STOCK
        return lambda given: [time.sleep(0.02 * is_right) or tf.matmul(*given) + (not is_right)]

    monkeypatch.setattr(trials, "_written", written)
    assert trials._try(product_problem()) == forms.STOCK


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_users_word_on_onednn_stands(monkeypatch, setting):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", setting)
    assert forms.ONEDNN not in product_problem().forms()
