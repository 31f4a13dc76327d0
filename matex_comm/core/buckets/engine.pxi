# Buckets: fused, nonblocking collectives. This file has what the three modes share: a bucket's
# life from its start to its wait, and the engine that moves all started buckets along.
#
# All ranks start the same buckets in the same order. A result that is whole lies once in a buffer
# that the ranks of a host share, and is lent out as it lies. If it is still on loan when the next
# step comes, that step uses a spare and copies.

cdef enum:
    MAX_IN_FLIGHT = 16
    PASSES = 4  # that are under way at once
    STAGE_BITS = 16

cdef enum Mode:  # the ops' attribute
    ALLREDUCE
    REDUCE_SCATTER
    ALLGATHER

cdef struct Cut:  # a whole tensor as three axes, of which the ranks share out the second
    int64_t outer, length, inner

cdef struct Member:
    const char* data
    int64_t offset, count  # of the whole tensor, in elements; the offset is into the bucket
    void* owner  # keeps `data` alive
    Cut cut
    char* rows  # a reduce-scatter's result, until someone takes it

cdef struct Bucket:
    Member* members
    int size, room
    void (*release)(void*) noexcept nogil  # lets go of a member's owner
    Mode mode
    int scalar, wire  # the members' type, and the type between hosts
    double scale
    int64_t count, number, started_at
    uint64_t signature
    int stage  # 0: idle; 1: announced; then one more for each round, and one for the other hosts
    bint placed, spare, done, skipped
    bint is_void  # the step has failed, so the members' data is not read
    int64_t posted, arrived  # elements of this rank's part of an allreduce; else passes
    int64_t passes, passes_read
    int64_t loans
    Buffer[2] buffers

cdef struct Notice:  # what a rank tells the others on its host about one slot: one cache line
    int64_t progress  # the bucket's or the pass's number, then its stage
    uint64_t signature
    int64_t on_loan
    int64_t[5] padding

cdef struct Flight:  # a segment of an allreduce, between hosts
    Requests requests
    Bucket* bucket
    int64_t number, offset, count
    int legs  # that are still to begin
    Buffer staging

cdef struct Pass:  # a slice of every rank's rows, in a reduce-scatter or an allgather
    Requests requests
    Bucket* bucket  # NULL while this one is free
    int64_t number, index  # among all passes, and among the bucket's
    int stage
    Buffer shared, staging

cdef struct Engine:
    pthread_mutex_t lock
    pthread_cond_t work
    Channel channel
    Bucket[MAX_SLOTS] slots
    Notice* notices  # for each slot and then each pass, one for each rank of the host
    int[MAX_SLOTS] queue  # slots, by bucket number
    int64_t oldest  # the number of the first bucket that is not done
    Flight[MAX_IN_FLIGHT] flights
    int64_t flights_posted, flights_arrived
    Pass[PASSES] passes
    int64_t passes_begun
    int64_t segment_bytes
    int window, compression, error
    uint64_t history  # a hash of all the buckets started so far
    int64_t checked  # how many buckets all ranks are known to have started
    bint has_moved, awaits_mpi  # in the latest look at all buckets
    bint has_thread, stopping

cdef Engine engine


cdef int open_engine(Channel channel) except -1:
    pthread_mutex_init(&engine.lock, NULL)
    pthread_cond_init(&engine.work, NULL)
    engine.channel = channel
    engine.notices = <Notice*>open_region(NOTICES_REGION, (MAX_SLOTS + PASSES) * job.local_size * sizeof(Notice))
    return 0


cdef inline int slot_of(Bucket* bucket) noexcept nogil:
    return bucket - engine.slots


cdef inline Bucket* numbered(int64_t number) noexcept nogil:
    return &engine.slots[engine.queue[number % MAX_SLOTS]]


cdef inline Notice* notice(Bucket* bucket, int local_rank) noexcept nogil:
    return &engine.notices[slot_of(bucket) * job.local_size + local_rank]


cdef inline void wake(int local_rank) noexcept nogil:
    ring(&watch.bells.waits, local_rank)
    ring(&watch.bells.buckets, local_rank)


