# NCCL's communicator: its start, its faults and its end. NCCL, like the CUDA driver, is found at
# run time. The structs and the numbers are those of nccl.h and cuda.h.

cdef enum:
    NCCL_SUM = 0
    NCCL_UINT8 = 1
    NCCL_FLOAT32 = 7
    NCCL_IN_PROGRESS = 7
    CUDA_NOT_READY = 600
    CUDA_DEVICE_MEMORY = 2
    CUDA_STREAM_NON_BLOCKING = 1
    CUDA_EVENT_DISABLE_TIMING = 2
    HIGHEST_PRIORITY = -100  # CUDA clamps it
    PROBE_BYTES = 1 << 20

IN_PROGRESS = NCCL_IN_PROGRESS

cdef struct UniqueId:
    char[128] data

cdef struct NcclConfig:  # as in NCCL 2.14; later releases fill in the rest
    size_t size
    unsigned magic, version
    int blocking

cdef struct Plane:  # one side of a CUDA_MEMCPY2D
    size_t x, y
    int kind
    void* host
    const void* device
    void* array
    size_t pitch

cdef struct PlaneCopy:
    Plane source, to
    size_t width, height

cdef struct Nccl:
    int (*GetUniqueId)(UniqueId*) noexcept nogil
    int (*CommInitRankConfig)(void**, int, UniqueId, int, NcclConfig*) noexcept nogil
    int (*CommGetAsyncError)(void*, int*) noexcept nogil
    int (*CommAbort)(void*) noexcept nogil
    int (*GroupStart)() noexcept nogil
    int (*GroupEnd)() noexcept nogil
    int (*AllReduce)(const void*, void*, size_t, int, int, void*, void*) noexcept nogil
    int (*Broadcast)(const void*, void*, size_t, int, int, void*, void*) noexcept nogil
    int (*Send)(const void*, size_t, int, int, void*, void*) noexcept nogil
    int (*Recv)(void*, size_t, int, int, void*, void*) noexcept nogil
    int[24] types  # by TensorFlow's number for the scalar; 0 where NCCL has none
    void* communicator
    bint is_used

cdef struct Driver:
    int (*CtxSynchronize)() noexcept nogil
    int (*StreamCreateWithPriority)(void**, unsigned, int) noexcept nogil
    int (*StreamQuery)(void*) noexcept nogil
    int (*StreamWaitEvent)(void*, void*, unsigned) noexcept nogil
    int (*EventCreate)(void**, unsigned) noexcept nogil
    int (*EventRecord)(void*, void*) noexcept nogil
    int (*EventQuery)(void*) noexcept nogil
    int (*MemAlloc)(void*, size_t) noexcept nogil
    int (*MemFree)(void*) noexcept nogil
    int (*MemsetD8Async)(void*, unsigned char, size_t, void*) noexcept nogil
    int (*MemcpyDtoDAsync)(void*, const void*, size_t, void*) noexcept nogil
    int (*Memcpy2DAsync)(PlaneCopy*, void*) noexcept nogil

cdef struct Queue:  # what this rank has handed to NCCL
    void* stream  # for buckets, beside the one that computes
    Piece stage  # on the GPU, for messages that are not one run of a tensor
    void* latest  # an event that follows the latest collective
    int64_t latest_at  # when that was queued
    bint is_open  # a program has queued collectives, and has not ended
    int64_t settled  # the aborts before it did
    uint64_t history  # a hash of those collectives

cdef Nccl nccl
cdef Driver driver
cdef Queue queue


cdef inline void on_gpu(int error) noexcept nogil:
    if error:
        halt(GPU_FAILED, error)


cdef inline void in_group(int error) noexcept nogil:
    on_gpu(0 if error == NCCL_IN_PROGRESS else error)


cdef void end_group() noexcept nogil:
    """Returns once all is on its stream, even if NCCL_COMM_BLOCKING is 0."""
    cdef int state = nccl.GroupEnd()
    while state == NCCL_IN_PROGRESS:
        give_way(True)
        on_gpu(nccl.CommGetAsyncError(nccl.communicator, &state))
    on_gpu(state)


cdef void take_context() noexcept nogil:
    on_gpu(cuda.push(cuda.context) if cuda.context != NULL else -1)


cdef void leave_context() noexcept nogil:
    cdef void* previous
    cuda.pop(&previous)


cdef inline bint is_stranded() noexcept nogil:
    """Whether a rank has failed in the middle of a program, so that NCCL may never finish."""
    return queue.is_open and (aborts.is_known or aborts.settled != queue.settled)


