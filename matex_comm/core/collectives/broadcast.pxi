# The broadcast. A small one travels in the exchange's digests. A large one goes to the first rank
# of each host, and from there through shared memory.

cdef void broadcast_chunk(char* data, int64_t size, int root, uint64_t signature) noexcept nogil:
    cdef char* shared = data
    if job.rank == root and job.local_size > 1:
        memcpy(next_outbox(size), data, size)
    if not exchange(signature, 0, NULL, 0):
        return
    if job.rank != root and job.local_size > 1:
        shared = outbox_of(local_rank_of(root), size) if is_on_host(root) else commons(size)
    if job.local_rank == 0 and job.hosts > 1:
        post_broadcast(&lockstep.requests, shared, size, host_of(root), &lockstep.channel)
        counters.messages += 1
        complete_messages()
    if is_on_host(root) or host_barrier(signature):
        copy(data, shared, size)


cdef bint broadcast_bytes(char* data, int64_t size, int root) noexcept nogil:
    cdef uint64_t signature = mix(mix(BROADCAST, root), size)
    cdef int64_t at = 0
    if size <= SMALL_BYTES:
        if size > 0 and exchange(signature, 0, data, size if job.rank == root else 0) and job.rank != root:
            memcpy(data, lockstep.headers[root].data, size)
        return not aborts.is_known
    while at < size and not aborts.is_known:
        broadcast_chunk(data + at, min(size - at, <int64_t>CHUNK_BYTES), root, signature)
        at += CHUNK_BYTES
    return not aborts.is_known


def broadcast(const unsigned char[::1] data, int root, bytes what):
    """Overwrite `data` with the root's."""
    cdef const char* text = what
    with nogil:
        enter(text)
        if not data.shape[0]:  # the others may think otherwise
            exchange(BROADCAST, 0, NULL, 0)
        broadcast_bytes(<char*>&data[0], data.shape[0], root)
    leave_python(data.shape[0] if job.rank == root else 0)
