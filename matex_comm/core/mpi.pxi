# MPI, reached through the library that mpi4py has loaded, so that one build serves them all.
#
# A handle is an int in MPICH and a pointer in Open MPI. On the 64-bit little-endian targets that
# TensorFlow runs on, both are passed, and stored, in the low end of one machine word.

ctypedef size_t Handle
ctypedef void (*Reduction)(void*, void*, int*, void*) noexcept nogil

cdef struct Mpi:
    int (*Iallreduce)(const void*, void*, int, Handle, Handle, Handle, Handle*) noexcept nogil
    int (*Ibcast)(void*, int, Handle, int, Handle, Handle*) noexcept nogil
    int (*Iallgather)(const void*, int, Handle, void*, int, Handle, Handle, Handle*) noexcept nogil
    int (*Iallgatherv)(
        const void*, int, Handle, void*, const int*, const int*, Handle, Handle, Handle*
    ) noexcept nogil
    int (*Isend)(const void*, int, Handle, int, int, Handle, Handle*) noexcept nogil
    int (*Irecv)(void*, int, Handle, int, int, Handle, Handle*) noexcept nogil
    int (*Test)(Handle*, int*, void*) noexcept nogil
    int (*Op_create)(Reduction, int, Handle*) noexcept nogil
    void* in_place
    Handle[24] types, sums  # by TensorFlow's type number
    Handle headers, lockstep, between_hosts  # communicators

cdef Mpi mpi


cdef void sum_float16(void* x, void* out, int* n, void* datatype) noexcept nogil:
    add_halves(<uint16_t*>x, <uint16_t*>out, n[0], False)


cdef void sum_bfloat16(void* x, void* out, int* n, void* datatype) noexcept nogil:
    add_halves(<uint16_t*>x, <uint16_t*>out, n[0], True)


cdef int bind_as_linked(void* library, str name, void* pointer) except -1:
    """Look where the loader looks for mpi4py: in LD_PRELOAD first, then in its own libraries."""
    cdef void* program = dlopen(NULL, RTLD_NOW)
    return bind(program if dlsym(program, name.encode()) != NULL else library, name, pointer)


cdef int bind_mpi(MPI, headers, lockstep, between_hosts) except -1:
    cdef void* library = open_library(MPI.__file__)
    bind_as_linked(library, "MPI_Iallreduce", &mpi.Iallreduce)
    bind_as_linked(library, "MPI_Ibcast", &mpi.Ibcast)
    bind_as_linked(library, "MPI_Iallgather", &mpi.Iallgather)
    bind_as_linked(library, "MPI_Iallgatherv", &mpi.Iallgatherv)
    bind_as_linked(library, "MPI_Isend", &mpi.Isend)
    bind_as_linked(library, "MPI_Irecv", &mpi.Irecv)
    bind_as_linked(library, "MPI_Test", &mpi.Test)
    bind_as_linked(library, "MPI_Op_create", &mpi.Op_create)
    mpi.in_place = <void*><intptr_t>int(MPI.IN_PLACE)
    mpi.headers, mpi.lockstep = headers.handle, lockstep.handle
    mpi.between_hosts = between_hosts.handle
    for scalar, datatype in {
        FLOAT32: MPI.FLOAT, FLOAT64: MPI.DOUBLE, FLOAT16: MPI.UINT16_T, BFLOAT16: MPI.UINT16_T,
        UINT8: MPI.UINT8_T, UINT16: MPI.UINT16_T, UINT32: MPI.UINT32_T, UINT64: MPI.UINT64_T,
    }.items():
        mpi.types[scalar], mpi.sums[scalar] = datatype.handle, MPI.SUM.handle
    mpi.sums[<int>FLOAT16] = mpi.sums[<int>BFLOAT16] = 0
    if (
        mpi.Op_create(sum_float16, 1, &mpi.sums[<int>FLOAT16])
        or mpi.Op_create(sum_bfloat16, 1, &mpi.sums[<int>BFLOAT16])
    ):
        raise OSError("MPI_Op_create failed")
    return 0


cdef inline int test_request(Handle* request, int* done) noexcept nogil:
    cdef int64_t[8] status  # room for any implementation's MPI_Status
    return mpi.Test(request, done, status)