def load_nccl(path, driver_path):
    """Find the functions, and make what the collectives need on the GPU."""
    cdef void* library = open_library(path)
    cdef int i
    names = """
        GetUniqueId CommInitRankConfig CommGetAsyncError CommAbort GroupStart GroupEnd
        AllReduce Broadcast Send Recv
    """.split()
    for i in range(len(names)):
        bind(library, "nccl" + names[i], <void**>&nccl + i)
    library = open_library(driver_path)
    names = """
        CtxSynchronize StreamCreateWithPriority StreamQuery StreamWaitEvent
        EventCreate EventRecord EventQuery
        MemAlloc_v2 MemFree_v2 MemsetD8Async MemcpyDtoDAsync_v2 Memcpy2DAsync_v2
    """.split()
    for i in range(len(names)):
        bind(library, "cu" + names[i], <void**>&driver + i)
    numbers = {UINT8: 1, UINT32: 3, UINT64: 5, FLOAT16: 6, FLOAT32: 7, FLOAT64: 8, BFLOAT16: 9}
    for scalar, number in numbers.items():
        nccl.types[scalar] = number
    take_context()
    error = (
        driver.StreamCreateWithPriority(&queue.stream, CUDA_STREAM_NON_BLOCKING, HIGHEST_PRIORITY)
        or driver.EventCreate(&queue.latest, CUDA_EVENT_DISABLE_TIMING)
        or driver.MemAlloc(&queue.stage.data, 2 * PROBE_BYTES)
    )
    leave_context()
    if error:
        raise OSError(f"the CUDA driver gave error {error}")
    queue.stage.size = 2 * PROBE_BYTES


def nccl_identity():
    """The id with which all ranks start one communicator."""
    cdef UniqueId unique
    memset(&unique, 0, sizeof(unique))
    if error := nccl.GetUniqueId(&unique):
        raise OSError(f"ncclGetUniqueId gave error {error}")
    return unique.data[:sizeof(unique)]


def start_nccl(bytes identity, bint blocking):
    """Each rank calls this with a GPU of its own. It returns NCCL's result, as the next two do."""
    cdef NcclConfig config = NcclConfig(sizeof(NcclConfig), 0xCAFEBEEFU, 21400, blocking)
    cdef UniqueId unique
    cdef int state
    memcpy(unique.data, <const char*>identity, min(sizeof(unique), <size_t>len(identity)))
    with nogil:
        enter("the start of NCCL")
        take_context()
        state = nccl.CommInitRankConfig(&nccl.communicator, job.size, unique, job.rank, &config)
        leave_context()
        leave(0)
    return state


def probe_nccl():
    """Queue a sum and a message to the next rank, for which NCCL has to make its connections."""
    cdef char* data = queue.stage.data
    cdef void* peers = nccl.communicator
    cdef int after = (job.rank + 1) % job.size, before = (job.rank + job.size - 1) % job.size
    cdef int[5] states
    with nogil:
        take_context()
        states[0] = nccl.GroupStart()
        states[1] = nccl.AllReduce(data, data, PROBE_BYTES // 4, NCCL_FLOAT32, NCCL_SUM, peers, queue.stream)
        states[2] = nccl.Send(data + PROBE_BYTES, LINE, NCCL_UINT8, after, peers, queue.stream)
        states[3] = nccl.Recv(data + PROBE_BYTES + LINE, LINE, NCCL_UINT8, before, peers, queue.stream)
        states[4] = nccl.GroupEnd()
        leave_context()
    for state in states:
        if state not in (0, NCCL_IN_PROGRESS):
            return state
    return NCCL_IN_PROGRESS


def poll_nccl():
    """How the start or the probe stands."""
    cdef int state = 0, error
    with nogil:
        take_context()
        error = nccl.CommGetAsyncError(nccl.communicator, &state)
        state = error or state or driver.StreamQuery(queue.stream)
        leave_context()
    return NCCL_IN_PROGRESS if state == CUDA_NOT_READY else state


def abort_nccl():
    """End a communicator that does not block, whatever it is doing."""
    cdef void* communicator = nccl.communicator
    nccl.communicator = NULL
    if communicator != NULL:
        with nogil:
            take_context()
            nccl.CommAbort(communicator)
            leave_context()


def use_nccl(bint is_used):
    nccl.is_used = is_used


def watch_nccl():
    """For the watchdog: note any fault that NCCL has met since a call returned. Returns the
    seconds for which the latest collective has been on its stream, if that is long."""
    cdef int64_t since = load_acquire(&queue.latest_at)
    cdef bint is_late = since and now() - since > 1000000000
    cdef int state = 0, error
    if not nccl.is_used:
        return 0.0
    with nogil:
        error = nccl.CommGetAsyncError(nccl.communicator, &state)
        if is_late:
            take_context()
            is_late = driver.EventQuery(queue.latest) == CUDA_NOT_READY
            leave_context()
    error = error or (0 if state == NCCL_IN_PROGRESS else state)
    if (error or is_stranded()) and not load_acquire(&watch.fault):
        watch.code = error
        store_release(&watch.fault, GPU_FAILED if error else STRANDED)
    return (now() - since) / 1e9 if is_late else 0.0
