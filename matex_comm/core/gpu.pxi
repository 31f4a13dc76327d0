# The collectives on a GPU's buffers: by NCCL, or else staged through pinned buffers.
#
# NCCL checks nothing, and cannot be aborted and go on. So the hosts exchange headers before a
# program's first collective, when a rank that has failed can still call the step off, and again at
# its end, to prove that all have queued the same. Neither exchange waits for a GPU. A gather or a
# move makes one more, as it needs the other ranks' sizes.

cdef struct Underway:  # a bucket that NCCL sums
    void* event
    uint64_t addresses  # a hash of its pieces'

cdef Buffer[MAX_SLOTS + 1] stages  # one for each bucket, and one for the blocking collectives
cdef Underway[MAX_SLOTS] underway


cdef void staged(Task* task, void* stream) noexcept nogil:
    cdef int action = task.call.action, i
    cdef bint is_bucket = action == START_PIECES or action == AWAIT_PIECES
    cdef Buffer* stage = &stages[task.call.slot if is_bucket else <int>MAX_SLOTS]
    cdef Piece* pieces = task.pieces
    cdef Task mirror = task[0]
    cdef int64_t size = LINE, at = 0
    mirror.pieces = <Piece*>allocate(task.count * sizeof(Piece))
    for i in range(task.count):
        size += round_up(pieces[i].size, LINE)
    if action == START_PIECES:
        abandon_bucket(&engine.slots[task.call.slot])
    reserve(stage, PRIVATE, size)
    for i in range(task.count):
        mirror.pieces[i] = Piece(stage.data + at, pieces[i].size)
        at += round_up(pieces[i].size, LINE)
        if pieces[i].size and action != AWAIT_PIECES and (action != MOVE_PIECE or i == task.count - 1):
            on_gpu(cuda.to_host(mirror.pieces[i].data, pieces[i].data, pieces[i].size, stream))
    on_gpu(cuda.synchronize(stream))
    on_host(&mirror)
    for i in range(1 if action == MOVE_PIECE else task.count):
        if pieces[i].size and action != START_PIECES:
            on_gpu(cuda.to_device(pieces[i].data, mirror.pieces[i].data, pieces[i].size, stream))
    on_gpu(cuda.synchronize(stream))
    free(mirror.pieces)


cdef uint64_t addresses_of(Task* task) noexcept nogil:
    cdef uint64_t addresses = 0
    cdef int i
    for i in range(task.count):
        addresses = mix(addresses, <uint64_t>task.pieces[i].data if task.pieces[i].size else 0)
    return addresses


cdef int64_t queue_sums(Task* task, void* stream) noexcept nogil:
    """Returns the bytes sent, as the next two do."""
    cdef int i, scalar = scalar_of(task.call.dtype)
    cdef int64_t sent = 0
    cdef Piece* piece
    for i in range(task.count if has_no_terms(task) else 0):
        if task.pieces[i].size:
            on_gpu(driver.MemsetD8Async(task.pieces[i].data, 0, task.pieces[i].size, stream))
    in_group(nccl.GroupStart())
    for i in range(task.count):
        piece = &task.pieces[i]
        sent += piece.size
        if piece.size:
            in_group(nccl.AllReduce(
                piece.data, piece.data, piece.size // width_of(scalar), nccl.types[scalar],
                NCCL_SUM, nccl.communicator, stream,
            ))
    end_group()
    return sent


cdef int64_t queue_gather(Task* task, void* stream) noexcept nogil:
    cdef char* at = task.pieces[0].data
    cdef int64_t total = 0
    cdef int rank
    if not exchange(queue.history, task.numbers[2] * task.call.width, NULL, 0):
        return 0
    for rank in range(job.size):
        total += lockstep.headers[rank].value
    if total != task.pieces[0].size:
        halt(MISMATCH, 0)
    in_group(nccl.GroupStart())
    for rank in range(job.size):
        if lockstep.headers[rank].value:
            in_group(nccl.Broadcast(at, at, lockstep.headers[rank].value, NCCL_UINT8, rank, nccl.communicator, stream))
        at += lockstep.headers[rank].value
    end_group()
    return lockstep.headers[job.rank].value


cdef int64_t queue_bucket(Task* task, void* stream) noexcept nogil:
    """It is summed on a stream of its own, while backprop goes on."""
    cdef Underway* bucket = &underway[task.call.slot]
    cdef int64_t sent
    if bucket.event == NULL:
        on_gpu(driver.EventCreate(&bucket.event, CUDA_EVENT_DISABLE_TIMING))
    on_gpu(driver.EventRecord(bucket.event, stream))
    on_gpu(driver.StreamWaitEvent(queue.stream, bucket.event, 0))
    sent = queue_sums(task, queue.stream)
    on_gpu(driver.EventRecord(bucket.event, queue.stream))
    bucket.addresses = addresses_of(task)
    return sent


cdef bint by_nccl(Task* task, void* stream) noexcept nogil:
    """False, on all ranks, if the task must be staged after all."""
    cdef int action = task.call.action, i
    cdef int64_t sent = 0
    enter(task.call.what)
    queue.history = mix(mix(queue.history if queue.is_open else 0, action), task.call.dtype)
    for i in range(0 if action == MOVE_PIECE else task.count):
        queue.history = mix(queue.history, task.pieces[i].size)
    if action == AWAIT_PIECES:
        if underway[task.call.slot].addresses != addresses_of(task):
            halt(MOVED, 0)
        on_gpu(driver.StreamWaitEvent(stream, underway[task.call.slot].event, 0))
        counters.rounds += task.call.flag
    elif action == GATHER_PIECE:
        sent = queue_gather(task, stream)
    elif action == MOVE_PIECE:
        sent = queue_move(task, stream)
    elif queue.is_open or exchange(queue.history, 0, NULL, 0):
        sent = queue_sums(task, stream) if action == SUM_PIECES else queue_bucket(task, stream)
    if not (aborts.is_known or queue.is_open):
        queue.settled, queue.is_open = aborts.settled, True
    on_gpu(driver.EventRecord(queue.latest, stream))
    store_release(&queue.latest_at, now())
    leave(max(sent, 0))
    return sent >= 0


cdef void end_program(const char* what) noexcept nogil:
    if queue.is_open:
        enter(what)
        if exchange(queue.history, 0, NULL, 0):
            queue.is_open = False
        leave(0)


cdef bint suits_nccl(Task* task) noexcept nogil:
    cdef bint only_copies = task.call.action == MOVE_PIECE or task.call.action == GATHER_PIECE
    return nccl.is_used and (only_copies or nccl.types[scalar_of(task.call.dtype)])


cdef void on_device(Task* task, void* stream) noexcept nogil:
    """The caller has taken the context."""
    cdef Move move
    if task.call.action == END_PROGRAM:
        end_program(task.call.what)
    elif nccl.is_used and task.numbers[0] <= 1:
        read_move(&move, task)
        copy_own_box(&move, task, stream)
    elif not (suits_nccl(task) and by_nccl(task, stream)):
        staged(task, stream)
    if is_stranded():
        halt(STRANDED, 0)
