# The ops through which data enters a served graph. A tensor is all ranks' parts, joined along the
# first axis. Most often rank 0 has all of it, and the workers pass an empty vector.

cdef struct Window:  # as each rank announces it: how many rows it holds, and what it wants
    int64_t held
    int64_t[MAX_DIMS] begin, size

cdef struct Overlap:  # the rows of one rank's window that another holds
    int64_t first, rows  # counted in the whole tensor
    int64_t at, size  # bytes, within the window

cdef Buffer dealt  # on one host: the windows, end to end


cdef void share_kernel(void* state, void* context) noexcept nogil:
    """Give every rank the whole tensors. Of the first `number` it gives only the shapes: their
    elements are unspecified, and `MatexDeal` brings those that a rank reads."""
    global first_rows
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
    length, shape = headers[0].value, everyones + count
    for i in range(count if everyones != NULL else 0):
        whole.dtype, whole.rank, others = parts[i].dtype, shape[0], 0
        copy(whole.dims, shape + 1, whole.rank * sizeof(int64_t))
        shape += 1 + whole.rank
        for rank in range(1, job.size):
            others += everyones[length + (rank - 1) * count + i]
        whole.dims[0] += others
        if whole.rank and not first_rows:
            first_rows = whole.dims[0]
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


cdef char* copy_window(char* to, const char* source, Tensor* whole, Window* window, int axis, int64_t count) noexcept nogil:
    """Pack `count` places along this axis, which begin at `source`. Returns the end of `to`."""
    cdef int64_t i, step = bytes_from(whole, axis + 1)
    if is_contiguous(whole, window, axis):
        copy(to, source, count * step)
        return to + count * step
    for i in range(count):
        to = copy_window(
            to, source + i * step + window.begin[axis + 1] * bytes_from(whole, axis + 2), whole,
            window, axis + 1, window.size[axis + 1],
        )
    return to


cdef inline bint is_contiguous(Tensor* whole, Window* window, int axis) noexcept nogil:
    cdef int inner
    for inner in range(axis + 1, whole.rank):
        if window.size[inner] != whole.dims[inner]:
            return False
    return True


cdef int64_t row_bytes_of(Tensor* whole, Window* window) noexcept nogil:
    cdef int64_t size = tf.DataTypeSize(whole.dtype)
    cdef int axis
    for axis in range(1, whole.rank):
        size *= window.size[axis]
    return size


cdef Overlap overlap_of(Tensor* whole, Window* window, int64_t start, int64_t held) noexcept nogil:
    cdef int64_t first = max(start, window.begin[0]), row = row_bytes_of(whole, window)
    cdef int64_t rows = max(min(start + held, window.begin[0] + window.size[0]) - first, 0)
    return Overlap(first, rows, (first - window.begin[0]) * row, rows * row)


cdef int post_messages(char* data, int64_t size, int peer, bint sends, Handle* requests) noexcept nogil:
    """Returns how many."""
    cdef int error, count = 0
    cdef int64_t n
    while size:
        n = min(size, <int64_t>MESSAGE_BYTES)
        if sends:
            error = mpi.Isend(data, n, mpi.types[<int>UINT8], peer, 0, mpi.lockstep, requests + count)
        else:
            error = mpi.Irecv(data, n, mpi.types[<int>UINT8], peer, 0, mpi.lockstep, requests + count)
        if error:
            halt(MPI_FAILED, error)
        data, size, count = data + n, size - n, count + 1
    return count


