# The collectives of a compiled program, which work in place on the buffers that XLA hands them.

cdef enum Action:
    SUM_PIECES
    GATHER_PIECE
    START_PIECES
    AWAIT_PIECES

# In the order of `Action`.
COMPILED_OPS = ["MatexSum", "MatexGather", "MatexStart", "MatexWait"]

cdef struct Call:  # written into the program as it is made
    int32_t action, dtype, width
    int32_t slot, check  # a bucket's; whether its wait ends a round of starts
    char what[WHAT_BYTES]

cdef struct Piece:
    char* data
    int64_t size

cdef struct Rows:  # of a gather: the bytes that this rank has filled in
    int64_t offset, size


cdef void sum_pieces(Call* call, Piece* pieces, int count) noexcept nogil:
    cdef int64_t size = 0, at = 0
    cdef int i
    enter(call.what)
    for i in range(count):
        grow_scratch(2 * (size + pieces[i].size))
        copy(scratch + size, pieces[i].data, pieces[i].size)
        size += pieces[i].size
    sum_over_ranks(scratch + size, scratch, size, scalar_of(call.dtype))
    for i in range(count):
        copy(pieces[i].data, scratch + size + at, pieces[i].size)
        at += pieces[i].size
    leave(size)


cdef void gather_piece(Call* call, Piece whole, Rows rows) noexcept nogil:
    enter(call.what)
    grow_scratch(rows.size)  # MPI sends from no buffer that it receives into
    copy(scratch, whole.data + rows.offset, rows.size)
    if begin_gather(call.dtype, scratch, rows.size, 1) != whole.size and not aborts.is_known:
        halt(MISMATCH, 0)
    end_gather(whole.data, scratch, 1)
    leave(rows.size)


cdef void on_host(Call* call, Piece* pieces, int count, Rows rows) noexcept nogil:
    cdef Bucket* bucket = &buckets[call.slot]
    cdef Member* member
    cdef int i
    if call.action == SUM_PIECES:
        sum_pieces(call, pieces, count)
    elif call.action == GATHER_PIECE:
        gather_piece(call, pieces[0], rows)
    elif call.action == START_PIECES:
        open_bucket(call.slot, count, call.dtype, 1)
        for i in range(count):
            add_member(bucket, pieces[i].data, pieces[i].size, NULL)
        start_bucket(bucket)
    elif await_bucket(bucket, call.check, call.what):
        for i in range(count):
            member = &bucket.members[i]
            if member.data != pieces[i].data:  # then it may have been freed while we read it
                halt(MOVED, 0)
            unfold(pieces[i].data, element(bucket, member.offset), member.count, bucket.scalar)
