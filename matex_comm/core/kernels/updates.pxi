# The optimizer's arithmetic, in one pass, divided among the ranks of a host.
#
# Each rank writes its part of a new value into a block of the pool, and all then lend the whole
# block to TensorFlow. So every variable is whole on every rank at all times, and nothing is gathered.
#
# The gradient of a layer whose weights are split arrives as this rank's rows. Those are then its
# part of the update. Between hosts its variables are such rows too, and nothing is shared.

cdef extern from *:
    """
    /* Past the cache, which spares reading what is about to be overwritten. */
    #ifdef __SSE__
    #include <xmmintrin.h>
    static void stream(float* y, const float* x, int n) {
        int i = 0;
        for (; i < n && (size_t)(y + i) % 16; i++) y[i] = x[i];
        for (; i + 4 <= n; i += 4) _mm_stream_ps(y + i, _mm_loadu_ps(x + i));
        for (; i < n; i++) y[i] = x[i];
    }
    #define end_streams() _mm_sfence()
    #else
    #define stream(y, x, n) memcpy(y, x, (n) * sizeof(float))
    #define end_streams()
    #endif
    """
    void stream(float*, const float*, int) noexcept nogil
    void end_streams() noexcept nogil

cdef enum:
    ALL_ROWS = 2  # the op's flag
    STRIP = 128  # elements: all of a formula's intermediate values then stay in the nearest cache

cdef struct Step:  # its value goes by its place in the formula
    int64_t code
    int64_t a, b  # places; but a load's `a` is an input, and a store's `b` an output

cdef struct Formula:
    int64_t count  # elements
    int64_t like  # an input that has the outputs' shape
    int64_t size  # steps, which follow


cdef inline bint is_rows(Formula* formula, Tensor* x) noexcept nogil:
    return x.rank and bytes_from(x, 0) != formula.count * <int64_t>sizeof(float)


