# A convolution or its gradients, as BLAS's products of patches; and the gradient of a max pooling.
# Channels come last, and an image is a volume of one plane.

cdef enum Role:
    FORWARD
    INPUT_GRADIENT
    KERNEL_GRADIENT

cdef enum:
    PATCH_FLOATS = 1 << 16  # that are gathered for one product, so that they stay in the cache
    FEWEST_PATCHES = 192  # or BLAS would spend long on copying the kernel

cdef struct Window:  # as an op's first input has it
    int64_t role, rank
    int64_t[3] extent, stride, rate
    int64_t[3] before, after  # the padding; -1 for SAME

cdef struct Geometry:
    Window window
    int64_t images, channels, filters
    int64_t[3] source, result

cdef struct Spot:  # a position of the result
    int64_t number, image
    int64_t[3] corner  # of its window in the source


cdef bint find_geometry(Geometry* g, Tensor* x, Tensor* y) noexcept nogil:
    """From the window, the source's shape and the number of filters. Fills in the result's shape."""
    cdef Window* w = &g.window
    cdef int64_t reach, lacking = 5 - w.rank
    cdef int axis
    if x.rank != w.rank:
        return False
    g.images, g.channels = x.dims[0], x.dims[x.rank - 1]
    y.dtype, y.rank, y.dims[0], y.dims[x.rank - 1] = TF_FLOAT, x.rank, g.images, g.filters
    for axis in range(3):
        g.source[axis] = x.dims[1 + axis - lacking] if axis >= lacking else 1
        reach = (w.extent[axis] - 1) * w.rate[axis] + 1
        if w.before[axis] < 0:
            g.result[axis] = (g.source[axis] + w.stride[axis] - 1) // w.stride[axis]
            w.before[axis] = max((g.result[axis] - 1) * w.stride[axis] + reach - g.source[axis], <int64_t>0) // 2
        else:
            g.result[axis] = g.source[axis] + w.before[axis] + w.after[axis] - reach + w.stride[axis]
            g.result[axis] //= w.stride[axis]
        if min(g.images, g.source[axis], g.result[axis]) < 0:
            return False
        if axis >= lacking:
            y.dims[1 + axis - lacking] = g.result[axis]
    return True


cdef inline int64_t volume_of(int64_t* lengths) noexcept nogil:
    return lengths[0] * lengths[1] * lengths[2]


cdef inline Spot first_spot(Geometry* g) noexcept nogil:
    cdef Spot spot
    cdef int axis
    spot.number = spot.image = 0
    for axis in range(3):
        spot.corner[axis] = -g.window.before[axis]
    return spot


cdef inline void next_spot(Geometry* g, Spot* spot) noexcept nogil:
    cdef int axis
    spot.number += 1
    for axis in range(2, -1, -1):
        spot.corner[axis] += g.window.stride[axis]
        if spot.corner[axis] + g.window.before[axis] < g.result[axis] * g.window.stride[axis]:
            return
        spot.corner[axis] = -g.window.before[axis]
    spot.image += 1


cdef inline int64_t offset_of(Geometry* g, Spot* spot, int64_t plane, int64_t line, int64_t cell) noexcept nogil:
    """In the source, of what a tap reads; -1 in the padding."""
    plane = spot.corner[0] + plane * g.window.rate[0]
    line = spot.corner[1] + line * g.window.rate[1]
    cell = spot.corner[2] + cell * g.window.rate[2]
    if not (0 <= plane < g.source[0] and 0 <= line < g.source[1] and 0 <= cell < g.source[2]):
        return -1
    return (((spot.image * g.source[0] + plane) * g.source[1] + line) * g.source[2] + cell) * g.channels


cdef inline void trade(float* x, int64_t offset, float* patch, int64_t count, bint adds_to_x) noexcept nogil:
    if adds_to_x:
        if offset >= 0:
            add_floats(x + offset, patch, count)
    elif offset >= 0:
        memcpy(patch, x + offset, count * sizeof(float))
    else:
        memset(patch, 0, count * sizeof(float))


cdef void trade_patch(Geometry* g, Spot* spot, float* x, float* patch, bint adds_to_x) noexcept nogil:
    cdef int64_t plane, line, cell, cells = g.window.extent[2]
    cdef bint is_one_run = g.window.rate[2] == 1 and 0 <= spot.corner[2] <= g.source[2] - cells
    cdef int64_t run = g.channels * (cells if is_one_run else 1)
    for plane in range(g.window.extent[0]):
        for line in range(g.window.extent[1]):
            for cell in range(1 if is_one_run else cells):
                trade(x, offset_of(g, spot, plane, line, cell), patch, run, adds_to_x)
                patch += run


