"""Ranks as threads, for sweeps over rank counts that real processes would make too slow."""

import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from matex_comm.readers import DataSet
from matex_comm.runtime import log
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.world import rows_of


class ThreadWorld:
    served, alone = False, 0

    def __init__(self, size):
        self.size = size
        self.local = threading.local()
        self._barrier = threading.Barrier(size, timeout=20)
        self._slots = [None] * size

    @property
    def rank(self):
        return self.local.rank

    def allgather(self, obj, what):
        self._slots[self.rank] = pickle.dumps(obj)
        self._barrier.wait()
        gathered = list(map(pickle.loads, self._slots))
        self._barrier.wait()
        return gathered

    def broadcast(self, obj, what):
        return self.allgather(obj, what)[0]

    def patience(self):
        return contextlib.nullcontext()


def _run(size, arguments, options):
    ranks = ThreadWorld(size)

    def construct(rank):
        ranks.local.rank = rank
        return DataSet(*arguments, **options)

    world = mock.Mock(current=lambda: ranks, use_local_batches=lambda: True, rows_of=rows_of)
    with mock.patch("matex_comm.readers.dataset.world", world), ThreadPoolExecutor(size) as pool:
        return [pool.submit(construct, rank) for rank in range(size)]


def read(size, *arguments, **options):
    """The DataSet of each rank."""
    return [future.result() for future in _run(size, arguments, options)]


def read_aloud(size, *arguments, **options):
    """The DataSet of each rank, and the notices."""
    said = {}
    with mock.patch.object(log, "notice", said.setdefault):
        return read(size, *arguments, **options), "\n".join(said)


def refusal(size, *arguments, **options):
    """The one message with which all ranks stop."""
    messages = set()
    for future in _run(size, arguments, options):
        with pytest.raises(MatexError) as caught:
            future.result()
        messages.add(str(caught.value))
    (message,) = messages
    return message


def assert_rows(sets, prefix, data, labels):
    """The shards are even, and put together in rank order they are exactly these rows."""
    for kind, expected in ("data", data), ("labels", labels):
        shards = [getattr(dataset, f"{prefix}_{kind}") for dataset in sets]
        assert max(map(len, shards)) - min(map(len, shards)) <= 1
        assert np.concatenate(shards).shape == np.shape(expected)
        np.testing.assert_allclose(np.concatenate(shards), expected, rtol=1e-6)
