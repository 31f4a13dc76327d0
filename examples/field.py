"""A network learns how winds carry a tracer around the globe. A batch is two global fields."""

import argparse

import keras
import numpy as np
from keras import layers, ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--latitudes", type=int, default=91, help="from pole to pole")
args = parser.parse_args()

keras.utils.set_random_seed(0)
latitude = np.linspace(-np.pi / 2, np.pi / 2, args.latitudes)[:, None]
longitude = np.linspace(0, 2 * np.pi, 2 * (args.latitudes - 1), endpoint=False)
area = np.cos(latitude) / np.cos(latitude).mean() + 0 * longitude


def new_pair():
    """A tracer and the eastward wind, in cells a step; and the tracer one step later."""
    wind = 2 * np.cos(np.random.uniform(2, 5) * latitude) + 0 * longitude
    waves = np.random.randint(1, args.latitudes // 4, (12, 2))
    phases = np.random.uniform(0, 2 * np.pi, 12)

    def tracer(east):
        angles = (m * east + n * latitude + phase for (m, n), phase in zip(waves, phases))
        return sum(map(np.sin, angles)) / 3

    later = tracer(longitude - wind * longitude[1])
    return np.stack([tracer(longitude), wind], -1), later[..., None]


states, targets = (np.array(each, "float32") for each in zip(*(new_pair() for _ in range(18))))


def convolve(x, width, rate=1, activation=None):
    """Longitude wraps around. Beyond the poles there are zeros."""
    x = ops.concatenate([x[:, :, -rate:], x, x[:, :, :rate]], axis=2)
    x = layers.ZeroPadding2D((rate, 0))(x)
    return layers.Conv2D(width, 3, dilation_rate=rate, activation=activation)(x)


state = keras.Input(states.shape[1:])
x = convolve(state, 48)
for rate in (1, 2, 4):
    x += convolve(layers.LayerNormalization()(x), 48, rate, "gelu")
model = keras.Model(state, state[..., :1] + layers.Conv2D(1, 1, kernel_initializer="zeros")(x))


def error_by_area(truth, guess):
    return ops.mean(area.astype("float32") * ops.square(truth - guess)[..., 0], axis=(1, 2))


model.compile(keras.optimizers.Adam(1e-3, epsilon=1e-5), error_by_area)
say = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: print(f"epoch {epoch}: loss {logs['loss']:.6f}")
)
model.fit(states[2:], targets[2:], batch_size=2, epochs=args.epochs, verbose=0, callbacks=[say])

error = model.evaluate(states[:2], targets[:2], verbose=0)
print(f"result: the error on other fields is {error:.6f}")
