# The move: each rank holds a box of one large tensor, and asks for a box of it. Halos, all-to-all,
# reduce-scatter and the dealing of a batch are all this one collective.
#
# From the table of all ranks' boxes a rank works out its route, and keeps it. While no rank's boxes
# change, a move is one exchange of headers, which carry the fingerprint of the table that each
# rank expects. What a rank of the same host needs is in the sender's outbox by then.

cdef enum:
    ROUTE_SLOTS = 1 << 13
    ROUTE_BYTES = 1 << 24  # past this, all routes are forgotten

cdef enum Site:  # a buffer of a move; the outboxes of the host's ranks follow
    IN_X
    IN_Y
    IN_STAGE  # private, for messages that are not one run of x or y
    IN_OUTBOX

cdef struct Move:
    int64_t parts, group
    bint offers, adds
    bint is_stacked  # the held boxes follow each other along axis 0, in the order of the ranks
    int dtype, width
    Box held, wanted

cdef struct Transfer:  # followed in memory by its `Strides`
    Effect effect
    int site  # the target's when packing, and the source's when filling y
    int64_t offset, size  # bytes within the site

cdef struct Message:
    int peer, site
    bint sends
    int64_t offset, size

cdef struct Route:
    uint64_t key  # of this rank's own boxes; 0 in a free slot
    uint64_t table  # the fingerprint of all ranks' boxes
    List packs, messages, fills
    int64_t stage_bytes

cdef struct Mover:
    Route[ROUTE_SLOTS] routes
    int64_t routes_held, bytes_held
    Buffer stage
    Buffer wide  # y, where 16-bit floats are summed in float32

cdef Mover mover


cdef bint describe_move(Move* move, const int64_t* box, const int64_t* shape, int axes) noexcept nogil:
    """Fill in all but `adds`, `dtype` and `width`, from the op's `box` and the shape of x. False
    if a wanted size makes no sense."""
    cdef int axis
    move.parts, move.group, move.offers, move.is_stacked = box[0], box[1], box[2] != 0, False
    move.held.axes = move.wanted.axes = axes
    for axis in range(axes):
        move.held.start[axis], move.held.size[axis] = box[3 + axis], shape[axis]
        move.wanted.start[axis] = box[3 + axes + axis]
        move.wanted.size[axis] = shape[axis] if box[3 + 2 * axes + axis] == -1 else box[3 + 2 * axes + axis]
        if move.wanted.size[axis] < 0:
            return False
    return True


cdef int64_t write_row(int64_t* row, Move* move) noexcept nogil:
    """This rank's row of the table. Returns its length."""
    cdef int axis, axes = move.held.axes
    row[0], row[1] = move.group, move.offers
    for axis in range(axes):
        row[2 + 4 * axis], row[3 + 4 * axis] = move.held.start[axis], move.held.size[axis]
        row[4 + 4 * axis], row[5 + 4 * axis] = move.wanted.start[axis], move.wanted.size[axis]
    return 2 + 4 * axes


cdef void read_row(Move* move, const int64_t* row) noexcept nogil:
    cdef int axis
    move.group, move.offers = row[0], row[1]
    for axis in range(move.held.axes):
        move.held.start[axis], move.held.size[axis] = row[2 + 4 * axis], row[3 + 4 * axis]
        move.wanted.start[axis], move.wanted.size[axis] = row[4 + 4 * axis], row[5 + 4 * axis]


cdef int64_t needs(Box* part, Move* receiver, Move* sender) noexcept nogil:
    """The bytes that one rank needs of another, which are those of `part`."""
    cdef Box own
    cdef int64_t count
    if receiver == sender or receiver.group != sender.group or not sender.offers:
        return 0
    count = intersect(part, &receiver.wanted, &sender.held)
    if not receiver.adds and intersect(&own, part, &receiver.held) == count:
        return 0
    return count * sender.width


