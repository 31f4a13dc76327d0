"""All that knows of TensorFlow and Keras. It imports them only when the script has."""

from collections.abc import Callable
from typing import Any


def install(stand_down: Callable[[str], None]) -> None:
    """Called once TensorFlow is imported."""
    from matex_comm.tensorflow import hooks
    from matex_comm.tensorflow.timing import early

    hooks.install(stand_down)
    early.begin()


def install_keras(module: Any) -> None:
    """Called for each Keras that is imported: Keras 3, Keras 2, or both."""
    from matex_comm.tensorflow import hooks

    hooks.install_keras(module)


def withdraw() -> None:
    """Leave every variable whole. A collective."""
    from matex_comm.tensorflow.calls import shards

    shards.close()


def finish() -> None:
    from matex_comm.tensorflow import arithmetic, consistency
    from matex_comm.tensorflow.timing import steps

    steps.stop()
    withdraw()
    consistency.report_repairs()
    arithmetic.report()