cdef void multiply_patches(Geometry* g, float* x, float* w, float* y, int64_t rows, int64_t width, bint adds) noexcept nogil:
    """Overwrites whichever the op gives, but `adds` to a kernel's gradient."""
    cdef Matrix patches = Matrix(x, width, 1), kernel = Matrix(w, g.filters, 1), result = Matrix(y, g.filters, 1)
    if g.window.role == FORWARD:
        multiply(result, patches, kernel, rows, g.filters, width, False, sizeof(float))
    elif g.window.role == INPUT_GRADIENT:
        multiply(patches, result, flipped(kernel), rows, width, g.filters, False, sizeof(float))
    else:
        multiply(kernel, flipped(patches), result, width, g.filters, rows, adds, sizeof(float))


cdef void by_patches(Geometry* g, float* x, float* w, float* y) noexcept nogil:
    cdef int64_t width = volume_of(g.window.extent) * g.channels, count = g.images * volume_of(g.result)
    cdef int64_t blocks = max(count // max(PATCH_FLOATS // width, <int64_t>FEWEST_PATCHES), <int64_t>1)
    cdef int64_t i, rows, most = (count + blocks - 1) // blocks
    cdef float* patches = <float*>scratch_memory(most * width * sizeof(float))
    cdef Spot spot = first_spot(g)
    cdef float* part
    while spot.number < count:
        rows, part = min(most, count - spot.number), y + spot.number * g.filters
        if g.window.role == INPUT_GRADIENT:
            multiply_patches(g, patches, w, part, rows, width, False)
        for i in range(rows):
            trade_patch(g, &spot, x, patches + i * width, g.window.role == INPUT_GRADIENT)
            next_spot(g, &spot)
        if g.window.role != INPUT_GRADIENT:
            multiply_patches(g, patches, w, part, rows, width, part != y)
    free(patches)


cdef void by_taps(Geometry* g, float* x, float* w, float* y) noexcept nogil:
    """For small maps, where most of a patch is padding. Each tap takes the positions that it reaches."""
    cdef int64_t count = g.images * volume_of(g.result), tap, rows, i, offset
    cdef int64_t* extent = g.window.extent
    cdef int64_t* offsets = <int64_t*>scratch_memory(2 * count * sizeof(int64_t))
    cdef float* read = <float*>scratch_memory(count * (g.channels + g.filters) * sizeof(float))
    cdef float* written = read + count * g.channels
    cdef Spot spot
    for tap in range(volume_of(extent)):
        spot, rows = first_spot(g), 0
        while spot.number < count:
            offset = offset_of(g, &spot, tap // extent[2] // extent[1], tap // extent[2] % extent[1], tap % extent[2])
            offsets[2 * rows], offsets[2 * rows + 1] = offset, spot.number * g.filters
            rows += offset >= 0
            next_spot(g, &spot)
        for i in range(rows):
            if g.window.role != INPUT_GRADIENT:
                trade(x, offsets[2 * i], read + i * g.channels, g.channels, False)
            if g.window.role != FORWARD:
                trade(y, offsets[2 * i + 1], written + i * g.filters, g.filters, False)
        if rows:
            multiply_patches(g, read, w, written, rows, g.channels, False)
        elif g.window.role == KERNEL_GRADIENT:
            memset(w, 0, g.channels * g.filters * sizeof(float))
        for i in range(rows):
            if g.window.role == INPUT_GRADIENT:
                trade(x, offsets[2 * i], read + i * g.channels, g.channels, True)
            if g.window.role == FORWARD:
                trade(y, offsets[2 * i + 1], written + i * g.filters, g.filters, True)
        w += g.channels * g.filters
    free(offsets)
    free(read)


cdef double share_inside(Geometry* g) noexcept nogil:
    """Of all taps at all positions, those that do not fall on padding."""
    cdef Window* w = &g.window
    cdef int64_t axis, place, tap, inside
    cdef double share = 1
    for axis in range(3):
        inside = 0
        for place in range(g.result[axis]):
            for tap in range(w.extent[axis]):
                inside += 0 <= place * w.stride[axis] + tap * w.rate[axis] - w.before[axis] < g.source[axis]
        share *= <double>inside / (g.result[axis] * w.extent[axis])
    return share


cdef void convolve(Geometry* g, Tensor* x, Tensor* w, Tensor* y, Tensor* made) noexcept nogil:
    cdef int64_t count = g.images * volume_of(g.result)
    cdef bint is_empty = not (count_of(x) and count_of(w) and count_of(y))
    cdef bint is_pointwise = volume_of(g.window.extent) == volume_of(g.window.stride) == 1
    is_pointwise &= count * g.channels == count_of(x) and count <= LARGEST_INT
    cdef bint is_sparse = not is_empty and min(g.channels, g.filters) >= 32 and share_inside(g) < 0.72
    if is_empty or (made == x and not is_pointwise) or (made == y and is_sparse):
        memset(made.data, 0, bytes_from(made, 0))
    if is_empty:
        return
    if is_pointwise:
        multiply_patches(g, <float*>x.data, <float*>w.data, <float*>y.data, count, g.channels, False)
    elif is_sparse:
        by_taps(g, <float*>x.data, <float*>w.data, <float*>y.data)
    else:
        by_patches(g, <float*>x.data, <float*>w.data, <float*>y.data)


cdef void compute_convolution(void* context, Tensor* inputs) noexcept nogil:
    """After the window come the inputs of TensorFlow's op, where lengths stand for what it gives."""
    cdef Geometry g
    cdef Tensor x = inputs[1], w = inputs[2], y
    cdef int axis
    g.window = (<Window*>inputs.data)[0]
    cdef int role = g.window.role
    cdef Tensor* made = &y if role == FORWARD else &x if role == INPUT_GRADIENT else &w
    if not (role == FORWARD or read_lengths(made, inputs + role)) or w.rank != g.window.rank:
        refuse_shapes(context, inputs + 1, inputs + 2)
        return
    made.dtype, g.filters = TF_FLOAT, w.dims[w.rank - 1]
    for axis in range(3):
        g.window.extent[axis] = w.dims[axis + w.rank - 5] if axis + w.rank >= 5 else 1
    if not find_geometry(&g, &x, &y) or g.channels != w.dims[w.rank - 2]:
        refuse_shapes(context, &x, &w)
    elif role != FORWARD and not have_one_shape(&y, inputs + 3):
        refuse_shapes(context, &y, inputs + 3)
    else:
        y.data = NULL if role == FORWARD else inputs[3].data
        made.data = new_output(context, 0, made)
        convolve(&g, &x, &w, &y, made)


cdef void spread_to_maxima(Geometry* g, float* x, float* y, float* dy, float* dx) noexcept nogil:
    """As in TensorFlow: in an image the first of equal values takes all, and in a volume each does."""
    cdef int64_t n = g.channels, taps = volume_of(g.window.extent), tap, reached, plane, line
    cdef int64_t* offsets = <int64_t*>scratch_memory(taps * sizeof(int64_t) + n * (sizeof(float) + sizeof(int)))
    cdef float* best = <float*>(offsets + taps)
    cdef int* winners = <int*>(best + n)
    cdef Spot spot = first_spot(g)
    while spot.number < g.images * volume_of(g.result):
        reached = 0
        for plane in range(g.window.extent[0]):
            for line in range(g.window.extent[1]):
                for tap in range(g.window.extent[2]):
                    offsets[reached] = offset_of(g, &spot, plane, line, tap)
                    reached += offsets[reached] >= 0
        if g.window.rank == 5:
            for tap in range(reached):
                add_where_close(dx + offsets[tap], dy, x + offsets[tap], y, n)
        elif reached:
            memcpy(best, x + offsets[0], n * sizeof(float))
            memset(winners, 0, n * sizeof(int))
            for tap in range(1, reached):
                challenge(best, winners, x + offsets[tap], tap, n)
            for tap in range(reached):
                add_where(dx + offsets[tap], dy, winners, tap, n)
        y, dy = y + n, dy + n
        next_spot(g, &spot)
    free(offsets)


cdef void compute_pooling_gradient(void* context, Tensor* inputs) noexcept nogil:
    """After the window come the pooling's input, its result, and that's gradient."""
    cdef Geometry g
    cdef Tensor* x = inputs + 1
    cdef Tensor y
    cdef char* dx
    g.window, g.filters = (<Window*>inputs.data)[0], x.dims[max(x.rank - 1, 0)]
    if not (find_geometry(&g, x, &y) and have_one_shape(&y, inputs + 2) and have_one_shape(&y, inputs + 3)):
        refuse_shapes(context, x, inputs + 3)
        return
    dx = new_output(context, 0, x)
    memset(dx, 0, bytes_from(x, 0))
    spread_to_maxima(&g, <float*>x.data, <float*>inputs[2].data, <float*>inputs[3].data, <float*>dx)


cdef void convolution_kernel(void* state, void* context) noexcept nogil:
    with_inputs(context, compute_convolution)


cdef void pooling_gradient_kernel(void* state, void* context) noexcept nogil:
    with_inputs(context, compute_pooling_gradient)
