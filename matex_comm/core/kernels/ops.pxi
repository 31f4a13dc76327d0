# TensorFlow's ops. Input 0 of a collective is a resource that no kernel reads: TensorFlow runs ops
# that share a resource in program order, across function calls too, and that keeps ranks in step.

cdef struct Kernel:
    int32_t number  # a bucket's slot
    int32_t flag
    int32_t mode, cuts_count  # only a bucket's ops have these
    int64_t* cuts
    char what[WHAT_BYTES]

cdef struct Span:  # this rank's rows of a batch; with one part, every rank has all of them
    int64_t start, stop, total, parts

cdef const char* WRONG_SHAPE = "matex: a gradient or a variable does not have the shape declared for it"


cdef inline bint is_replica(Span* span) noexcept nogil:
    """Whether this rank only repeats rows that another has, so that its input does not count."""
    return span.start == span.stop and span.total > 0


cdef void* create_kernel(void* construction) noexcept nogil:
    cdef Kernel* kernel
    cdef int32_t mode = 0, count = 0, unused
    tf.OpKernelConstruction_GetAttrInt32(construction, "mode", &mode, status())
    if mode:
        tf.OpKernelConstruction_GetAttrSize(construction, "cuts", &count, &unused, status())
    kernel = <Kernel*>allocate(sizeof(Kernel) + count * sizeof(int64_t))
    kernel.mode, kernel.cuts_count, kernel.cuts = mode, count, <int64_t*>(kernel + 1)
    if count:
        tf.OpKernelConstruction_GetAttrInt64List(construction, "cuts", kernel.cuts, count, status())
    tf.OpKernelConstruction_GetAttrInt32(construction, "number", &kernel.number, status())
    tf.OpKernelConstruction_GetAttrInt32(construction, "flag", &kernel.flag, status())
    tf.OpKernelConstruction_GetAttrString(construction, "what", kernel.what, WHAT_BYTES - 1, status())
    return kernel


cdef void delete_kernel(void* kernel) noexcept nogil:
    free(kernel)


cdef void pass_through(void* context, int first) noexcept nogil:
    cdef Tensor x
    cdef int i
    for i in range(first, tf.NumInputs(context)):
        if not read_input(context, i, &x):
            return
        tf.SetOutput(context, i - first, x.handle, status())
        tf.DeleteTensor(x.handle)


cdef void gather_kernel(void* state, void* context) noexcept nogil:
    cdef Span span
    cdef Tensor x
    cdef int64_t sent
    if not (read_value(context, 1, &span, sizeof(Span)) and read_input(context, 2, &x)):
        return
    if span.parts <= 1:
        tf.SetOutput(context, 0, x.handle, status())
    elif x.rank == 0:
        refuse(context, "matex: a scalar has no rows to gather")
    else:
        x.dims[0] *= not is_replica(&span)
        sent = bytes_from(&x, 0)
        enter((<Kernel*>state).what)
        x.dims[0] = begin_gather(x.dtype, x.data, x.dims[0], bytes_from(&x, 1))
        end_gather(new_output(context, 0, &x), x.data, bytes_from(&x, 1))
        leave(sent)
        gave_up(context)
    tf.DeleteTensor(x.handle)


cdef void run_sum(Kernel* kernel, void* context, bint is_ahead) noexcept nogil:
    """Several tensors of one type, in one collective."""
    cdef Span span
    cdef Tensor x
    cdef Term* terms
    cdef int read = 0, count = tf.NumInputs(context) - 2
    if not read_value(context, 1, &span, sizeof(Span)):
        return
    if span.parts <= 1:
        pass_through(context, count + 2 if is_ahead else 2)
        return
    terms = <Term*>allocate(count * sizeof(Term))
    while read < count and read_input(context, read + 2, &x):
        terms[read] = Term(NULL, x.data, bytes_from(&x, 0))
        if not is_ahead:
            terms[read].out = new_output(context, read, &x)
        if is_replica(&span):
            terms[read].x = NULL
        tf.DeleteTensor(x.handle)  # the context keeps the memory
        read += 1
    if read == count and is_ahead:
        post_ahead(terms, count, x.dtype)
    elif read == count and not sum_terms(terms, count, x.dtype, kernel.what):
        gave_up(context)
    free(terms)


cdef void sum_kernel(void* state, void* context) noexcept nogil:
    run_sum(<Kernel*>state, context, False)


