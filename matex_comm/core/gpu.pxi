# The same collectives on a GPU's buffers: by NCCL on the program's stream, or else staged through
# pinned buffers. NCCL, like the CUDA driver, is found at run time.

cdef struct UniqueId:
    char[128] data

cdef struct Nccl:
    int (*GetUniqueId)(UniqueId*) noexcept nogil
    int (*CommInitRank)(void**, int, UniqueId, int) noexcept nogil
    int (*GroupStart)() noexcept nogil
    int (*GroupEnd)() noexcept nogil
    int (*AllReduce)(const void*, void*, size_t, int, int, void*, void*) noexcept nogil
    int (*Broadcast)(const void*, void*, size_t, int, int, void*, void*) noexcept nogil
    void* communicator  # NULL while NCCL is not in use

cdef enum:  # from nccl.h
    NCCL_SUM = 0
    NCCL_UINT8 = 1

cdef Nccl nccl
cdef int[24] nccl_types  # by TensorFlow's number for the scalar; 0 where NCCL has none
cdef Buffer[MAX_SLOTS + 1] stages  # one for each bucket, and one for the blocking collectives


cdef inline void on_gpu(int error) noexcept nogil:
    if error:
        halt(GPU_FAILED, error)


cdef void by_nccl(Call* call, Piece* pieces, int count, Rows rows, void* stream) noexcept nogil:
    """The hosts compare what they enqueue, which waits for no GPU. The stream orders the rest."""
    cdef uint64_t signature = mix(call.action, call.dtype)
    cdef int i, scalar = scalar_of(call.dtype)
    cdef char* at = pieces[0].data
    if call.action == AWAIT_PIECES:
        counters.rounds += call.check
        return
    for i in range(count):
        signature = mix(signature, pieces[i].size)
        rows.size += 0 if call.action == GATHER_PIECE else pieces[i].size
    enter(call.what)
    if not exchange(signature, rows.size, NULL, 0):
        leave(0)
        return
    on_gpu(nccl.GroupStart())
    if call.action == GATHER_PIECE:
        for i in range(job.size):
            on_gpu(nccl.Broadcast(at, at, headers[i].value, NCCL_UINT8, i, nccl.communicator, stream))
            at += headers[i].value
    else:
        for i in range(count):
            on_gpu(nccl.AllReduce(
                pieces[i].data, pieces[i].data, pieces[i].size // width_of(scalar),
                nccl_types[scalar], NCCL_SUM, nccl.communicator, stream,
            ))
    on_gpu(nccl.GroupEnd())
    leave(rows.size)


cdef void staged(Call* call, Piece* pieces, int count, Rows rows, void* stream) noexcept nogil:
    cdef Buffer* stage = &stages[call.slot if call.action >= START_PIECES else <int>MAX_SLOTS]
    cdef Piece* copies = <Piece*>calloc(count, sizeof(Piece))
    cdef int64_t size = LINE, at = 0
    cdef int i
    if copies == NULL:
        halt(NO_MEMORY, count * sizeof(Piece))
    for i in range(count):
        size += round_up(pieces[i].size, LINE)
    if call.action == START_PIECES:
        abandon_bucket(&buckets[call.slot])
    reserve(stage, PRIVATE, size)
    for i in range(count):
        copies[i] = Piece(stage.data + at, pieces[i].size)
        at += round_up(pieces[i].size, LINE)
        if call.action != AWAIT_PIECES and pieces[i].size:
            on_gpu(cuda.to_host(copies[i].data, pieces[i].data, pieces[i].size, stream))
    on_gpu(cuda.synchronize(stream))
    on_host(call, copies, count, rows)
    for i in range(count):
        if call.action != START_PIECES and pieces[i].size:
            on_gpu(cuda.to_device(pieces[i].data, copies[i].data, pieces[i].size, stream))
    on_gpu(cuda.synchronize(stream))
    free(copies)


cdef void on_device(Call* call, Piece* pieces, int count, Rows rows, void* stream) noexcept nogil:
    cdef void* previous
    on_gpu(cuda.push(cuda.context) if cuda.context != NULL else -1)
    if nccl.communicator != NULL and (call.action == GATHER_PIECE or nccl_types[scalar_of(call.dtype)]):
        by_nccl(call, pieces, count, rows, stream)
    else:
        staged(call, pieces, count, rows, stream)
    cuda.pop(&previous)


def load_nccl(path):
    """Find NCCL's functions, and return an id with which a communicator can start."""
    cdef void* library = open_library(path)
    cdef UniqueId unique
    cdef int i
    names = "GetUniqueId CommInitRank GroupStart GroupEnd AllReduce Broadcast".split()
    for i in range(len(names)):
        bind(library, "nccl" + names[i], <void**>&nccl + i)
    numbers = {UINT8: 1, UINT32: 3, UINT64: 5, FLOAT16: 6, FLOAT32: 7, FLOAT64: 8, BFLOAT16: 9}
    for scalar, number in numbers.items():
        nccl_types[scalar] = number
    memset(&unique, 0, sizeof(unique))
    if job.rank == 0 and (error := nccl.GetUniqueId(&unique)):
        raise OSError(f"ncclGetUniqueId gave error {error}")
    return unique.data[:sizeof(unique)]


def start_nccl(bytes identity):
    """All ranks call this with rank 0's id, each with a GPU of its own."""
    cdef UniqueId unique
    cdef void* previous
    cdef int error
    memcpy(unique.data, <const char*>identity, min(sizeof(unique), <size_t>len(identity)))
    with nogil:
        enter("the start of NCCL")
        on_gpu(cuda.push(cuda.context))
        error = nccl.CommInitRank(&nccl.communicator, job.size, unique, job.rank)
        cuda.pop(&previous)
        leave(0)
    if error:
        raise OSError(f"ncclCommInitRank gave error {error}")


def give_nccl_up():
    nccl.communicator = NULL
