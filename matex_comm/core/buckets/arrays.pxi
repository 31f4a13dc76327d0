# Buckets for callers in Python, on anything with the buffer protocol.

from cpython.buffer cimport (
    PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer,
)


cdef class Allreduce:
    """One bucket, from its start on. Its buffer, once lent, is the results in their padded layout.

    With a `mode` it is one half of an allreduce, and `cuts` has the fields of each array's `Cut`.
    """

    cdef Bucket* bucket
    cdef Py_buffer* views
    cdef int held
    cdef int64_t number
    cdef bint finished

    def __cinit__(self, int slot, list arrays, int dtype, double scale, int mode=0, list cuts=None):
        cdef Cut cut
        cdef int i
        if engine.notices == NULL:
            raise RuntimeError("the core is not connected: start the program under a launcher")
        if not 0 <= slot < MAX_SLOTS:
            raise ValueError(f"slot {slot} is not between 0 and {MAX_SLOTS - 1}")
        self.views = <Py_buffer*>calloc(len(arrays) + 1, sizeof(Py_buffer))
        if self.views == NULL:
            raise MemoryError
        for array in arrays:
            PyObject_GetBuffer(array, &self.views[self.held], PyBUF_SIMPLE)
            self.held += 1
        if mode and not (mode <= ALLGATHER and [self.views[i].len for i in range(self.held)] == [
            outer * inner * (count_rows(length, job.rank) if mode == ALLGATHER else length)
            for outer, length, inner in cuts
        ]):
            raise ValueError(f"the arrays do not fit the cuts {cuts} in mode {mode}")
        with nogil:
            self.bucket = open_bucket(slot, self.held, dtype, scale, <Mode>mode)
        for i in range(self.held):
            if mode:
                cut.outer, cut.length, cut.inner = cuts[i]
                add_cut_member(self.bucket, <char*>self.views[i].buf, cut, NULL)
            else:
                add_member(self.bucket, <char*>self.views[i].buf, self.views[i].len, NULL)
        with nogil:
            start_bucket(self.bucket)
        self.number = self.bucket.number

    def __dealloc__(self):
        cdef int i
        # After a failed step the slot may hold a later bucket, which the others have not started.
        if self.bucket != NULL and not self.finished and self.bucket.number == self.number:
            with nogil:
                finish_bucket(self.bucket, "an abandoned allreduce")
        for i in range(self.held):
            PyBuffer_Release(&self.views[i])
        free(self.views)

    @property
    def done(self):
        """Whether the sums are there. Asking makes no progress."""
        return self.bucket.done

    def wait(self, bint check):
        """Wait for the sums; with `check`, first make sure that all ranks started the same."""
        with nogil:
            if check:
                await_bucket(self.bucket, True, "an allreduce")
            else:
                finish_bucket(self.bucket, "an allreduce")
        self.finished = True
        if aborts.is_known:
            raise Aborted

    def copy_to(self, list arrays):
        """After `wait`: write the results into arrays of their sizes."""
        cdef Py_buffer view
        cdef int i
        if len(arrays) != self.held:
            raise ValueError(f"{len(arrays)} outputs for {self.held} inputs")
        for i in range(self.held):
            PyObject_GetBuffer(arrays[i], &view, PyBUF_WRITABLE)
            if view.len != result_bytes(self.bucket, i):
                PyBuffer_Release(&view)
                raise ValueError(f"output {i} has {view.len} bytes, not {result_bytes(self.bucket, i)}")
            with nogil:
                copy_result(<char*>view.buf, self.bucket, i)
            PyBuffer_Release(&view)

    def offsets(self):
        """After `wait`: where in the buffer each sum lies, or None if it cannot be lent."""
        if not can_lend(self.bucket):
            return None
        width = width_of(self.bucket.scalar)
        return [self.bucket.members[i].offset * width for i in range(self.held)]

    def __getbuffer__(self, Py_buffer* view, int flags):
        if not (self.finished and can_lend(self.bucket)):
            raise BufferError("the sums cannot be lent")
        size = self.bucket.count * width_of(self.bucket.scalar)
        PyBuffer_FillInfo(view, self, element(self.bucket, 0), size, True, flags)
        atomic_add(&self.bucket.loans, 1)

    def __releasebuffer__(self, Py_buffer* view):
        atomic_add(&self.bucket.loans, -1)
