# The collectives of a compiled program or of a GPU's graph, which work in place on the buffers
# that XLA or TensorFlow hands them.

cdef enum Action:
    SUM_PIECES
    GATHER_PIECE
    START_PIECES
    AWAIT_PIECES
    MOVE_PIECE
    END_PROGRAM

# In the order of `Action`. A program ends where it reports its multiply-adds.
COMPILED_OPS = ["MatexSum", "MatexGather", "MatexStart", "MatexWait", "MatexMove", "MatexCount"]

cdef enum:
    MOST_NUMBERS = 52  # enough for a move of 12 axes

MOVE_NUMBERS = MOST_NUMBERS

cdef struct Call:  # written into the graph as it is made
    int32_t action, dtype, width
    int32_t slot, flag  # the op's `number` and `flag`
    char what[WHAT_BYTES]

cdef struct Piece:
    char* data
    int64_t size

# The first of a task's numbers is that of the ranks that take part. Then follow:
#   for a sum or a bucket, whether this rank is a replica, whose terms do not count;
#   for a gather, the offset and the count of the elements that this rank has filled in;
#   for a move, the rest of its `box`, the shape of x and, in the last place, x's number of axes.
# A move's first piece is y, which comes as zeros, and its last is x, which is only read. On a GPU,
# one that adds has more zeros between them, which the graph adds to y afterwards.
cdef struct Task:
    Call call
    int64_t[MOST_NUMBERS] numbers
    Piece* pieces
    int count


cdef inline int64_t number_in(int64_t length) noexcept nogil:
    """Numbers come as the lengths of an empty tensor, which the host can read even of a GPU's.
    The last bit of each is its sign."""
    return -(length >> 1) if length & 1 else length >> 1


cdef inline bint is_idle(Task* task) noexcept nogil:
    return task.numbers[0] <= 1 and task.call.action < MOVE_PIECE


cdef inline bint is_written(Task* task, int piece) noexcept nogil:
    return not (task.call.action == MOVE_PIECE and piece == task.count - 1)


cdef inline bint has_no_terms(Task* task) noexcept nogil:
    return (task.call.action == SUM_PIECES or task.call.action == START_PIECES) and task.numbers[1]


cdef void read_move(Move* move, Task* task) noexcept nogil:
    cdef int axes = task.numbers[MOST_NUMBERS - 1]
    move.dtype, move.width, move.adds = task.call.dtype, task.call.width, task.call.flag
    describe_move(move, task.numbers, &task.numbers[3 + 3 * axes], axes)


cdef void sum_pieces(Task* task) noexcept nogil:
    cdef Term* terms = <Term*>allocate(task.count * sizeof(Term))
    cdef int i
    for i in range(task.count):
        terms[i] = Term(task.pieces[i].data, task.pieces[i].data, task.pieces[i].size)
    sum_terms(terms, task.count, task.call.dtype, task.call.what)
    free(terms)


cdef void gather_piece(Task* task) noexcept nogil:
    cdef Piece whole = task.pieces[0]
    cdef int64_t size = task.numbers[2] * task.call.width
    cdef char* mine = whole.data + task.numbers[1] * task.call.width
    enter(task.call.what)
    if begin_gather(task.call.dtype, mine, size, 1) != whole.size and not aborts.is_known:
        halt(MISMATCH, 0)
    end_gather(whole.data, mine, 1)
    leave(size)


cdef void on_host(Task* task) noexcept nogil:
    cdef Call* call = &task.call
    cdef Piece* pieces = task.pieces
    cdef Bucket* bucket = &engine.slots[call.slot]
    cdef Member* member
    cdef Move move
    cdef int i
    for i in range(task.count if has_no_terms(task) else 0):
        if pieces[i].size:
            memset(pieces[i].data, 0, pieces[i].size)
    if call.action == SUM_PIECES:
        sum_pieces(task)
    elif call.action == GATHER_PIECE:
        gather_piece(task)
    elif call.action == MOVE_PIECE:
        read_move(&move, task)
        move_boxes(&move, pieces[0].data, pieces[task.count - 1].data, call.what)
    elif call.action == START_PIECES:
        open_bucket(call.slot, task.count, call.dtype, 1)
        for i in range(task.count):
            add_member(bucket, pieces[i].data, pieces[i].size, NULL)
        start_bucket(bucket)
    elif call.action == AWAIT_PIECES and await_bucket(bucket, call.flag, call.what):
        for i in range(task.count):
            member = &bucket.members[i]
            if member.data != pieces[i].data:  # then it may have been freed while we read it
                halt(MOVED, 0)
            unfold(pieces[i].data, element(bucket, member.offset), member.count, bucket.scalar)
