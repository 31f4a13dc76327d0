# The optimizer's arithmetic, in one pass, divided among the ranks of a host.
#
# Each rank writes its part of the new values into a block of shared memory, and all then lend the
# whole block to TensorFlow, which never writes to memory that it does not own. So every variable
# is whole on every rank at all times, and nothing is gathered. A block is used again only when no
# rank has a tensor in it.
#
# The gradient of a layer whose weights are split arrives as this rank's rows. Those are then its
# part of the update. Between hosts its variables are such rows too, and nothing is shared.

from posix.mman cimport MADV_REMOVE, madvise
from posix.unistd cimport getpid

cdef extern from *:
    """
    #include <math.h>
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
    __attribute__((target_clones("avx512f", "avx2", "default")))
    #endif
    static void calculate(int code, float* restrict y, const float* a, const float* b, int n) {
    #define EACH(value) for (int i = 0; i < n; i++) y[i] = value; break
        switch (code) {
            case 0: EACH(a[i] + b[i]);
            case 1: EACH(a[i] - b[i]);
            case 2: EACH(a[i] * b[i]);
            case 3: EACH(a[i] / b[i]);
            case 4: EACH((a[i] > b[i]) | (a[i] != a[i]) ? a[i] : b[i]);
            case 5: EACH((a[i] < b[i]) | (a[i] != a[i]) ? a[i] : b[i]);
            case 6: EACH(a[i] * a[i]);
            case 7: EACH(sqrtf(a[i]));
            case 8: EACH(1 / sqrtf(a[i]));
            case 9: EACH(-a[i]);
            case 10: EACH(fabsf(a[i]));
            case 11: EACH(a[i] > 0 ? 1 : a[i] < 0 ? -1 : a[i]);
        }
    }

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
    void prefetch "__builtin_prefetch" (const void*) noexcept nogil
    void calculate(int, float*, const float*, const float*, int) noexcept nogil

cdef enum:
    LOAD = 12
    STORE = 13
    ALL_ROWS = 2  # the op's flag
    MAX_STEPS = 128
    STRIP = 128  # elements: all of a formula's intermediate values then stay in the nearest cache
    IDLE_UPDATES = 1024  # after which a free block's memory goes back to the system

# The steps of a formula, by code. Each but the last two is TensorFlow's op of that name.
FORMULA_STEPS = """
    AddV2 Sub Mul RealDiv Maximum Minimum Square Sqrt Rsqrt Neg Abs Sign load store
