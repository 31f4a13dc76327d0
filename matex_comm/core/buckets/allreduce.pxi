# A bucket's allreduce. The shared buffer is cut into as many chunks as the host has ranks, and in
# round s rank r adds its part of chunk r + s. So every element is touched once by each rank, and
# packing, scaling and summing are one pass. The ranks then each carry a part of the buffer to the
# other hosts, through `MPI_Iallreduce`.
#
# MPI has no sum of 16-bit floats, and for an operation of ours it sends the data log(hosts) times.
# So a compressed segment goes in two legs: each host sums one part of it, and then sends that to all.

cdef enum:
    LEAST_MESSAGE_BYTES = 1 << 15  # where a segment or a pass is cut into one for each peer


cdef void add_chunk(Bucket* bucket, int chunk, bint add) noexcept nogil:
    cdef int64_t low = part_start(bucket.count, chunk, job.local_size)
    cdef int64_t high = part_start(bucket.count, chunk + 1, job.local_size), first, last
    cdef int i, width = width_of(bucket.scalar)
    cdef Member* member
    for i in range(0 if bucket.is_void else bucket.size):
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
    cdef int ranks = job.local_size
    while bucket.stage <= ranks and has_announced(notice(bucket, 0), next_on_host(), bucket.number, bucket.stage):
        add_chunk(bucket, (job.local_rank + bucket.stage - 1) % ranks, bucket.stage > 1)
        reach(bucket, bucket.stage + 1)
        if bucket.stage > ranks:
            release_members(bucket)


cdef inline int64_t first_carried(Bucket* bucket) noexcept nogil:
    return part_start(bucket.count, job.local_rank, job.carriers)


cdef inline int64_t carried(Bucket* bucket) noexcept nogil:
    """How many of the bucket's elements this rank takes to the other hosts."""
    if job.hosts == 1:
        return 0
    return part_start(bucket.count, job.local_rank + 1, job.carriers) - first_carried(bucket)


cdef inline bint is_compressed(Bucket* bucket) noexcept nogil:
    return bucket.wire != sum_type_of(bucket.scalar)


cdef void begin_leg(Flight* flight) noexcept nogil:
    """The staging buffer holds the segment, and then this host's part as each other host has it."""
    cdef Bucket* bucket = flight.bucket
    cdef int host, peer, here = host_of(job.rank)
    cdef int tag = TAGS // 2 + (2 * flight.number + flight.legs) % (TAGS // 2)
    cdef int64_t start, size, low = flight.count * here // job.hosts
    cdef int64_t count = flight.count * (here + 1) // job.hosts - low
    cdef char* segment = grow(&flight.staging, PRIVATE, 2 * (flight.count + job.hosts * count))
    cdef char* parts = segment + 2 * flight.count
    cdef char* sums = element(bucket, flight.offset + low)
    flight.legs -= 1
    if flight.legs:
        unfold(segment, element(bucket, flight.offset), flight.count, bucket.wire)
    else:
        for host in range(job.hosts):
            if host != here:
                fold(sums, parts + 2 * host * count, count, bucket.wire, 1, True)
        unfold(segment + 2 * low, sums, count, bucket.wire)
    for host in range(here + 1, here + job.hosts):
        peer, start = rank_at(host % job.hosts, job.local_rank), flight.count * (host % job.hosts) // job.hosts
        size = flight.count * (host % job.hosts + 1) // job.hosts - start
        if flight.legs:
            receive(&flight.requests, parts + 2 * (host % job.hosts) * count, 2 * count, peer, tag)
            send(&flight.requests, segment + 2 * start, 2 * size, peer, tag)
        else:
            receive(&flight.requests, segment + 2 * start, 2 * size, peer, tag)
            send(&flight.requests, segment + 2 * low, 2 * count, peer, tag)


cdef void begin_allreduce(Flight* flight) noexcept nogil:
    cdef int64_t size = flight.count * width_of(flight.bucket.wire)
    cdef char* sums = element(flight.bucket, flight.offset)
    cdef char* x = sums
    if not mpi.sums_in_place:
        x = <char*>memcpy(grow(&flight.staging, PRIVATE, size), sums, size)
    post_allreduce(&flight.requests, sums, x, flight.count, flight.bucket.wire, &engine.channel)
    counters.messages += 1
    counters.bytes_sent += size


cdef void post_flights(Bucket* bucket) noexcept nogil:
    """Segments keep MPI's own scratch space small, and let sums overlap with transfers. They are
    of equal lengths, since MPI sends a short one several times over."""
    cdef int64_t total = carried(bucket), longest = engine.segment_bytes, left
    cdef Flight* flight
    if is_compressed(bucket):
        longest = max(longest, job.hosts * LEAST_MESSAGE_BYTES)
    longest //= width_of(bucket.wire)
    while bucket.posted < total and engine.flights_posted - engine.flights_arrived < engine.window:
        flight, left = &engine.flights[engine.flights_posted % engine.window], total - bucket.posted
        flight.bucket, flight.number = bucket, engine.flights_posted
        flight.offset, flight.count = first_carried(bucket) + bucket.posted, left // ((left - 1) // longest + 1)
        flight.legs = 2 if is_compressed(bucket) else 0
        if flight.legs:
            begin_leg(flight)
        else:
            begin_allreduce(flight)
        bucket.posted += flight.count
        engine.flights_posted += 1
        engine.has_moved = True


cdef void land_flights() noexcept nogil:
    cdef Flight* flight
    cdef int64_t number
    for number in range(engine.flights_arrived, engine.flights_posted):
        flight = &engine.flights[number % engine.window]
        if flight.legs:
            if has_landed(&flight.requests):
                begin_leg(flight)
        elif number == engine.flights_arrived and has_landed(&flight.requests):
            if is_compressed(flight.bucket):
                fold(
                    element(flight.bucket, flight.offset), flight.staging.data, flight.count,
                    flight.bucket.wire, 1, False,
                )
            flight.bucket.arrived += flight.count
            engine.flights_arrived += 1


cdef bint advance_allreduce(Bucket* bucket, bint its_turn) noexcept nogil:
    """Returns whether it is the next bucket's turn to post its flights."""
    cdef int summed = job.local_size + 1
    sum_on_host(bucket)
    if bucket.stage == summed and its_turn and all_have_reached(bucket, summed):
        post_flights(bucket)
    if bucket.stage == summed and bucket.arrived == carried(bucket):
        reach(bucket, last_stage())
    return its_turn and bucket.posted == carried(bucket)
