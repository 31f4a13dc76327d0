# The blocking collectives. All ranks call them in the same order, and each begins with an exchange
# of headers that proves it before any payload is read. On one host they go through mailboxes in
# shared memory, and otherwise through MPI. Buckets keep moving while they wait.
#
# A rank that has failed sends ABORT in place of its next header. So all ranks learn of it in the
# same exchange, and nothing needs cancelling. From then on each collective returns False at once,
# until `settle` has made the ranks level again.

cdef enum:
    MAILBOX_BYTES = 1 << 18
    MAILBOX_STRIDE = 3 * LINE + 2 * MAILBOX_BYTES  # a count, two headers, two payloads
    MESSAGE_BYTES = 1 << 30  # MPI counts in ints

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

cdef struct Header:
    uint64_t signature  # what this rank believes that the collective is
    int64_t value
    int64_t signal  # one that this rank has caught and put off
    int32_t posted, scalar  # the length and type of a sum that it has handed to MPI already

cdef struct Aborts:
    bint is_known  # this rank has seen ABORT, and has not settled yet
    int64_t settled  # how many there have been before
    int64_t* on_host  # how many any rank of this host knows of, for waits that have no headers

cdef extern from *:
    """
    #include <limits.h>
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #define sleep_while(p, v) syscall(SYS_futex, p, FUTEX_WAIT, (int)(v), NULL, NULL, 0)
    #define wake_all(p) syscall(SYS_futex, p, FUTEX_WAKE, INT_MAX, NULL, NULL, 0)
    """
    void sleep_while(int64_t*, int64_t) nogil
    void wake_all(int64_t*) nogil

cdef Header* headers  # every rank's, from the latest exchange
cdef int* counts  # for MPI_Iallgatherv: a count for each rank, then a displacement for each
cdef char* mailboxes = NULL
cdef int64_t exchanges = 0
cdef int64_t signal_caught = 0, signal_agreed = 0
cdef pthread_mutex_t lockstep_lock
cdef Aborts aborts
cdef char* scratch = NULL  # for the holder of the lockstep lock
cdef int64_t scratch_bytes = 0
cdef Buffer[2 * MAX_LOCAL_RANKS] outboxes
cdef List requests


class Aborted(Exception):
    """Another rank has failed in the work that this collective is a part of."""


cdef void grow_scratch(int64_t size) noexcept nogil:
    global scratch, scratch_bytes
    if size >= scratch_bytes:
        scratch, scratch_bytes = <char*>realloc(scratch, size + LINE), size + LINE
        if scratch == NULL:
            halt(NO_MEMORY, size)


cdef int open_lockstep() except -1:
    global headers, counts, mailboxes
    pthread_mutex_init(&lockstep_lock, NULL)
    headers = <Header*>calloc(job.size, sizeof(Header))
    counts = <int*>calloc(2 * job.size, sizeof(int))
    if job.hosts == 1:
        mailboxes = map_region(MAILBOX_REGION, <int64_t>job.size * MAILBOX_STRIDE)
    aborts.on_host = <int64_t*>map_region(ABORTS_REGION, LINE)
    if not (headers and counts and aborts.on_host) or (job.hosts == 1 and mailboxes == NULL):
        raise MemoryError
    return 0


cdef void enter(const char* what) noexcept nogil:
    pthread_mutex_lock(&lockstep_lock)
    counters.collectives += 1
    begin_wait(what)


cdef void leave(int64_t sent) noexcept nogil:
    counters.bytes_sent += sent
    end_wait(COLLECTIVE, -1, sent)
    pthread_mutex_unlock(&lockstep_lock)


cdef inline char* mailbox(int rank) noexcept nogil:
    return mailboxes + <int64_t>rank * MAILBOX_STRIDE


cdef inline char* payload(int rank, int64_t exchange) noexcept nogil:
    # Two payloads take turns: a rank is never more than one exchange ahead of another.
    return mailbox(rank) + 3 * LINE + (exchange & 1) * MAILBOX_BYTES


