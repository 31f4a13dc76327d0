# The two ends of a piece of served work: rank 0's order, which wakes the workers, and the
# settlement, at which all learn whether any has failed.

def send_order(bytes order, bytes what):
    cdef const char* text = what
    cdef char* data = order
    cdef int64_t size = len(order)
    with nogil:
        enter(text)
        exchange(ORDER, size, data, size if size <= SMALL_BYTES else 0)
        if size > SMALL_BYTES:
            broadcast_bytes(data, size, 0)
        leave(size)


def await_order():
    """Sleep until rank 0 sends one."""
    cdef int64_t size
    cdef char* data
    watch.is_idle = True
    with nogil:
        enter("its next order")
        exchange(ORDER, 0, NULL, 0)
    try:
        size = lockstep.headers[0].value
        data = order = bytearray(size)
        with nogil:
            if size > SMALL_BYTES:
                broadcast_bytes(data, size, 0)
            else:
                copy(data, lockstep.headers[0].data, size)
    finally:
        leave(0)
    return order


cdef void catch_up() noexcept nogil:
    """Start, with nothing in it, each bucket that some rank has started and this one has not."""
    cdef int64_t number, fewest = counters.buckets, most = -1
    cdef Bucket model
    cdef Member* members
    cdef int rank, slot, leader = 0
    exchange(SETTLE, counters.buckets, NULL, 0)
    for rank in range(job.size):
        fewest = min(fewest, lockstep.headers[rank].value)
        if lockstep.headers[rank].value > most:
            most, leader = lockstep.headers[rank].value, rank
    for number in range(fewest, most):
        slot = engine.queue[number % MAX_SLOTS]
        model = engine.slots[slot]
        broadcast_bytes(<char*>&slot, sizeof(slot), leader)
        broadcast_bytes(<char*>&model, sizeof(model), leader)
        members = <Member*>allocate(model.size * sizeof(Member))
        if job.rank == leader:
            copy(members, model.members, model.size * sizeof(Member))
        broadcast_bytes(<char*>members, model.size * sizeof(Member), leader)
        if number == counters.buckets:
            start_void_bucket(slot, &model, members)
            begin_wait("the end of a failed step")
        free(members)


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
            end_abort()
            catch_up()
    waited = [lockstep.headers[slot].value for slot in range(job.size)] if is_sound else None
    with nogil:
        leave(0)
        for slot in range(0 if is_sound else MAX_SLOTS):
            abandon_bucket(&engine.slots[slot])
    return waited
