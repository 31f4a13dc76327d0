"""Models, as the Keras guides write them."""

import numpy as np
import tensorflow as tf
from harness import around, case, data, fit, keras, layers, main, plans


def custom(function, **attributes):
    """A user's layer whose `call` is this function."""
    return type("Custom", (layers.Layer,), {"call": function, **attributes})()


@case
def convolutions_with_batch_norm_and_dropout():
    model = keras.Sequential(
        [
            keras.Input((7, 7, 2)),
            layers.GaussianNoise(0.1),
            layers.Conv2D(3, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.7),
            layers.SpatialDropout2D(0.3),
            layers.Flatten(),
            layers.Dropout(0.4),
            layers.Dense(3, "softmax"),
        ]
    )
    x, y = data(40, 7, 7, 2) + 3, data(40, classes=3)
    result = fit(model, x, y, "sparse_categorical_crossentropy", validation_split=0.15)
    return result, model.predict(x[:13], verbose=0), model.train_on_batch(x[:5], y[:5])


@case
def siamese_towers_with_dict_inputs_and_two_outputs():
    tower = around(layers.BatchNormalization(), outputs=4)
    inputs = {name: keras.Input((6,), name=name) for name in "ab"}
    a, b = tower(inputs["a"]), tower(inputs["b"])
    outputs = {"same": layers.Activation("sigmoid")(layers.Dot(1)([a, b])), "sum": a * 0.5 + b}
    x, y = (
        {"a": data(30, 6), "b": data(30, 6)},
        {"same": data(30, 1, classes=2), "sum": data(30, 4)},
    )
    return fit(keras.Model(inputs, outputs), x, y, {"same": "binary_crossentropy", "sum": "mse"})


@case
def saturated_softmax_keeps_its_logits():
    model = keras.Sequential([keras.Input((6,)), layers.Dense(4, "softmax")])
    x, y, loss = 300 * data(22, 6), data(22, classes=4), "sparse_categorical_crossentropy"
    eager = keras.losses.get(loss)(y, model(x))
    return eager, fit(model, x, y, loss, keras.optimizers.SGD(1e-6))


@case
def masked_recurrent_net_with_sparse_gradients():
    tokens = data(33, 5, classes=9)
    model = keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            layers.BatchNormalization(),
            layers.GRU(3, return_sequences=True, dropout=0.3, recurrent_dropout=0.2),
            layers.Dense(2),
        ]
    )
    return fit(
        model, tokens, data(33, 5, 2), optimizer=keras.optimizers.Adagrad(0.3, clipnorm=0.05)
    )


@case
def subclassed_transformer_with_positions():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.words, self.places = layers.Embedding(7, 8), layers.Embedding(5, 8)
            self.attend, self.norm = (
                layers.MultiHeadAttention(2, 4, dropout=0.2),
                layers.LayerNormalization(),
            )
            self.out = layers.Dense(2)

        def call(self, tokens, training=False):
            x = self.words(tokens) + self.places(tf.range(tf.shape(tokens)[1]))
            x = self.norm(x + self.attend(x, x, use_causal_mask=True, training=training))
            heads = tf.transpose(tf.reshape(x, (tf.shape(x)[0], -1, 2, 4)), [0, 2, 1, 3])
            scores = tf.matmul(heads, heads, transpose_b=True)
            scores /= tf.sqrt(tf.cast(tf.shape(heads)[-1], tf.float32))
            mixed = tf.einsum("bhts,bhsd->btd", tf.nn.softmax(scores), heads)
            return self.out(tf.reduce_mean(mixed + tf.zeros((tf.shape(x)[0], 1, 4)), axis=1))

    optimizer = keras.optimizers.SGD(0.3, global_clipnorm=0.1)
    return fit(Net(), data(30, 5, classes=7), data(30, 2), optimizer=optimizer)


@case
def sampling_layer_draws_the_serial_numbers():
    sampling = custom(lambda self, x: x + tf.random.normal(tf.shape(x)))
    return fit(around(sampling), data(30, 6), data(30, 2))


@case
def added_losses():
    def penalize(self, x):
        self.add_loss(0.01 * tf.reduce_sum(x**2) + tf.reduce_mean(x))
        return x

    dense = layers.Dense(
        5, kernel_regularizer="l2", activity_regularizer=keras.regularizers.L1(0.1)
    )
    return fit(around(dense, custom(penalize)), data(30, 6), data(30, 2))


