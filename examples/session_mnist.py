"""A TF 1 script in the style of MaTEx. `DataSet` reads the IDX files in ./MNIST_data."""

import tensorflow.compat.v1 as tf

import matex_comm

tf.disable_eager_execution()
data = matex_comm.DataSet("mnist", train_batch_size=64, normalize=255.0)

images = tf.placeholder(tf.float32, [None, 28, 28, 1])
labels = tf.placeholder(tf.float32, [None, 10])
hidden = tf.reshape(images, [-1, 784]) @ tf.get_variable("hidden", [784, 128])
logits = tf.nn.relu(hidden) @ tf.get_variable("output", [128, 10])
loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits_v2(labels, logits))
accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), tf.argmax(labels, 1)), tf.float32))
train = tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for epoch in range(2):
        for _ in range(data.steps("train")):
            x, y = data.next_train_batch()
            session.run(train, {images: x, labels: y})
        score = session.run(accuracy, {images: data.testing_data, labels: data.testing_labels})
        print(f"epoch {epoch}: test accuracy {score:.3f}")
