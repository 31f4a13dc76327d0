# A move between GPUs: one of NCCL's messages for each pair of ranks whose boxes meet. A box that
# is not one run of its tensor is packed and unpacked by the driver's strided copies.
#
# Neither can add. So in a move that adds, a rank's own terms go into one piece and the others' into
# a second, for the graph to add. That serves a halo's gradient. If an element has two terms from
# other ranks, the move is staged.

cdef enum:
    LONGEST_PITCH = 0x7FFFFFFF

cdef struct Parcel:
    Box box
    int peer
    bint sends
    char* data  # within the tensor, or NULL for the stage
    int64_t offset, size


cdef void copy_runs(
    char* to, const char* source, Loop* loop, int64_t loops, int64_t run, int width, void* stream
) noexcept nogil:
    cdef PlaneCopy planes
    cdef int64_t i
    if not loops:
        on_gpu(driver.MemcpyDtoDAsync(to, source, run * width, stream))
    elif loops == 1 and max(loop.to_stride, loop.from_stride) * width <= LONGEST_PITCH:
        planes.source = Plane(0, 0, CUDA_DEVICE_MEMORY, NULL, source, NULL, loop.from_stride * width)
        planes.to = Plane(0, 0, CUDA_DEVICE_MEMORY, NULL, to, NULL, loop.to_stride * width)
        planes.width, planes.height = run * width, loop.count
        on_gpu(driver.Memcpy2DAsync(&planes, stream))
    else:
        for i in range(loop.count):
            copy_runs(
                to + i * loop.to_stride * width, source + i * loop.from_stride * width,
                loop + 1, loops - 1, run, width, stream,
            )


cdef void copy_box(
    Box* part, char* to, Box* to_box, const char* source, Box* from_box, int width, void* stream
) noexcept nogil:
    cdef List steps = List(NULL, 0, 0)
    append_strides(&steps, part, to_box, from_box)
    cdef Strides* strides = <Strides*>steps.data
    copy_runs(
        to + strides.to * width, source + strides.source * width, <Loop*>(strides + 1),
        strides.loops, strides.run, width, stream,
    )
    clear(&steps)


cdef inline char* source_of(Task* task) noexcept nogil:
    return task.pieces[task.count - 1].data


cdef inline char* target_of(Task* task) noexcept nogil:
    """Of what the other ranks send."""
    return task.pieces[task.count - 2].data


cdef void copy_own_box(Move* move, Task* task, void* stream) noexcept nogil:
    cdef Box part
    cdef bint counts = move.offers or not move.adds or move.parts <= 1
    if counts and intersect(&part, &move.held, &move.wanted):
        copy_box(&part, task.pieces[0].data, &move.wanted, source_of(task), &move.held, move.width, stream)


cdef int64_t list_parcels(List* parcels, Move* mine, Task* task, int64_t* table, int64_t length) noexcept nogil:
    """Returns the bytes of the stage that they need."""
    cdef Move theirs = mine[0]
    cdef Parcel parcel
    cdef Box* whole
    cdef int64_t staged_bytes = 0
    cdef int rank, sends
    for rank in range(job.size):
        read_row(&theirs, table + rank * length)
        for sends in range(2 * (rank != job.rank)):
            whole = &mine.held if sends else &mine.wanted
            parcel.size = needs(&parcel.box, &theirs, mine) if sends else needs(&parcel.box, mine, &theirs)
            if not parcel.size:
                continue
            parcel.peer, parcel.sends, parcel.data, parcel.offset = rank, sends, NULL, staged_bytes
            if is_one_run(whole, &parcel.box):
                parcel.data = source_of(task) if sends else target_of(task)
                parcel.data += offset_in(whole, &parcel.box) * mine.width
            else:
                staged_bytes += round_up(parcel.size, LINE)
            append(parcels, &parcel, sizeof(Parcel))
    return staged_bytes


cdef bint arrive_apart(Parcel* parcels, int64_t count) noexcept nogil:
    cdef Box shared
    cdef int64_t i, j
    for i in range(count):
        for j in range(0 if parcels[i].sends else i):
            if not parcels[j].sends and intersect(&shared, &parcels[i].box, &parcels[j].box):
                return False
    return True


cdef void grow_stage(int64_t size) noexcept nogil:
    if size > queue.stage.size:
        on_gpu(driver.CtxSynchronize() or driver.MemFree(queue.stage.data))
        if driver.MemAlloc(&queue.stage.data, size):
            halt(NO_GPU_MEMORY, size)
        queue.stage.size = size


cdef int64_t queue_move(Task* task, void* stream) noexcept nogil:
    """Returns the bytes sent, or -1 if it must be staged."""
    cdef int64_t[2 + 4 * MAX_DIMS] row
    cdef List listed = List(NULL, 0, 0)
    cdef Parcel* parcel
    cdef Move move
    cdef char* at
    cdef int64_t i, count, length, staged_bytes, sent = 0
    read_move(&move, task)
    length = write_row(row, &move)
    cdef int64_t* table = gather_numbers(mix(queue.history, length), row, length)
    if table == NULL:
        return 0
    staged_bytes = list_parcels(&listed, &move, task, table, length)
    free(table)
    count = listed.size // sizeof(Parcel)
    cdef bint fits = not move.adds or (task.count > 2 and arrive_apart(<Parcel*>listed.data, count))
    if move.adds and not (all_hold(queue.history, fits) and fits and not aborts.is_known):
        clear(&listed)
        return -1
    grow_stage(staged_bytes)
    copy_own_box(&move, task, stream)
    for i in range(count):
        parcel = <Parcel*>listed.data + i
        if parcel.sends and parcel.data == NULL:
            at = queue.stage.data + parcel.offset
            copy_box(&parcel.box, at, &parcel.box, source_of(task), &move.held, move.width, stream)
    in_group(nccl.GroupStart())
    for i in range(count):
        parcel = <Parcel*>listed.data + i
        at = queue.stage.data + parcel.offset if parcel.data == NULL else parcel.data
        if parcel.sends:
            in_group(nccl.Send(at, parcel.size, NCCL_UINT8, parcel.peer, nccl.communicator, stream))
            sent += parcel.size
        else:
            in_group(nccl.Recv(at, parcel.size, NCCL_UINT8, parcel.peer, nccl.communicator, stream))
    end_group()
    for i in range(count):
        parcel = <Parcel*>listed.data + i
        if not parcel.sends and parcel.data == NULL:
            at = queue.stage.data + parcel.offset
            copy_box(&parcel.box, target_of(task), &move.wanted, at, &parcel.box, move.width, stream)
    clear(&listed)
    return sent
