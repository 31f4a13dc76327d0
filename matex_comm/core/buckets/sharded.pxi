# A bucket's reduce-scatter and allgather, the two halves of an allreduce, for sharded updates.
#
# A rank's shard is its rows of all members, end to end. A bucket goes in passes, each with one slice
# of every rank's shard, through a few small buffers that all buckets share. On each host one rank
# is the carrier for a given shard, and only that one sends or receives it.
#
# In a reduce-scatter the ranks of a host add to a pass in rounds, as in an allreduce, and each ends
# with the slices that it carries. It sends those to their owners, who add up what the hosts send.
# In an allgather an owner sends its slice to the carriers, who write it into their hosts' results.

cdef enum Direction:  # of a copy between a slice and the members
    ADD_WHOLES
    SET_FROM_WHOLES
    TO_ROWS
    FROM_ROWS
    TO_WHOLES


cdef inline int64_t share_of(Member* member, int rank) noexcept nogil:
    """The elements in a rank's rows."""
    return member.cut.outer * count_rows(member.cut.length, rank) * member.cut.inner


cdef void add_cut_member(Bucket* bucket, const char* data, Cut cut, void* owner) noexcept nogil:
    """`cut.inner` is in bytes. `data` is the whole tensor, or in an allgather this rank's rows."""
    cdef Member* member = &bucket.members[bucket.size]
    cdef int64_t size
    add_member(bucket, data, cut.outer * cut.length * cut.inner, owner)
    member.cut = Cut(cut.outer, cut.length, cut.inner // width_of(bucket.scalar))
    bucket.signature = mix(mix(bucket.signature, cut.length), cut.inner)
    if bucket.mode == REDUCE_SCATTER:
        size = result_bytes(bucket, bucket.size - 1)
        if posix_memalign(<void**>&member.rows, LINE, max(size, 1)):
            halt(NO_MEMORY, size)


cdef int64_t shard_length(Bucket* bucket, int rank) noexcept nogil:
    cdef int64_t count = 0
    cdef int i
    for i in range(bucket.size):
        count += share_of(&bucket.members[i], rank)
    return count


cdef inline int64_t slice_bytes() noexcept nogil:
    return round_up(max(2 * engine.segment_bytes * job.carriers // job.size, LEAST_MESSAGE_BYTES), LINE)


cdef inline int64_t slice_length(Bucket* bucket) noexcept nogil:
    return slice_bytes() // width_of(sum_type_of(bucket.scalar))


cdef int64_t count_passes(Bucket* bucket) noexcept nogil:
    return max(shard_length(bucket, 0) - 1, 0) // slice_length(bucket) + 1  # rank 0's is the longest


cdef int64_t length_in(Pass* each, int rank) noexcept nogil:
    cdef int64_t most = slice_length(each.bucket)
    return min(max(shard_length(each.bucket, rank) - each.index * most, 0), most)


cdef void copy_run(
    Bucket* bucket, Member* member, char* packed, int64_t at, int64_t n, Direction direction
) noexcept nogil:
    """`at` counts the elements of the whole tensor, or of this rank's rows."""
    cdef int width = width_of(bucket.scalar)
    if direction == TO_WHOLES:
        memcpy(element(bucket, member.offset + at), packed, n)
    elif direction == FROM_ROWS:
        memcpy(packed, member.data + at, n)
    elif direction == TO_ROWS:
        unfold(member.rows + at * width, packed, n, bucket.scalar)
    else:
        fold(packed, member.data + at * width, n, bucket.scalar, bucket.scale, direction == ADD_WHOLES)


cdef void copy_slice(Pass* each, int rank, char* packed, Direction direction) noexcept nogil:
    cdef Bucket* bucket = each.bucket
    cdef int64_t low = each.index * slice_length(bucket), high = low + slice_length(bucket)
    cdef int64_t at, stop, run, first, n, width = width_of(sum_type_of(bucket.scalar))
    cdef Member* member
    cdef int i
    for i in range(0 if bucket.is_void else bucket.size):
        member = &bucket.members[i]
        at, stop = max(low, 0), min(high, share_of(member, rank))
        run = count_rows(member.cut.length, rank) * member.cut.inner
        first = first_row(member.cut.length, rank) * member.cut.inner
        while at < stop:
            if direction == TO_ROWS or direction == FROM_ROWS:
                n = stop - at
                copy_run(bucket, member, packed + (at - low) * width, at, n, direction)
            else:
                n = min(stop - at, run - at % run)
                copy_run(
                    bucket, member, packed + (at - low) * width,
                    at // run * member.cut.length * member.cut.inner + first + at % run, n, direction,
                )
            at += n
        low, high = low - share_of(member, rank), high - share_of(member, rank)


cdef inline Notice* notices_of(Pass* each) noexcept nogil:
    return &engine.notices[(MAX_SLOTS + (each - engine.passes)) * job.local_size]


cdef inline char* shared_slice(Pass* each, int rank) noexcept nogil:
    cdef int64_t region = PASS_REGION + (each - engine.passes)
    return grow(&each.shared, region, job.size * slice_bytes()) + rank * slice_bytes()


cdef inline char* staged_slice(Pass* each, int place) noexcept nogil:
    """There is a place for each rank, and then one for each host."""
    return grow(&each.staging, PRIVATE, (job.size + job.hosts) * slice_bytes()) + place * slice_bytes()


cdef inline int tag_of(Pass* each) noexcept nogil:
    return each.number % (TAGS // 2)


cdef void end_reading(Bucket* bucket) noexcept nogil:
    bucket.passes_read += 1
    if bucket.passes_read == bucket.passes:
        release_members(bucket)


cdef void reach_round(Pass* each, int stage) noexcept nogil:
    each.stage = stage
    announce(notices_of(each), each.number, stage)
    wake(previous_on_host())


cdef void add_round(Pass* each) noexcept nogil:
    cdef int rank, carrier = (job.local_rank + each.stage) % job.local_size
    for rank in range(job.size):
        if local_rank_of(rank) % job.local_size == carrier:
            copy_slice(each, rank, shared_slice(each, rank), ADD_WHOLES if each.stage > 1 else SET_FROM_WHOLES)
            if carrier != job.local_rank:
                counters.bytes_sent += length_in(each, rank) * width_of(each.bucket.scalar)


cdef void post_scatter(Pass* each) noexcept nogil:
    cdef int64_t count = length_in(each, job.rank)
    cdef int i, rank, host, wire = each.bucket.wire
    cdef char* data
    for host in range(job.hosts):
        if host != host_of(job.rank):
            data = staged_slice(each, job.size + host)
            receive(&each.requests, data, count * width_of(wire), carrier_of(job.rank, host), tag_of(each))
    for i in range(1, job.size):
        rank = (job.rank + i) % job.size
        if is_carried_here(rank) and not is_on_host(rank):
            data, count = shared_slice(each, rank), length_in(each, rank)
            if is_compressed(each.bucket):
                data = staged_slice(each, rank)
                unfold(data, shared_slice(each, rank), count, wire)
            send(&each.requests, data, count * width_of(wire), rank, tag_of(each))


cdef bint advance_scatter(Pass* each) noexcept nogil:
    """Returns whether the pass has ended."""
    cdef char* sums = shared_slice(each, job.rank)
    cdef int host
    while each.stage <= job.local_size:
        if not has_announced(notices_of(each), next_on_host(), each.number, each.stage):
            return False
        add_round(each)
        reach_round(each, each.stage + 1)
        if each.stage > job.local_size:
            end_reading(each.bucket)
            post_scatter(each)
    if not has_landed(&each.requests):
        return False
    for host in range(job.hosts):
        if host != host_of(job.rank):
            fold(sums, staged_slice(each, job.size + host), length_in(each, job.rank), each.bucket.wire, 1, True)
    copy_slice(each, job.rank, sums, TO_ROWS)
    return True


cdef void post_gather(Pass* each) noexcept nogil:
    cdef char* mine = staged_slice(each, job.rank)
    cdef int i, rank, here = host_of(job.rank)
    copy_slice(each, job.rank, mine, FROM_ROWS)
    end_reading(each.bucket)
    for rank in range(job.size):
        if is_carried_here(rank) and not is_on_host(rank):
            receive(&each.requests, staged_slice(each, rank), length_in(each, rank), rank, tag_of(each))
    for i in range(1, job.hosts):
        rank = carrier_of(job.rank, (here + i) % job.hosts)
        send(&each.requests, mine, length_in(each, job.rank), rank, tag_of(each))


cdef bint advance_gather(Pass* each) noexcept nogil:
    """Returns whether the pass has ended."""
    cdef int rank
    if not has_landed(&each.requests):
        return False
    for rank in range(job.size):
        if is_carried_here(rank):
            copy_slice(each, rank, staged_slice(each, rank), TO_WHOLES)
    return True


cdef void begin_passes(Bucket* bucket) noexcept nogil:
    """As many as have a free place. Each has only one that it may take, so none overtakes another."""
    cdef Pass* each = &engine.passes[engine.passes_begun % PASSES]
    while bucket.posted < bucket.passes and each.bucket == NULL:
        each.bucket, each.number, each.index = bucket, engine.passes_begun, bucket.posted
        bucket.posted += 1
        engine.passes_begun += 1
        engine.has_moved = True
        if bucket.mode == REDUCE_SCATTER:
            reach_round(each, 1)
        else:
            post_gather(each)
        each = &engine.passes[engine.passes_begun % PASSES]


cdef void advance_passes() noexcept nogil:
    cdef Pass* each
    cdef Bucket* bucket
    cdef int64_t number
    for number in range(engine.passes_begun, engine.passes_begun + PASSES):  # the oldest first
        each = &engine.passes[number % PASSES]
        bucket = each.bucket
        if bucket != NULL and (advance_scatter(each) if bucket.mode == REDUCE_SCATTER else advance_gather(each)):
            each.bucket = NULL
            bucket.arrived += 1
            if bucket.arrived == bucket.passes:
                reach(bucket, last_stage())
