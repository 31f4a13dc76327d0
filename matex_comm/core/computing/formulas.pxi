# Many of TensorFlow's cheap ops as one: arithmetic that broadcasts, and sums along axes.
#
# Nothing is assumed of the shapes. Each call works them out, and then makes one pass for each set
# of results that have one shape and do not wait for each other. A value is kept in memory only if it
# is a result, a sum, or smaller than its reader. Any other is computed again in each pass that needs it.

cdef enum:
    FORMULA_STRIP = 256  # elements

cdef struct Instruction:  # its value goes by its place in the formula
    int64_t code
    int64_t a, b, c  # places. A load's `a` is an input. So is a `b` that holds axes or lengths.

cdef struct Item:  # the value of an instruction
    int code
    int[3] operands
    int level  # of the passes that make it; -1 for an input
    bint is_kept, is_ready, is_needed
    Tensor memory  # its shape, and its data if it is kept. A sum's has 1 for the summed axes.
    uint64_t dropped  # the axes of a sum that its readers do not see
    double* totals
    # During a pass:
    int64_t[MAX_DIMS] steps  # through its memory, along each of the pass's axes
    int64_t at, loaded
    float* room
    const float* strip

cdef struct Walk:  # its shape, with axes joined where all memory allows. The last is the strip's width.
    int rank
    int64_t[MAX_DIMS + 2] dims


cdef inline int64_t count_of(Tensor* x) noexcept nogil:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(x.rank):
        count *= x.dims[axis]
    return count


cdef inline bint have_one_shape(Tensor* x, Tensor* y) noexcept nogil:
    return x.rank == y.rank and not memcmp(x.dims, y.dims, x.rank * sizeof(int64_t))


cdef inline void take_shape(Tensor* to, Tensor* x) noexcept nogil:
    to.rank = x.rank
    memcpy(to.dims, x.dims, x.rank * sizeof(int64_t))


cdef inline int64_t integer_at(Tensor* x, int64_t place) noexcept nogil:
    return (<int32_t*>x.data)[place] if x.dtype == TF_INT32 else (<int64_t*>x.data)[place]


cdef bint refuse_shapes(void* context, Tensor* x, Tensor* y) noexcept nogil:
    cdef char[64 + 2 * 21 * MAX_DIMS] text
    cdef int axis, side, at = sprintf(text, "Incompatible shapes: [")
    for side in range(2):
        for axis in range(x.rank):
            at += sprintf(text + at, <const char*>",%lld" + (axis == 0), <long long>x.dims[axis])
        at += sprintf(text + at, "%s", <const char*>"]" if side else <const char*>"] vs. [")
        x = y
    return refuse(context, text)


cdef bint stretch(Tensor* shape, Tensor* x) noexcept nogil:
    """To the shape to which both broadcast, if there is one."""
    cdef int axis, added = max(x.rank - shape.rank, 0)
    cdef int64_t mine, theirs
    for axis in range(1, min(shape.rank, x.rank) + 1):
        mine, theirs = shape.dims[shape.rank - axis], x.dims[x.rank - axis]
        if mine != theirs and mine != 1 and theirs != 1:
            return False
    memmove(shape.dims + added, shape.dims, shape.rank * sizeof(int64_t))
    shape.rank += added
    for axis in range(1, x.rank + 1):
        if axis > shape.rank - added or x.dims[x.rank - axis] != 1:
            shape.dims[shape.rank - axis] = x.dims[x.rank - axis]
    return True


cdef bint read_lengths(Tensor* shape, Tensor* lengths) noexcept nogil:
    cdef int axis
    if lengths.rank > 1 or count_of(lengths) > MAX_DIMS:
        return False
    shape.rank = count_of(lengths)
    for axis in range(shape.rank):
        shape.dims[axis] = integer_at(lengths, axis)
    return True


cdef bint shape_sum(Item* item, Tensor* x, Tensor* axes, bint keeps_axes) noexcept nogil:
    cdef int64_t place, axis
    cdef uint64_t summed = 0
    take_shape(&item.memory, x)
    for place in range(count_of(axes)):
        axis = integer_at(axes, place)
        axis += x.rank * (axis < 0)
        if not 0 <= axis < x.rank or summed >> axis & 1:
            return False
        item.memory.dims[axis], summed = 1, summed | <uint64_t>1 << axis
    item.dropped = 0 if keeps_axes else summed
    return True


cdef void drop_axes(Tensor* shape, uint64_t dropped) noexcept nogil:
    cdef int axis, rank = 0
    for axis in range(shape.rank):
        if not dropped >> axis & 1:
            shape.dims[rank] = shape.dims[axis]
            rank += 1
    shape.rank = rank


