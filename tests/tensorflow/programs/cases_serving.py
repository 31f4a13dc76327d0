"""What only rank 0 has: data, effects, other resources, errors and signals."""

import contextlib
import ctypes
import gc
import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import on_workers
import tensorflow as tf
from harness import around, case, data, everywhere, fit, keras, layers, main, plans

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError
from matex_comm.serving import tasks
from matex_comm.tensorflow import devices
from matex_comm.tensorflow.graphs import shipping
from matex_comm.tensorflow.served import caller, resident, worker


def stepper(front=lambda x: x, back=lambda loss: None):
    w = tf.Variable(data(6, 4) / 3)

    def step(x, y):
        with tf.GradientTape() as tape:
            logits = tf.reshape(front(x), [-1, 6]) @ w
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        w.assign_sub(0.3 * tape.gradient(loss, w))
        back(loss)
        return loss

    return w, tf.function(step)


def batch(rows=10):
    return data(rows, 6), data(rows, classes=4)


def sent_by(function):
    before = _core.statistics()["bytes_sent"]
    return function(), _core.statistics()["bytes_sent"] - before


@case
def effects_happen_once():
    seen, writer = [], tf.summary.create_file_writer("summaries")

    def front(x):
        return tf.numpy_function(lambda x: seen.append(1) or x * len(seen), [x], tf.float32)

    def back(loss):
        tf.print("loss", loss, output_stream="file://printed")
        with writer.as_default():
            tf.summary.write("loss", loss, step=0)

    step = stepper(front, back)[1]
    losses = [step(*batch()) for _ in range(3)]
    writer.flush()
    events = tf.data.TFRecordDataset(tf.io.gfile.glob("summaries/events*"))
    with open("printed") as file:
        return losses, len(seen), len(file.readlines()), len(list(events))


@case
def strings_tables_and_lists_of_strings():
    texts = tf.constant([" ".join(np.random.choice(list("abcdefgh"), 6)) for _ in range(10)])
    words = layers.StringLookup(vocabulary=list("abcdef"))

    def front(texts):
        upper = tf.map_fn(tf.strings.upper, texts)
        return tf.cast(words(tf.strings.split(tf.strings.lower(upper)).to_tensor()), tf.float32) / 6

    w, step = stepper(front)
    labelled = tf.function(lambda x: (tf.strings.as_string(tf.argmax(x @ w, 1)), x))
    return [step(texts, batch()[1]) for _ in range(2)], labelled(batch()[0])


@case
def writes_by_a_dataset_an_alias_a_function_and_a_thread():
    scale, shift, results = tf.Variable(1.0), tf.Variable(0.0), []
    w, step = stepper(lambda x: x * scale + shift)
    results.append(step(*batch()))
    counter = iter(tf.data.Dataset.range(9).map(lambda i: scale.assign_add(0.5)))
    alias, halve = tf.identity(shift.handle), tf.function(lambda: w.assign(w / 2))
    for _ in range(2):
        next(counter), tf.raw_ops.AssignAddVariableOp(resource=alias, value=0.25)
        thread = threading.Thread(target=lambda: results.append([halve(), step(*batch())][1]))
        thread.start(), thread.join()
        results.append(step(*batch()))
    return results, w


@case(keras=3)  # Keras 2's serial run has one thread, on which TensorFlow would wait for itself
def python_within_a_step_writes_a_variable_and_calls_a_model():
    scale, (_, inner) = tf.Variable(1.0), stepper()

    def python():
        return scale.assign_add(inner(np.ones((4, 6), "float32"), np.arange(4)))

    def front(x):
        with tf.control_dependencies([tf.py_function(python, [], tf.float32)]):
            return x * scale.read_value()

    python()
    step = stepper(front)[1]
    return [step(*batch()) for _ in range(3)], scale


@case(divided=None)
def a_variable_that_changes_its_shape_and_one_of_strings():
    rows, note = tf.Variable(data(5, 6), shape=[None, 6]), tf.Variable("a")
    w, results = tf.Variable(data(6, 2)), []
    step = tf.function(lambda: (note.assign(note + "b") + "", tf.reduce_sum(tf.sin(rows @ w))))
    for count in (9, 1, 4):
        results.append(step())
        rows.assign(data(count, 6))
    return results


@case
def a_write_through_a_handle_that_a_branch_returns():
    first, second = tf.Variable(data(6, 2)), tf.Variable(data(6, 2))

    @tf.function
    def step(x, which):
        handle = tf.cond(
            which, lambda: tf.identity(first.handle), lambda: tf.identity(second.handle)
        )
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=tf.matmul(x, x[:, :2], True))

    for which in (True, False, True):
        step(data(9, 6), tf.constant(which))
    return first, second


