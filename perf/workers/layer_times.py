"""Measure what each layer of a model costs on one core, as input to `projection.py`."""

import json
from typing import Any

import numpy as np
import tensorflow as tf
from harness import channel

from workers import models

layers = tf.keras.layers


def _input_specs(layer: Any) -> list[tf.TensorSpec]:
    symbols = tf.nest.flatten(layer.input)
    return [tf.TensorSpec((None, *symbol.shape[1:]), symbol.dtype) for symbol in symbols]


def _clock(*after: Any) -> tf.Tensor:
    with tf.control_dependencies(tf.nest.flatten(after, expand_composites=True)):
        return tf.timestamp()


def _time_layer(layer: Any, first: bool, batches: list[int]) -> dict[str, Any]:
    """Seconds forward and backward at each batch size, and for the update of its weights."""
    specs, variables = _input_specs(layer), layer.trainable_variables
    optimizer = models.optimizer()
    if variables:
        optimizer.build(variables)

    # The clocks are inside the graph, because calling a function costs more than many layers do.
    @tf.function(input_signature=[specs], autograph=False)
    def phases(inputs: list[tf.Tensor]) -> tuple[Any, ...]:
        clocks = [_clock()]
        with tf.control_dependencies(clocks), tf.GradientTape() as tape:
            inputs = [tf.identity(x) for x in inputs]
            watched = [] if first else inputs
            tape.watch(watched)
            listed = isinstance(layer, (layers.Add, layers.Concatenate))
            output = layer(*([inputs] if listed else inputs), training=True)
        clocks.append(_clock(output))
        with tf.control_dependencies(clocks):
            gradients = tape.gradient(output, [*variables, *watched], tf.identity(output))
        clocks.append(_clock(gradients))
        if variables:
            with tf.control_dependencies(clocks):
                optimizer.apply_gradients(zip(gradients, variables))
        clocks.append(_clock([tf.convert_to_tensor(v) for v in variables]))
        # An op whose result is not returned would be pruned, control edge or not.
        return tf.stack(clocks), output, gradients

    times = []
    for rows in batches:
        inputs = [tf.cast(tf.random.uniform((rows, *s.shape[1:])), s.dtype) for s in specs]
        times.append(np.median([np.diff(phases(inputs)[0]) for _ in range(4)][1:], axis=0))
    forward, backward, update = np.transpose(times).tolist()
    normalizes = isinstance(layer, layers.BatchNormalization)
    return {
        "forward": forward,
        "backward": backward,
        "update": min(update),
        "gradient_bytes": 4 * sum(int(np.prod(v.shape)) for v in variables),
        "moment_bytes": 2 * 4 * specs[0].shape[-1] if normalizes else 0,
    }


def profile(name: str, size: int, batches: list[int]) -> channel.Message:
    """The layers in forward order. Layers of one kind and shape are timed once."""
    model = models.BUILDERS[name](size)
    timed: dict[str, dict[str, Any]] = {}
    entries = []
    for layer in model.layers:
        if isinstance(layer, layers.InputLayer):
            continue
        first = any(x is y for x in tf.nest.flatten(layer.input) for y in model.inputs)
        config = {**layer.get_config(), "name": type(layer).__name__}
        kind = json.dumps([config, first, _input_specs(layer)], default=str)
        if kind not in timed:
            timed[kind] = _time_layer(layer, first, batches)
        entries.append(timed[kind])
    output_bytes = 4 * int(np.prod(model.output_shape[1:]))
    return {"batches": batches, "layers": entries, "output_bytes": output_bytes}


if __name__ == "__main__":
    channel.serve(profile)
