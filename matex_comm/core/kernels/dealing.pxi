# The ops through which data enters a served graph. A tensor is all ranks' parts, joined along the
# first axis. Most often rank 0 has all of it, and the workers pass an empty vector.


cdef void share_kernel(void* state, void* context) noexcept nogil:
    """Give every rank the whole tensors. Of the first `number` it gives only the shapes: their
    elements are unspecified, and `MatexDeal` brings those that a rank reads."""
    cdef Kernel* kernel = <Kernel*>state
    cdef int i, rank, read = 0, count = tf.NumInputs(context) - 1
    cdef Tensor* parts = <Tensor*>allocate(count * sizeof(Tensor))
    cdef int64_t* mine = <int64_t*>allocate(count * (2 + MAX_DIMS) * sizeof(int64_t))
    cdef int64_t* everyones = NULL
    cdef int64_t* shape
    cdef int64_t length = count, others, sent = 0, rows
    cdef char* output
    cdef Tensor whole
    # Each rank says its rows of each tensor, and rank 0 then the rank and the lengths of each.
    while read < count and read_input(context, read + 1, &parts[read]):
        mine[read] = parts[read].dims[0] if parts[read].rank else 0
        if job.rank == 0:
            mine[length] = parts[read].rank
            copy(mine + length + 1, parts[read].dims, parts[read].rank * sizeof(int64_t))
            length += 1 + parts[read].rank
        read += 1
    enter(kernel.what)
    if read == count:
        everyones = gather_numbers(mix(DEAL, count), mine, length)
    length, shape = lockstep.headers[0].value, everyones + count
    for i in range(count if everyones != NULL else 0):
        whole.dtype, whole.rank, others = parts[i].dtype, shape[0], 0
        copy(whole.dims, shape + 1, whole.rank * sizeof(int64_t))
        shape += 1 + whole.rank
        for rank in range(1, job.size):
            others += everyones[length + (rank - 1) * count + i]
        whole.dims[0] += others
        if whole.rank and not counters.first_rows:
            counters.first_rows = whole.dims[0]
        if job.rank == 0 and not others:
            output = parts[i].data
            tf.SetOutput(context, i, parts[i].handle, status())
        else:
            output = new_output(context, i, &whole)
        if i < kernel.number:
            continue
        sent += bytes_from(&parts[i], 0)
        if others:
            begin_gather(whole.dtype, parts[i].data, mine[i], bytes_from(&whole, 1))
            end_gather(output, parts[i].data, bytes_from(&whole, 1))
        else:
            broadcast_bytes(output, bytes_from(&whole, 0), 0)
    leave(sent)
    gave_up(context)
    for i in range(read):
        tf.DeleteTensor(parts[i].handle)
    free(parts)
    free(mine)
    free(everyones)


cdef void deal_kernel(void* state, void* context) noexcept nogil:
    """A Slice of the whole tensor, which has `number` axes. Each rank asks for its own."""
    cdef Kernel* kernel = <Kernel*>state
    cdef int32_t[MAX_DIMS] shape, begin, size
    cdef int64_t axis, length = kernel.number * sizeof(int32_t)
    cdef Tensor part
    cdef Move move
    if not (
        read_value(context, 2, shape, length)
        and read_value(context, 3, begin, length)
        and read_value(context, 4, size, length)
    ):
        return
    move.parts, move.group, move.offers, move.adds, move.is_stacked = job.size, 0, True, False, True
    move.held.axes = move.wanted.axes = kernel.number
    for axis in range(kernel.number):
        move.held.start[axis], move.held.size[axis], move.wanted.start[axis] = 0, shape[axis], begin[axis]
        move.wanted.size[axis] = shape[axis] - begin[axis] if size[axis] < 0 else size[axis]
        if min(begin[axis], move.wanted.size[axis], shape[axis] - begin[axis] - move.wanted.size[axis]) < 0:
            refuse(context, "matex: a tensor does not have the shape declared for it")
            return
    if read_input(context, 1, &part):
        move.held.size[0] = part.dims[0]
        move_tensor(context, &move, &part, kernel.what)
        tf.DeleteTensor(part.handle)