cdef void post_kernel(void* state, void* context) noexcept nogil:
    run_sum(<Kernel*>state, context, True)


cdef void move_tensor(void* context, Move* move, Tensor* x, const char* what) noexcept nogil:
    cdef Tensor y
    move.dtype, move.width = x.dtype, tf.DataTypeSize(x.dtype)
    y.dtype, y.rank = x.dtype, move.wanted.axes
    copy(y.dims, move.wanted.size, y.rank * sizeof(int64_t))
    if not move_boxes(move, new_output(context, 0, &y), x.data, what):
        gave_up(context)


cdef void move_kernel(void* state, void* context) noexcept nogil:
    cdef Kernel* kernel = <Kernel*>state
    cdef int64_t[3 + 3 * MAX_DIMS] box
    cdef Box kept
    cdef Move move
    cdef Tensor x
    if not read_input(context, 2, &x):
        return
    move.adds = kernel.flag
    if not read_value(context, 1, box, (3 + 3 * x.rank) * sizeof(int64_t)):
        pass
    elif not (describe_move(&move, box, x.dims, x.rank) and tf.DataTypeSize(x.dtype)):
        refuse(context, "matex: a move needs a tensor of numbers, and sizes of -1 or more")
    elif move.parts <= 1 and 0 < intersect(&kept, &move.held, &move.wanted) == volume(&move.held) == volume(&move.wanted):
        tf.SetOutput(context, 0, x.handle, status())
    else:
        move_tensor(context, &move, &x, kernel.what)
    tf.DeleteTensor(x.handle)


cdef void count_kernel(void* state, void* context) noexcept nogil:
    cdef double[2] amounts
    if read_value(context, 1, amounts, sizeof(amounts)):
        add_arithmetic(amounts[0], amounts[1])


cdef bint inputs_match(void* context, int first, bint* same) noexcept nogil:
    """Compare fingerprints."""
    cdef uint64_t signature = AGREE, digest = 0
    cdef Tensor x
    cdef int i, axis
    for i in range(first, tf.NumInputs(context)):
        if not read_input(context, i, &x):
            return False
        if x.rank and i == first and not counters.first_rows:
            counters.first_rows = x.dims[0]
        signature = mix(mix(signature, x.dtype), x.rank)
        digest = mix(digest, fingerprint(x.data, bytes_from(&x, 0)))
        for axis in range(x.rank):
            digest = mix(digest, x.dims[axis])
        tf.DeleteTensor(x.handle)
    same[0] = all_hold(signature, <int64_t>digest)
    return True


cdef void agree_kernel(void* state, void* context) noexcept nogil:
    """Give every rank the root's tensors, which cross the wire only if the ranks' differ.

    A root of -1 is rank 0 where no difference is expected, so one counts as a repair.
    """
    cdef Kernel* kernel = <Kernel*>state
    cdef int64_t root = 0, sent = 0
    cdef bint same = True
    cdef Tensor x
    cdef int i
    if not read_value(context, 1, &root, sizeof(root)):
        return
    enter(kernel.what)
    if root < 0 and not inputs_match(context, 2, &same):
        leave(0)
        return
    counters.repairs += not same
    same, root = same and root < 0, max(root, 0)
    for i in range(2, tf.NumInputs(context)):
        if not read_input(context, i, &x):
            break
        if not same:
            broadcast_bytes(<char*>x.dims, x.rank * sizeof(int64_t), root)
            broadcast_bytes(
                x.data if job.rank == root else new_output(context, i - 2, &x),
                bytes_from(&x, 0), root,
            )
            sent += bytes_from(&x, 0) if job.rank == root else 0
        if same or job.rank == root:
            tf.SetOutput(context, i - 2, x.handle, status())
        tf.DeleteTensor(x.handle)
    leave(sent)


cdef void same_kernel(void* state, void* context) noexcept nogil:
    cdef bint same = True, read
    cdef Tensor answer
    enter((<Kernel*>state).what)
    read = inputs_match(context, 1, &same)
    leave(0)
    if read:
        answer.dtype, answer.rank = 10, 0  # TensorFlow's bool
        new_output(context, 0, &answer)[0] = same


cdef void same_shapes(void* context, void* result) noexcept nogil:
    cdef void* shape = tf.NewShapeHandle()
    cdef int i
    for i in range(2, tf.ShapeInferenceContextNumInputs(context)):
        tf.ShapeInferenceContextGetInput(context, i, shape, result)
        tf.ShapeInferenceContextSetOutput(context, i - 2, shape, result)
    tf.DeleteShapeHandle(shape)


