# The ops that start a bucket and wait for it.
#
# In a reduce-scatter or an allgather, the wait reads nothing of its inputs. They need only be as
# many as the members and of their type, so a graph need not keep whole gradients until the wait.

cdef struct Start:  # what a slot's wait must know, in those two modes
    List results  # a Tensor for each member: the shape of its result; and its handle, if passed through

cdef Start[MAX_SLOTS] starts
cdef const char* TWO_STEPS = "matex: two steps are reducing gradients at once; run them in turn"


cdef void forget_start(Start* start) noexcept nogil:
    cdef int64_t i
    for i in range(start.results.size // sizeof(Tensor)):
        if (<Tensor*>start.results.data)[i].handle != NULL:
            tf.DeleteTensor((<Tensor*>start.results.data)[i].handle)
    start.results.size = 0


cdef bint fits_its_cut(Kernel* kernel, int index, Tensor* x) noexcept nogil:
    if 2 * index + 2 > kernel.cuts_count or not 0 <= kernel.cuts[2 * index] < x.rank:
        return False
    cdef int64_t length = kernel.cuts[2 * index + 1]
    return x.dims[kernel.cuts[2 * index]] == (count_rows(length, job.rank) if kernel.mode == ALLGATHER else length)


cdef void start_sharded(Kernel* kernel, void* context, double scale) noexcept nogil:
    cdef Start* start = &starts[kernel.number]
    cdef Bucket* bucket = NULL
    cdef Tensor* x
    cdef Tensor read
    cdef Cut cut
    cdef int i, axis, count = tf.NumInputs(context) - 2
    for i in range(count):
        if not read_input(context, i + 2, &read):
            forget_start(start)
            return
        append(&start.results, &read, sizeof(Tensor))
        if scale >= 0 and not fits_its_cut(kernel, i, &read):
            refuse(context, WRONG_SHAPE)
            forget_start(start)
            return
    if scale < 0:
        return
    bucket = open_bucket(kernel.number, count, read.dtype, scale, <Mode>kernel.mode)
    bucket.release = tf.DeleteTensor
    for i in range(count):
        x = <Tensor*>start.results.data + i
        cut = Cut(1, kernel.cuts[2 * i + 1], bytes_from(x, kernel.cuts[2 * i] + 1))
        for axis in range(kernel.cuts[2 * i]):
            cut.outer *= x.dims[axis]
        add_cut_member(bucket, x.data, cut, x.handle)
        x.handle = NULL
        x.dims[kernel.cuts[2 * i]] = cut.length if kernel.mode == ALLGATHER else count_rows(cut.length, job.rank)
    start_bucket(bucket)


cdef void start_kernel(void* state, void* context) noexcept nogil:
    cdef Kernel* kernel = <Kernel*>state
    cdef Bucket* bucket = NULL
    cdef double scale = 1
    cdef Tensor x
    cdef int i, inputs = tf.NumInputs(context)
    if not read_value(context, 1, &scale, sizeof(scale)):
        return
    forget_start(&starts[kernel.number])
    engine.slots[kernel.number].skipped = scale < 0  # every rank has the whole already
    if kernel.mode != ALLREDUCE:
        start_sharded(kernel, context, scale)
        return
    if scale < 0:
        return
    for i in range(2, inputs):
        if not read_input(context, i, &x):
            return
        if bucket == NULL:
            bucket = open_bucket(kernel.number, inputs - 2, x.dtype, scale)
            bucket.release = tf.DeleteTensor
        add_member(bucket, x.data, bytes_from(&x, 0), x.handle)
    start_bucket(bucket)


cdef void end_loan(void* data, size_t size, void* bucket) noexcept nogil:
    atomic_add(&(<Bucket*>bucket).loans, -1)


cdef void free_rows(void* data, size_t size, void* unused) noexcept nogil:
    free(data)


cdef void give_result(void* context, Bucket* bucket, int index, Tensor* like) noexcept nogil:
    """TensorFlow never writes in place to memory that it does not own, so lending is safe."""
    cdef Member* member = &bucket.members[index]
    cdef int64_t size = bytes_from(like, 0)
    cdef void* result
    if size and can_lend(bucket):
        atomic_add(&bucket.loans, 1)
        result = tf.NewTensor(like.dtype, like.dims, like.rank, element(bucket, member.offset), size, end_loan, bucket)
    elif size and bucket.mode == REDUCE_SCATTER:
        result = tf.NewTensor(like.dtype, like.dims, like.rank, member.rows, size, free_rows, NULL)
        member.rows = NULL
    else:
        copy_result(new_output(context, index, like), bucket, index)
        return
    tf.SetOutput(context, index, result, status())
    tf.DeleteTensor(result)


cdef void wait_kernel(void* state, void* context) noexcept nogil:
    cdef Kernel* kernel = <Kernel*>state
    cdef Bucket* bucket = &engine.slots[kernel.number]
    cdef Start* start = &starts[kernel.number]
    cdef Tensor* results = <Tensor*>start.results.data
    cdef int i, count = tf.NumInputs(context) - 2
    cdef Tensor x
    if kernel.mode != ALLREDUCE and start.results.size != count * sizeof(Tensor):
        refuse(context, TWO_STEPS)
    elif kernel.mode != ALLREDUCE and bucket.skipped:
        for i in range(count):
            tf.SetOutput(context, i, results[i].handle, status())
        forget_start(start)
    elif bucket.skipped:
        pass_through(context, 2)
    elif not bucket.stage or bucket.size != count or bucket.mode != kernel.mode:
        refuse(context, TWO_STEPS)
    elif not await_bucket(bucket, kernel.flag, kernel.what):
        gave_up(context)
    else:
        for i in range(count):
            if kernel.mode != ALLREDUCE:
                x = results[i]
            elif read_input(context, i + 2, &x):
                tf.DeleteTensor(x.handle)
            else:
                return
            if bytes_from(&x, 0) != result_bytes(bucket, i):
                refuse(context, TWO_STEPS)
                return
            give_result(context, bucket, i, &x)
