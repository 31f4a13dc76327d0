# The blocking sum. A small one travels in the exchange's digests. Of a large one, each rank sums
# one part over its host, and carries that part to the other hosts.

cdef struct Term:  # one of the tensors of a sum
    char* out
    const char* x  # which may be `out`, or NULL for zeros
    int64_t size

cdef enum Way:
    PACK
    ADD_TO_PACKED
    UNPACK


cdef inline int64_t part_start(int64_t size, int part, int parts) noexcept nogil:
    return min(size, round_up(size * part // parts, LINE))


cdef inline void copy_or_zero(char* to, const char* x, int64_t size) noexcept nogil:
    if x == NULL:
        memset(to, 0, size)
    else:
        copy(to, x, size)


cdef uint64_t signature_of(Term* terms, int count, int dtype, int64_t* size) noexcept nogil:
    """Also adds up their sizes."""
    cdef uint64_t signature = mix(SUM, dtype)
    cdef int i
    for i in range(count):
        signature, size[0] = mix(signature, terms[i].size), size[0] + terms[i].size
    return signature | 1


cdef void post_terms(Term* terms, int64_t size, int scalar, uint64_t signature) noexcept nogil:
    """Terms that fit in a digest together."""
    copy_terms(payload(mailbox(job.local_rank)), terms, 0, 0, size, PACK, scalar)
    post_digest(signature, size, scalar)


cdef void post_ahead(Term* terms, int count, int dtype) noexcept nogil:
    """Begin a small sum. The next collective must be `sum_terms` on the same terms."""
    cdef int64_t size = 0
    cdef uint64_t signature = signature_of(terms, count, dtype, &size)
    cdef bint needs_help
    pthread_mutex_lock(&lockstep.lock)
    if size <= SMALL_BYTES and not (aborts.is_known or lockstep.ahead):
        post_terms(terms, size, scalar_of(dtype), signature)
        lockstep.ahead = signature
        counters.posted_ahead += 1
    needs_help = lockstep.merger.is_due
    pthread_mutex_unlock(&lockstep.lock)
    if needs_help:
        wake_progress()


cdef void copy_terms(char* packed, Term* terms, int64_t first, int64_t low, int64_t high, Way way, int scalar) noexcept nogil:
    """Between the terms' bytes from `first + low` to `first + high`, and `packed` from `low` on."""
    cdef int64_t n, at = first + low
    while low < high:
        n = min(terms.size - at, high - low)
        if n > 0 and way == UNPACK:
            memcpy(terms.out + at, packed + low, n)
        elif n > 0 and way == PACK:
            copy_or_zero(packed + low, terms.x + at if terms.x != NULL else terms.x, n)
        elif n > 0 and terms.x != NULL:
            fold(packed + low, terms.x + at, n // width_of(scalar), scalar, 1, True)
        low, at, terms = low + max(n, 0), max(at - terms.size, 0), terms + 1


cdef void sum_chunk(Term* terms, int64_t first, int64_t size, int scalar, uint64_t signature) noexcept nogil:
    cdef int64_t low = part_start(size, job.local_rank, job.carriers)
    cdef int64_t high = part_start(size, job.local_rank + 1, job.carriers)
    cdef int64_t count = (high - low) // width_of(scalar)
    cdef char* total
    cdef int rank
    if job.local_size > 1:
        copy_terms(next_outbox(size), terms, first, 0, low, PACK, scalar)
        copy_terms(next_outbox(size), terms, first, high, size, PACK, scalar)
    if not exchange(signature, 0, NULL, 0):
        return
    total = commons(size) if job.hosts == 1 else grow(&lockstep.scratch, PRIVATE, size)
    for rank in range(job.local_size if count else 0):
        if rank == job.local_rank:
            copy_terms(total, terms, first, low, high, ADD_TO_PACKED if rank else PACK, scalar)
        else:
            fold(total + low, outbox_of(rank, size) + low, count, scalar, 1, rank > 0)
    if count and job.hosts > 1:
        post_allreduce(&lockstep.requests, commons(size) + low, total + low, count, scalar, &lockstep.channel)
        counters.messages += 1
        complete_messages()
    if host_barrier(signature):
        copy_terms(commons(size), terms, first, 0, size, UNPACK, scalar)


cdef bint sum_terms(Term* terms, int count, int dtype, const char* what) noexcept nogil:
    """The sum on plain buffers. 16-bit floats must have been widened. False after an abort."""
    cdef int64_t n, size = 0, at = 0
    cdef uint64_t signature = signature_of(terms, count, dtype, &size)
    if not enter_posted(what, signature) and size <= SMALL_BYTES and not aborts.is_known:
        post_terms(terms, size, scalar_of(dtype), signature)
        await_bulletin()
    if size <= SMALL_BYTES and not aborts.is_known:
        copy_terms(payload(lockstep.bulletin), terms, 0, 0, size, UNPACK, 0)
    while size > SMALL_BYTES and at < size and not aborts.is_known:
        n = min(size - at, <int64_t>CHUNK_BYTES)
        sum_chunk(terms, at, n, scalar_of(dtype), signature)
        at += n
    leave(size)
    return not aborts.is_known


def total(unsigned char[::1] data, int dtype, bytes what):
    """Overwrite `data` with its sum over the ranks."""
    cdef const char* text = what
    cdef int scalar = scalar_of(dtype)
    if dtype not in TYPES.values() or scalar != sum_type_of(scalar) or data.shape[0] % width_of(scalar):
        raise ValueError(f"{data.shape[0]} bytes of type {dtype} cannot be summed")
    cdef Term term = Term(<char*>&data[0], <char*>&data[0], data.shape[0])
    with nogil:
        sum_terms(&term, 1, dtype, text)
    if aborts.is_known:
        raise Aborted
