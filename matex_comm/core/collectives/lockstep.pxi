# The exchange with which every blocking collective begins. All ranks make those in the same order,
# and the exchange proves it before any payload is read. Buckets keep moving while a rank waits.
#
# Each rank leaves a digest in its mailbox, in shared memory. One rank of each host merges those,
# merges the result with the other hosts' by recursive doubling, and leaves it in the bulletin for
# its host to read. A small sum, gather or broadcast travels in the digests, and needs no more.
#
# A small sum may be posted ahead. The rank then computes while its digest travels.
#
# A rank that has failed sends ABORT in place of its next signature. So all ranks learn of it in the
# same exchange, and nothing needs cancelling. From then on each collective returns False at once,
# until `settle` has made the ranks level again.

cdef enum:
    SMALL_BYTES = 1 << 16  # of payload in a digest, over all ranks
    CHUNK_BYTES = 1 << 23  # a larger collective goes in parts, which bounds its shared memory

cdef enum Kind:
    MEET = 1
    SUM
    GATHER
    BROADCAST
    AGREE
    FINISH
    ORDER
    DEAL
    MOVE
    SETTLE
    ABORT

cdef struct Digest:  # one cache line; its payload follows, which is a sum or else notes
    uint64_t signature  # what the ranks believe that the collective is
    int64_t signal  # one that a rank has caught and put off
    int64_t size  # of the payload
    int scalar  # of the sum; 0 for notes
    bint is_aborted, is_mismatched, has_rank_0
    int64_t[3] padding

cdef struct Note:  # of one rank; its data follows, padded to whole words
    int32_t rank, size
    int64_t value

cdef struct Header:  # a note, as it is read
    int64_t value
    const char* data

cdef struct Count:  # one cache line
    int64_t value
    int64_t[7] padding

cdef struct Post:  # what a rank tells the others at a barrier of its host: one cache line
    int64_t arrivals
    uint64_t[2] signature  # two take turns, as a rank is never more than one barrier ahead
    int64_t[5] padding

cdef struct Board:  # in shared memory; a post for each rank follows, the bulletin, and the mailboxes
    Count arrivals  # of the host's ranks, over all exchanges
    Count published  # the exchange that is in the bulletin
    Count aborts  # how many any rank of the host knows of, for waits that have no exchange

cdef struct Aborts:
    bint is_known  # this rank has seen ABORT, and has not settled yet
    int64_t settled  # how many there have been before

cdef enum Arrival:  # what becomes of the digest from another host
    NONE_COMES
    REPLACES
    COMES_FIRST
    COMES_LAST

cdef struct Trade:  # of digests with another host
    int host
    bint sends
    Arrival arrival

cdef struct Merger:  # of a host's digest with the others'
    Trade[34] trades
    int count
    int done  # trades; -1 until the host's ranks have arrived
    bint is_trading, is_due

cdef struct Lockstep:
    pthread_mutex_t lock  # held from `enter` to `leave`, and it guards all that follows
    Channel channel
    Requests requests
    int64_t exchanges, barriers
    Board* board
    Post* posts
    Digest* bulletin
    Digest* incoming  # from another host
    Merger merger
    uint64_t ahead  # the signature of a sum that is posted and not yet awaited; 0 if none
    Header* headers  # by rank, from the latest exchange of notes
    int64_t digest_bytes  # the most that one takes
    Buffer[2 * MAX_LOCAL_RANKS] outboxes  # written before an exchange, and read after it
    Buffer commons  # written after an exchange, and read after a barrier
    Buffer scratch  # private

cdef struct Signals:
    int64_t caught, agreed

cdef Lockstep lockstep
cdef Aborts aborts
cdef Signals signals


class Aborted(Exception):
    """Another rank has failed in the work that this collective is a part of."""


