# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Fused, nonblocking allreduce through pinned buffers. Nothing on a step's path takes the GIL.

A bucket of tensors is summed in one buffer that the ranks of a host share. The buffer is cut into
as many chunks as there are ranks, and in round s rank r adds its part of chunk r + s, so every
element is touched once by each rank and packing, scaling and summing are one pass. Between hosts,
the ranks then each carry a part of the buffer through `MPI_Iallreduce`. The result is lent out as
it lies; if it is still on loan when the next step comes, that step uses a spare and copies.

All ranks start the same buckets in the same order.
"""

import os

cdef enum:
    MAX_SLOTS = 4096

SLOTS = MAX_SLOTS

include "core/job.pxi"
include "core/arithmetic.pxi"
include "core/mpi.pxi"
include "core/memory.pxi"
include "core/lockstep.pxi"

cdef enum:
    MAX_IN_FLIGHT = 16
    STAGE_BITS = 16

cdef struct Member:
    const char* data
    int64_t offset, count  # in elements; the offset is into the bucket
    void* owner  # keeps `data` alive

cdef struct Bucket:
    Member* members
    int size, room
    void (*release)(void*) noexcept nogil  # lets go of a member's owner
    int scalar, wire  # the members' type, and the type between hosts
    double scale
    int64_t count, number, started_at
    uint64_t signature
    int stage  # 0: idle; 1: announced; then one more for each round, and one for the other hosts
    bint placed, spare, done, skipped
    int64_t posted, arrived  # elements of this rank's part, between hosts
    int64_t loans
    Buffer[2] buffers
    Buffer compressed

cdef struct Notice:  # what a rank tells the others on its host about one slot: one cache line
    int64_t progress  # the bucket's number, then its stage
    uint64_t signature
    int64_t on_loan
    int64_t[5] padding

cdef struct Flight:  # one MPI_Iallreduce
    Handle request
    Bucket* bucket
    int64_t offset, count

cdef struct Engine:
    pthread_mutex_t lock
    pthread_cond_t work
    Notice* notices
    int[MAX_SLOTS] queue  # slots, by bucket number
    int64_t oldest  # the number of the first bucket that is not done
    Flight[MAX_IN_FLIGHT] flights
    int64_t flights_posted, flights_arrived
    int64_t segment_bytes
    int window, compression, error
    uint64_t history  # a hash of all the buckets started so far
    int64_t checked  # how many buckets all ranks are known to have started
    bint stopping

cdef Engine engine
cdef Bucket[MAX_SLOTS] buckets


cdef inline Notice* notice(Bucket* bucket, int local_rank) noexcept nogil:
    return &engine.notices[(bucket - buckets) * job.local_size + local_rank]


cdef inline void reach(Bucket* bucket, int stage) noexcept nogil:
    bucket.stage = stage
    store_release(&notice(bucket, job.local_rank).progress, bucket.number << STAGE_BITS | stage)


cdef inline bint has_reached(Bucket* bucket, int local_rank, int stage) noexcept nogil:
    return load_acquire(&notice(bucket, local_rank).progress) >= bucket.number << STAGE_BITS | stage


cdef bint all_have_reached(Bucket* bucket, int stage) noexcept nogil:
    cdef int rank
    for rank in range(job.local_size):
        if not has_reached(bucket, rank, stage):
            return False
    return True


cdef inline char* element(Bucket* bucket, int64_t index) noexcept nogil:
    return bucket.buffers[bucket.spare].data + index * width_of(sum_type_of(bucket.scalar))


cdef inline int64_t cut(Bucket* bucket, int part, int parts) noexcept nogil:
    return min(bucket.count, round_up(bucket.count * part // parts, LINE))


cdef void abandon_bucket(Bucket* bucket) noexcept nogil:
    if bucket.stage:  # the step that started it raised an error before it waited
        finish_bucket(bucket, "the gradients of an abandoned step")


cdef Bucket* open_bucket(int slot, int size, int dtype, double scale) noexcept nogil:
    """Make the slot ready for `add_member`, `size` times, and then `start_bucket`."""
    cdef Bucket* bucket = &buckets[slot]
    abandon_bucket(bucket)
    if size > bucket.room:
        bucket.members = <Member*>realloc(bucket.members, size * sizeof(Member))
        if bucket.members == NULL:
            halt(NO_MEMORY, size * sizeof(Member))
        bucket.room = size
        counters.allocations += 1
    bucket.scalar, bucket.scale, bucket.signature = scalar_of(dtype), scale, dtype
    bucket.wire = sum_type_of(bucket.scalar)
    if bucket.wire == FLOAT32 and engine.compression:
        bucket.wire = engine.compression
    bucket.size = bucket.count = bucket.posted = bucket.arrived = 0
    bucket.placed = bucket.done = False
    bucket.release = NULL
    return bucket


cdef void add_member(Bucket* bucket, const char* data, int64_t size, void* owner) noexcept nogil:
    cdef int64_t count = size // width_of(bucket.scalar)
    bucket.members[bucket.size] = Member(data, bucket.count, count, owner)
    bucket.size += 1
    bucket.count += round_up(count, LINE // width_of(sum_type_of(bucket.scalar)))
    bucket.signature = mix(bucket.signature, count)
    counters.gradient_bytes += size


cdef void start_bucket(Bucket* bucket) noexcept nogil:
    cdef Notice* mine = notice(bucket, job.local_rank)
    bucket.started_at = now()
    pthread_mutex_lock(&engine.lock)
    bucket.number = counters.buckets
    engine.queue[bucket.number % MAX_SLOTS] = bucket - buckets
    engine.history = mix(mix(engine.history, bucket - buckets), bucket.signature)
    counters.buckets += 1
    mine.signature, mine.on_loan = bucket.signature, load_acquire(&bucket.loans)
    reach(bucket, 1)
    advance()
    pthread_cond_signal(&engine.work)
    pthread_mutex_unlock(&engine.lock)
    record(BUCKET_START, bucket - buckets, bucket.started_at, bucket.count * width_of(bucket.scalar))


cdef bint place(Bucket* bucket) noexcept nogil:
    """Choose the buffer, once the whole host has announced the same bucket."""
    cdef int rank
    if not all_have_reached(bucket, 1):
        return False
    bucket.spare = False
    for rank in range(job.local_size):
        if notice(bucket, rank).signature != bucket.signature:
            return False  # never read; `check_buckets` reports it
        bucket.spare |= notice(bucket, rank).on_loan != 0
    reserve(
        &bucket.buffers[bucket.spare],
        2 * (bucket - buckets) + bucket.spare,
        max(bucket.count, 1) * width_of(sum_type_of(bucket.scalar)),
    )
    bucket.placed = True
    return True


cdef void add_chunk(Bucket* bucket, int chunk, bint add) noexcept nogil:
    cdef int64_t low = cut(bucket, chunk, job.local_size)
    cdef int64_t high = cut(bucket, chunk + 1, job.local_size), first, last
    cdef int i, width = width_of(bucket.scalar)
    cdef Member* member
    for i in range(bucket.size):
        member = &bucket.members[i]
        first, last = max(low, member.offset), min(high, member.offset + member.count)
        if first < last:
            fold(
                element(bucket, first), member.data + (first - member.offset) * width,
                last - first, bucket.scalar, bucket.scale, add,
            )
    if job.local_size > 1:
        counters.bytes_sent += (high - low) * width


cdef void sum_on_host(Bucket* bucket) noexcept nogil:
    cdef int i, ranks = job.local_size
    while bucket.stage <= ranks and has_reached(bucket, (job.local_rank + 1) % ranks, bucket.stage):
        add_chunk(bucket, (job.local_rank + bucket.stage - 1) % ranks, bucket.stage > 1)
        reach(bucket, bucket.stage + 1)
        if bucket.stage > ranks and bucket.release != NULL:
            for i in range(bucket.size):
                bucket.release(bucket.members[i].owner)


cdef inline int64_t carried(Bucket* bucket) noexcept nogil:
    """How many of the bucket's elements this rank takes to the other hosts."""
    if job.hosts == 1 or job.local_rank >= job.carriers:
        return 0
    return cut(bucket, job.local_rank + 1, job.carriers) - cut(bucket, job.local_rank, job.carriers)


