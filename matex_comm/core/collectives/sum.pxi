# The blocking sum. A small one travels in the exchange's digests. Of a large one, each rank sums
# one part over its host, and carries that part to the other hosts.

cdef inline int64_t part_start(int64_t size, int part, int parts) noexcept nogil:
    return min(size, round_up(size * part // parts, LINE))


cdef inline void copy_or_zero(char* to, const char* x, int64_t low, int64_t high) noexcept nogil:
    if x == NULL:
        memset(to + low, 0, high - low)
    else:
        copy(to + low, x + low, high - low)


cdef void sum_small(char* out, const char* x, int64_t size, int scalar, uint64_t signature) noexcept nogil:
    copy_or_zero(payload(mailbox(job.local_rank)), x, 0, size)
    if exchange_digests(signature, size, scalar):
        copy(out, payload(lockstep.bulletin), size)


cdef void sum_chunk(char* out, const char* x, int64_t size, int scalar, uint64_t signature) noexcept nogil:
    cdef int64_t low = part_start(size, job.local_rank, job.carriers)
    cdef int64_t high = part_start(size, job.local_rank + 1, job.carriers)
    cdef int64_t count = (high - low) // width_of(scalar)
    cdef char* total
    cdef char* outbox = next_outbox(size)
    cdef int rank
    copy_or_zero(outbox, x, 0, low)
    copy_or_zero(outbox, x, high, size)
    if not exchange(signature, 0, NULL, 0):
        return
    total = commons(size) + low if job.hosts == 1 else grow(&lockstep.partial, PRIVATE, high - low)
    for rank in range(job.local_size if count else 0):
        if rank != job.local_rank:
            fold(total, outbox_of(rank, size) + low, count, scalar, 1, rank > 0)
        else:
            fold(total, x + low if x != NULL else x, count, scalar, x != NULL, rank > 0)
    if count and job.hosts > 1:
        post_allreduce(&lockstep.requests, commons(size) + low, total, count, scalar, &lockstep.channel)
        counters.messages += 1
        complete_messages()
    if host_barrier(signature):
        copy(out, commons(size), size)


cdef bint sum_over_ranks(char* out, const char* x, int64_t size, int scalar) noexcept nogil:
    """`x` may be `out`, or NULL for zeros. 16-bit floats must have been widened."""
    cdef uint64_t signature = mix(mix(SUM, scalar), size)
    cdef int64_t n, at = 0
    if size <= SMALL_BYTES and not aborts.is_known:
        sum_small(out, x, size, scalar, signature)
    while size > SMALL_BYTES and at < size and not aborts.is_known:
        n = min(size - at, <int64_t>CHUNK_BYTES)
        sum_chunk(out + at, x + at if x != NULL else x, n, scalar, signature)
        at += n
    return not aborts.is_known


def total(unsigned char[::1] data, int dtype, bytes what):
    """Overwrite `data` with its sum over the ranks."""
    cdef const char* text = what
    cdef int scalar = scalar_of(dtype)
    if dtype not in TYPES.values() or scalar != sum_type_of(scalar) or data.shape[0] % width_of(scalar):
        raise ValueError(f"{data.shape[0]} bytes of type {dtype} cannot be summed")
    with nogil:
        enter(text)
        sum_over_ranks(<char*>&data[0], <char*>&data[0], data.shape[0], scalar)
    leave_python(data.shape[0])