cdef int open_lockstep(Channel channel) except -1:
    pthread_mutex_init(&lockstep.lock, NULL)
    lockstep.channel = channel
    lockstep.digest_bytes = round_up(sizeof(Digest) + SMALL_BYTES + job.size * (sizeof(Note) + 8), LINE)
    lockstep.board = <Board*>open_region(
        BOARD_REGION,
        sizeof(Board) + job.local_size * sizeof(Post) + (1 + job.local_size) * lockstep.digest_bytes,
    )
    lockstep.posts = <Post*>(lockstep.board + 1)
    lockstep.bulletin = <Digest*>(lockstep.posts + job.local_size)
    lockstep.incoming = <Digest*>open_region(PRIVATE, lockstep.digest_bytes)
    lockstep.headers = <Header*>open_region(PRIVATE, job.size * sizeof(Header))
    plan_trades(&lockstep.merger)
    return 0


cdef bint enter_posted(const char* what, uint64_t signature) noexcept nogil:
    """Returns whether this sum was posted ahead. Its result is then in the bulletin."""
    cdef uint64_t ahead
    pthread_mutex_lock(&lockstep.lock)
    counters.collectives += 1
    begin_wait(what)
    ahead, lockstep.ahead = lockstep.ahead, 0
    return ahead and await_bulletin() and ahead == signature


cdef void enter(const char* what) noexcept nogil:
    enter_posted(what, 0)


cdef void leave(int64_t sent) noexcept nogil:
    counters.bytes_sent += sent
    end_wait(COLLECTIVE, -1, sent)
    pthread_mutex_unlock(&lockstep.lock)


cdef int leave_python(int64_t sent) except -1:
    leave(sent)
    if aborts.is_known:
        raise Aborted
    return 0


cdef char* outbox_of(int local_rank, int64_t size) noexcept nogil:
    """What a rank of this host has written before the latest exchange."""
    # Two take turns, as a rank is never more than one exchange ahead of another.
    cdef int index = 2 * local_rank + (lockstep.exchanges & 1)
    return grow(&lockstep.outboxes[index], OUTBOX_REGION + index, size)


cdef char* next_outbox(int64_t size) noexcept nogil:
    cdef int index = 2 * job.local_rank + (~lockstep.exchanges & 1)
    return grow(&lockstep.outboxes[index], OUTBOX_REGION + index, size)


cdef inline char* commons(int64_t size) noexcept nogil:
    return grow(&lockstep.commons, COMMONS_REGION, size)


cdef inline void post_message(char* data, int64_t size, int peer, bint sends) noexcept nogil:
    post(&lockstep.requests, sends, data, size, peer, 0, &lockstep.channel)
    counters.messages += sends


cdef void keep_polling(int64_t tests) noexcept nogil:
    if lockstep.requests.error:
        halt(MPI_FAILED, lockstep.requests.error)
    if tests % 4 == 0:  # MPI may take several to see one message
        help_buckets()
        give_way(True)


cdef void complete_messages() noexcept nogil:
    cdef int64_t tests = 0
    while not have_completed(&lockstep.requests):
        tests += 1
        keep_polling(tests)


cdef void await_count(Count* count, int64_t value) noexcept nogil:
    while load_acquire(&count.value) < value:
        give_way(help_buckets())


cdef inline Digest* mailbox(int local_rank) noexcept nogil:
    return <Digest*>(<char*>lockstep.bulletin + (1 + local_rank) * lockstep.digest_bytes)


cdef inline char* payload(Digest* digest) noexcept nogil:
    return <char*>(digest + 1)


cdef inline void copy_digest(Digest* to, Digest* source) noexcept nogil:
    memcpy(to, source, sizeof(Digest) + source.size)