cdef void unknown_shapes(void* context, void* result) noexcept nogil:
    tf.ShapeInferenceContextSetUnknownShape(context, result)


cdef int define(bytes name, void* op, void* kernel, ShapeFunction shapes, bytes inputs, bytes output, bytes types) except -1:
    for spec in inputs.split(b"; "):
        tf.OpDefinitionBuilderAddInput(op, spec)
    if output:
        tf.OpDefinitionBuilderAddOutput(op, output)
    for spec in filter(None, types.split(b"; ")):
        tf.OpDefinitionBuilderAddAttr(op, spec)
    tf.OpDefinitionBuilderSetShapeInferenceFunction(op, shapes)
    tf.RegisterOpDefinition(op, status())
    if not tf.GetCode(status()):
        tf.RegisterKernelBuilder(name, kernel, status())
    if tf.GetCode(status()):
        raise OSError(f"{name.decode()}: {tf.Message(status()).decode()}")
    return 0


cdef int register(bytes name, Compute compute, ShapeFunction shapes, bytes inputs, bytes output, bytes types) except -1:
    cdef void* op = tf.NewOpDefinitionBuilder(name)
    cdef void* kernel = tf.NewKernelBuilder(name, "CPU", create_kernel, compute, delete_kernel)
    tf.OpDefinitionBuilderSetIsStateful(op, True)
    types += b"; number: int = 0; flag: int = 0; what: string = ''"
    return define(name, op, kernel, shapes, b"order: resource; " + inputs, output, types)


cdef int register_pure(bytes name, Compute compute) except -1:
    """An op that only computes, as its first input says."""
    cdef void* kernel = tf.NewKernelBuilder(name, "CPU", NULL, compute, NULL)
    inputs, types = b"program: int64; x: Tin", b"Tin: list(type); Tout: list(type)"
    return define(name, tf.NewOpDefinitionBuilder(name), kernel, unknown_shapes, inputs, b"y: Tout", types)


def register_ops(path):
    """Register the ops with the `libtensorflow_framework` at `path`."""
    bind_tensorflow(path)
    rows, one, many = b"span: int64; x: T", b"T: type", b"N: int >= 1; T: type"
    spanned = b"span: int64; x: N * T"
    register(b"MatexGather", gather_kernel, unknown_shapes, rows, b"y: T", one)
    register(b"MatexSum", sum_kernel, same_shapes, spanned, b"y: N * T", many)
    register(b"MatexPost", post_kernel, unknown_shapes, spanned, b"", many)
    register(b"MatexMove", move_kernel, unknown_shapes, b"box: int64; x: T", b"y: T", one)
    register(b"MatexShare", share_kernel, unknown_shapes, b"x: T", b"y: T", b"T: list(type)")
    window = b"x: T; shape: int32; begin: int32; size: int32"
    register(b"MatexDeal", deal_kernel, unknown_shapes, window, b"y: T", one)
    register(b"MatexCount", count_kernel, unknown_shapes, b"amounts: double", b"", b"")
    register(
        b"MatexUpdate", update_kernel, unknown_shapes, b"program: int64; x: N * float",
        b"y: M * float", b"N: int >= 1; M: int >= 1",
    )
    register(b"MatexAgree", agree_kernel, same_shapes, b"root: int64; x: T", b"y: T", b"T: list(type)")
    register(b"MatexSame", same_kernel, unknown_shapes, b"x: T", b"same: bool", b"T: list(type)")
    cut = many + b"; mode: int = 0; cuts: list(int) = []"
    register(b"MatexStart", start_kernel, unknown_shapes, b"scale: double; x: N * T", b"", cut)
    # The shapes hang on `mode`, and the C API shows a shape function no integer attribute.
    register(b"MatexWait", wait_kernel, unknown_shapes, b"buckets: resource; x: N * T", b"y: N * T", cut)
    register_pure(b"CoreFormula", formula_kernel)
    register_pure(b"CoreProduct", product_kernel)
    register_pure(b"CoreConvolution", convolution_kernel)
    register_pure(b"CoreMaxPoolGrad", pooling_gradient_kernel)
    register_pure(b"CoreSoftmax", softmax_kernel)
