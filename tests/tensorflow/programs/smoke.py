"""One case for each place where we rely on how a release of TensorFlow or Keras works."""

import cases_inputs
import cases_training
import cases_xla
import tensorflow as tf
from harness import around, case, data, fit, keras, layers, main

eager_steps = cases_training.run_eagerly
one_program = cases_xla.a_program_draws_xlas_own_numbers


@case
def fit_evaluate_and_predict():
    model, x, y = around(layers.BatchNormalization(), layers.Dropout(0.2)), data(23, 6), data(23, 2)
    return fit(model, x, y), model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)


@case
def a_second_fit_on_a_costly_pipeline():
    """Keras has its function by then, and before 3.7 that function takes the iterator."""
    rows, model = cases_inputs.encoded(20).map(cases_inputs.parse).batch(5), around()
    first = fit(model, rows, shuffle=False, epochs=1)
    again = model.fit(rows, shuffle=False, verbose=0).history
    return first, again, model.predict(rows, verbose=0)


@case
def an_image_generator():
    images = tf.keras.preprocessing.image.ImageDataGenerator(rotation_range=30)
    loader = images.flow(data(8, 4, 4, 3), data(8), batch_size=4, seed=1)
    return fit(cases_inputs.image_model(), loader, shuffle=False)


@case
def a_loader_in_processes():
    x, y = data(36, 6), data(36, 2)

    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 6

        def __getitem__(self, i):
            return x[6 * i : 6 * i + 6], y[6 * i : 6 * i + 6]

    with cases_inputs.computed(12):
        return fit(around(), Rows(workers=2, use_multiprocessing=True), shuffle=False)


if __name__ == "__main__":
    main()