cdef int64_t place_in_outbox(Box* laid, Move* moves, int sender, int receiver) noexcept nogil:
    """Where the box `laid`, with what the receiver needs, lies in the sender's outbox. That holds
    the receivers' boxes end to end, or one box around them all if that is no larger."""
    cdef Box part, hull
    cdef int64_t size, total = 0, offset = 0
    cdef int rank
    for rank in range(job.size):
        size = needs(&part, &moves[rank], &moves[sender]) if is_on_host(rank) else 0
        if size and rank == receiver:
            laid[0], offset = part, total
        if size and not total:
            hull = part
        elif size:
            enclose(&hull, &part)
        total += round_up(size, LINE)
    if volume(&hull) * moves.width > total:
        return offset
    laid[0] = hull
    return 0


cdef void add_transfer(
    List* transfers, Transfer transfer, Box* part, Box* to, Box* source
) noexcept nogil:
    append(transfers, &transfer, sizeof(Transfer))
    append_strides(transfers, part, to, source)


cdef int64_t take_stage(Route* route, int64_t size) noexcept nogil:
    route.stage_bytes += round_up(size, LINE)
    return route.stage_bytes - round_up(size, LINE)


cdef void plan_sends(Route* route, Move* moves) noexcept nogil:
    cdef Move* mine = &moves[job.rank]
    cdef Box part
    cdef Message message
    cdef int64_t size, offset, packed = -1
    cdef int rank
    for rank in range(job.size):
        size = needs(&part, &moves[rank], mine)
        if size and is_on_host(rank):
            offset = place_in_outbox(&part, moves, job.rank, rank)
            if offset > packed:
                packed, size = offset, volume(&part) * mine.width
                add_transfer(&route.packs, Transfer(SET, IN_OUTBOX, offset, size), &part, &part, &mine.held)
        elif size:
            message = Message(rank, IN_X, True, offset_in(&mine.held, &part) * mine.width, size)
            if not is_one_run(&mine.held, &part):
                message.site, message.offset = IN_STAGE, take_stage(route, size)
                add_transfer(
                    &route.packs, Transfer(SET, IN_STAGE, message.offset, size), &part, &part, &mine.held
                )
            append(&route.messages, &message, sizeof(Message))