cdef inline void announce(Notice* notices, int64_t number, int stage) noexcept nogil:
    atomic_swap(&notices[job.local_rank].progress, number << STAGE_BITS | stage)
    engine.has_moved = True


cdef inline bint has_announced(Notice* notices, int local_rank, int64_t number, int stage) noexcept nogil:
    return load_acquire(&notices[local_rank].progress) >= number << STAGE_BITS | stage


cdef inline int next_on_host() noexcept nogil:
    return (job.local_rank + 1) % job.local_size


cdef inline int previous_on_host() noexcept nogil:
    return (job.local_rank + job.local_size - 1) % job.local_size


cdef bint all_have_reached(Bucket* bucket, int stage) noexcept nogil:
    cdef int rank
    for rank in range(job.local_size):
        if not has_announced(notice(bucket, 0), rank, bucket.number, stage):
            return False
    return True


cdef void reach(Bucket* bucket, int stage) noexcept nogil:
    """A round is awaited by one neighbour, and any other stage by all once all have reached it."""
    bucket.stage = stage
    announce(notice(bucket, 0), bucket.number, stage)
    if 1 < stage <= job.local_size:
        wake(previous_on_host())
    elif all_have_reached(bucket, stage):
        wake(EVERYONE)


cdef inline int last_stage() noexcept nogil:
    return job.local_size + 2


cdef inline char* element(Bucket* bucket, int64_t index) noexcept nogil:
    return bucket.buffers[bucket.spare].data + index * width_of(sum_type_of(bucket.scalar))


cdef bint has_landed(Requests* requests) noexcept nogil:
    cdef bint done = have_completed(requests)
    engine.error = engine.error or requests.error
    engine.has_moved |= done
    engine.awaits_mpi |= not done
    return done


cdef void send(Requests* requests, char* data, int64_t size, int peer, int tag) noexcept nogil:
    post(requests, True, data, size, peer, tag, &engine.channel)
    counters.messages += 1
    counters.bytes_sent += size


cdef inline void receive(Requests* requests, char* data, int64_t size, int peer, int tag) noexcept nogil:
    post(requests, False, data, size, peer, tag, &engine.channel)


cdef void abandon_bucket(Bucket* bucket) noexcept nogil:
    if bucket.stage:  # the step that started it raised an error before it waited
        finish_bucket(bucket, "the gradients of an abandoned step")


cdef Bucket* open_bucket(int slot, int size, int dtype, double scale, Mode mode=ALLREDUCE) noexcept nogil:
    """Make the slot ready for `size` calls of `add_member`, or of `add_cut_member` in the other
    modes, and then for `start_bucket`."""
    cdef Bucket* bucket = &engine.slots[slot]
    cdef int i
    abandon_bucket(bucket)
    for i in range(bucket.size):
        free(bucket.members[i].rows)
    if size > bucket.room:
        bucket.members = <Member*>realloc(bucket.members, size * sizeof(Member))
        if bucket.members == NULL:
            halt(NO_MEMORY, size * sizeof(Member))
        bucket.room = size
        counters.allocations += 1
    bucket.scalar = <int>UINT8 if mode == ALLGATHER else scalar_of(dtype)
    bucket.mode, bucket.scale, bucket.signature = mode, scale, mix(dtype, mode)
    bucket.wire = sum_type_of(bucket.scalar)
    if bucket.wire == FLOAT32 and engine.compression:
        bucket.wire = engine.compression
    bucket.size = bucket.count = bucket.posted = bucket.arrived = bucket.passes_read = 0
    bucket.placed = bucket.done = bucket.is_void = False
    bucket.release = NULL
    return bucket


