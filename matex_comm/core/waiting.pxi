# How a rank waits for the others, and what the watchdog and the timeline see of that.
#
# A rank with a core of its own spins. One without sleeps on a bell in the host's shared memory,
# which the others ring when they have done something that it may be waiting for. MPI rings no
# bell, so a wait for MPI polls.

cdef extern from *:
    """
    #include <limits.h>
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #define futex_wait(p, v, until, mask) \\
        syscall(SYS_futex, p, FUTEX_WAIT_BITSET, (int)(v), until, NULL, mask)
    #define futex_wake(p, mask) syscall(SYS_futex, p, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, mask)
    static __thread int64_t rings_heard;
    """
    void futex_wait(int64_t*, int64_t, timespec*, uint32_t) nogil
    void futex_wake(int64_t*, uint32_t) nogil
    int64_t rings_heard  # by this thread, before it last looked at what it waits for

cdef enum:
    WHAT_BYTES = 200
    EVENT_CAPACITY = 1 << 16
    EVERYONE = -1

cdef enum:  # nanoseconds
    MICROSECOND = 1000
    MILLISECOND = 1000000
    SECOND = 1000000000

cdef enum Event:
    COLLECTIVE
    BUCKET_START
    BUCKET_FLIGHT
    BUCKET_WAIT

EVENTS = ["collective", "start", "flight", "wait"]

cdef struct Bell:  # one cache line
    int64_t rings, sleepers
    int64_t[6] padding

cdef struct Bells:  # in shared memory
    Bell waits  # for the threads that are in a collective
    Bell buckets  # for the progress threads

cdef struct Watch:  # read by the watchdog's thread
    int64_t since  # when the present wait began; 0 when there is none
    int64_t fault, code
    bint is_idle  # the wait is a worker's for its next order, and so no stall
    char what[WHAT_BYTES]
    Bells* bells

cdef struct Record:
    int64_t event, slot, begin, end, size
    size_t thread

cdef struct Timeline:
    pthread_mutex_t lock
    Record* records  # NULL unless they are being kept
    int64_t written, read

cdef Watch watch
cdef Timeline timeline


cdef inline void nap(int64_t nanoseconds) noexcept nogil:
    cdef timespec time
    time.tv_sec, time.tv_nsec = 0, nanoseconds
    nanosleep(&time, NULL)


cdef inline uint32_t mask_of(int local_rank) noexcept nogil:
    return <uint32_t>0xFFFFFFFFU if local_rank == EVERYONE else <uint32_t>1 << (local_rank % 32)


cdef inline void ring(Bell* bell, int local_rank) noexcept nogil:
    atomic_add(&bell.rings, 1)
    if load_acquire(&bell.sleepers):
        futex_wake(&bell.rings, mask_of(local_rank))


cdef void sleep_on(Bell* bell, int64_t heard, int64_t nanoseconds) noexcept nogil:
    """Until it rings for this rank or the time is up; not at all if it has rung since `heard`."""
    cdef timespec until
    cdef int64_t moment = now() + nanoseconds
    until.tv_sec, until.tv_nsec = moment // SECOND, moment % SECOND
    atomic_add(&bell.sleepers, 1)
    futex_wait(&bell.rings, heard, &until, mask_of(job.local_rank))
    atomic_add(&bell.sleepers, -1)


cdef void begin_wait(const char* what) noexcept nogil:
    memcpy(watch.what, what, min(strlen(what) + 1, <size_t>WHAT_BYTES - 1))
    store_release(&watch.since, now())


cdef void end_wait(Event event, int64_t slot, int64_t size) noexcept nogil:
    cdef int64_t since = atomic_swap(&watch.since, 0)
    counters.waited_ns += now() - since
    record(event, slot, since, size)


cdef void end_idling() noexcept nogil:
    cdef int64_t moment
    if watch.is_idle:
        moment = now()
        counters.waited_ns += moment - atomic_swap(&watch.since, moment)
        watch.is_idle = False


cdef void give_way(bint polls) noexcept nogil:
    """Pause inside a wait: hardly at all at first, and longer once the others are late. A wait
    that `polls` is for MPI, and any other is for a rank of this host."""
    global rings_heard
    cdef int64_t waited = now() - load_acquire(&watch.since)
    # An idle worker stays awake for a moment, as the next step most often follows.
    cdef int64_t patience = 0 if job.crowded else (3 if watch.is_idle else 50) * MILLISECOND
    # MPI may call a send complete while it still holds the data, and move it only when called.
    cdef bint nudges = not polls and job.hosts > 1 and not watch.is_idle
    if nudges and waited > 100 * MICROSECOND:
        nudge_mpi()
    if waited < patience:
        if waited > 5 * MICROSECOND:
            sched_yield()
    elif not polls:
        sleep_on(&watch.bells.waits, rings_heard, min(8 * MILLISECOND + 2 * waited, SECOND) if nudges else SECOND)
    elif watch.is_idle:
        nap(min(max(waited // 128, 50 * MICROSECOND), 20 * MILLISECOND))  # late by under 1%
    elif not job.crowded:
        nap(MILLISECOND if waited > SECOND else 50 * MICROSECOND)
    elif waited > 50 * MICROSECOND:
        nap(min(max(waited // 4, 50 * MICROSECOND), MILLISECOND))
    else:
        sched_yield()
    rings_heard = load_acquire(&watch.bells.waits.rings)


cdef void halt(Fault fault, int64_t code) noexcept nogil:
    """Never return, so that no script can catch the fault and go on. The watchdog ends the job."""
    watch.code = code
    store_release(&watch.fault, fault)
    while True:
        nap(100 * MILLISECOND)


cdef void record(Event event, int64_t slot, int64_t begin, int64_t size) noexcept nogil:
    if timeline.records == NULL:
        return
    pthread_mutex_lock(&timeline.lock)
    if timeline.written - timeline.read < EVENT_CAPACITY:
        timeline.records[timeline.written % EVENT_CAPACITY] = Record(
            event, slot, begin, now(), size, pthread_self()
        )
        timeline.written += 1
    pthread_mutex_unlock(&timeline.lock)


def sleep_in_waits():
    """From now on, leave the core to this rank's other threads while it waits."""
    job.crowded = True


def watched():
    """(seconds in the present wait, what it is for, the fault, the fault's code)."""
    cdef int64_t since = 0 if watch.is_idle else load_acquire(&watch.since)
    what = (<bytes>(<char*>watch.what)).decode(errors="replace")
    return (now() - since) / 1e9 if since else 0.0, what, FAULTS[load_acquire(&watch.fault)], watch.code


def record_events():
    """Keep events from now on, for `take_events`."""
    if timeline.records == NULL:
        pthread_mutex_init(&timeline.lock, NULL)
        timeline.records = <Record*>calloc(EVENT_CAPACITY, sizeof(Record))


def take_events():
    """The events since the last call, as they ended; times are `time.monotonic_ns()`."""
    if timeline.records == NULL:
        return []
    pthread_mutex_lock(&timeline.lock)
    try:
        return [timeline.records[i % EVENT_CAPACITY] for i in range(timeline.read, timeline.written)]
    finally:
        timeline.read = timeline.written
        pthread_mutex_unlock(&timeline.lock)