@case
def an_ops_error_on_any_rank_names_the_scripts_line_and_training_goes_on():
    model, results = around(layers.BatchNormalization(), outputs=4), []
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    w, step = stepper()
    for row in (0, 4, 9, None):
        x, y = batch()
        y[slice(0) if row is None else row] = 77
        try:
            results.append(tf.function(lambda x=x, y=y: step(x, y))())
        except tf.errors.InvalidArgumentError as error:
            results.append(
                [each in error.message for each in ("77", "in step", "__matex_", __file__)]
            )
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            model.train_on_batch(x, y)
    return results, w, model.get_weights()[:2]


@case
def the_end_of_an_iterator_within_a_step():
    step, results = stepper()[1], []
    one = tf.function(lambda iterator: step(*next(iterator)))
    for _ in range(2):
        iterator = iter(tf.data.Dataset.from_tensor_slices(batch(25)).batch(10))
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                results.append(one(iterator))
    return results


@case(divided=0.5)
def an_error_ahead_of_a_compiled_program_and_in_a_backward_call():
    w, results = tf.Variable(data(6, 2)), []
    compiled = tf.function(lambda x: w.assign_sub(tf.matmul(x, x @ w, True) / 50), jit_compile=True)

    @tf.custom_gradient
    def checked(x):
        return tf.identity(x), lambda dy: tf.debugging.check_numerics(dy, "backward")

    step = tf.function(lambda x: compiled(tf.debugging.check_numerics(x, "forward")) + 0)
    forward = tf.function(lambda x: checked(x @ w))
    for factor in (1, np.nan, 1):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            results.append(step(data(9, 6) * factor))
        with tf.GradientTape() as tape:
            loss = forward(data(9, 6)) * factor
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            results.append(tape.gradient(loss, w))
    return results


@case
def an_interrupt_and_a_handler_that_trains_come_after_the_step():
    number, results = [signal.SIGINT], []

    def front(x):
        def send(x):
            if number:
                os.kill(os.getpid(), number.pop())
                time.sleep(0.05)
            return x

        return tf.numpy_function(send, [x], tf.float32)

    w, step = stepper(front)
    x, y = map(tf.constant, batch())
    try:
        step(x, y)
    except KeyboardInterrupt:
        results.append("interrupted")
    before = signal.signal(signal.SIGUSR1, lambda *_: results.append(step(x, y)))
    number.append(signal.SIGUSR1)
    results.append(step(x, y))
    signal.signal(signal.SIGUSR1, before)
    return results, w


@case
def each_row_travels_once_and_weights_and_constants_only_at_first():
    w, table = tf.Variable(data(600, 200)), tf.constant(data(600, 600))
    step = tf.function(lambda x: tf.reduce_sum(tf.tanh(x @ table) @ w))
    x = data(900, 600)
    step(x)
    result, sent = sent_by(lambda: step(x))
    assert sent < 1.01 * x.nbytes * (1 - 1 / world.current().size) + 1
    return result


@case
def rank_0_keeps_an_array_that_the_graph_only_picks_from():
    w, rows = tf.Variable(data(600, 2)), tf.constant(data(8000, 600))
    step = tf.function(lambda picks: tf.reduce_sum(tf.tanh(tf.gather(rows, picks) @ w)))
    result, sent = sent_by(lambda: step(data(12, classes=8000)))
    assert sent < 100_000
    return result


@case
def a_batch_is_cut_along_an_inner_axis():
    w = tf.Variable(data(6, 2))
    step = tf.function(lambda x: tf.einsum("bstf,fg->bstg", x, w))
    return step(data(1, 2, 7, 6)), step(data(2, 5, 1, 6))


@case
def rows_that_lie_on_the_ranks_are_read_wherever_they_are_wanted():
    job, w, results = world.current(), tf.Variable(data(6, 2)), []
    uses = [
        lambda x: x @ w,
        lambda x: tf.cumsum(x) @ w,
        lambda x: (x @ w, tf.numpy_function(np.sum, [x], tf.float32)),
        lambda x: x + 1,
    ]
    for key, use in enumerate(map(tf.function, uses)):
        for cuts in ([4, 7], [0, 10], [1, 2]):
            x = data(10, 6)
            if job.served:
                own, *others = np.split(x, cuts[: job.size - 1])
                for rank, rows in enumerate(others, 1):
                    tasks.submit(rank, resident.keep, (key, *cuts), [rows]).result()
                [x] = resident.placeholders((key, *cuts), [own], 10)
            results.append(use(x))
    return results


@case
def an_op_that_the_workers_lack_runs_on_rank_0():
    w = tf.Variable(data(6, 2))
    with plans() as graphs, mock.patch.object(worker, "lacking", lambda ops: ["Sin"]):
        result = tf.function(lambda x: tf.sin(x @ w) @ tf.transpose(w))(data(9, 6))
    assert all("_own" in n.attrs for graph in graphs for n in graph.nodes if n.op == "Sin")
    return result


