# Boxes within a tensor, and the strided copies between two buffers that each hold one.

cdef enum:
    MAX_DIMS = 32

cdef struct Box:
    int axes
    int64_t[MAX_DIMS] start, size

cdef struct Loop:  # around a run of consecutive elements
    int64_t count, to_stride, from_stride

cdef struct Strides:  # in elements; followed in memory by its loops, the outermost first
    int64_t to, source, run, loops


cdef int64_t volume(Box* box) noexcept nogil:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(box.axes):
        count *= box.size[axis]
    return count


cdef int64_t intersect(Box* out, Box* a, Box* b) noexcept nogil:
    """Returns the volume."""
    cdef int64_t stop
    cdef int axis
    out.axes = a.axes
    for axis in range(a.axes):
        stop = min(a.start[axis] + a.size[axis], b.start[axis] + b.size[axis])
        out.start[axis] = max(a.start[axis], b.start[axis])
        out.size[axis] = max(stop - out.start[axis], 0)
    return volume(out)


cdef void enclose(Box* hull, Box* box) noexcept nogil:
    cdef int64_t stop
    cdef int axis
    for axis in range(box.axes):
        stop = max(hull.start[axis] + hull.size[axis], box.start[axis] + box.size[axis])
        hull.start[axis] = min(hull.start[axis], box.start[axis])
        hull.size[axis] = stop - hull.start[axis]


cdef void subtract(List* rest, Box box, Box* inner) noexcept nogil:
    """Append the boxes that make up `box` without `inner`, which lies within it."""
    cdef int64_t stop, inner_stop
    cdef int axis
    for axis in range(box.axes):
        stop, inner_stop = box.start[axis] + box.size[axis], inner.start[axis] + inner.size[axis]
        box.size[axis] = inner.start[axis] - box.start[axis]
        if box.size[axis]:
            append(rest, &box, sizeof(Box))
        box.start[axis], box.size[axis] = inner_stop, stop - inner_stop
        if box.size[axis]:
            append(rest, &box, sizeof(Box))
        box.start[axis], box.size[axis] = inner.start[axis], inner.size[axis]


cdef int64_t offset_in(Box* whole, Box* part) noexcept nogil:
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(whole.axes):
        offset = offset * whole.size[axis] + part.start[axis] - whole.start[axis]
    return offset


cdef bint is_one_run(Box* whole, Box* part) noexcept nogil:
    cdef bint has_begun = False
    cdef int axis
    for axis in range(whole.axes):
        if has_begun and part.size[axis] != whole.size[axis]:
            return False
        has_begun |= part.size[axis] > 1
    return True


cdef void append_strides(List* steps, Box* part, Box* to, Box* source) noexcept nogil:
    """How to walk `part`, in the longest runs, in buffers that hold the two other boxes."""
    cdef Strides strides = Strides(offset_in(to, part), offset_in(source, part), 1, 0)
    cdef Loop[MAX_DIMS] loops
    cdef int64_t to_stride = 1, from_stride = 1
    cdef int axis
    for axis in range(part.axes - 1, -1, -1):
        if not strides.loops and to_stride == from_stride == strides.run:
            strides.run *= part.size[axis]
        elif part.size[axis] > 1:
            strides.loops += 1
            loops[MAX_DIMS - strides.loops] = Loop(part.size[axis], to_stride, from_stride)
        to_stride, from_stride = to_stride * to.size[axis], from_stride * source.size[axis]
    append(steps, &strides, sizeof(Strides))
    append(steps, &loops[0] + (MAX_DIMS - strides.loops), strides.loops * sizeof(Loop))


cdef enum Effect:
    ZERO
    SET
    ADD

cdef struct Elements:
    int64_t to_width, from_width
    int scalar  # of a sum, with `lanes` of it in each element; 0 for a copy
    int lanes


cdef void walk(
    char* to, const char* source, Loop* loop, int64_t loops, int64_t run, Effect effect, Elements* kind
) noexcept nogil:
    cdef int64_t i, count = loop.count if loops else 1
    cdef int64_t to_step = loop.to_stride * kind.to_width if loops else 0
    cdef int64_t from_step = loop.from_stride * kind.from_width if loops else 0
    for i in range(count):
        if loops > 1:
            walk(to + i * to_step, source + i * from_step, loop + 1, loops - 1, run, effect, kind)
        elif effect == ZERO:
            memset(to + i * to_step, 0, run * kind.to_width)
        elif effect == SET and kind.to_width == kind.from_width:
            memcpy(to + i * to_step, source + i * from_step, run * kind.to_width)
        else:
            fold(to + i * to_step, source + i * from_step, run * kind.lanes, kind.scalar, 1, effect == ADD)


cdef inline char* run_strides(
    Strides* strides, char* to, const char* source, Effect effect, Elements* kind
) noexcept nogil:
    """Returns the address that follows the loops."""
    walk(
        to + strides.to * kind.to_width, source + strides.source * kind.from_width,
        <Loop*>(strides + 1), strides.loops, strides.run, effect, kind,
    )
    return <char*>(<Loop*>(strides + 1) + strides.loops)