MIXERS = {
    "mean": lambda x: x - tf.reduce_mean(x, 0),
    "reverse": lambda x: x[::-1],
    "roll": lambda x: tf.roll(x, 1, 0),
    "cumsum": lambda x: tf.cumsum(x),
    "softmax": lambda x: tf.nn.softmax(x, 0),
    "pairs": lambda x: tf.matmul(x, x, transpose_b=True) @ x,
    "count": lambda x: x / tf.cast(tf.shape(x)[0], x.dtype),
    "static count": lambda x: x / x.shape[0],
    "index": lambda x: x + tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None],
    "scramble": lambda x: tf.reshape(tf.transpose(x), (-1, 6)),
    "einsum": lambda x: tf.einsum("bi,ci->bi", x, x),
    "first": lambda x: x * x[:1],
    "hidden": lambda x: tf.where(x > 100, tf.reduce_max(x), x),
    "shuffle": lambda x: tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[0]))),
    "one draw": lambda x: x * tf.random.uniform([6]),
    "numpy": lambda x: x - x.numpy().mean(0),
    "python draw": lambda x: x * np.random.rand(),
    "loop": lambda x: tf.stack([tf.sin(x[row]) * row for row in range(x.shape[0])]),
    "sort": lambda x: tf.sort(x, 0),
    "halves": lambda x: tf.reshape(tf.concat([x, 2 * x], 0), (-1, 12))[:, :6],
    "branch": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x),
    "gradient": tf.custom_gradient(
        lambda x: (tf.identity(x), lambda dy: dy - tf.reduce_mean(dy, 0))
    ),
}


def outputs_and_gradients(model, x, **kwargs):
    with tf.GradientTape() as tape:
        y = model(x, **kwargs)
        loss = tf.add_n([tf.reduce_sum(tf.sin(part)) for part in tf.nest.flatten(y)])
    return y, tape.gradient(loss, model.trainable_weights)


class Mixing(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = layers.Dense(6), layers.Dense(2), function
        self.first.build((None, 6))
        self.last.build((None, 6))

    def call(self, x):
        return self.last(self.function(self.first(x)))


@case
def every_way_to_mix_rows():
    results = []
    for name, function in MIXERS.items():
        model = Mixing(function)
        # The first eager call only builds.
        results += [outputs_and_gradients(model, data(7, 6)) for _ in range(2)]
        if name not in ("numpy", "index"):  # TensorFlow takes the second for a bias, and fails
            results.append(tf.function(outputs_and_gradients)(model, tf.constant(data(7, 6))))
    return results


@case
def bytes_are_cropped_and_then_rescaled():
    stack = [layers.Cropping2D(1), layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((5, 5, 1), dtype="uint8"), *stack])
    x = data(16, 5, 5, 1, classes=255).astype("uint8")
    return model.predict(x, verbose=0), model(x)


@case
def convolutions_over_any_length():
    inputs = keras.Input((None, 3))
    x = layers.Conv1D(3, 3, padding="causal", dilation_rate=2)(inputs)
    x = layers.BatchNormalization()(x + layers.Conv1D(3, 2, padding="same")(inputs))
    model = keras.Model(inputs, layers.Dense(2)(layers.GlobalMaxPooling1D()(x)))
    step = tf.function(
        lambda x: outputs_and_gradients(model, x, training=True),
        input_signature=[tf.TensorSpec([None, None, 3])],
    )
    return [step(data(*shape, 3)) for shape in [(7, 5), (9, 1), (1, 4)]]


@case
def built_in_layers_within_a_users():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.recurrent = layers.BatchNormalization(), layers.LSTM(3)

        def call(self, x, training=False):
            return 2 * self.recurrent(self.norm(tf.sin(x), training=training))

    return fit(Net(), data(22, 4, 2), data(22, 3), epochs=1)


@case
def a_switch_in_python_is_followed():
    def call(self, x):
        return x - tf.reduce_mean(x, 0) if self.centre else x

    layer = custom(call)
    layer.centre = False
    model, x = around(layer), data(9, 6)
    before = outputs_and_gradients(model, x)
    layer.centre = True
    return before, outputs_and_gradients(model, x)


@case
def a_tensor_kept_on_a_layer_is_whole():
    def call(self, x):
        self.last = x * 2
        return x

    layer = custom(call)
    around(layer)(data(9, 6))
    return layer.last


@case(divided=0.5)
def inputs_of_unlike_lengths():
    a, b = keras.Input((6,)), keras.Input((3,))
    outer = custom(lambda self, pair: tf.einsum("bi,ni->bn", *pair))
    model = keras.Model([a, b], outer([layers.Dense(4)(a), layers.Dense(4)(b)]))
    added = keras.Model([a, b], layers.Add()([layers.Dense(4)(a), layers.Dense(4)(b)]))
    spec = [tf.TensorSpec([None, 6]), tf.TensorSpec([None, 3])]
    broadcast = tf.function(lambda a, b: outputs_and_gradients(added, [a, b]), input_signature=spec)
    x = data(8, 6)
    return outputs_and_gradients(model, [x, data(5, 3)]), [broadcast(x, data(n, 3)) for n in (1, 8)]