cdef bint shape_rearranged(Item* item, Tensor* x, Tensor* lengths) noexcept nogil:
    cdef Tensor* y = &item.memory
    cdef Tensor both
    cdef int axis, open_axis = -1
    if not read_lengths(y, lengths) or (item.code == TILE and y.rank != x.rank):
        return False
    for axis in range(y.rank):
        if y.dims[axis] == -1 and item.code == RESHAPE and open_axis < 0:
            open_axis, y.dims[axis] = axis, 1
        elif y.dims[axis] < 0:
            return False
        elif item.code == TILE:
            y.dims[axis] *= x.dims[axis]
    if item.code == RESHAPE:
        if open_axis >= 0:
            y.dims[open_axis] = count_of(x) // max(count_of(y), <int64_t>1)
        return count_of(y) == count_of(x)
    take_shape(&both, y)
    if stretch(&both, x) and have_one_shape(&both, y):
        item.code = BROADCAST_TO
    return item.code == TILE or (stretch(&both, x) and have_one_shape(&both, y))


cdef bint may_meet(int code, Tensor* x, Tensor* y) noexcept nogil:
    """For the additions that do not broadcast freely."""
    if code == BIAS_ADD:
        return x.rank > 1 and y.rank == 1 and x.dims[x.rank - 1] == y.dims[0]
    return code != ADD_N or have_one_shape(x, y)


cdef bint find_shape(void* context, Item* items, int place, Instruction* step, Tensor* inputs) noexcept nogil:
    cdef Item* item = items + place
    cdef Tensor* x = &items[item.operands[0]].memory
    cdef int k
    if item.code == TOTAL or item.code == MEAN:
        if not shape_sum(item, x, &inputs[step.b], step.c):
            return refuse(context, "Invalid reduction dimension")
    elif item.code > MEAN:
        if not shape_rearranged(item, x, &inputs[step.b]):
            return refuse(context, "The requested shape does not fit the input")
    else:
        if not may_meet(item.code, x, &items[item.operands[1]].memory):
            return refuse_shapes(context, x, &items[item.operands[1]].memory)
        take_shape(&item.memory, x)
        for k in range(1, 3):
            if not stretch(&item.memory, &items[item.operands[k]].memory):
                return refuse_shapes(context, &item.memory, &items[item.operands[k]].memory)
    return True


cdef bint lay_out(void* context, Item* items, int* roots, Instruction* steps, int count, Tensor* inputs) noexcept nogil:
    """Find each value's shape and level. `roots` leads past the instructions that change nothing."""
    cdef Item* item
    cdef Item* operand
    cdef int place, k
    cdef bint waits
    for place in range(count):
        item, roots[place] = items + place, place
        item.code, item.level, item.dropped = steps[place].code, -1, 0
        item.is_kept = item.is_ready = item.code == LOAD
        if item.code == LOAD:
            item.memory = inputs[steps[place].a]
            continue
        item.operands[0] = item.operands[1] = item.operands[2] = roots[steps[place].a]
        if item.code < LOAD:
            item.operands[1], item.operands[2] = roots[steps[place].b], roots[steps[place].c]
        if not find_shape(context, items, place, steps + place, inputs):
            return False
        if item.code == TOTAL or item.code == MEAN:
            item.is_kept = True
            for k in range(item.memory.rank):  # kept apart, as the readers' shape replaces it
                item.steps[k] = item.memory.dims[k]
            drop_axes(&item.memory, item.dropped)
        if item.code > LOAD and have_one_shape(&item.memory, &items[item.operands[0]].memory):
            roots[place], item.is_kept = item.operands[0], False
            continue
        item.is_kept |= item.code == RESHAPE or item.code == TILE
        item.level = 0
        for k in range(3):
            operand = items + item.operands[k]
            waits = not (item.code == TOTAL or item.code == MEAN or have_one_shape(&item.memory, &operand.memory))
            operand.is_kept |= waits
            waits |= operand.code > LOAD and operand.code != BROADCAST_TO
            item.level = max(item.level, operand.level + waits)
    return True


cdef inline bint is_sum(Item* item) noexcept nogil:
    return item.code == TOTAL or item.code == MEAN


cdef inline Tensor* domain_of(Item* items, Item* item) noexcept nogil:
    """The shape of the pass that makes it."""
    return &items[item.operands[0]].memory if is_sum(item) else &item.memory