cdef int64_t row_of(Formula* formula, Tensor* inputs) noexcept nogil:
    """The elements in a row, if an input has only this rank's rows; else 0."""
    cdef Step* steps = <Step*>(formula + 1)
    cdef int64_t i
    for i in range(formula.size):
        if steps[i].code == LOAD and is_rows(formula, &inputs[steps[i].a]):
            return max(bytes_from(&inputs[steps[i].a], 1) // <int64_t>sizeof(float), 1)
    return 0


cdef int64_t boundary(int64_t count, int64_t row, int64_t part, int64_t parts) noexcept nogil:
    """Where a part begins. Rows are shared out as a span's are."""
    if row:
        return row * (count // row // parts * part + min(part, count // row % parts))
    return min(count, round_up(count * part // parts, LINE))


cdef void evaluate(
    Formula* formula, Tensor* inputs, float** outputs, int64_t begin, int64_t end, float* room
) noexcept nogil:
    cdef Step* steps = <Step*>(formula + 1)
    cdef const float* values[MAX_STEPS]
    cdef int64_t[MAX_STEPS] firsts  # the element with which each input's data begins
    cdef int64_t i, k
    cdef int n
    for i in range(formula.size):
        values[i] = room + i * STRIP
        firsts[i] = begin if steps[i].code == LOAD and is_rows(formula, &inputs[steps[i].a]) else 0
        if steps[i].code == LOAD and inputs[steps[i].a].rank == 0:
            for k in range(STRIP):
                room[i * STRIP + k] = (<float*>inputs[steps[i].a].data)[0]
    while begin < end:
        n = min(end - begin, <int64_t>STRIP)
        for i in range(formula.size):
            if steps[i].code == STORE:
                stream(outputs[steps[i].b] + begin, values[steps[i].a], n)
            elif steps[i].code != LOAD:
                calculate(steps[i].code, room + i * STRIP, values[steps[i].a], values[steps[i].b], values[steps[i].b], n)
            elif inputs[steps[i].a].rank:
                values[i] = <float*>inputs[steps[i].a].data + (begin - firsts[i])
                for k in range(STRIP * <int>sizeof(float) // LINE if end - begin >= 3 * STRIP else 0):
                    prefetch(<const char*>(values[i] + 2 * STRIP) + k * LINE)
        begin += n
    end_streams()


cdef inline Formula* following(Formula* formula) noexcept nogil:
    return <Formula*>(<Step*>(formula + 1) + formula.size)


cdef bint measure_outputs(Formula* formula, Formula* end, Tensor* inputs, bint takes_rows, int64_t* sizes) noexcept nogil:
    """Find the bytes of each output. False if an input lacks the size that was declared for it."""
    cdef int64_t i, row, mine
    cdef Step* steps
    cdef Tensor* x
    while formula < end:
        steps, row = <Step*>(formula + 1), row_of(formula, inputs)
        if (row and not takes_rows) or not inputs[formula.like].rank:
            return False
        mine = boundary(formula.count, row, job.rank + 1, job.size)
        mine -= boundary(formula.count, row, job.rank, job.size)
        for i in range(formula.size):
            if steps[i].code == STORE:
                sizes[steps[i].b] = formula.count * sizeof(float)
            elif steps[i].code == LOAD:
                x = &inputs[steps[i].a]
                if is_rows(formula, x) and bytes_from(x, 0) != mine * <int64_t>sizeof(float):
                    return False
        formula = following(formula)
    return True


cdef void update(void* context, Kernel* kernel, Tensor* program, Tensor* inputs, float** outputs) noexcept nogil:
    cdef Formula* formula = <Formula*>program.data
    cdef Formula* end = <Formula*>(program.data + bytes_from(program, 0))
    cdef int64_t i, row, part, parts, first, last
    cdef int64_t* sizes = <int64_t*>allocate(kernel.number * sizeof(int64_t))
    cdef uint64_t signature = fingerprint(program.data, bytes_from(program, 0))
    cdef float[MAX_STEPS * STRIP + LINE] space
    cdef float* room = <float*>round_up(<intptr_t>&space[0], LINE)
    cdef bint is_shared
    cdef Step* steps
    cdef Tensor like
    if not measure_outputs(formula, end, inputs, kernel.flag, sizes):
        free(sizes)
        refuse(context, WRONG_SHAPE)
        return
    enter(kernel.what)
    is_shared = take_blocks(signature, sizes, kernel.number)
    free(sizes)
    end_wait(COLLECTIVE, -1, 0)
    while formula < end and not aborts.is_known:
        steps, like, row = <Step*>(formula + 1), inputs[formula.like], row_of(formula, inputs)
        if row:
            like.dims[0] = formula.count // row
        for i in range(formula.size):
            if steps[i].code == STORE and is_shared:
                outputs[steps[i].b] = <float*>lend_block(context, steps[i].b, &like)
            elif steps[i].code == STORE:
                outputs[steps[i].b] = <float*>new_output(context, steps[i].b, &like)
        part, parts = job.local_rank, job.local_size
        if not (is_shared or row):
            part, parts = 0, 1
        first = boundary(formula.count, row, part, parts)
        last = boundary(formula.count, row, part + 1, parts)
        evaluate(formula, inputs, outputs, first, last, room)
        for i in range(formula.size if row and not is_shared else 0):  # the script keeps every block
            if steps[i].code == STORE:
                begin_wait(kernel.what)
                begin_gather(signature, <char*>(outputs[steps[i].b] + first), last - first, sizeof(float))
                end_gather(<char*>outputs[steps[i].b], <char*>(outputs[steps[i].b] + first), sizeof(float))
        formula = following(formula)
    begin_wait(kernel.what)
    if is_shared:
        finish_blocks(signature)
    leave(0)
    gave_up(context)


cdef void update_rows(void* context, Tensor* program, Tensor* inputs, float** outputs) noexcept nogil:
    cdef Formula* formula = <Formula*>program.data
    cdef float[MAX_STEPS * STRIP + LINE] space
    cdef int64_t i, size
    cdef Step* steps
    while formula < <Formula*>(program.data + bytes_from(program, 0)):
        steps, size = <Step*>(formula + 1), bytes_from(&inputs[formula.like], 0)
        for i in range(formula.size):
            if steps[i].code == STORE:
                outputs[steps[i].b] = <float*>new_output(context, steps[i].b, &inputs[formula.like])
            elif steps[i].code == LOAD and inputs[steps[i].a].rank:
                if bytes_from(&inputs[steps[i].a], 0) != size:
                    refuse(context, WRONG_SHAPE)
                    return
        evaluate(
            formula, inputs, outputs, 0, size // sizeof(float),
            <float*>round_up(<intptr_t>&space[0], LINE),
        )
        formula = following(formula)


cdef void update_kernel(void* state, void* context) noexcept nogil:
    """Input 1 is the program: formulas, each followed by its steps. `number` counts the outputs."""
    cdef Tensor* tensors = read_inputs(context, 1)
    if tensors == NULL:
        return
    cdef float** outputs = <float**>allocate((<Kernel*>state).number * sizeof(float*))
    if (<Kernel*>state).flag == ALL_ROWS:
        update_rows(context, tensors, tensors + 1, outputs)
    else:
        update(context, <Kernel*>state, tensors, tensors + 1, outputs)
    release_inputs(tensors, tf.NumInputs(context) - 1)
    free(outputs)
