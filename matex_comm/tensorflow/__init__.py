"""All that knows of TensorFlow and Keras. It imports them only when the script has."""

from typing import Any


def install() -> None:
    """Called once TensorFlow is imported."""
    from matex_comm.tensorflow import hooks
    from matex_comm.tensorflow.timing import early

    hooks.install()
    early.begin()


def install_keras(module: Any) -> None:
    """Called for each Keras that is imported: Keras 3, Keras 2, or both."""
    from matex_comm.tensorflow import hooks

    hooks.install_keras(module)


def finish() -> None:
    """At the script's end, while the workers are still there. It leaves every variable whole."""
    from matex_comm.tensorflow import arithmetic, consistency
    from matex_comm.tensorflow.served import mirrors
    from matex_comm.tensorflow.timing import steps

    steps.stop()
    mirrors.make_all_whole()
    consistency.report_repairs()
    arithmetic.report()
