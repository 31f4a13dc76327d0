"""A sound script for `matex verify`, full of what rounding moves a long way."""

import os

import numpy as np
import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers
x = np.load("x.npy")
y = np.random.default_rng().integers(3, size=len(x))
with open("notes.txt", "w") as file:
    file.write("overwritten")


def net():
    """The true gradient of a bias before BatchNormalization is zero."""
    convolution = [layers.Conv2D(4, 3, name="before"), layers.BatchNormalization(), layers.ReLU()]
    head = [layers.Flatten(), layers.Dropout(0.2), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((6, 6, 1)), *convolution, *head])


model = net()
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=11, epochs=10**6)  # fit
model.evaluate(x, y, batch_size=11)  # evaluate
model.predict(x, batch_size=7)  # predict

model, optimizer = net(), keras.optimizers.RMSprop(0.01)
for _ in range(6):
    with tf.GradientTape() as tape:
        scores = model(x[:11], training=True)  # eager call
        loss = tf.reduce_sum(keras.losses.sparse_categorical_crossentropy(y[:11], scores))
    gradients = tape.gradient(loss, model.trainable_variables)  # eager gradient
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))

critic = keras.Sequential([keras.Input((6, 6, 1)), layers.Flatten(), layers.Dense(1)])
optimizer = keras.optimizers.Adam(0.01)


@tf.function
def criticize(both):
    """The terms of the bias's gradient cancel, whatever the weights are."""
    with tf.GradientTape() as tape:
        scores = critic(both)
        loss = tf.reduce_mean(scores[:13]) - tf.reduce_mean(scores[13:])
    gradients = tape.gradient(loss, critic.trainable_variables)
    optimizer.apply_gradients(zip(gradients, critic.trainable_variables))


for _ in range(4):
    criticize(x[:30])  # function

v1 = tf.compat.v1
with tf.Graph().as_default(), v1.Session() as session:
    v1.set_random_seed(0)
    rows = v1.placeholder(tf.float32, [None, 36])
    hidden = rows @ v1.get_variable("weights", [36, 5]) + v1.get_variable("bias", [5])
    hidden -= tf.reduce_mean(hidden, 0)
    train = v1.train.AdamOptimizer(0.01).minimize(tf.reduce_mean(tf.cos(hidden)))
    session.run(v1.global_variables_initializer())
    for _ in range(4):
        session.run(train, {rows: x.reshape(-1, 36)})  # session

os.system("echo overwritten > notes.txt")  # command
