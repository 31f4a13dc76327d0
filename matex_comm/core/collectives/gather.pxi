# The blocking allgather, of unequal parts. Small ones travel in the exchange's digests. Large ones
# are put together in each host's shared memory, so that a part goes to a host only once.

cdef inline int64_t small_part() noexcept nogil:
    return SMALL_BYTES // job.size


cdef int64_t begin_gather(uint64_t row_type, const char* x, int64_t rows, int64_t row_bytes) noexcept nogil:
    """The first half: the rows of all ranks, so that room can be made. `end_gather` must follow
    with no collective between. After an abort this gives 0, and `end_gather` does nothing."""
    cdef int64_t total = 0, size = rows * row_bytes
    cdef int rank
    if exchange(mix(mix(GATHER, row_type), row_bytes), rows, x, size if size <= small_part() else 0):
        for rank in range(job.size):
            total += lockstep.headers[rank].value
    return total


cdef inline int64_t slice_of_part(int rank, int64_t row_bytes, int64_t at, int64_t most) noexcept nogil:
    return min(max(lockstep.headers[rank].value * row_bytes - at, 0), most)


cdef void gather_slices(char* out, const char* x, int64_t row_bytes, int64_t at, int64_t most) noexcept nogil:
    """Up to `most` bytes of each rank's part, from `at` on."""
    cdef int64_t size, start = 0, packed = 0
    cdef bint is_shared = job.local_size > 1
    cdef char* shared = NULL
    cdef char* to
    cdef int rank, host
    for rank in range(job.size):
        packed += slice_of_part(rank, row_bytes, at, most)
    shared, packed = commons(packed) if is_shared else NULL, 0
    for rank in range(job.size):
        size = slice_of_part(rank, row_bytes, at, most)
        if size:
            to = shared + packed if is_shared else out + start + at
            if rank == job.rank:
                copy(to, x + at, size)
                for host in range(job.hosts):
                    if host != host_of(rank):
                        post_message(<char*>x + at, size, carrier_of(rank, host), True)
            elif not is_on_host(rank) and is_carried_here(rank):
                post_message(to, size, rank, False)
        start, packed = start + lockstep.headers[rank].value * row_bytes, packed + size
    complete_messages()
    if not (is_shared and host_barrier(GATHER)):
        return
    start = packed = 0
    for rank in range(job.size):
        size = slice_of_part(rank, row_bytes, at, most)
        if size:
            copy(out + start + at, shared + packed, size)
        start, packed = start + lockstep.headers[rank].value * row_bytes, packed + size


cdef bint end_gather(char* out, const char* x, int64_t row_bytes) noexcept nogil:
    """`x` may be this rank's own place in `out`."""
    cdef int64_t rows = lockstep.headers[job.rank].value, largest = 0, at = 0
    cdef int64_t most = max(CHUNK_BYTES // job.size, SMALL_BYTES)
    cdef int rank
    if aborts.is_known:
        return False
    for rank in range(job.size):
        largest = max(largest, lockstep.headers[rank].value * row_bytes)
    if largest <= small_part():
        for rank in range(job.size):
            copy(out + at, lockstep.headers[rank].data, lockstep.headers[rank].value * row_bytes)
            at += lockstep.headers[rank].value * row_bytes
        return True
    while at < largest and (at == 0 or exchange(GATHER, rows, NULL, 0)):
        gather_slices(out, x, row_bytes, at, most)
        at += most
    return not aborts.is_known


cdef int64_t* gather_numbers(uint64_t signature, const int64_t* mine, int64_t count) noexcept nogil:
    """All ranks' numbers, end to end, for the caller to free; `headers` has each rank's count.
    NULL after an abort."""
    cdef int64_t total = begin_gather(signature, <const char*>mine, count, sizeof(int64_t))
    cdef int64_t* everyones = <int64_t*>allocate(total * sizeof(int64_t))
    if end_gather(<char*>everyones, <const char*>mine, sizeof(int64_t)):
        return everyones
    free(everyones)
    return NULL


def allgather(const unsigned char[::1] data, uint64_t signature, bytes what):
    """The bytes of all ranks, end to end, and the length of each rank's."""
    cdef const char* text = what
    cdef int64_t total
    cdef char* target
    with nogil:
        enter(text)
        total = begin_gather(signature, <const char*>&data[0], data.shape[0], 1)
    try:
        sizes = [lockstep.headers[rank].value for rank in range(job.size)]
        out = bytearray(total)
        target = out
        with nogil:
            end_gather(target, <const char*>&data[0], 1)
    finally:
        leave_python(data.shape[0])
    return out, sizes