cdef void tile(float* y, const float* x, int64_t* wanted, int64_t* given, int rank) noexcept nogil:
    cdef int64_t i, y_row = 1, x_row = 1
    if rank == 1:
        for i in range(wanted[0] // max(given[0], <int64_t>1)):
            memcpy(y + i * given[0], x, given[0] * sizeof(float))
        return
    for i in range(1, rank):
        y_row, x_row = y_row * wanted[i], x_row * given[i]
    for i in range(wanted[0]):
        tile(y + i * y_row, x + i % given[0] * x_row, wanted + 1, given + 1, rank - 1)


cdef void find_steps(Item* item, Tensor* shape) noexcept nogil:
    """Along each axis of a pass of this shape."""
    cdef int64_t length, step = 1
    cdef int axis, own
    cdef bint is_summed = is_sum(item) and not item.is_ready
    for axis in reversed(range(shape.rank)):
        own = axis - shape.rank + item.memory.rank
        length = item.steps[axis] if is_summed else item.memory.dims[own] if own >= 0 else 1
        item.steps[axis] = step * (length != 1)
        step *= length


cdef void join_axes(Walk* walk, Tensor* shape, Item** used, int count) noexcept nogil:
    cdef int axis, k
    cdef bint joins
    walk.rank = 0
    for axis in range(shape.rank):
        if shape.dims[axis] == 1:
            continue
        joins = walk.rank > 0
        for k in range(count if joins else 0):
            joins &= used[k].steps[walk.rank - 1] == used[k].steps[axis] * shape.dims[axis]
        walk.dims[walk.rank - joins] = shape.dims[axis] * (walk.dims[walk.rank - 1] if joins else 1)
        walk.rank += not joins
        for k in range(count):
            used[k].steps[walk.rank - 1] = used[k].steps[axis]
    while walk.rank < 2:
        walk.dims[1], walk.dims[0] = walk.dims[0] if walk.rank else 1, 1
        for k in range(count):
            used[k].steps[1], used[k].steps[0] = used[k].steps[0] if walk.rank else 1, 0
        walk.rank = 2


cdef inline void look_ahead(const float* strip) noexcept nogil:
    cdef int line
    for line in range(FORMULA_STRIP * <int>sizeof(float) // LINE):
        prefetch(<const char*>(strip + 2 * FORMULA_STRIP) + line * LINE)


cdef void run_strip(Item* items, Item** used, int count, int axis, int64_t row, int rows, int64_t first, int width) noexcept nogil:
    """`axis` is that of the rows."""
    cdef Item* item
    cdef int64_t at, step
    cdef bint varies
    cdef float* y
    cdef int k
    for k in range(count):
        item = used[k]
        step, varies = item.steps[axis], item.steps[axis + 1]
        at = item.at + row * step + first * varies
        if item.is_ready and item.memory.dtype == TF_FLOAT and varies and (rows == 1 or step == width):
            item.strip = <float*>item.memory.data + at
            look_ahead(item.strip)
        elif item.is_ready:
            item.strip = item.room
            if item.loaded == at and row + first:  # only a last strip is shorter than the one before
                continue
            if item.memory.dtype == TF_FLOAT:
                load_floats(item.room, <float*>item.memory.data + at, rows, width, step, varies)
            else:
                load_truths(item.room, item.memory.data + at, rows, width, step, varies)
            item.loaded = at if rows * width == FORMULA_STRIP or not first else -1
        elif is_sum(item):
            accumulate(items[item.operands[0]].strip, item.totals + at, rows, width, step, varies)
        else:
            y = <float*>item.memory.data + at if item.is_kept and item.memory.dtype == TF_FLOAT else item.room
            item.strip = y
            if y != item.room:
                look_ahead(y)
            if item.code != BROADCAST_TO:
                calculate(
                    item.code, y, items[item.operands[0]].strip, items[item.operands[1]].strip,
                    items[item.operands[2]].strip, rows * width,
                )
            elif y == item.room:
                item.strip = items[item.operands[0]].strip
            else:
                memcpy(y, items[item.operands[0]].strip, rows * width * sizeof(float))
            if item.is_kept and item.memory.dtype != TF_FLOAT:
                store_truths(item.memory.data + at, item.strip, rows * width)


cdef void run_pass(Item* items, Item** used, int count, Walk* walk) noexcept nogil:
    cdef int k, axis, last = walk.rank - 2
    cdef int64_t height = walk.dims[last], width = walk.dims[last + 1]
    cdef int64_t rows = max(FORMULA_STRIP // width, <int64_t>1), planes = 1, plane, rest, row, first
    for axis in range(last):
        planes *= walk.dims[axis]
    for plane in range(planes):
        for k in range(count):
            used[k].at, rest = 0, plane
            for axis in reversed(range(last)):
                used[k].at += rest % walk.dims[axis] * used[k].steps[axis]
                rest //= walk.dims[axis]
        row = 0
        while row < height:
            first = 0
            while first < width:
                run_strip(items, used, count, last, row, min(rows, height - row), first, min(<int64_t>FORMULA_STRIP, width - first))
                first += FORMULA_STRIP
            row += rows


cdef void make_together(Item* items, int count, Item* first, float* room) noexcept nogil:
    """This value, and all that can be made in the same pass."""
    cdef Tensor* shape = domain_of(items, first)
    cdef Item* used[MAX_STEPS]
    cdef Item* item
    cdef Walk walk
    cdef int place, k, size = 0
    cdef int64_t i, terms = count_of(shape), sums
    for place in range(count):
        item = items + place
        item.is_needed = item.is_kept and not item.is_ready and item.level == first.level
        item.is_needed &= item.code != RESHAPE and item.code != TILE
        item.is_needed = item.is_needed and have_one_shape(domain_of(items, item), shape)
    for place in reversed(range(count)):
        for k in range(3 if items[place].is_needed and not items[place].is_ready else 0):
            items[items[place].operands[k]].is_needed = True
    for place in range(count):
        item = items + place
        if item.is_needed:
            find_steps(item, shape)
            item.room, item.loaded, used[size] = room + size * FORMULA_STRIP, -1, item
            size += 1
            if is_sum(item) and not item.is_ready:
                item.totals = <double*>allocate(count_of(&item.memory) * sizeof(double))
    if terms:
        join_axes(&walk, shape, used, size)
        run_pass(items, used, size, &walk)
    for k in range(size):
        item = used[k]
        if is_sum(item) and not item.is_ready:
            sums = count_of(&item.memory)
            for i in range(sums):
                (<float*>item.memory.data)[i] = item.totals[i] / (terms // sums if item.code == MEAN else 1)
            free(item.totals)
        item.is_ready = item.is_kept


cdef void make_all(Item* items, int count) noexcept nogil:
    cdef float* space = <float*>scratch_memory((count * FORMULA_STRIP + LINE) * sizeof(float))
    cdef int place, level = 0
    cdef bint has_more = True
    cdef Item* item
    cdef Tensor* x
    while has_more:
        has_more = False
        for place in range(count):
            item = items + place
            has_more |= item.is_kept and item.level > level
            if item.is_ready or not item.is_kept or item.level != level:
                continue
            x = &items[item.operands[0]].memory
            if item.code == RESHAPE:
                copy(item.memory.data, x.data, count_of(x) * sizeof(float))
            elif item.code == TILE:
                tile(<float*>item.memory.data, <float*>x.data, item.memory.dims, x.dims, x.rank)
            else:
                make_together(items, count, item, <float*>round_up(<intptr_t>space, LINE))
            item.is_ready = True
        level += 1
    free(space)


cdef void compute_formula(void* context, Tensor* inputs) noexcept nogil:
    """Input 0 has the instructions. Its stores come last: each has a place and a type, and gives
    the next output."""
    cdef Instruction* steps = <Instruction*>inputs.data
    cdef int place, count = 0, end = count_of(inputs) // 4
    cdef int[MAX_STEPS] roots
    cdef Item* item
    while steps[count].code != STORE:
        count += 1
    cdef Item* items = <Item*>scratch_memory(count * sizeof(Item))
    for place in range(count):
        items[place].memory.handle, items[place].memory.dtype = NULL, TF_FLOAT
    if not lay_out(context, items, roots, steps, count, inputs + 1):
        free(items)
        return
    for place in range(count, end):
        item = items + roots[steps[place].a]
        if item.memory.handle == NULL:
            item.is_kept, item.memory.dtype = True, steps[place].b
            open_output(context, place - count, &item.memory)
        else:
            tf.SetOutput(context, place - count, item.memory.handle, status())
    for place in range(count):
        item = items + place
        if item.is_kept and item.memory.handle == NULL:
            item.memory.data = <char*>scratch_memory(count_of(&item.memory) * sizeof(float))
    make_all(items, count)
    for place in range(count):
        item = items + place
        if item.is_kept and item.memory.handle == NULL:
            free(item.memory.data)
        elif item.is_kept and item.code != LOAD:
            tf.DeleteTensor(item.memory.handle)
    free(items)


cdef void formula_kernel(void* state, void* context) noexcept nogil:
    with_inputs(context, compute_formula)