cdef void complete(int error, Handle* request) noexcept nogil:
    cdef int done = 0
    cdef int64_t tests = 0
    counters.messages += 1
    while not error:
        error = test_request(request, &done)
        if done and not error:
            return
        help_buckets()
        tests += 1
        if not watch.is_idle or tests % 4 == 0:  # MPI may take several to see one message
            give_way()
    halt(MPI_FAILED, error)


cdef char* outbox_of(int local_rank, int64_t size) noexcept nogil:
    """What a rank of this host has written before the latest exchange."""
    cdef int index = 2 * local_rank + (exchanges & 1)
    return grow(&outboxes[index], OUTBOX_REGION + index, size)


cdef char* next_outbox(int64_t size) noexcept nogil:
    cdef int index = 2 * job.local_rank + (~exchanges & 1)
    return grow(&outboxes[index], OUTBOX_REGION + index, size)


cdef void post_message(char* data, int64_t size, int peer, bint sends) noexcept nogil:
    cdef Handle request
    cdef int error
    cdef int64_t n
    while size:
        n, request = min(size, <int64_t>MESSAGE_BYTES), 0
        if sends:
            error = mpi.Isend(data, n, mpi.types[<int>UINT8], peer, 0, mpi.lockstep, &request)
        else:
            error = mpi.Irecv(data, n, mpi.types[<int>UINT8], peer, 0, mpi.lockstep, &request)
        if error:
            halt(MPI_FAILED, error)
        append(&requests, &request, sizeof(Handle))
        data, size = data + n, size - n