""".split()
LONGEST_FORMULA = MAX_STEPS

cdef struct Step:  # its value goes by its place in the formula
    int64_t code
    int64_t a, b  # places; but a load's `a` is an input, and a store's `b` an output

cdef struct Formula:
    int64_t count  # elements
    int64_t like  # an input that has the outputs' shape
    int64_t size  # steps, which follow

cdef struct Post:  # what a rank tells the others on its host at a barrier: one cache line
    int64_t arrivals
    uint64_t[2] signature  # two take turns, as a rank is never more than one barrier ahead
    int64_t[2] block
    int64_t[3] padding

cdef struct Block:
    char* data
    int64_t size, last_used

cdef struct Pool:
    Post* posts
    int64_t* loans  # for each block, over all ranks of the host
    Block[MAX_BLOCKS] blocks
    int64_t size, updates
    int process

cdef Pool pool
cdef const char* WRONG_SHAPE = "matex: a gradient or a variable does not have the shape declared for it"


cdef int64_t meet_on_host(uint64_t signature, int64_t block) noexcept nogil:
    """Wait for the host's ranks, and return the first one's `block`."""
    cdef Post* mine = &pool.posts[job.local_rank]
    cdef int64_t arrivals = mine.arrivals + 1
    cdef int rank
    mine.signature[arrivals & 1], mine.block[arrivals & 1] = signature, block
    store_release(&mine.arrivals, arrivals)
    for rank in range(job.local_size):
        while load_acquire(&pool.posts[rank].arrivals) < arrivals:
            help_buckets()
            give_way()
        if pool.posts[rank].signature[arrivals & 1] != signature:
            halt(MISMATCH, 0)
    return pool.posts[0].block[arrivals & 1]


cdef int64_t free_block(int64_t size) noexcept nogil:
    """One of this size, or else the next new one; -1 when there can be no more."""
    cdef int64_t i, found = pool.size
    cdef Block* block
    for i in range(pool.size):
        block = &pool.blocks[i]
        if load_acquire(&pool.loans[i]):
            block.last_used = pool.updates
        elif block.size == size and found == pool.size:
            found, block.last_used = i, pool.updates
        elif pool.updates - block.last_used == IDLE_UPDATES:
            madvise(block.data, block.size, MADV_REMOVE)
    return found if found < MAX_BLOCKS else -1


cdef int64_t take_block(uint64_t signature, int64_t size) noexcept nogil:
    """The block for an update, which is the same on all ranks of the host; -1 for none."""
    cdef int64_t index, posts = job.local_size * sizeof(Post)
    if job.local_size == 1:
        return -1
    if pool.posts == NULL:
        pool.posts = <Post*>map_region(POOL_REGION, posts + MAX_BLOCKS * sizeof(int64_t))
        if pool.posts == NULL:
            halt(NO_MEMORY, posts)
        pool.loans, pool.process = <int64_t*>(<char*>pool.posts + posts), getpid()
    pool.updates += 1
    index = meet_on_host(signature, -1 if job.local_rank else free_block(size))
    if index == pool.size:
        pool.blocks[index] = Block(map_region(POOL_REGION + 1 + index, size), size, pool.updates)
        if pool.blocks[index].data == NULL:
            halt(NO_MEMORY, size)
        pool.size += 1
        counters.allocations += 1
    return index


cdef void end_block_loan(void* data, size_t size, void* loans) noexcept nogil:
    if getpid() == pool.process:  # and not a fork of it, whose tensors were never counted
        atomic_add(<int64_t*>loans, -1)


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
                calculate(steps[i].code, room + i * STRIP, values[steps[i].a], values[steps[i].b], n)
            elif inputs[steps[i].a].rank:
                values[i] = <float*>inputs[steps[i].a].data + (begin - firsts[i])
                for k in range(STRIP * <int>sizeof(float) // LINE if end - begin >= 3 * STRIP else 0):
                    prefetch(<const char*>(values[i] + 2 * STRIP) + k * LINE)
        begin += n
    end_streams()


cdef inline Formula* following(Formula* formula) noexcept nogil:
    return <Formula*>(<Step*>(formula + 1) + formula.size)


cdef int64_t bytes_stored(Formula* formula, Formula* end, Tensor* inputs, bint takes_rows) noexcept nogil:
    """-1 if an input lacks the size that was declared for it."""
    cdef int64_t i, row, mine, size = 0
    cdef Step* steps
    cdef Tensor* x
    while formula < end:
        steps, row = <Step*>(formula + 1), row_of(formula, inputs)
        if (row and not takes_rows) or not inputs[formula.like].rank:
            return -1
        mine = boundary(formula.count, row, job.rank + 1, job.size)
        mine -= boundary(formula.count, row, job.rank, job.size)
        for i in range(formula.size):
            if steps[i].code == STORE:
                size += round_up(formula.count * sizeof(float), LINE)
            elif steps[i].code == LOAD:
                x = &inputs[steps[i].a]
                if is_rows(formula, x) and bytes_from(x, 0) != mine * <int64_t>sizeof(float):
                    return -1
        formula = following(formula)
    return size


cdef float* lend(void* context, int index, Tensor* like, int64_t block, int64_t at) noexcept nogil:
    cdef char* data = pool.blocks[block].data + at
    atomic_add(&pool.loans[block], 1)
    cdef void* loan = tf.NewTensor(
        FLOAT32, like.dims, like.rank, data, bytes_from(like, 0), end_block_loan, &pool.loans[block]
    )
    tf.SetOutput(context, index, loan, status())
    tf.DeleteTensor(loan)
    return <float*>data


cdef void update(void* context, Kernel* kernel, Tensor* program, Tensor* inputs, float** outputs) noexcept nogil:
    cdef Formula* formula = <Formula*>program.data
    cdef Formula* end = <Formula*>(program.data + bytes_from(program, 0))
    cdef int64_t i, block, row, part, parts, first, last, at = 0
    cdef int64_t size = bytes_stored(formula, end, inputs, kernel.flag)
    cdef uint64_t signature = fingerprint(program.data, bytes_from(program, 0), 1, 0)
    cdef float[MAX_STEPS * STRIP + LINE] space
    cdef float* room = <float*>round_up(<intptr_t>&space[0], LINE)
    cdef Step* steps
    cdef Tensor like
    if size < 0:
        refuse(context, WRONG_SHAPE)
        return
    enter(kernel.what)
    block = take_block(signature, round_up(size, PAGE))
    end_wait(COLLECTIVE, -1, 0)
    while formula < end:
        steps, like, row = <Step*>(formula + 1), inputs[formula.like], row_of(formula, inputs)
        if row:
            like.dims[0] = formula.count // row
        for i in range(formula.size):
            if steps[i].code == STORE and block < 0:
                outputs[steps[i].b] = <float*>new_output(context, steps[i].b, &like)
            elif steps[i].code == STORE:
                outputs[steps[i].b] = lend(context, steps[i].b, &like, block, at)
                at += round_up(bytes_from(&like, 0), LINE)
        part, parts = job.local_rank, job.local_size
        if block < 0 and not row:
            part, parts = 0, 1
        first = boundary(formula.count, row, part, parts)
        last = boundary(formula.count, row, part + 1, parts)
        evaluate(formula, inputs, outputs, first, last, room)
        for i in range(formula.size if block < 0 and row else 0):  # the script keeps every block
            if steps[i].code == STORE:
                begin_wait(kernel.what)
                begin_gather(signature, <char*>(outputs[steps[i].b] + first), last - first, sizeof(float))
                end_gather(<char*>outputs[steps[i].b], <char*>(outputs[steps[i].b] + first), sizeof(float))
        formula = following(formula)
    begin_wait(kernel.what)
    if block >= 0:
        meet_on_host(signature, -1)
    leave(0)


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
    cdef int i, read = 0, count = tf.NumInputs(context) - 1
    cdef Tensor* tensors = <Tensor*>calloc(count, sizeof(Tensor))
    cdef float** outputs = <float**>calloc((<Kernel*>state).number, sizeof(float*))
    if tensors == NULL or outputs == NULL:
        halt(NO_MEMORY, count * sizeof(Tensor))
    while read < count and read_input(context, read + 1, &tensors[read]):
        read += 1
    if read == count and (<Kernel*>state).flag == ALL_ROWS:
        update_rows(context, tensors, tensors + 1, outputs)
    elif read == count:
        update(context, <Kernel*>state, tensors, tensors + 1, outputs)
    for i in range(read):
        tf.DeleteTensor(tensors[i].handle)
    free(tensors)
    free(outputs)