cdef void plan_fill(
    Route* route, Move* mine, Box* laid, Transfer transfer, List* holes, List* filled
) noexcept nogil:
    """Take all of `laid` that is wanted: set what is still a hole in y, and add to the rest."""
    cdef List rest = List(NULL, 0, 0)
    cdef Box part
    cdef Box* box
    cdef int64_t i
    transfer.effect = ADD
    for i in range(filled.size // sizeof(Box)):
        if intersect(&part, <Box*>filled.data + i, laid):
            add_transfer(&route.fills, transfer, &part, &mine.wanted, laid)
    transfer.effect = SET
    for i in range(holes.size // sizeof(Box)):
        box = <Box*>holes.data + i
        if not intersect(&part, box, laid):
            append(&rest, box, sizeof(Box))
            continue
        subtract(&rest, box[0], &part)
        if transfer.site != IN_Y:
            add_transfer(&route.fills, transfer, &part, &mine.wanted, laid)
        if mine.adds:
            append(filled, &part, sizeof(Box))
    clear(holes)
    holes[0] = rest


cdef void plan_receives(Route* route, Move* moves, int ranks, int me) noexcept nogil:
    cdef Move* mine = &moves[me]
    cdef List holes = List(NULL, 0, 0), filled = List(NULL, 0, 0)
    cdef Transfer transfer, own = Transfer(SET, IN_X, 0, 0)
    cdef Message message
    cdef Box part, shared
    cdef int64_t i, size
    cdef int rank
    if volume(&mine.wanted):
        append(&holes, &mine.wanted, sizeof(Box))
    if not mine.adds:
        plan_fill(route, mine, &mine.held, own, &holes, &filled)
    for rank in range(ranks):
        if rank == me and mine.adds and mine.offers:
            plan_fill(route, mine, &mine.held, own, &holes, &filled)
        size = needs(&part, mine, &moves[rank])
        if not size:
            continue
        if is_on_host(rank):
            transfer.offset = place_in_outbox(&part, moves, rank, me)
            transfer.site, transfer.size = IN_OUTBOX + local_rank_of(rank), volume(&part) * mine.width
        else:
            if mine.adds or not is_one_run(&mine.wanted, &part) or intersect(&shared, &part, &mine.held):
                transfer = Transfer(SET, IN_STAGE, take_stage(route, size), size)
            else:
                transfer = Transfer(SET, IN_Y, offset_in(&mine.wanted, &part) * mine.width, size)
            message = Message(rank, transfer.site, False, transfer.offset, size)
            append(&route.messages, &message, sizeof(Message))
        plan_fill(route, mine, &part, transfer, &holes, &filled)
    own.effect = ZERO
    for i in range(holes.size // sizeof(Box)):
        add_transfer(&route.fills, own, <Box*>holes.data + i, &mine.wanted, &mine.wanted)
    clear(&holes)
    clear(&filled)


cdef void clear_route(Route* route) noexcept nogil:
    clear(&route.packs)
    clear(&route.messages)
    clear(&route.fills)
    route.table = route.stage_bytes = 0


cdef Route* find_route(uint64_t key) noexcept nogil:
    """The route last taken with this key, or an empty one."""
    cdef int64_t slot
    if mover.routes_held > ROUTE_SLOTS // 2 or mover.bytes_held > ROUTE_BYTES:
        for slot in range(ROUTE_SLOTS):
            clear_route(&mover.routes[slot])
            mover.routes[slot].key = 0
        mover.routes_held = mover.bytes_held = 0
    slot = (key >> 1) % ROUTE_SLOTS
    while mover.routes[slot].key and mover.routes[slot].key != key:
        slot = (slot + 1) % ROUTE_SLOTS
    mover.routes_held += not mover.routes[slot].key
    mover.routes[slot].key = key
    return &mover.routes[slot]


cdef bint plan_route(Route* route, Move* move, const int64_t* row, int64_t length) noexcept nogil:
    cdef int64_t* table = gather_numbers(MOVE, row, length)
    cdef Move* moves
    cdef int64_t stacked = 0
    cdef int rank
    if table == NULL:
        return False
    moves = <Move*>allocate(job.size * sizeof(Move))
    for rank in range(job.size):
        moves[rank] = move[0]
        read_row(&moves[rank], table + rank * length)
        if move.is_stacked:
            moves[rank].held.start[0] = stacked
            stacked += moves[rank].held.size[0]
    clear_route(route)
    route.table = fingerprint(<char*>table, job.size * length * sizeof(int64_t)) | 1
    plan_sends(route, moves)
    plan_receives(route, moves, job.size, job.rank)
    mover.bytes_held += route.packs.room + route.messages.room + route.fills.room
    counters.allocations += 1
    free(moves)
    free(table)
    return True


cdef int64_t pack(Route* route, Move* move, const char* x) noexcept nogil:
    """Fill the stage, and the outbox of the next exchange. Returns the bytes in the outbox."""
    cdef Elements kind = Elements(move.width, move.width, 0, 0)
    cdef Transfer* transfer = <Transfer*>route.packs.data
    cdef int64_t sent = 0
    cdef char* to
    grow(&mover.stage, PRIVATE, route.stage_bytes)
    while <char*>transfer != end_of(&route.packs):
        to = mover.stage.data
        if transfer.site == IN_OUTBOX:
            to, sent = next_outbox(transfer.offset + transfer.size), sent + transfer.size
        transfer = <Transfer*>run_strides(<Strides*>(transfer + 1), to + transfer.offset, x, SET, &kind)
    return sent


cdef int64_t post_route(Route* route, char* y, const char* x) noexcept nogil:
    """Returns the bytes sent."""
    cdef Message* message
    cdef int64_t i, sent = 0
    cdef char* data
    for i in range(route.messages.size // sizeof(Message)):
        message = <Message*>route.messages.data + i
        data = mover.stage.data if message.site == IN_STAGE else <char*>x if message.sends else y
        post_message(data + message.offset, message.size, message.peer, message.sends)
        sent += message.size * message.sends
    return sent


cdef void fill(Route* route, Move* move, char* y, const char* x) noexcept nogil:
    cdef Elements kind = Elements(move.width, move.width, 0, 0)
    cdef Transfer* transfer = <Transfer*>route.fills.data
    cdef const char* source
    cdef char* to = y
    if move.adds:
        kind.scalar = scalar_of(move.dtype)
        kind.lanes = move.width // width_of(kind.scalar)
        kind.to_width = kind.lanes * width_of(sum_type_of(kind.scalar))
    if kind.to_width != kind.from_width:
        to = grow(&mover.wide, PRIVATE, volume(&move.wanted) * kind.to_width)
    while <char*>transfer != end_of(&route.fills):
        source = y if transfer.effect == ZERO else <char*>x
        if transfer.site == IN_STAGE:
            complete_messages()
            source = mover.stage.data + transfer.offset
        elif transfer.site >= IN_OUTBOX:
            source = outbox_of(transfer.site - IN_OUTBOX, transfer.offset + transfer.size) + transfer.offset
        transfer = <Transfer*>run_strides(<Strides*>(transfer + 1), to, source, transfer.effect, &kind)
    if to != y:
        unfold(y, to, volume(&move.wanted), kind.scalar)


cdef void cut_and_pad(Move move, char* y, const char* x) noexcept nogil:
    """A move with no other rank. Any thread may make it at any time."""
    cdef Route route
    memset(&route, 0, sizeof(Route))
    move.adds = False
    plan_receives(&route, &move, 1, 0)
    fill(&route, &move, y, x)
    clear_route(&route)


cdef bint move_boxes(Move* move, char* y, const char* x, const char* what) noexcept nogil:
    """The move on plain buffers, which must not overlap. False after an abort."""
    cdef int64_t[2 + 4 * MAX_DIMS] row
    cdef int64_t sent, length = write_row(row, move)
    cdef uint64_t signature = mix(mix(mix(mix(MOVE, move.dtype), move.width), length), move.adds + 2 * move.is_stacked)
    cdef uint64_t key = mix(signature, fingerprint(<char*>row, length * sizeof(int64_t)))
    cdef Route* route
    if move.parts <= 1:
        cut_and_pad(move[0], y, x)
        return True
    enter(what)
    if aborts.is_known:
        leave(0)
        return False
    route = find_route(mix(key, fingerprint(what, strlen(what))) | 1)
    sent = pack(route, move, x)
    if not (all_hold(signature, route.table) and route.table) and plan_route(route, move, row, length):
        sent = pack(route, move, x)
        exchange(signature, 0, NULL, 0)
    if not aborts.is_known:
        sent += post_route(route, y, x)
        fill(route, move, y, x)
        complete_messages()
    leave(sent)
    return not aborts.is_known


def move(y, x, const int64_t[::1] box, const int64_t[::1] shape, int dtype, int width, bint adds):
    """`MatexMove` on anything with the buffer protocol; x has this `shape`."""
    cdef const unsigned char[::1] source = x
    cdef unsigned char[::1] target = y
    cdef Move move
    cdef bint is_done
    move.dtype, move.width, move.adds = dtype, width, adds
    if not (
        shape.shape[0] <= MAX_DIMS and box.shape[0] == 3 + 3 * shape.shape[0]
        and describe_move(&move, &box[0], &shape[0], shape.shape[0])
        and source.shape[0] == volume(&move.held) * width
        and target.shape[0] == volume(&move.wanted) * width
    ):
        raise ValueError(f"the box {list(box)} does not fit the shape {list(shape)} and the buffers")
    with nogil:
        is_done = move_boxes(&move, <char*>&target[0], <const char*>&source[0], "a move")
    if not is_done:
        raise Aborted
