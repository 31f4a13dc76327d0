# The two ends of a piece of served work: rank 0's order, which wakes the workers, and the
# settlement, at which all learn whether any has failed.

cdef enum:
    SLIP_BYTES = 248  # of an order, which travel with its length

cdef struct Slip:
    int64_t size
    char[SLIP_BYTES] data


cdef void pass_slip(Slip* slip) noexcept nogil:
    cdef Handle request = 0
    if mailboxes == NULL:  # only rank 0 is needed to begin it, so the workers may doze
        complete(
            mpi.Ibcast(slip, sizeof(Slip), mpi.types[<int>UINT8], 0, mpi.headers, &request), &request
        )
        end_idling()
    else:
        exchange(ORDER, 0, <char*>slip, 0 if job.rank else sizeof(Slip))
        memcpy(slip, payload(0, exchanges), sizeof(Slip))


def send_order(bytes order, bytes what):
    cdef const char* text = what
    cdef char* data = order
    cdef Slip slip
    memset(&slip, 0, sizeof(Slip))
    slip.size = len(order)
    memcpy(slip.data, data, min(slip.size, SLIP_BYTES))
    with nogil:
        enter(text)
        pass_slip(&slip)
        broadcast_bytes(data + min(slip.size, SLIP_BYTES), slip.size - SLIP_BYTES, 0)
        leave(slip.size)


def await_order():
    """Sleep until rank 0 sends one."""
    cdef Slip slip
    cdef char* data
    watch.is_idle = True
    with nogil:
        enter("its next order")
        pass_slip(&slip)
    try:
        order = bytearray(slip.size)
        data = order
        memcpy(data, slip.data, min(slip.size, SLIP_BYTES))
        with nogil:
            broadcast_bytes(data + min(slip.size, SLIP_BYTES), slip.size - SLIP_BYTES, 0)
    finally:
        leave(0)
    return order


cdef void catch_up() noexcept nogil:
    """Start, with no members, each bucket that some rank has started and this one has not."""
    cdef int64_t number, fewest = counters.buckets, most = -1
    cdef int64_t[4] described  # its slot, type, signature and length
    cdef Bucket* bucket
    cdef int rank, leader = 0
    exchange(SETTLE, counters.buckets, NULL, 0)
    for rank in range(job.size):
        fewest = min(fewest, headers[rank].value)
        if headers[rank].value > most:
            most, leader = headers[rank].value, rank
    for number in range(fewest, most):
        bucket = &buckets[engine.queue[number % MAX_SLOTS]]
        described[0], described[1] = bucket - buckets, bucket.scalar
        described[2], described[3] = bucket.signature, bucket.count
        broadcast_bytes(<char*>described, sizeof(described), leader)
        if number == counters.buckets:
            bucket = open_bucket(described[0], 0, described[1], 1)
            bucket.signature, bucket.count = described[2], described[3]
            start_bucket(bucket)
            begin_wait("the end of a failed step")


def settle(bint failed):
    """End the work of an order. Returns how long each rank has waited since the job's start; or
    None if any has failed, once all that was under way has ended."""
    cdef bint is_sound
    cdef int slot
    with nogil:
        enter("the end of a step")
        if failed:
            abort_all()
        is_sound = exchange(SETTLE, counters.waited_ns, NULL, 0)
        if not is_sound:
            aborts.is_known, aborts.settled = False, aborts.settled + 1
            pool.arrivals = aborts.settled << 40  # above any rank's count
            catch_up()
    waited = [headers[slot].value for slot in range(job.size)] if is_sound else None
    with nogil:
        leave(0)
        for slot in range(0 if is_sound else MAX_SLOTS):
            abandon_bucket(&buckets[slot])
    return waited
