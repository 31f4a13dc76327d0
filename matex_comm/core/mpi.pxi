# MPI, reached through the library that mpi4py has loaded, so that one build serves them all.
#
# A handle is an int in MPICH and a pointer in Open MPI. On the 64-bit little-endian targets that
# TensorFlow runs on, both are passed, and stored, in the low end of one machine word.

ctypedef size_t Handle
ctypedef void (*Reduction)(void*, void*, int*, void*) noexcept nogil

cdef enum:
    MESSAGE_BYTES = 1 << 30  # MPI counts in ints
    TAGS = 1 << 15  # that every MPI has

cdef struct Mpi:
    int (*Iallreduce)(const void*, void*, int, Handle, Handle, Handle, Handle*) noexcept nogil
    int (*Ibcast)(void*, int, Handle, int, Handle, Handle*) noexcept nogil
    int (*Isend)(const void*, int, Handle, int, int, Handle, Handle*) noexcept nogil
    int (*Irecv)(void*, int, Handle, int, int, Handle, Handle*) noexcept nogil
    int (*Iprobe)(int, int, Handle, int*, void*) noexcept nogil
    int (*Test)(Handle*, int*, void*) noexcept nogil
    int (*Op_create)(Reduction, int, Handle*) noexcept nogil
    void* in_place
    bint sums_in_place  # as cheaply as out of place
    Handle[24] types, sums  # by TensorFlow's type number

cdef struct Channel:  # the communicators of one sequence of collectives
    Handle everyone
    Handle carriers  # the ranks with this one's place on their hosts

cdef struct Requests:  # that are under way together
    List handles
    int64_t completed
    int error  # the first

cdef Mpi mpi


cdef void add_uint8(void* x, void* out, int* n, void* datatype) noexcept nogil:
    fold(out, x, n[0], UINT8, 1, True)


cdef void add_uint16(void* x, void* out, int* n, void* datatype) noexcept nogil:
    fold(out, x, n[0], UINT16, 1, True)


cdef int bind_as_linked(void* library, str name, void* pointer) except -1:
    """Look where the loader looks for mpi4py: in LD_PRELOAD first, then in its own libraries."""
    cdef void* program = dlopen(NULL, RTLD_NOW)
    return bind(program if dlsym(program, name.encode()) != NULL else library, name, pointer)


cdef int bind_mpi(MPI) except -1:
    cdef void* library = open_library(MPI.__file__)
    bind_as_linked(library, "MPI_Iallreduce", &mpi.Iallreduce)
    bind_as_linked(library, "MPI_Ibcast", &mpi.Ibcast)
    bind_as_linked(library, "MPI_Isend", &mpi.Isend)
    bind_as_linked(library, "MPI_Irecv", &mpi.Irecv)
    bind_as_linked(library, "MPI_Iprobe", &mpi.Iprobe)
    bind_as_linked(library, "MPI_Test", &mpi.Test)
    bind_as_linked(library, "MPI_Op_create", &mpi.Op_create)
    mpi.in_place = <void*><intptr_t>int(MPI.IN_PLACE)
    # In place, Open MPI chooses a binomial tree, whose root sends the data log(hosts) times.
    mpi.sums_in_place = MPI.get_vendor()[0] != "Open MPI"
    for scalar, datatype in {
        FLOAT32: MPI.FLOAT, FLOAT64: MPI.DOUBLE,
        UINT8: MPI.UINT8_T, UINT16: MPI.UINT16_T, UINT32: MPI.UINT32_T, UINT64: MPI.UINT64_T,
    }.items():
        mpi.types[scalar], mpi.sums[scalar] = datatype.handle, MPI.SUM.handle
    # Open MPI's vectorized sums of narrow integers saturate, where TensorFlow's wrap.
    mpi.sums[<int>UINT8] = mpi.sums[<int>UINT16] = 0
    if mpi.Op_create(add_uint8, 1, &mpi.sums[<int>UINT8]) or mpi.Op_create(add_uint16, 1, &mpi.sums[<int>UINT16]):
        raise OSError("MPI_Op_create failed")
    return 0


cdef void add_request(Requests* requests, Handle handle, int error) noexcept nogil:
    append(&requests.handles, &handle, sizeof(Handle))
    requests.error = requests.error or error


cdef void post(
    Requests* requests, bint sends, char* data, int64_t size, int peer, int tag, Channel* channel
) noexcept nogil:
    """Begin to send to a rank of the job, or to receive from it."""
    cdef Handle handle, byte = mpi.types[<int>UINT8]
    cdef int64_t n
    cdef int error
    while True:
        n, handle = min(size, <int64_t>MESSAGE_BYTES), 0
        if sends:
            error = mpi.Isend(data, n, byte, peer, tag, channel.everyone, &handle)
        else:
            error = mpi.Irecv(data, n, byte, peer, tag, channel.everyone, &handle)
        add_request(requests, handle, error)
        if size == n:
            return
        data, size = data + n, size - n


cdef void post_allreduce(
    Requests* requests, char* out, const char* x, int64_t count, int scalar, Channel* channel
) noexcept nogil:
    """Begin a sum over the hosts."""
    cdef Handle handle = 0
    cdef int error = mpi.Iallreduce(
        mpi.in_place if x == out else <void*>x, out, count, mpi.types[scalar], mpi.sums[scalar],
        channel.carriers, &handle,
    )
    add_request(requests, handle, error)


cdef void post_broadcast(Requests* requests, char* data, int size, int host, Channel* channel) noexcept nogil:
    """For the first rank of each host."""
    cdef Handle handle = 0
    cdef int error = mpi.Ibcast(data, size, mpi.types[<int>UINT8], host, channel.carriers, &handle)
    add_request(requests, handle, error)


cdef bint have_completed(Requests* requests) noexcept nogil:
    """Test them, and forget them once all are done. After an error, that never happens."""
    cdef int64_t[8] status  # room for any implementation's MPI_Status
    cdef int done = 0
    while not requests.error and requests.completed < requests.handles.size // <int64_t>sizeof(Handle):
        requests.error = mpi.Test(<Handle*>requests.handles.data + requests.completed, &done, status)
        if not done:
            return False
        requests.completed += 1
    if not requests.error:
        requests.completed = requests.handles.size = 0
    return not requests.error


cdef void nudge_mpi() noexcept nogil:
    cdef int64_t[8] status
    cdef int found
    mpi.Iprobe(job.rank, 0, lockstep.channel.everyone, &found, status)
