"""A 3-D U-Net finds balls in noisy scans. A batch is one scan."""

import argparse

import keras
import numpy as np
from keras import layers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--side", type=int, default=48, help="of a scan: a multiple of 4")
args = parser.parse_args()

keras.utils.set_random_seed(0)
voxels = np.stack(np.indices([args.side] * 3), -1) / args.side


def new_mask():
    centres, radii = np.random.uniform(0.2, 0.8, (4, 3)), np.random.uniform(0.1, 0.2, 4)
    return (np.linalg.norm(voxels[..., None, :] - centres, axis=-1) < radii).any(-1)


masks = np.array([new_mask() for _ in range(9)], "float32")[..., None]
scans = masks + np.random.normal(0, 1.5, masks.shape).astype("float32")


def block(x, width):
    for _ in range(2):
        x = layers.Conv3D(width, 3, padding="same", use_bias=False)(x)
        x = layers.Activation("swish")(layers.GroupNormalization(4)(x))
    return x


x = scan = keras.Input(scans.shape[1:])
skips = []
for width in (16, 32):
    skips.append(block(x, width))
    x = layers.MaxPooling3D()(skips[-1])
x = block(x, 64)
for skip in reversed(skips):
    x = layers.Conv3DTranspose(skip.shape[-1], 2, strides=2)(x)
    x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
model = keras.Model(scan, layers.Conv3D(1, 1)(x))

model.compile(keras.optimizers.SGD(0.05, 0.9), keras.losses.BinaryCrossentropy(from_logits=True))
say = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: print(f"epoch {epoch}: loss {logs['loss']:.6f}")
)
model.fit(scans[1:], masks[1:], batch_size=1, epochs=args.epochs, verbose=0, callbacks=[say])

found = np.array(keras.ops.sigmoid(model.predict(scans[:1], verbose=0)))
dice = 2 * (found * masks[0]).sum() / (found.sum() + masks[0].sum())
print(f"result: the Dice score on another scan is {dice:.6f}")
