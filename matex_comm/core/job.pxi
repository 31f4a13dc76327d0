# What all parts of the core share: who we are, what we count, and a few tools.

from libc.signal cimport raise_
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, intptr_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.stdio cimport sprintf
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memmove, memset, strlen
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym
from posix.stdlib cimport posix_memalign
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec

cdef extern from *:
    """
    /* The load is sequentially consistent too: of two ranks that each swap and then load, one sees
       what the other wrote, and wakes it. */
    #define load_acquire(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
    #define store_release(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
    #define atomic_add(p, v) __atomic_fetch_add(p, v, __ATOMIC_SEQ_CST)
    #define atomic_swap(p, v) __atomic_exchange_n(p, v, __ATOMIC_SEQ_CST)
    """
    int64_t load_acquire(int64_t*) nogil
    void store_release(int64_t*, int64_t) nogil
    int64_t atomic_add(int64_t*, int64_t) nogil
    int64_t atomic_swap(int64_t*, int64_t) nogil

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    size_t pthread_self()
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_signal(pthread_cond_t*)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    LINE = 64  # bytes: a cache line, and the alignment that TensorFlow asks of a tensor
    MAX_SLOTS = 4096  # for buckets

SLOTS = MAX_SLOTS

cdef enum Fault:
    NO_FAULT
    MISMATCH
    MPI_FAILED
    NO_MEMORY
    GPU_FAILED
    MOVED
    STRANDED
    NO_GPU_MEMORY

FAULTS = ["", "mismatch", "mpi", "memory", "gpu", "moved", "stranded", "gpu memory"]

cdef struct Job:
    int rank, size
    int local_rank, local_size  # among the ranks that share memory with this one
    int hosts
    int carriers  # on each host, this many ranks carry a part of each bucket to the other hosts
    int arena  # descriptor of the host's shared memory; -1 when this rank shares with no other
    bint crowded  # others need this core, so a waiting rank must get out of the way

cdef struct Place:  # of a rank
    int host, local_rank

cdef struct Hosts:
    Place* places  # by rank
    int* ranks  # all of the job's, by host and then by local rank
    int* firsts  # where each host's begin among those, and where the last one's end

cdef struct List:  # bytes that grow at the end
    char* data
    int64_t size, room

cdef struct Counters:
    int64_t collectives, buckets, rounds, messages, bytes_sent, waited_ns, gradient_bytes
    int64_t repairs, posted_ahead, pinned_bytes, unpinned_bytes, allocations
    int64_t first_rows  # see `take_rows`
    double divided_arithmetic, arithmetic  # multiply-adds

cdef Job job
cdef Hosts hosts
cdef Counters counters
cdef pthread_mutex_t arithmetic_lock
pthread_mutex_init(&arithmetic_lock, NULL)


cdef inline int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


cdef inline int64_t round_up(int64_t n, int64_t unit) noexcept nogil:
    return (n + unit - 1) // unit * unit


cdef inline void copy(void* to, const void* source, int64_t size) noexcept nogil:
    if size and to != source:  # an empty tensor has no address
        memcpy(to, source, size)


cdef inline uint64_t mix(uint64_t state, uint64_t word) noexcept nogil:
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 29)


cdef void* allocate(int64_t size) noexcept nogil:
    """Zeros, for the caller to free."""
    cdef void* memory = calloc(max(size, 1), 1)
    if memory == NULL:
        halt(NO_MEMORY, size)
    return memory


cdef void* scratch_memory(int64_t size) noexcept nogil:
    """As `allocate`, without the zeros."""
    cdef void* memory = malloc(max(size, 1))
    if memory == NULL:
        halt(NO_MEMORY, size)
    return memory


cdef void append(List* items, const void* item, int64_t size) noexcept nogil:
    if items.size + size > items.room:
        items.room = 2 * (items.size + size)
        items.data = <char*>realloc(items.data, items.room)
        if items.data == NULL:
            halt(NO_MEMORY, items.room)
    if size:
        memcpy(items.data + items.size, item, size)
        items.size += size


cdef inline char* end_of(List* items) noexcept nogil:
    return items.data + items.size if items.size else items.data


cdef void clear(List* items) noexcept nogil:
    free(items.data)
    items[0] = List(NULL, 0, 0)


cdef inline bint is_on_host(int rank) noexcept nogil:
    return host_of(rank) == host_of(job.rank)


cdef inline int host_of(int rank) noexcept nogil:
    return hosts.places[rank].host


cdef inline int local_rank_of(int rank) noexcept nogil:
    return hosts.places[rank].local_rank


cdef inline int ranks_on(int host) noexcept nogil:
    return hosts.firsts[host + 1] - hosts.firsts[host]


cdef inline int rank_at(int host, int local_rank) noexcept nogil:
    return hosts.ranks[hosts.firsts[host] + local_rank]


cdef inline int carrier_of(int rank, int host) noexcept nogil:
    """The one of a host's ranks that trades with `rank` for all of them. On its own host, itself."""
    return rank_at(host, local_rank_of(rank) % ranks_on(host))


cdef inline bint is_carried_here(int rank) noexcept nogil:
    return local_rank_of(rank) % job.local_size == job.local_rank


cdef inline int64_t first_row(int64_t length, int64_t rank) noexcept nogil:
    """As in `world.rows_of`."""
    return length // job.size * rank + min(rank, length % job.size)


cdef inline int64_t count_rows(int64_t length, int rank) noexcept nogil:
    return first_row(length, rank + 1) - first_row(length, rank)


cdef int open_job(dict layout, list ranks) except -1:
    global job
    job = layout
    hosts.places = <Place*>allocate(job.size * sizeof(Place))
    hosts.ranks = <int*>allocate(job.size * sizeof(int))
    hosts.firsts = <int*>allocate((job.hosts + 1) * sizeof(int))
    for rank in range(job.size):
        hosts.places[rank] = ranks[rank]
        hosts.firsts[host_of(rank) + 1] += 1
    for host in range(job.hosts):
        hosts.firsts[host + 1] += hosts.firsts[host]
    for rank in range(job.size):
        hosts.ranks[hosts.firsts[host_of(rank)] + local_rank_of(rank)] = rank
    return 0


cdef void* open_library(path) except NULL:
    cdef bytes name = os.fsencode(path)
    cdef void* library = dlopen(name, RTLD_NOW)
    if library == NULL:
        raise OSError(os.fsdecode(dlerror()))
    return library


cdef int bind(void* library, str name, void* pointer) except -1:
    """Store the address of the library's function `name` in the function pointer given."""
    cdef void* address = dlsym(library, name.encode())
    if address == NULL:
        raise OSError(f"the library has no function {name}")
    memcpy(pointer, &address, sizeof(address))
    return 0


cdef void add_arithmetic(double divided, double everything) noexcept nogil:
    pthread_mutex_lock(&arithmetic_lock)
    counters.divided_arithmetic += divided
    counters.arithmetic += everything
    pthread_mutex_unlock(&arithmetic_lock)


def count_arithmetic(double divided, double everything):
    """Note multiply-adds that no graph of ours has counted."""
    add_arithmetic(divided, everything)


def statistics():
    """The counts since the start."""
    return counters


def take_rows():
    """The rows of the first data that has entered a graph since the last call, or 0."""
    return atomic_swap(&counters.first_rows, 0)


def rounds():
    """How many sets of gradients have been reduced."""
    return counters.rounds