cdef void complete_messages() noexcept nogil:
    cdef int64_t i
    for i in range(requests.size // sizeof(Handle)):
        complete(0, <Handle*>requests.data + i)
    requests.size = 0


cdef void await_mailbox(int rank) noexcept nogil:
    cdef int64_t* count = <int64_t*>mailbox(rank)
    while load_acquire(count) < exchanges:
        if watch.is_idle and now() - watch.since > patience():
            sleep_while(count, exchanges - 1)
        else:
            help_buckets()
            give_way()


cdef bint exchange_header(Header mine, const char* data, int64_t size) noexcept nogil:
    """Fill `headers`. Where there are mailboxes, `data` goes along, into `payload(rank, ...)`."""
    global exchanges, signal_agreed
    cdef Handle request = 0
    cdef int64_t signal = 0, at
    cdef int rank
    if aborts.is_known:
        return False
    mine.signal = atomic_swap(&signal_caught, 0)
    exchanges += 1
    if mailboxes == NULL:
        complete(
            mpi.Iallgather(
                &mine, sizeof(Header), mpi.types[<int>UINT8],
                headers, sizeof(Header), mpi.types[<int>UINT8], mpi.headers, &request,
            ),
            &request,
        )
    else:
        counters.messages += 1
        at = LINE * (1 + (exchanges & 1))
        if size > 0:
            memcpy(payload(job.rank, exchanges), data, size)
        memcpy(mailbox(job.rank) + at, &mine, sizeof(Header))
        store_release(<int64_t*>mailbox(job.rank), exchanges)
        if mine.signature == ORDER and job.rank == 0:
            wake_all(<int64_t*>mailbox(0))
        for rank in range(job.size):
            await_mailbox(rank)
            end_idling()
            memcpy(&headers[rank], mailbox(rank) + at, sizeof(Header))
    for rank in range(job.size):
        if headers[rank].signature == ABORT:
            learn_of_abort()
            return False
    for rank in range(job.size):
        if headers[rank].signature != mine.signature:
            halt(MISMATCH, 0)
        signal = max(signal, headers[rank].signal)
    if signal:  # every rank raises it here, so their handlers run at the same point of the script
        signal_agreed = signal
        raise_(<int>signal)
    return True


cdef inline bint exchange(uint64_t signature, int64_t value, const char* data, int64_t size) noexcept nogil:
    return exchange_header(Header(signature, value, 0, 0, 0), data, size)


cdef void end_idling() noexcept nogil:
    cdef int64_t moment
    if watch.is_idle:
        moment = now()
        counters.waited_ns += moment - atomic_swap(&watch.since, moment)
        watch.is_idle = False


cdef void abort_all() noexcept nogil:
    """The caller holds the lockstep lock."""
    store_release(aborts.on_host, aborts.settled + 1)
    exchange(ABORT, 0, NULL, 0)


cdef inline bint host_has_aborted() noexcept nogil:
    return load_acquire(aborts.on_host) > aborts.settled


cdef void learn_of_abort() noexcept nogil:
    """A sum that some ranks have posted beside their header is joined by the others."""
    cdef Handle request = 0
    cdef Header* header
    cdef int rank
    aborts.is_known = True
    store_release(aborts.on_host, aborts.settled + 1)
    let_go_of_members()
    for rank in range(0 if headers[job.rank].posted else job.size):
        header = &headers[rank]
        if header.posted:
            grow_scratch(2 * <int64_t>header.posted * width_of(header.scalar))
            memset(scratch, 0, scratch_bytes)
            complete(
                mpi.Iallreduce(
                    scratch, scratch + <int64_t>header.posted * width_of(header.scalar),
                    header.posted, mpi.types[header.scalar], mpi.sums[header.scalar],
                    mpi.lockstep, &request,
                ),
                &request,
            )
            return


cdef bint sum_over_ranks(char* out, const char* x, int64_t size, int scalar) noexcept nogil:
    cdef uint64_t signature = mix(mix(SUM, scalar), size)
    cdef int64_t at = 0, n
    cdef int rank, error, width = width_of(scalar)
    cdef Handle request
    while not aborts.is_known:
        n = min(size - at, <int64_t>(MESSAGE_BYTES if mailboxes == NULL else MAILBOX_BYTES))
        if mailboxes == NULL and n:  # the header travels beside the payload, and is checked first
            request = 0
            error = mpi.Iallreduce(
                x + at, out + at, n // width, mpi.types[scalar], mpi.sums[scalar], mpi.lockstep,
                &request,
            )
            exchange_header(Header(signature, 0, 0, <int32_t>(n // width), scalar), NULL, 0)
            complete(error, &request)
        elif exchange(signature, 0, x + at, n) and n:
            for rank in range(job.size):  # the same order everywhere gives the same bits
                fold(out + at, payload(rank, exchanges), n // width, scalar, 1, rank > 0)
        at += n
        if at == size:
            break
    return not aborts.is_known


cdef bint broadcast_bytes(char* data, int64_t size, int root) noexcept nogil:
    cdef uint64_t signature = mix(mix(BROADCAST, root), size)
    cdef int64_t at = 0, n
    cdef Handle request
    while at < size:
        n = min(size - at, <int64_t>(MESSAGE_BYTES if mailboxes == NULL else MAILBOX_BYTES))
        if not exchange(signature, 0, data + at, n if job.rank == root else 0):
            break
        if mailboxes == NULL:
            request = 0
            complete(
                mpi.Ibcast(data + at, n, mpi.types[<int>UINT8], root, mpi.lockstep, &request),
                &request,
            )
        elif job.rank != root:
            memcpy(data + at, payload(root, exchanges), n)
        at += n
    return not aborts.is_known


cdef int64_t begin_gather(uint64_t row_type, const char* x, int64_t rows, int64_t row_bytes) noexcept nogil:
    """The first half of an uneven allgather: the rows of all ranks, so that room can be made.

    After an abort it gives 0, and `end_gather` does nothing.
    """
    cdef int64_t total = 0
    cdef int rank
    if exchange(mix(mix(GATHER, row_type), row_bytes), rows, x, min(rows * row_bytes, MAILBOX_BYTES)):
        for rank in range(job.size):
            total += headers[rank].value
    return total


cdef bint end_gather(char* out, const char* x, int64_t row_bytes) noexcept nogil:
    cdef int64_t rows = headers[job.rank].value, total = 0, largest = 0, at = 0, start, size
    cdef int rank
    cdef Handle request = 0
    if aborts.is_known:
        return False
    for rank in range(job.size):
        size = headers[rank].value * row_bytes
        counts[rank], counts[job.size + rank] = <int>size, <int>total
        total, largest = total + size, max(largest, size)
    if mailboxes == NULL and total <= MESSAGE_BYTES:
        complete(
            mpi.Iallgatherv(
                x, counts[job.rank], mpi.types[<int>UINT8], out, counts, counts + job.size,
                mpi.types[<int>UINT8], mpi.lockstep, &request,
            ),
            &request,
        )
    elif mailboxes == NULL:
        for rank in range(job.size):
            exchange(GATHER, rows, NULL, 0)
            size = headers[rank].value * row_bytes
            if rank == job.rank and size:
                memcpy(out + at, x, size)
            broadcast_bytes(out + at, size, rank)
            at += size
    else:
        while at < largest:
            if at:
                exchange(GATHER, rows, x + at, min(rows * row_bytes - at, MAILBOX_BYTES))
            start = 0
            for rank in range(job.size):
                size = headers[rank].value * row_bytes
                if size > at:
                    memcpy(out + start + at, payload(rank, exchanges), min(size - at, MAILBOX_BYTES))
                start += size
            at += MAILBOX_BYTES
    return True


cdef int64_t* gather_numbers(uint64_t signature, const int64_t* mine, int64_t count) noexcept nogil:
    """All ranks' numbers, end to end, for the caller to free; `headers` has each rank's count.
    NULL after an abort."""
    cdef int64_t total = begin_gather(signature, <const char*>mine, count, sizeof(int64_t))
    cdef int64_t* everyones = <int64_t*>allocate(total * sizeof(int64_t))
    if end_gather(<char*>everyones, <const char*>mine, sizeof(int64_t)):
        return everyones
    free(everyones)
    return NULL


cdef bint all_hold(uint64_t signature, int64_t value) noexcept nogil:
    """Whether every rank passed the same value."""
    cdef int rank
    exchange(signature, value, NULL, 0)
    for rank in range(job.size):
        if headers[rank].value != value:
            return False
    return True


cdef int leave_python(int64_t sent) except -1:
    leave(sent)
    if aborts.is_known:
        raise Aborted
    return 0


def meet(uint64_t signature, int64_t value, bytes what):
    """Wait for all ranks, and return the `value` of each."""
    cdef const char* text = what
    with nogil:
        enter(text)
        exchange(mix(MEET, signature), value, NULL, 0)
    try:
        return [headers[rank].value for rank in range(job.size)]
    finally:
        leave_python(0)


def broadcast(const unsigned char[::1] data, int root, bytes what):
    """Overwrite `data` with the root's."""
    cdef const char* text = what
    with nogil:
        enter(text)
        exchange(mix(BROADCAST, data.shape[0]), 0, NULL, 0)
        broadcast_bytes(<char*>&data[0], data.shape[0], root)
    leave_python(data.shape[0] if job.rank == root else 0)


def allgather(const unsigned char[::1] data, uint64_t signature, bytes what):
    """The bytes of all ranks, end to end, and the length of each rank's."""
    cdef const char* text = what
    cdef int64_t total
    cdef char* target
    with nogil:
        enter(text)
        total = begin_gather(signature, <const char*>&data[0], data.shape[0], 1)
    try:
        sizes = [headers[rank].value for rank in range(job.size)]
        out = bytearray(total)
        target = out
        with nogil:
            end_gather(target, <const char*>&data[0], 1)
    finally:
        leave_python(data.shape[0])
    return out, sizes


def put_off_signal(int number):
    """Have every rank raise this signal in the next collective."""
    store_release(&signal_caught, number)


def withdraw_signal():
    """The signal that was put off and that no collective has carried yet, or 0."""
    return atomic_swap(&signal_caught, 0)


def take_agreed_signal():
    """The signal that a collective has just raised, or 0."""
    return atomic_swap(&signal_agreed, 0)