def fit_under(strategy):
    with strategy.scope():
        model = around(layers.BatchNormalization())
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    history = model.fit(data(24, 6), data(24, 2), batch_size=12, epochs=2, verbose=0).history
    return history, model.get_weights()


@case
def strategies_with_one_replica():
    one = tf.distribute.OneDeviceStrategy("CPU:0"), tf.distribute.MirroredStrategy(["CPU:0"])
    return list(map(fit_under, (tf.distribute.get_strategy(), *one)))


@case(says=["so its work is not divided among the ranks"], divided=0)
def a_strategy_with_two_replicas_gives_its_own_result():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        w = tf.Variable(data(6, 2))
    batches = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(data(8, 6)))
    step = tf.function(lambda x: strategy.reduce("sum", strategy.run(lambda x: x @ w, [x]), 0))
    return step(next(iter(batches)))


@case(divided=None)
def a_cluster_of_tf_distribute_is_refused():
    workers = tf.train.ClusterSpec({"worker": ["localhost:1", "localhost:2"]})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(workers, "", "worker", 0)
    if not world.current().served:  # alone, it would wait for its other worker
        return True
    try:
        tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except MatexError as error:
        return "This script joins its processes through tf.distribute" in str(error)


@case(divided=None)
def a_strategy_that_would_have_several_gpus_alone_is_refused():
    try:
        with mock.patch.object(devices, "hidden", return_value=3):
            tf.distribute.MirroredStrategy(["CPU:0"])
    except MatexError as error:
        return "would use 4 GPUs, but each rank has one" in str(error)
    return world.current().size == 1


@case(says=["A Session.run runs whole"], divided=0.1)
def a_tf_1_draw_never_repeats_its_numbers():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        h = v1.placeholder_with_default(data(9, 6), [None, 6]) @ tf.ones([6, 2])
        noisy = h + tf.random.normal(tf.shape(h), seed=1)
        first, late = session.run(noisy), tf.random.gamma([], abs(noisy))
        try:
            session.run(late)
        except MatexError as error:
            return first, "would repeat its random numbers" in str(error)
    return first, world.current().size == 1


@case(says=["as we failed to divide its graph", "Traceback"], divided=0)
def a_graph_that_cannot_be_sent_runs_whole():
    w = tf.Variable(data(6, 2))
    with mock.patch.object(shipping, "freeze", side_effect=ValueError("too odd")):
        return tf.function(lambda x: x @ w)(data(9, 6))


@case
def a_forked_child_keeps_the_values_that_it_was_born_with():
    model, x = around(layers.Dense(70), layers.Dense(70)), data(22, 6)
    fit(model, x, x[:, :2])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(x))
    gradient = tape.gradient(loss, model.weights[4])
    tensors = [gradient, tf.convert_to_tensor(model.weights[4])]
    before, (go, tell) = [tensor.numpy() for tensor in tensors], os.pipe()
    if (child := os.fork()) == 0:
        os.read(go, 1)
        ctypes.CDLL(None)._exit(not all(map(np.array_equal, tensors, before)))
    del gradient, tensors
    for _ in range(3):
        model.train_on_batch(x, x[:, :2])
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(2 * x))
        tape.gradient(loss, model.weights)
    os.write(tell, b"!")
    return os.waitpid(child, 0)[1], model.get_weights()


def memory():
    """But for the plans that are kept for a sweep, of which there is a fixed number."""
    caller.forget_plans()
    gc.collect(), gc.collect()
    return everywhere(on_workers.holdings)


def trainer(width):
    weights = [tf.Variable(data(64, 64) / 8), tf.Variable(data(64, width) / 8)]

    @tf.function
    def step(x):
        loss = tf.reduce_mean(tf.tanh(x @ weights[0]) @ weights[1])
        for weight, gradient in zip(weights, tf.gradients(loss, weights)):
            weight.assign_sub(gradient)

    return weights, lambda: step(data(600, 64))


@case
def a_small_tensor_that_is_kept_holds_no_other_memory():
    (small, _), step = trainer(16_000)
    for _ in range(4):
        step()
    before, kept = memory(), []
    for _ in range(80):
        step()
        kept.append(tf.identity(small))
    grown = [after[1] - earlier[1] for after, earlier in zip(memory(), before)]
    assert max(grown) < 80 * 4e6 / 2 or world.current().size == 1, grown
    return kept[::13]


@case
def the_workers_free_what_the_script_has_dropped():
    def shared():
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith("RssShmem"))

    def train_one(width):
        weights, step = trainer(width)
        step(), step()
        with tf.GradientTape():
            tf.function(lambda: data(9, 64) @ weights[0])()

    train_one(12_000)
    before, shared_before = memory(), shared()
    for width in range(11_000, 3_000, -1_000):
        train_one(width)
    assert all(after[0] <= earlier[0] for after, earlier in zip(memory(), before))
    assert shared() - shared_before < 4e6
    return True


if __name__ == "__main__":
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    main()
