"""Steps that gain little, each for one cause, and some that gain well. Each gets its own verdict.

Sleeps stand for the costly work, so that the shares hold however busy the machine is.
"""

import itertools
import json
import sys
import time

import numpy as np
import tensorflow as tf
from harness import keras, layers

from matex_comm.runtime import log, world
from matex_comm.serving import orders
from matex_comm.tensorflow import consistency
from matex_comm.tensorflow.timing import early, recording, steps

PAUSE = 0.05


def network(width=8):
    hidden = [layers.Dense(width, "tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input((width,)), *hidden, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    return model


def trainer(rows=16, width=8, before=tf.identity, wrap=tf.function):
    model, x = network(width), tf.random.normal((rows, width))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(before(x)) ** 2)  # eager
        weights = model.trainable_variables
        model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    step = wrap(step)
    return lambda: step(x)  # tiny


def pause(x=None):
    time.sleep(PAUSE)  # python
    return x


def python():
    step = trainer()
    return lambda: pause(step())


def whole():
    def before(x):
        return tf.ensure_shape(tf.numpy_function(pause, [x], x.dtype), x.shape)  # whole

    return trainer(before=before)


def rare_pause():
    """As when an epoch ends, with a checkpoint, just as the profile is taken."""
    step, pauses = whole(), [60 * PAUSE]

    def interrupted():
        if pauses and recording.Recording._running:
            time.sleep(pauses.pop())
        step()

    return interrupted


def loading():
    specs = tf.TensorSpec((16, 8)), tf.TensorSpec((16, 1))
    endless = (pause((np.ones((16, 8), "f"), np.ones((16, 1), "f"))) for _ in itertools.count())
    data, model = tf.data.Dataset.from_generator(lambda: endless, output_signature=specs), network()
    return lambda: model.fit(data, steps_per_epoch=8, verbose=0)  # loading


def eager():
    return trainer(wrap=lambda step: step)


def predict():
    step, model = trainer(), network()
    return lambda: step() or model.predict(np.ones((4, 8), "f"), verbose=0)  # predict


def tiny():
    return trainer()


def one_row():
    """Its sample is too small to be worth cutting."""
    model = keras.Sequential([keras.Input((20, 20, 32)), layers.Conv2D(64, 5)])

    @tf.function(input_signature=[tf.TensorSpec((None, 20, 20, 32))])
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    x = tf.ones((1, 20, 20, 32))
    return lambda: step(x)  # one_row


DAWDLE = """
import time
from matex_comm.runtime import world
from matex_comm.tensorflow.served import worker

def slowly(*args, forward=worker.forward):
    time.sleep(0.5)
    forward(*args)

if world.current().rank:
    worker.forward = slowly
"""


def slow_worker():
    """It stays slow, so this case comes last."""
    orders.everyone(exec, DAWDLE, {})
    return trainer(rows=1024, width=256)


def local_batches():
    step = healthy()

    def dawdle():
        began = time.monotonic()
        step()
        if world.current().rank == 0:
            time.sleep(2 * PAUSE + min(time.monotonic() - began, 1))

    return dawdle


def healthy():
    return trainer(rows=8192, width=256)


def healthy_with_little_arithmetic():
    return trainer(rows=1 << 19)


def own_profile():
    """The script takes the profiler over, again and again."""
    step = python()

    def profiled():
        step()
        if next(turns) in (7, 8, 9):
            tf.profiler.experimental.start("profile")
            tf.profiler.experimental.stop(save=False)

    turns = itertools.count()
    return profiled


def session():
    graph, v1 = tf.Graph(), tf.compat.v1
    with graph.as_default():
        x = tf.numpy_function(pause, [tf.ones((16, 8))], tf.float32)  # session
        x.set_shape((16, 8))
        loss = tf.reduce_mean((x @ v1.get_variable("w", (8, 8))) ** 2)
        train, running = v1.train.GradientDescentOptimizer(1e-3).minimize(loss), v1.Session()
        running.run(v1.global_variables_initializer())
    return lambda: running.run(train)


def rank_0s(flag):
    job = world.current()
    return flag if job.served else job.numbers(flag, "a case")[0]


def main(path, *names):
    early.WATCH_SECONDS, early.PROFILE_SECONDS, said = 0.2, 0.3, {}
    for name in names:
        log.notice = said.setdefault(name, []).append
        step, deadline = globals()[name](), time.monotonic() + 60
        while rank_0s(bool(steps._watch) and time.monotonic() < deadline):
            for _ in range(50 if name == "tiny" else 1):
                step()
        said[name] += ["no verdict"] * bool(steps._watch)
        # As at the start of a job.
        steps.stop()
        early.begin()
        consistency._interval, consistency._next_check = 1, 0
    if world.current().rank == 0:
        with open(path, "w") as file:
            json.dump(said, file)


main(*sys.argv[1:])