@case
def a_whole_argument_gets_its_whole_gradient():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3)

        def call(self, x, shift=None):
            return tf.tanh(self.dense(x) + shift)

    model, x, shift, results = Net(), tf.constant(data(7, 6)), tf.constant(data(3)), []
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch([x, shift])
            y = model(x, shift=shift) ** 2
        results.append(tape.gradient(y, [x, shift]))
    return results


@case
def gradient_of_one_output_by_another():
    inputs = keras.Input((6,))
    features = layers.Dense(5, "tanh")(inputs)
    model = keras.Model(inputs, [features, layers.Dense(3)(features)])
    with tf.GradientTape() as tape:
        seen, scores = model(data(8, 6))
        loss = scores[:, 1] ** 2
    return tape.gradient(loss, seen)


@case
def stateful_recurrent_net():
    inputs = keras.Input(batch_shape=(5, 3, 2))
    recurrent = layers.SimpleRNN(4, stateful=True, dropout=0.3)
    model = keras.Model(inputs, layers.Dense(1)(recurrent(inputs)))
    return fit(model, data(20, 3, 2), data(20, 1), batch_size=5, shuffle=False)


@case(divided=0.2)
def strings_and_sparse_inputs():
    words, counts = keras.Input((1,), dtype="string"), keras.Input((6,), sparse=True)
    lookup = layers.StringLookup(vocabulary=["a", "b"])(words)
    parts = [layers.Flatten()(layers.Embedding(3, 2)(lookup)), layers.Dense(3)(counts)]
    model = keras.Model([words, counts], layers.Dense(2)(layers.Concatenate()(parts)))
    x = np.random.choice(["a", "b", "c"], (20, 1)), tf.sparse.from_dense(np.maximum(data(20, 6), 0))
    dataset = tf.data.Dataset.from_tensor_slices((x, data(20, 2))).batch(7)
    return fit(model, dataset)[0], model.layers[-1].get_weights()


@case
def ragged_inputs():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(tf.reduce_sum(x, 1))

    model, x = Net(), tf.RaggedTensor.from_row_lengths(data(21, 3), range(7))
    return [outputs_and_gradients(model, x) for _ in range(2)]


@case
def frozen_base_then_fine_tuning():
    base = around(layers.BatchNormalization(), outputs=5)
    base.trainable = False
    inputs, x, y = keras.Input((6,)), data(30, 6), data(30, 2)
    model = keras.Model(inputs, layers.Dense(2)(base(inputs)))
    frozen = fit(model, x, y)
    base.trainable = True
    return frozen, fit(model, x, y)


@case(rtol=5e-3)
def an_application():
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=3)
    x = data(7, 32, 32, 3)
    return model(x, training=True), model(x), model.get_weights()[-8:]


@case(rtol=2e-3)
def augmentation_layers():
    augment = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomContrast(0.2)]
    model = keras.Sequential([keras.Input((6, 6, 1)), *augment, layers.Flatten(), layers.Dense(2)])
    return fit(model, data(22, 6, 6, 1), data(22, 2))


@case
def a_tf_function_as_call_and_an_export_without_our_ops():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = around(layers.BatchNormalization())

        @tf.function
        def call(self, x, training=False):
            return self.body(x, training=training)

    model, x = Net(), data(9, 6)
    results = [outputs_and_gradients(model, x, training=True) for _ in range(2)]
    module = tf.Module()
    module.kept = [getattr(v, "value", v) if hasattr(keras, "ops") else v for v in model.variables]
    module.run = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 6])])
    module.run(x)
    tf.saved_model.save(module, "exported")
    loaded = tf.saved_model.load("exported")
    with open("exported/saved_model.pb", "rb") as file:
        return results, b"Matex" in file.read(), loaded.run(x)


@case
def batch_norm_meets_twice_a_step():
    inputs = keras.Input((6,))
    normalized = layers.BatchNormalization()(layers.Dense(4)(inputs) + 9)
    model, x = keras.Model(inputs, layers.Dense(2)(normalized)), data(12, 6)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.sin(model(x, training=True))
        return tape.gradient(loss, [model.weights[0], *model.trainable_weights[2:]])

    with plans() as graphs:
        gradients = step()
    assert all([node.op for node in graph.nodes].count("MatexSum") <= 2 for graph in graphs)
    return gradients, model.get_weights()


@case
def layer_normalization_gathers_nothing():
    stack = [keras.Input((5, 8)), layers.Dense(8), layers.LayerNormalization(), layers.Dense(2)]
    with plans() as graphs:
        result = fit(keras.Sequential(stack), data(25, 5, 8), data(25, 5, 2))
    assert not any(node.op == "MatexGather" for graph in graphs for node in graph.walk())
    return result


if __name__ == "__main__":
    main()
