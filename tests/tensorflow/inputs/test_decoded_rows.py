"""A row stays on the host that decoded it."""

import json
from importlib import metadata

import pytest
from launch import run_source

SCRIPT = """
    import json
    import keras, numpy as np, tensorflow as tf
    from matex_comm import _core
    from matex_comm.serving import tasks
    from matex_comm.tensorflow.inputs import programs

    programs.ROW_SECONDS = programs.BYTE_SECONDS = 0  # or a fast core keeps the rows on rank 0
    paths = [f"{n}.png" for n in range(24)]
    for path in paths:
        tf.io.write_file(path, tf.io.encode_png(np.full((8, 8, 3), len(path), "uint8")))

    def load(path):
        image = tf.image.resize(tf.io.decode_png(tf.io.read_file(path), 3), (256, 256))
        return tf.image.random_flip_left_right(image), 1.0

    def traffic():
        return _core.statistics()["bytes_sent"] + sum(tasks.statistics().values())

    dataset = tf.data.Dataset.from_tensor_slices(paths).map(load).shuffle(9).batch(6)
    stack = keras.layers.Conv2D(2, 1), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((256, 256, 3)), *stack])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    found = {}
    for call in (model.fit, model.evaluate, model.predict):
        call(dataset, verbose=0)
        before = traffic()
        call(dataset, verbose=0)
        found[call.__name__] = traffic() - before
    before = traffic()
    list(dataset)
    print(json.dumps({**found, "loop": traffic() - before}))
"""
ROW_BYTES = 256 * 256 * 3 * 4


@pytest.mark.skipif(metadata.version("keras").startswith("2."), reason="needs Keras 3")
def test_rank_0_sends_and_receives_no_decoded_row_under_keras(tmp_path):
    done = run_source(SCRIPT, tmp_path / "job", 3, {"_MATEX_HOSTS": "a,b,c"})
    traffic = json.loads(done.stdout.splitlines()[-1])
    assert traffic.pop("loop") > 15 * ROW_BYTES  # so the count would show them
    assert max(traffic.values()) < ROW_BYTES / 4, traffic
