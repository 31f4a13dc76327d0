"""Python that the script has allowed to run in other processes."""

import contextlib
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import cloudpickle

from matex_comm.runtime import log, reports, world
from matex_comm.tensorflow.inputs import crews, decoding

MOST_BYTES = 64 << 20  # every worker gets a copy
_pickling = threading.Lock()  # cloudpickle has one list of modules for the whole process


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise pickle.PicklingError(f"it holds more than {MOST_BYTES >> 20} MiB")
        return super().write(data)


class ByValue:
    """Unpickles as the value, on a worker that has none of the script's modules."""

    def __init__(self, value: object) -> None:
        with _pickling, contextlib.ExitStack() as stack, _Bounded() as file:
            listed = cloudpickle.list_registry_pickle_by_value()
            for name, module in list(sys.modules.items()):
                path = getattr(module, "__dict__", {}).get("__file__")
                is_own = isinstance(path, str) and not reports.is_library(path)
                if is_own and module.__name__ == name and name not in listed:
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            cloudpickle.dump(value, file)
            self._pickled = file.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        inherited = set(Path("/proc/self/environ").read_bytes().split(b"\0"))
        changed = {k: v for k, v in os.environb.items() if k + b"=" + v not in inherited}
        return _loaded, (self._pickled, changed)


def _loaded(pickled: bytes, variables: dict[bytes, bytes]) -> Any:
    os.environb.update(variables)
    decoding.watch_files()
    return pickle.loads(pickled)


def pool_maker(original: Any, enqueuer: Any, workers: int) -> Callable[[Any], Any]:
    """For a Keras loader with `use_multiprocessing`. A single process would load the batches in
    their order, and so could keep a state from one to the next."""
    make = original(enqueuer, workers)
    uid = enqueuer.uid
    return (lambda loaders: _divided(make(loaders), loaders[uid])) if workers > 1 else make


def _divided(pool: Any, loader: Any) -> Any:
    try:
        pickled = pickle.dumps(_Batches(ByValue(loader)))
    except Exception as error:
        log.info(f"{type(loader).__name__} runs on rank 0 alone, as it cannot be sent: {error}.")
        return pool
    return _Pool(pool, crews.Crew(_Batches(loader), pickled))


class _Batches(decoding.Work):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __call__(self, index: int) -> Any:
        with vars(self).setdefault("lock", threading.Lock()):  # a process loads one at a time
            return self._loader[index]


class _Pool:
    """Deals a loader's batches to the ranks. Keras's own pool takes rank 0's, and any that fail."""

    def __init__(self, pool: Any, crew: crews.Crew) -> None:
        self._pool, self._crew, self._dealt = pool, crew, 0
        self._pending: list[Future[Any]] = []

    def apply_async(self, function: Callable[..., Any], args: tuple[int, int]) -> Any:
        rank, self._dealt = self._dealt % world.current().size, self._dealt + 1
        if not rank:
            return self._pool.apply_async(function, args)
        share = self._crew.start(rank, {0: args[1]}, None)
        result = _Result(share)

        def settle(task: Future[dict[int, Any]]) -> None:
            values, result.share = task.result(), None
            here = None if values else self._pool.apply_async(function, args)
            result.set_result(here.get if here else lambda: values[0])

        share.add_done_callback(settle)
        self._pending = [*(each for each in self._pending if not each.done()), result]
        return result

    def close(self) -> None:
        for result in self._pending:
            result.result()
        self._pool.close()


class _Result(Future[Callable[[], Any]]):
    def __init__(self, share: Future[Any]) -> None:
        super().__init__()
        self.share: Future[Any] | None = share  # until it is done

    def get(self) -> Any:
        if share := self.share:
            share.result()
        return self.result()()