cdef void merge(Digest* into, Digest* later) noexcept nogil:
    into.signal = max(into.signal, later.signal)
    into.has_rank_0 |= later.has_rank_0
    into.is_aborted |= later.is_aborted
    into.is_mismatched |= later.is_mismatched or into.signature != later.signature
    if into.is_mismatched:
        into.size = 0
    elif into.scalar:
        fold(payload(into), payload(later), into.size // width_of(into.scalar), into.scalar, 1, True)
    else:
        copy(payload(into) + into.size, payload(later), later.size)
        into.size += later.size


cdef inline int leader_of(int host) noexcept nogil:
    """The last rank of a host, as the first may have the script to run as well."""
    return rank_at(host, ranks_on(host) - 1)


cdef void plan_trades(Merger* merger) noexcept nogil:
    """Recursive doubling. Both of a pair merge in the same order, and so get the same bits. A host
    past the largest power of two leaves its part to one below it."""
    cdef int host = host_of(job.rank), paired = 1, distance = 1
    cdef Trade* trade = merger.trades
    while 2 * paired <= job.hosts:
        paired *= 2
    if host >= paired:
        trade[0], merger.count = Trade(host - paired, True, REPLACES), 1
        return
    trade[0] = Trade(host + paired, False, COMES_LAST)
    trade += host + paired < job.hosts
    while distance < paired:
        trade[0] = Trade(host ^ distance, True, COMES_FIRST if host & distance else COMES_LAST)
        trade, distance = trade + 1, 2 * distance
    trade[0] = Trade(host + paired, True, NONE_COMES)
    merger.count = trade - merger.trades + (host + paired < job.hosts)


cdef void begin_trade(Trade* trade) noexcept nogil:
    cdef Digest* mine = lockstep.bulletin
    cdef int peer = leader_of(trade.host)
    if trade.arrival != NONE_COMES:
        post(&lockstep.requests, False, <char*>lockstep.incoming, lockstep.digest_bytes, peer, 1, &lockstep.channel)
    if trade.sends:
        post(&lockstep.requests, True, <char*>mine, sizeof(Digest) + mine.size, peer, 1, &lockstep.channel)
    if mine.has_rank_0:
        end_idling()


cdef void end_trade(Trade* trade) noexcept nogil:
    if trade.arrival == COMES_LAST:
        merge(lockstep.bulletin, lockstep.incoming)
    elif trade.arrival == COMES_FIRST:
        merge(lockstep.incoming, lockstep.bulletin)
    if trade.arrival == REPLACES or trade.arrival == COMES_FIRST:
        copy_digest(lockstep.bulletin, lockstep.incoming)


cdef void merge_on() noexcept nogil:
    """As far as it can without waiting. At the end it publishes the bulletin."""
    cdef Merger* merger = &lockstep.merger
    cdef int local_rank
    if merger.done < 0:
        if load_acquire(&lockstep.board.arrivals.value) < lockstep.exchanges * job.local_size:
            return
        copy_digest(lockstep.bulletin, mailbox(0))
        for local_rank in range(1, job.local_size):
            merge(lockstep.bulletin, mailbox(local_rank))
        merger.done = 0
    while merger.done < merger.count:
        if not merger.is_trading:
            begin_trade(&merger.trades[merger.done])
        merger.is_trading = not have_completed(&lockstep.requests)
        if merger.is_trading:
            return
        end_trade(&merger.trades[merger.done])
        merger.done += 1
    merger.is_due = False
    store_release(&lockstep.board.published.value, lockstep.exchanges)
    ring(&watch.bells.waits, EVERYONE)


cdef bint help_merger() noexcept nogil:
    """For the thread that makes progress. Returns whether a sum that was posted ahead needs more."""
    if not (lockstep.ahead and lockstep.merger.is_due):
        return False
    if pthread_mutex_trylock(&lockstep.lock) == 0:
        if lockstep.ahead and lockstep.merger.is_due:
            merge_on()
        pthread_mutex_unlock(&lockstep.lock)
    return True


cdef void post_digest(uint64_t signature, int64_t size, int scalar) noexcept nogil:
    """Once the payload is in this rank's mailbox, and if no abort is known."""
    cdef Digest* digest = mailbox(job.local_rank)
    cdef bint is_last
    digest.signature, digest.size, digest.scalar = signature, size, scalar
    digest.signal = atomic_swap(&signals.caught, 0)
    digest.is_aborted, digest.is_mismatched, digest.has_rank_0 = signature == ABORT, False, job.rank == 0
    lockstep.exchanges += 1
    counters.messages += 1
    is_last = atomic_add(&lockstep.board.arrivals.value, 1) + 1 == lockstep.exchanges * job.local_size
    lockstep.merger.done = -1
    lockstep.merger.is_due = is_last if job.hosts == 1 else job.local_rank == job.local_size - 1
    if lockstep.merger.is_due:
        merge_on()
    elif is_last:
        ring(&watch.bells.waits, job.local_size - 1)


cdef bint await_bulletin() noexcept nogil:
    """False after an abort."""
    cdef Digest* digest = lockstep.bulletin
    cdef int64_t tests = 0
    if lockstep.merger.is_due:
        await_count(&lockstep.board.arrivals, lockstep.exchanges * job.local_size)
    while lockstep.merger.is_due:
        tests += 1
        keep_polling(tests)
        merge_on()
    await_count(&lockstep.board.published, lockstep.exchanges)
    end_idling()
    if digest.is_aborted:
        aborts.is_known = True
        let_go_of_members()
        return False
    if digest.is_mismatched:
        halt(MISMATCH, 0)
    if digest.signal:  # every rank raises it here, so their handlers run at the same point of the script
        signals.agreed = digest.signal
        raise_(<int>digest.signal)
    return True


cdef bint exchange(uint64_t signature, int64_t value, const char* data, int64_t size) noexcept nogil:
    """Fill `headers` with all ranks' values and data, which last until the next exchange. The
    signature must imply that the sizes add up to no more than SMALL_BYTES."""
    cdef Note* note = <Note*>payload(mailbox(job.local_rank))
    cdef int i
    if aborts.is_known:
        return False
    note[0] = Note(job.rank, <int32_t>size, value)
    copy(note + 1, data, size)
    post_digest(signature, sizeof(Note) + round_up(size, 8), 0)
    if not await_bulletin():
        return False
    note = <Note*>payload(lockstep.bulletin)
    for i in range(job.size):
        lockstep.headers[note.rank] = Header(note.value, <char*>(note + 1))
        note = <Note*>(<char*>(note + 1) + round_up(note.size, 8))
    return True


cdef bint all_hold(uint64_t signature, int64_t value) noexcept nogil:
    """Whether every rank passed the same value."""
    cdef int rank
    exchange(signature, value, NULL, 0)
    for rank in range(job.size):
        if lockstep.headers[rank].value != value:
            return False
    return True


cdef void abort_all() noexcept nogil:
    """The caller holds the lockstep lock."""
    store_release(&lockstep.board.aborts.value, aborts.settled + 1)
    ring(&watch.bells.waits, EVERYONE)
    exchange(ABORT, 0, NULL, 0)


cdef void end_abort() noexcept nogil:
    aborts.is_known, aborts.settled = False, aborts.settled + 1
    lockstep.barriers = aborts.settled << 40  # above any rank's count


cdef bint host_has_arrived() noexcept nogil:
    cdef int rank
    for rank in range(job.local_size):
        if load_acquire(&lockstep.posts[rank].arrivals) < lockstep.barriers:
            return False
    return True


cdef bint host_barrier(uint64_t signature) noexcept nogil:
    """Wait for the ranks of this host alone. False after an abort."""
    cdef Post* mine = &lockstep.posts[job.local_rank]
    cdef int rank
    if aborts.is_known:
        return False
    lockstep.barriers += 1
    mine.signature[lockstep.barriers & 1] = signature
    atomic_swap(&mine.arrivals, lockstep.barriers)
    if host_has_arrived():
        ring(&watch.bells.waits, EVERYONE)
    while not host_has_arrived():
        if load_acquire(&lockstep.board.aborts.value) > aborts.settled:
            abort_all()
            return False
        give_way(help_buckets())
    for rank in range(job.local_size):
        if lockstep.posts[rank].signature[lockstep.barriers & 1] != signature:
            halt(MISMATCH, 0)
    return True


def meet(uint64_t signature, int64_t value, bytes what):
    """Wait for all ranks, and return the `value` of each."""
    cdef const char* text = what
    with nogil:
        enter(text)
        exchange(mix(MEET, signature), value, NULL, 0)
    try:
        return [lockstep.headers[rank].value for rank in range(job.size)]
    finally:
        leave_python(0)


def put_off_signal(int number):
    """Have every rank raise this signal in the next collective."""
    store_release(&signals.caught, number)


def withdraw_signal():
    """The signal that was put off and that no collective has carried yet, or 0."""
    return atomic_swap(&signals.caught, 0)


def take_agreed_signal():
    """The signal that a collective has just raised, or 0."""
    return atomic_swap(&signals.agreed, 0)
