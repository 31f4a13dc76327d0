# A move between GPUs: one of NCCL's messages for each pair of ranks whose boxes meet. A box that
# is not one run of its tensor is packed and unpacked by the driver's strided copies.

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


cdef void copy_own_box(Move* move, Task* task, void* stream) noexcept nogil:
    cdef Box part
    if intersect(&part, &move.held, &move.wanted):
        copy_box(&part, task.pieces[0].data, &move.wanted, task.pieces[1].data, &move.held, move.width, stream)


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
                parcel.data = task.pieces[sends].data + offset_in(whole, &parcel.box) * mine.width
            else:
                staged_bytes += round_up(parcel.size, LINE)
            append(parcels, &parcel, sizeof(Parcel))
    return staged_bytes


cdef void grow_stage(int64_t size) noexcept nogil:
    if size > queue.stage.size:
        on_gpu(driver.CtxSynchronize() or driver.MemFree(queue.stage.data))
        if driver.MemAlloc(&queue.stage.data, size):
            halt(NO_GPU_MEMORY, size)
        queue.stage.size = size


cdef int64_t queue_move(Task* task, void* stream) noexcept nogil:
    """Returns the bytes sent."""
    cdef int64_t[2 + 4 * MAX_DIMS] row
    cdef List listed = List(NULL, 0, 0)
    cdef Parcel* parcel
    cdef Move move
    cdef char* at
    cdef int64_t i, count, length, sent = 0
    read_move(&move, task)
    length = write_row(row, &move)
    cdef int64_t* table = gather_numbers(mix(queue.history, length), row, length)
    if table == NULL:
        return 0
    grow_stage(list_parcels(&listed, &move, task, table, length))
    free(table)
    count = listed.size // sizeof(Parcel)
    copy_own_box(&move, task, stream)
    for i in range(count):
        parcel = <Parcel*>listed.data + i
        if parcel.sends and parcel.data == NULL:
            at = queue.stage.data + parcel.offset
            copy_box(&parcel.box, at, &parcel.box, task.pieces[1].data, &move.held, move.width, stream)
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
            copy_box(&parcel.box, task.pieces[0].data, &move.wanted, at, &parcel.box, move.width, stream)
    clear(&listed)
    return sent