cdef int64_t deal(char* out, const char* part, Tensor* whole, Window* windows) noexcept nogil:
    """Fill this rank's window, and send the others what it holds of theirs. Returns those bytes."""
    cdef Window* mine = &windows[job.rank]
    cdef Window* window
    cdef Overlap overlap
    cdef int64_t start = 0, my_start = 0, room = 0, my_room = 0, sent = 0, size
    cdef int rank, posted = 0
    cdef bint any_moves = False
    cdef const char* source
    cdef Handle* requests = NULL
    for rank in range(job.size):
        window = &windows[rank]
        if rank == job.rank:
            my_start, my_room = start, room
        size = window.size[0] * row_bytes_of(whole, window)
        if overlap_of(whole, window, start, window.held).size < size:
            room, any_moves = room + size, True
        start += window.held
    if any_moves and mailboxes != NULL:
        reserve(&dealt, DEAL_REGION, room)
    elif any_moves:
        requests = <Handle*>allocate((2 * job.size + 2 * room // MESSAGE_BYTES) * sizeof(Handle))
    start = room = 0
    for rank in range(job.size):
        window = &windows[rank]
        overlap = overlap_of(whole, window, my_start, mine.held)
        source = part + (overlap.first - my_start) * bytes_from(whole, 1)
        if overlap.size and rank != job.rank:
            sent += overlap.size
            if mailboxes != NULL:
                copy_window(dealt.data + room + overlap.at, source, whole, window, 0, overlap.rows)
            else:
                if not is_contiguous(whole, window, 0):
                    reserve(&dealt, PRIVATE, room_of(whole, windows))
                    copy_window(dealt.data + room, source, whole, window, 0, overlap.rows)
                    source = dealt.data + room
                posted += post_messages(<char*>source, overlap.size, rank, True, requests + posted)
        size = window.size[0] * row_bytes_of(whole, window)
        room += size if overlap_of(whole, window, start, window.held).size < size else 0
        start += window.held
    if any_moves and mailboxes != NULL:
        exchange(DEAL, 0, NULL, 0)
    start = 0
    for rank in range(job.size):
        overlap = overlap_of(whole, mine, start, windows[rank].held)
        if overlap.size and rank == job.rank:
            source = part + (overlap.first - start) * bytes_from(whole, 1)
            copy_window(out + overlap.at, source, whole, mine, 0, overlap.rows)
        elif overlap.size and mailboxes != NULL:
            copy(out + overlap.at, dealt.data + my_room + overlap.at, overlap.size)
        elif overlap.size:
            posted += post_messages(out + overlap.at, overlap.size, rank, False, requests + posted)
        start += windows[rank].held
    for rank in range(posted):
        complete(0, requests + rank)
    free(requests)
    return sent


cdef int64_t room_of(Tensor* whole, Window* windows) noexcept nogil:
    cdef int64_t room = 0
    cdef int rank
    for rank in range(job.size):
        room += windows[rank].size[0] * row_bytes_of(whole, &windows[rank])
    return room


cdef bint read_window(void* context, Tensor* whole, Window* window) noexcept nogil:
    """From the whole tensor's shape, and the arguments of a Slice."""
    cdef int32_t[MAX_DIMS] shape, begin, size
    cdef int64_t axis, length = whole.rank * sizeof(int32_t)
    if not (
        read_value(context, 2, shape, length)
        and read_value(context, 3, begin, length)
        and read_value(context, 4, size, length)
    ):
        return False
    for axis in range(whole.rank):
        whole.dims[axis], window.begin[axis] = shape[axis], begin[axis]
        window.size[axis] = shape[axis] - begin[axis] if size[axis] < 0 else size[axis]
        if min(begin[axis], window.size[axis], shape[axis] - begin[axis] - window.size[axis]) < 0:
            return refuse(context, "matex: a tensor does not have the shape declared for it")
    return True


cdef void deal_kernel(void* state, void* context) noexcept nogil:
    """A Slice of the whole tensor, which has `number` axes. Each rank asks for its own."""
    cdef Kernel* kernel = <Kernel*>state
    cdef Tensor part, whole, output
    cdef Window mine
    cdef Window* windows
    cdef int64_t sent = 0
    if not read_input(context, 1, &part):
        return
    memset(&mine, 0, sizeof(Window))
    whole.dtype, whole.rank, mine.held = part.dtype, kernel.number, part.dims[0]
    if read_window(context, &whole, &mine):
        output = whole
        memcpy(output.dims, mine.size, sizeof(mine.size))
        enter(kernel.what)
        windows = <Window*>gather_numbers(DEAL, <int64_t*>&mine, sizeof(Window) // sizeof(int64_t))
        if windows != NULL:
            sent = deal(new_output(context, 0, &output), part.data, &whole, windows)
        leave(sent)
        free(windows)
        gave_up(context)
    tf.DeleteTensor(part.handle)