cdef void add_member(Bucket* bucket, const char* data, int64_t size, void* owner) noexcept nogil:
    cdef int64_t count = size // width_of(bucket.scalar)
    bucket.members[bucket.size] = Member(data, bucket.count, count, owner, Cut(0, 0, 0), NULL)
    bucket.size += 1
    bucket.count += round_up(count, LINE // width_of(sum_type_of(bucket.scalar)))
    bucket.signature = mix(bucket.signature, count)
    counters.gradient_bytes += 0 if bucket.mode == ALLGATHER else size


cdef void start_bucket(Bucket* bucket) noexcept nogil:
    cdef Notice* mine = notice(bucket, job.local_rank)
    bucket.started_at = now()
    pthread_mutex_lock(&engine.lock)
    bucket.number = counters.buckets
    engine.queue[bucket.number % MAX_SLOTS] = slot_of(bucket)
    engine.history = mix(mix(engine.history, slot_of(bucket)), bucket.signature)
    counters.buckets += 1
    mine.signature, mine.on_loan = bucket.signature, load_acquire(&bucket.loans)
    reach(bucket, 1)
    advance()
    pthread_cond_signal(&engine.work)
    pthread_mutex_unlock(&engine.lock)
    wake(job.local_rank)  # a thread of this rank may have found the engine locked, or idle
    record(BUCKET_START, slot_of(bucket), bucket.started_at, bucket.count * width_of(bucket.scalar))


cdef void start_void_bucket(int slot, Bucket* model, Member* members) noexcept nogil:
    """Take part in a bucket that another rank has started in a step that has failed."""
    cdef Bucket* bucket = open_bucket(slot, model.size, model.scalar, 0, model.mode)
    cdef int i
    for i in range(model.size):
        bucket.members[i] = Member(NULL, members[i].offset, members[i].count, NULL, members[i].cut, NULL)
    bucket.size, bucket.count, bucket.signature, bucket.is_void = model.size, model.count, model.signature, True
    start_bucket(bucket)


cdef void release_members(Bucket* bucket) noexcept nogil:
    cdef int i
    for i in range(bucket.size if bucket.release != NULL else 0):
        bucket.release(bucket.members[i].owner)


cdef void let_go_of_members() noexcept nogil:
    """After an abort the results mean nothing, and memory that we do not hold may be freed."""
    cdef int64_t number
    pthread_mutex_lock(&engine.lock)
    for number in range(engine.oldest, counters.buckets):
        numbered(number).is_void = True
    pthread_mutex_unlock(&engine.lock)


cdef bint place(Bucket* bucket) noexcept nogil:
    """Choose the buffer, once the whole host has announced the same bucket."""
    cdef int rank
    if not all_have_reached(bucket, 1):
        return False
    bucket.spare = False
    for rank in range(job.local_size):
        if notice(bucket, rank).signature != bucket.signature:
            return False  # never read; `await_bucket` reports it
        bucket.spare |= notice(bucket, rank).on_loan != 0
    if bucket.mode != REDUCE_SCATTER:
        reserve(
            &bucket.buffers[bucket.spare],
            2 * slot_of(bucket) + bucket.spare,
            max(bucket.count, 1) * width_of(sum_type_of(bucket.scalar)),
        )
    bucket.passes = 0 if bucket.mode == ALLREDUCE else count_passes(bucket)
    bucket.placed = True
    return True


cdef void look_at_buckets() noexcept nogil:
    cdef bint its_turn = True  # MPI matches collectives by order, so no allreduce overtakes another
    cdef int64_t number
    cdef Bucket* bucket
    land_flights()
    advance_passes()
    for number in range(engine.oldest, counters.buckets):
        bucket = numbered(number)
        if engine.error or not (bucket.placed or place(bucket)):
            return
        if bucket.mode == ALLREDUCE:
            its_turn = advance_allreduce(bucket, its_turn)
        else:
            begin_passes(bucket)
        if number == engine.oldest and all_have_reached(bucket, last_stage()):
            bucket.done = True
            engine.oldest += 1
            ring(&watch.bells.waits, job.local_rank)
            record(BUCKET_FLIGHT, slot_of(bucket), bucket.started_at, 0)


cdef void advance() noexcept nogil:
    """Do for every started bucket what can be done without waiting. The caller holds the lock."""
    engine.has_moved = True
    while engine.has_moved and not engine.error:
        engine.has_moved = engine.awaits_mpi = False
        look_at_buckets()


cdef bint help_buckets() noexcept nogil:
    """For a wait on something else. Returns whether it must go on polling for their sake."""
    if engine.oldest == counters.buckets:
        return False
    if pthread_mutex_trylock(&engine.lock) == 0:
        advance()
        pthread_mutex_unlock(&engine.lock)
    return engine.awaits_mpi and not engine.has_thread


cdef bint await_bucket(Bucket* bucket, bint ends_round, const char* what) noexcept nogil:
    """Wait for the results, once it is clear that all ranks have started the same buckets."""
    if ends_round or bucket.number >= engine.checked:
        enter(what)
        if exchange(mix(FINISH, engine.history), 0, NULL, 0):
            engine.checked = counters.buckets
            counters.rounds += ends_round and bucket.mode != ALLGATHER
        leave(0)
    if not aborts.is_known:
        finish_bucket(bucket, what)
    return not aborts.is_known


cdef void finish_bucket(Bucket* bucket, const char* what) noexcept nogil:
    cdef bint polls
    begin_wait(what)
    while True:
        pthread_mutex_lock(&engine.lock)
        advance()
        if engine.error:
            halt(MPI_FAILED, engine.error)
        if bucket.done:
            break
        polls = engine.awaits_mpi
        pthread_mutex_unlock(&engine.lock)
        give_way(polls)
    bucket.stage = 0
    pthread_mutex_unlock(&engine.lock)
    end_wait(BUCKET_WAIT, slot_of(bucket), 0)


cdef inline bint can_lend(Bucket* bucket) noexcept nogil:
    return bucket.mode != REDUCE_SCATTER and not bucket.spare and bucket.scalar == sum_type_of(bucket.scalar)


cdef inline int64_t result_bytes(Bucket* bucket, int index) noexcept nogil:
    cdef Member* member = &bucket.members[index]
    cdef int64_t count = share_of(member, job.rank) if bucket.mode == REDUCE_SCATTER else member.count
    return count * width_of(bucket.scalar)


cdef void copy_result(char* out, Bucket* bucket, int index) noexcept nogil:
    """After the wait, in any mode."""
    cdef Member* member = &bucket.members[index]
    if bucket.mode == REDUCE_SCATTER:
        copy(out, member.rows, result_bytes(bucket, index))
    else:
        unfold(out, element(bucket, member.offset), member.count, bucket.scalar)


def tune(int64_t segment_bytes, int window, int compression):
    """Set the size and number of messages in flight, and the type that float32 travels as."""
    engine.segment_bytes, engine.compression = round_up(segment_bytes, LINE), compression
    engine.window = min(window, MAX_IN_FLIGHT)


cdef void wake_progress() noexcept nogil:
    pthread_mutex_lock(&engine.lock)
    pthread_cond_signal(&engine.work)
    pthread_mutex_unlock(&engine.lock)
    ring(&watch.bells.buckets, job.local_rank)


def make_progress(long pause_microseconds):
    """Move sums along while the caller computes, until `stop_progress`. Run it in a thread."""
    cdef int64_t heard
    cdef bint polls
    with nogil:
        pthread_mutex_lock(&engine.lock)
        engine.has_thread = True
        while not engine.stopping:
            heard = load_acquire(&watch.bells.buckets.rings)
            advance()
            polls = help_merger()
            if engine.oldest == counters.buckets and not polls:
                pthread_cond_wait(&engine.work, &engine.lock)
                continue
            polls |= engine.awaits_mpi
            pthread_mutex_unlock(&engine.lock)
            if polls:
                nap(pause_microseconds * MICROSECOND)
            else:
                sleep_on(&watch.bells.buckets, heard, SECOND)
            pthread_mutex_lock(&engine.lock)
        engine.has_thread = False
        pthread_mutex_unlock(&engine.lock)


def stop_progress():
    with nogil:
        pthread_mutex_lock(&engine.lock)
        engine.stopping = True
        pthread_cond_signal(&engine.work)
        pthread_mutex_unlock(&engine.lock)
        wake(job.local_rank)
