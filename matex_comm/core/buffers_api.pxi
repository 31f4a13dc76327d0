# Buckets for callers in Python, on anything with the buffer protocol.

from cpython.buffer cimport (
    PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer,
)


cdef class Allreduce:
    """One bucket, from its start on. Its buffer, once lent, is the sums in their padded layout."""

    cdef Bucket* bucket
    cdef Py_buffer* views
    cdef int held
    cdef int64_t number
    cdef bint finished

    def __cinit__(self, int slot, list arrays, int dtype, double scale):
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
        with nogil:
            self.bucket = open_bucket(slot, self.held, dtype, scale)
            for i in range(self.held):
                add_member(self.bucket, <char*>self.views[i].buf, self.views[i].len, NULL)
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
        """After `wait`: write the sums into arrays of the sizes that went in."""
        cdef Py_buffer view
        cdef Member* member
        cdef int i
        if len(arrays) != self.held:
            raise ValueError(f"{len(arrays)} outputs for {self.held} inputs")
        for i in range(self.held):
            member = &self.bucket.members[i]
            PyObject_GetBuffer(arrays[i], &view, PyBUF_WRITABLE)
            if view.len != self.views[i].len:
                PyBuffer_Release(&view)
                raise ValueError(f"output {i} has {view.len} bytes, not {self.views[i].len}")
            with nogil:
                unfold(view.buf, element(self.bucket, member.offset), member.count, self.bucket.scalar)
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
