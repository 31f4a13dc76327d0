# What all parts of the core share: who we are, how we wait, and what we count.

from libc.errno cimport errno
from libc.signal cimport raise_
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, intptr_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset, strlen
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec

cdef extern from *:
    """
    #define load_acquire(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
    #define store_release(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
    #define atomic_add(p, v) __atomic_fetch_add(p, v, __ATOMIC_ACQ_REL)
    #define atomic_swap(p, v) __atomic_exchange_n(p, v, __ATOMIC_ACQ_REL)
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
    WHAT_BYTES = 200
    EVENT_CAPACITY = 1 << 16

cdef enum Fault:
    NO_FAULT
    MISMATCH
    MPI_FAILED
    NO_MEMORY
    GPU_FAILED
    MOVED
    STRANDED
    NO_GPU_MEMORY

cdef enum Event:
    COLLECTIVE
    BUCKET_START
    BUCKET_FLIGHT
    BUCKET_WAIT

FAULTS = ["", "mismatch", "mpi", "memory", "gpu", "moved", "stranded", "gpu memory"]
EVENTS = ["collective", "start", "flight", "wait"]

cdef struct Job:
    int rank, size
    int local_rank, local_size  # among the ranks that share memory with this one
    int hosts
    int carriers  # on each host, this many ranks carry a part of each bucket to the other hosts
    int arena  # descriptor of the host's shared memory; -1 when this rank shares with no other
    bint crowded  # others need this core, so a waiting rank must get out of the way

cdef struct Place:  # of a rank
    int host, local_rank

cdef struct List:  # bytes that grow at the end
    char* data
    int64_t size, room

cdef struct Counters:
    int64_t collectives, buckets, rounds, messages, bytes_sent, waited_ns, gradient_bytes
    int64_t repairs, pinned_bytes, unpinned_bytes, allocations
    double divided_arithmetic, arithmetic  # multiply-adds

cdef struct Watch:  # read by the watchdog's thread
    int64_t since  # when the present wait began; 0 when there is none
    int64_t fault, code
    bint is_idle  # the wait is a worker's for its next order, and so no stall
    char what[WHAT_BYTES]

cdef struct Record:
    int64_t event, slot, begin, end, size
    size_t thread

cdef Job job
cdef Place* places  # by rank
cdef Counters counters
cdef Watch watch
cdef Record* records = NULL
cdef int64_t records_written = 0, records_read = 0
cdef pthread_mutex_t records_lock, arithmetic_lock
pthread_mutex_init(&arithmetic_lock, NULL)


cdef inline int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


cdef inline void nap(long microseconds) noexcept nogil:
    cdef timespec time
    time.tv_sec, time.tv_nsec = 0, microseconds * 1000
    nanosleep(&time, NULL)


cdef inline int64_t round_up(int64_t n, int64_t unit) noexcept nogil:
    return (n + unit - 1) // unit * unit


cdef inline void copy(void* to, const void* source, int64_t size) noexcept nogil:
    if size:  # an empty tensor has no address
        memcpy(to, source, size)


cdef inline uint64_t mix(uint64_t state, uint64_t word) noexcept nogil:
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 29)


cdef void begin_wait(const char* what) noexcept nogil:
    memcpy(watch.what, what, min(strlen(what) + 1, <size_t>WHAT_BYTES - 1))
    store_release(&watch.since, now())


cdef void end_wait(Event event, int64_t slot, int64_t size) noexcept nogil:
    cdef int64_t since = atomic_swap(&watch.since, 0)
    counters.waited_ns += now() - since
    record(event, slot, since, size)


cdef inline int64_t patience() noexcept nogil:
    """The nanoseconds for which an idle worker stays awake, as the next step most often follows."""
    return 0 if job.crowded else 3000000


cdef void give_way() noexcept nogil:
    """Pause inside a wait: hardly at all at first, and longer once the others are late."""
    cdef int64_t waited = now() - load_acquire(&watch.since)
    if watch.is_idle and waited > patience():
        nap(min(max(waited // 128000, 50), 20000))  # it is late by under 1% of the pause
    elif job.crowded and waited > 200000:
        nap(min(max(waited // 16000, 50), 1000))  # a sixteenth of the wait so far
    elif waited > 50000000:
        nap(1000 if waited > 1000000000 else 50)
    elif job.crowded or waited > 5000:
        sched_yield()


cdef void halt(Fault fault, int64_t code) noexcept nogil:
    """Never return, so that no script can catch the fault and go on. The watchdog ends the job."""
    watch.code = code
    store_release(&watch.fault, fault)
    while True:
        nap(100000)


cdef void* allocate(int64_t size) noexcept nogil:
    """Zeros, for the caller to free."""
    cdef void* memory = calloc(max(size, 1), 1)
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
    return places[rank].host == places[job.rank].host


cdef void record(Event event, int64_t slot, int64_t begin, int64_t size) noexcept nogil:
    global records_written
    if records == NULL:
        return
    pthread_mutex_lock(&records_lock)
    if records_written - records_read < EVENT_CAPACITY:
        records[records_written % EVENT_CAPACITY] = Record(
            event, slot, begin, now(), size, pthread_self()
        )
        records_written += 1
    pthread_mutex_unlock(&records_lock)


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


def sleep_in_waits():
    """From now on, leave the core to this rank's other threads while it waits."""
    job.crowded = True


def statistics():
    """The counts since the start."""
    return counters


def rounds():
    """How many sets of gradients have been reduced."""
    return counters.rounds


def watched():
    """(seconds in the present wait, what it is for, the fault, the fault's code)."""
    cdef int64_t since = 0 if watch.is_idle else load_acquire(&watch.since)
    what = (<bytes>(<char*>watch.what)).decode(errors="replace")
    return (now() - since) / 1e9 if since else 0.0, what, FAULTS[load_acquire(&watch.fault)], watch.code


def record_events():
    """Keep events from now on, for `take_events`."""
    global records
    if records == NULL:
        pthread_mutex_init(&records_lock, NULL)
        records = <Record*>calloc(EVENT_CAPACITY, sizeof(Record))


def take_events():
    """The events since the last call, as they ended; times are `time.monotonic_ns()`."""
    global records_read
    if records == NULL:
        return []
    pthread_mutex_lock(&records_lock)
    try:
        return [records[i % EVENT_CAPACITY] for i in range(records_read, records_written)]
    finally:
        records_read = records_written
        pthread_mutex_unlock(&records_lock)
