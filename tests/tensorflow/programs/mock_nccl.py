"""CUDA's streams and NCCL's calls, for mock_gpu.c, carried out with mpi4py.

The stream that computes runs at once, as the CPU does its other work. Any other stream runs as late
as it may, so that a missing wait gives a wrong result.
"""

import collections
import ctypes
import functools
import inspect
import itertools
import struct
import traceback

import numpy as np
from mpi4py import MPI

IN_PROGRESS, NOT_READY, REMOTE_ERROR = 7, 600, 6
_Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))


def view(address, count, dtype="u1"):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


class Mock:
    def __init__(self, library):
        self.fault = None  # the name of one that the methods below know
        self.calls = collections.Counter()
        self._ranks = MPI.COMM_WORLD.Dup()
        self._computes = ctypes.addressof(ctypes.c_int.in_dll(library, "stream"))
        self._handles, self._blocks = itertools.count(1), {}
        self._late, self._group, self._messages = [], [], []
        self._hook = _Hook(self._dispatch)
        ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(
            self._hook, ctypes.c_void_p
        ).value

    def _dispatch(self, name, words):
        method = getattr(self, name.decode().removesuffix("_v2"))
        self.calls[method.__name__] += 1
        try:
            return method(*words[: len(inspect.signature(method).parameters)]) or 0
        except Exception:
            traceback.print_exc()
            return 999

    def _make(self, address):
        view(address, 1, "i8")[0] = handle = next(self._handles)
        return handle

    def _run(self, stream, work):
        work() if stream == self._computes else self._late.append(work)

    def cuCtxSynchronize(self):
        while self._late:
            self._late.pop(0)()

    def cuStreamCreateWithPriority(self, made, flags):
        assert flags == 1
        self._make(made)

    def cuStreamSynchronize(self, stream):
        if stream != self._computes:
            self.cuCtxSynchronize()

    def cuStreamQuery(self, stream):
        """Only the probe asks. Where a rank has not connected, the others wait for good."""
        is_stuck = self._late and self.fault in ("connection", "silence")
        return NOT_READY if is_stuck else self.cuCtxSynchronize()

    def cuEventCreate(self, made):
        self._make(made)

    def cuEventRecord(self, event, stream):
        self._run(stream, functools.partial(int, event))

    def cuStreamWaitEvent(self, stream, event):
        def is_pending():
            return any(getattr(work, "args", None) == (event,) for work in self._late)

        while stream == self._computes and is_pending():
            self._late.pop(0)()

    def cuEventQuery(self, event):
        return NOT_READY if self.fault == "hang" else 0

    def cuMemsetD8Async(self, to, byte, size, stream):
        self._run(stream, lambda: ctypes.memset(to, byte, size))

    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        self._run(stream, lambda: ctypes.memmove(to, source, size))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self.cuMemcpyDtoDAsync(to, source, size, stream)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self.cuMemcpyDtoDAsync(to, source, size, stream)

    def cuMemcpy2DAsync(self, planes, stream):
        *sides, width, height = struct.unpack("NNiPPPN" * 2 + "NN", view(planes, 128))
        (source, source_pitch), (to, pitch) = sides[4:7:2], sides[11:14:2]
        assert sides[:3] == sides[7:10] == [0, 0, 2] and width <= min(pitch, source_pitch)
        for row in range(height):
            self.cuMemcpyDtoDAsync(to + row * pitch, source + row * source_pitch, width, stream)

    def ncclCommInitRankConfig(self, made, size, identity, rank, config):
        _, magic, version, blocking = struct.unpack("NIIi", view(config, 20))
        assert (size, identity, rank) == (self._ranks.size, 7, self._ranks.rank)
        assert magic == 0xCAFEBEEF and version >= 21400
        self._blocks[self._make(made)] = blocking
        return 0 if blocking else IN_PROGRESS

    def ncclCommGetAsyncError(self, communicator, state):
        is_probing = bool(self._late) and not self._blocks[communicator]
        failed = self.fault == "network" or (self.fault == "connection" and is_probing)
        view(state, 1, "i4")[0] = REMOTE_ERROR if failed and self._ranks.rank else 0

    def ncclCommAbort(self, communicator):
        assert not self._blocks.pop(communicator)
        self._late.clear()

    def ncclGroupStart(self):
        assert not self._group

    def _add(self, communicator, stream, work):
        self._group.append((self._blocks[communicator], stream, work))

    def ncclGroupEnd(self):
        group, self._group = self._group, []
        for _, stream, work in group:
            if stream == self._computes:  # a communicator keeps its calls in order
                self.cuCtxSynchronize()
            self._run(stream, work)
        for blocks, stream, _ in group[:1]:
            self._run(stream, self._finish_messages)
            return 0 if blocks else IN_PROGRESS

    def _finish_messages(self):
        MPI.Request.Waitall(self._messages)
        self._messages.clear()

    def ncclAllReduce(self, x, y, count, kind, op, communicator, stream):
        def add():
            values = view(y, count, {3: "u4", 5: "u8", 7: "f4", 8: "f8"}[kind])
            self._ranks.Allreduce(MPI.IN_PLACE, values)
            if self.fault == "wrong sums":
                values += self._ranks.rank

        assert x == y and op == 0
        self.calls["sums beside the computing stream"] += stream != self._computes
        self._add(communicator, stream, add)
        return self.fault == "refusal"

    def ncclBroadcast(self, x, y, count, kind, root, communicator, stream):
        assert x == y and kind == 1
        self._add(communicator, stream, lambda: self._ranks.Bcast(view(y, count), root))

    def ncclSend(self, x, count, kind, peer, communicator, stream):
        self._post(self._ranks.Isend, view(x, count), kind, peer, communicator, stream)

    def ncclRecv(self, y, count, kind, peer, communicator, stream):
        self._post(self._ranks.Irecv, view(y, count), kind, peer, communicator, stream)

    def _post(self, verb, data, kind, peer, communicator, stream):
        assert kind == 1
        self._add(communicator, stream, lambda: self._messages.append(verb(data, peer)))
