"""Hides Open MPI from DeepXDE as it is imported, or it would go on to demand Horovod."""

import os
import sys
from collections.abc import Callable
from typing import Any

_OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"


class _Blindfold:
    def __init__(self, is_unjoined: Callable[[], bool]) -> None:
        self._is_unjoined = is_unjoined

    def find_spec(self, name: str, path: Any = None, target: object = None) -> object:
        if name != "deepxde.config":
            return None
        from importlib.machinery import PathFinder

        if not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_blind(module: object) -> None:
            size = os.environ.pop(_OPEN_MPI_SIZE, None) if self._is_serial() else None
            try:
                execute(module)
            finally:
                if size is not None:
                    os.environ[_OPEN_MPI_SIZE] = size

        loader.exec_module = execute_blind
        return spec

    def _is_serial(self) -> bool:
        """Not where DeepXDE can train in parallel itself, nor where nobody would."""
        from importlib import import_module
        from importlib.util import find_spec

        backend = import_module("deepxde.backend").backend_name  # which may engage this rank
        if backend == "tensorflow.compat.v1" and find_spec("horovod"):
            return False
        return not self._is_unjoined()


def hide_open_mpi(unless: Callable[[], bool]) -> None:
    """`unless` tells whether this is one of several ranks that we have not joined."""
    if _OPEN_MPI_SIZE in os.environ:
        sys.meta_path.insert(0, _Blindfold(unless))  # type: ignore[arg-type]
