# Page-aligned, page-locked buffers that live as long as the job.

from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mlock, mmap, munmap,
)

cdef extern from "<sys/mman.h>" nogil:
    enum: MREMAP_MAYMOVE, MREMAP_FIXED
    void* mremap(void*, size_t, size_t, int, void*)

cdef extern from "<malloc.h>" nogil:
    enum: M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
    int mallopt(int, int)

cdef enum:
    PAGE = 1 << 16  # a multiple of every target's page size
    PRIVATE = -1
    REGION_BITS = 38
    NOTICES_REGION = 2 * MAX_SLOTS  # each bucket has two before it
    BOARD_REGION = 2 * MAX_SLOTS + 1
    BELLS_REGION = 2 * MAX_SLOTS + 2
    COMMONS_REGION = 2 * MAX_SLOTS + 3
    PASS_REGION = 2 * MAX_SLOTS + 4  # the first of a few
    POOL_REGION = 2 * MAX_SLOTS + 64  # and then one for each block of the pool
    MAX_BLOCKS = 8192
    OUTBOX_REGION = POOL_REGION + 1 + MAX_BLOCKS  # the first of two for each rank of the host
    MAX_LOCAL_RANKS = 4096

# The arena is a sparse file with a fixed region for each buffer, so ranks never negotiate a place.
ARENA_BYTES = (OUTBOX_REGION + 2 * MAX_LOCAL_RANKS) * 2 ** int(REGION_BITS)

cdef struct Buffer:
    char* data
    int64_t capacity
    bint known_to_cuda
    bint is_detached  # a fork has made it this process's own copy

cdef struct Cuda:
    int (*push)(void*) noexcept nogil
    int (*pop)(void**) noexcept nogil
    int (*pin)(void*, size_t, unsigned) noexcept nogil
    int (*unpin)(void*) noexcept nogil
    int (*to_host)(void*, const void*, size_t, void*) noexcept nogil
    int (*to_device)(void*, const void*, size_t, void*) noexcept nogil
    int (*synchronize)(void*) noexcept nogil
    void* context

cdef Cuda cuda


cdef char* map_region(int64_t region, int64_t size) noexcept nogil:
    cdef void* data
    if region == PRIVATE or job.arena < 0:
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    else:
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, job.arena, region << REGION_BITS)
    return NULL if data == MAP_FAILED else <char*>data


cdef char* open_region(int64_t region, int64_t size) except NULL:
    """Zeros, for the life of the job."""
    cdef char* data = map_region(region, size)
    if data == NULL:
        raise MemoryError
    return data


cdef bint tell_cuda(Buffer* buffer, bint pin) noexcept nogil:
    cdef void* previous
    cdef int error
    if cuda.context == NULL or cuda.push(cuda.context):
        return False
    # The flag 1 is CU_MEMHOSTREGISTER_PORTABLE: pinned for every context.
    error = cuda.pin(buffer.data, buffer.capacity, 1) if pin else cuda.unpin(buffer.data)
    cuda.pop(&previous)
    return not error


cdef char* grow(Buffer* buffer, int64_t region, int64_t size) noexcept nogil:
    """The buffer's data, with room for `size` bytes. It is not pinned, and keeps what it held."""
    cdef int64_t capacity = round_up(max(size, 1), PAGE)
    if capacity <= buffer.capacity:
        return buffer.data
    if buffer.data == NULL:
        buffer.data = map_region(region, capacity)
    else:
        buffer.data = <char*>mremap(buffer.data, buffer.capacity, capacity, MREMAP_MAYMOVE, NULL)
    if buffer.data == NULL or buffer.data == MAP_FAILED:
        halt(NO_MEMORY, size)
    buffer.capacity = capacity
    counters.allocations += 1
    return buffer.data


cdef void reserve(Buffer* buffer, int64_t region, int64_t size) noexcept nogil:
    """Make the buffer hold `size` bytes. Once it is large enough, this does nothing."""
    if size <= buffer.capacity and not buffer.is_detached:
        return
    if buffer.data != NULL:
        if buffer.known_to_cuda:
            tell_cuda(buffer, False)
        munmap(buffer.data, buffer.capacity)
    buffer.capacity, buffer.is_detached = round_up(size, PAGE), False
    buffer.data = map_region(region, buffer.capacity)
    if buffer.data == NULL:
        halt(NO_MEMORY, size)
    counters.allocations += 1
    buffer.known_to_cuda = tell_cuda(buffer, True)
    if buffer.known_to_cuda or mlock(buffer.data, buffer.capacity) == 0:
        counters.pinned_bytes += buffer.capacity
    else:
        counters.unpinned_bytes += buffer.capacity


cdef void detach(Buffer* buffer) noexcept nogil:
    """Put a private copy in the place of shared memory, under the eyes of any that read it."""
    cdef char* own
    if job.arena < 0 or buffer.data == NULL or buffer.is_detached:
        return
    own = map_region(PRIVATE, buffer.capacity)
    if own == NULL:
        halt(NO_MEMORY, buffer.capacity)
    memcpy(own, buffer.data, buffer.capacity)
    if mremap(own, buffer.capacity, buffer.capacity, MREMAP_MAYMOVE | MREMAP_FIXED, buffer.data) == MAP_FAILED:
        halt(NO_MEMORY, buffer.capacity)
    buffer.is_detached = True


def keep_freed_memory():
    """glibc returns each large tensor to the system, and the next step faults it in again."""
    mallopt(M_ARENA_MAX, 1)  # only the main arena can grow by more than 64 MiB
    mallopt(M_MMAP_THRESHOLD, 1 << 30)
    mallopt(M_TRIM_THRESHOLD, 0x7FFFFFFF)


def use_cuda(path, int ordinal):
    """Pin new buffers with the CUDA driver at `path`. Returns the GPU's place on its bus."""
    cdef void* library = open_library(path)
    cdef int (*initialize)(unsigned) noexcept nogil
    cdef int (*get_device)(int*, int) noexcept nogil
    cdef int (*retain)(void**, int) noexcept nogil
    cdef int (*get_place)(char*, int, int) noexcept nogil
    cdef char[32] place
    cdef int device = 0
    cdef void* context = NULL
    bind(library, "cuInit", &initialize)
    bind(library, "cuDeviceGet", &get_device)
    bind(library, "cuDevicePrimaryCtxRetain", &retain)
    bind(library, "cuCtxPushCurrent_v2", &cuda.push)
    bind(library, "cuCtxPopCurrent_v2", &cuda.pop)
    bind(library, "cuMemHostRegister_v2", &cuda.pin)
    bind(library, "cuMemHostUnregister", &cuda.unpin)
    bind(library, "cuDeviceGetPCIBusId", &get_place)
    bind(library, "cuMemcpyDtoHAsync_v2", &cuda.to_host)
    bind(library, "cuMemcpyHtoDAsync_v2", &cuda.to_device)
    bind(library, "cuStreamSynchronize", &cuda.synchronize)
    error = initialize(0) or get_device(&device, ordinal) or retain(&context, device)
    error = error or get_place(place, sizeof(place), device)
    if error:
        raise OSError(f"the CUDA driver gave error {error} for device {ordinal}")
    cuda.context = context
    return (<bytes>(<char*>place)).decode()