cdef inline char* on_wire(Bucket* bucket, int64_t offset) noexcept nogil:
    if bucket.wire == sum_type_of(bucket.scalar):
        return element(bucket, offset)
    return bucket.compressed.data + 2 * (offset - cut(bucket, job.local_rank, job.carriers))


cdef void post_flights(Bucket* bucket) noexcept nogil:
    """Segments keep MPI's own scratch space small, and let sums overlap with transfers."""
    cdef int64_t total = carried(bucket)
    cdef int width = width_of(bucket.wire)
    cdef Flight* flight
    while bucket.posted < total and engine.flights_posted - engine.flights_arrived < engine.window:
        flight = &engine.flights[engine.flights_posted % MAX_IN_FLIGHT]
        flight.request, flight.bucket = 0, bucket
        flight.offset = cut(bucket, job.local_rank, job.carriers) + bucket.posted
        flight.count = min(total - bucket.posted, engine.segment_bytes // width)
        if bucket.wire != sum_type_of(bucket.scalar):
            reserve(&bucket.compressed, PRIVATE, total * width)
            unfold(
                on_wire(bucket, flight.offset), element(bucket, flight.offset), flight.count,
                bucket.wire,
            )
        engine.error = mpi.Iallreduce(
            mpi.in_place, on_wire(bucket, flight.offset), flight.count, mpi.types[bucket.wire],
            mpi.sums[bucket.wire], mpi.between_hosts, &flight.request,
        )
        if engine.error:
            return
        bucket.posted += flight.count
        engine.flights_posted += 1
        counters.messages += 1
        counters.bytes_sent += flight.count * width


cdef void land_flights() noexcept nogil:
    cdef Flight* flight
    cdef int done = 0
    while engine.flights_arrived < engine.flights_posted:
        flight = &engine.flights[engine.flights_arrived % MAX_IN_FLIGHT]
        engine.error = test_request(&flight.request, &done)
        if engine.error or not done:
            return
        if flight.bucket.wire != sum_type_of(flight.bucket.scalar):
            fold(
                element(flight.bucket, flight.offset), on_wire(flight.bucket, flight.offset),
                flight.count, flight.bucket.wire, 1, False,
            )
        flight.bucket.arrived += flight.count
        engine.flights_arrived += 1


cdef void advance() noexcept nogil:
    """Do for every started bucket what can be done without waiting. The caller holds the lock."""
    cdef int summed = job.local_size + 1
    cdef bint its_turn = True  # MPI matches collectives by order, so no bucket overtakes another
    cdef int64_t number
    cdef Bucket* bucket
    if not engine.error:
        land_flights()
    for number in range(engine.oldest, counters.buckets):
        bucket = &buckets[engine.queue[number % MAX_SLOTS]]
        if engine.error or not (bucket.placed or place(bucket)):
            return
        sum_on_host(bucket)
        if bucket.stage == summed and its_turn and all_have_reached(bucket, summed):
            post_flights(bucket)
        its_turn = its_turn and bucket.posted == carried(bucket)
        if bucket.stage == summed and bucket.arrived == carried(bucket):
            reach(bucket, summed + 1)
        if number == engine.oldest and all_have_reached(bucket, summed + 1):
            bucket.done = True
            engine.oldest += 1
            record(BUCKET_FLIGHT, bucket - buckets, bucket.started_at, 0)


cdef void help_buckets() noexcept nogil:
    if pthread_mutex_trylock(&engine.lock) == 0:
        advance()
        pthread_mutex_unlock(&engine.lock)


cdef void let_go_of_members() noexcept nogil:
    """After an abort the sums mean nothing, and memory that we do not hold may be freed."""
    cdef int64_t number
    pthread_mutex_lock(&engine.lock)
    for number in range(engine.oldest, counters.buckets):
        if buckets[engine.queue[number % MAX_SLOTS]].release == NULL:
            buckets[engine.queue[number % MAX_SLOTS]].size = 0
    pthread_mutex_unlock(&engine.lock)


cdef bint await_bucket(Bucket* bucket, bint ends_round, const char* what) noexcept nogil:
    """Wait for the sums, once it is clear that all ranks have started the same buckets."""
    if ends_round or bucket.number >= engine.checked:
        enter(what)
        if exchange(mix(FINISH, engine.history), 0, NULL, 0):
            engine.checked = counters.buckets
            counters.rounds += ends_round
        leave(0)
    if not aborts.is_known:
        finish_bucket(bucket, what)
    return not aborts.is_known


cdef void finish_bucket(Bucket* bucket, const char* what) noexcept nogil:
    begin_wait(what)
    while True:
        pthread_mutex_lock(&engine.lock)
        advance()
        if engine.error:
            halt(MPI_FAILED, engine.error)
        if bucket.done:
            break
        pthread_mutex_unlock(&engine.lock)
        give_way()
    bucket.stage = 0
    pthread_mutex_unlock(&engine.lock)
    end_wait(BUCKET_WAIT, bucket - buckets, 0)


cdef inline bint can_lend(Bucket* bucket) noexcept nogil:
    return not bucket.spare and bucket.scalar == sum_type_of(bucket.scalar)


def connect(MPI, headers, lockstep, between_hosts, dict layout, list ranks):
    """Start the core on communicators that mpi4py owns. `layout` has the fields of `Job`, and
    `ranks` those of each rank's `Place`."""
    global job, places
    job = layout
    places = <Place*>allocate(job.size * sizeof(Place))
    for rank, place in enumerate(ranks):
        places[rank] = place
    bind_mpi(MPI, headers, lockstep, between_hosts)
    open_lockstep()
    pthread_mutex_init(&engine.lock, NULL)
    pthread_cond_init(&engine.work, NULL)
    guard_forks()
    engine.notices = <Notice*>map_region(NOTICES_REGION, MAX_SLOTS * job.local_size * sizeof(Notice))
    if engine.notices == NULL:
        raise MemoryError


def tune(int64_t segment_bytes, int window, int compression):
    """Set the size and number of messages in flight, and the type that float32 travels as."""
    engine.segment_bytes, engine.compression = round_up(segment_bytes, LINE), compression
    engine.window = min(window, MAX_IN_FLIGHT)


def make_progress(long pause_microseconds):
    """Move buckets along while the caller computes, until `stop_progress`. Run it in a thread."""
    with nogil:
        pthread_mutex_lock(&engine.lock)
        while not engine.stopping:
            if engine.oldest == counters.buckets:
                pthread_cond_wait(&engine.work, &engine.lock)
                continue
            advance()
            pthread_mutex_unlock(&engine.lock)
            nap(pause_microseconds)
            pthread_mutex_lock(&engine.lock)
        pthread_mutex_unlock(&engine.lock)


def stop_progress():
    with nogil:
        pthread_mutex_lock(&engine.lock)
        engine.stopping = True
        pthread_cond_signal(&engine.work)
        pthread_mutex_unlock(&engine.lock)


include "core/boxes.pxi"
include "core/move.pxi"
include "core/buffers_api.pxi"
include "core/tensorflow_api.pxi"
include "core/kernels.pxi"
include "core/dealing.pxi"
include "core/pool.pxi"
include "core/updates.pxi"
include "core/orders.pxi"
include "core/in_place.pxi"
include "core/nccl.pxi"
include "core/gpu_move.pxi"
include "core/gpu.pxi"
include "core/gpu_op.pxi"
include "core/xla.pxi"
