# The op through which a graph that XLA does not compile reaches the collectives on a GPU.
#
# TensorFlow's C API does not show a kernel the stream of a CUDA device. So the kernel waits for all
# that the GPU has been given, and then works on our own stream. It leaves a bucket under way there,
# and waits for anything else. Any op between two of these may fail, so each exchanges headers.

cdef struct GpuOp:
    void* (*ForwardInputOrAllocateOutput)(
        void*, const int*, int, int, const int64_t*, int, int*, void*
    ) noexcept nogil
    List held  # the tensors of the bucket that is under way, which a failed step would free

cdef GpuOp gpu_op


cdef void* create_gpu_kernel(void* construction) noexcept nogil:
    cdef void* call = allocate(sizeof(Call))
    tf.OpKernelConstruction_GetAttrString(construction, "call", <char*>call, sizeof(Call) - 1, status())
    return call


cdef void drain(const char* what) noexcept nogil:
    cdef int64_t i
    enter(what)
    on_gpu(driver.CtxSynchronize())
    for i in range(gpu_op.held.size // sizeof(void*)):
        tf.DeleteTensor((<void**>gpu_op.held.data)[i])
    gpu_op.held.size = 0
    leave(0)


cdef void take_piece(void* context, Task* task, int place, List* outputs) noexcept nogil:
    """Make an input the output of the same place, by a copy if another op may yet read it."""
    cdef int index = place + 1, forwarded = -1
    cdef void* output
    cdef Tensor x
    read_input(context, index, &x)
    task.pieces[place] = Piece(x.data, bytes_from(&x, 0))
    if task.call.action == AWAIT_PIECES or not is_written(task, place):
        tf.SetOutput(context, place, x.handle, status())
        tf.DeleteTensor(x.handle)
        return
    tf.DeleteTensor(x.handle)
    output = gpu_op.ForwardInputOrAllocateOutput(context, &index, 1, place, x.dims, x.rank, &forwarded, status())
    if tf.GetCode(status()):
        halt(NO_GPU_MEMORY, task.pieces[place].size)
    task.pieces[place].data = <char*>tf.TensorData(output)
    append(outputs, &output, sizeof(void*))


cdef void gpu_kernel(void* call, void* context) noexcept nogil:
    cdef List outputs = List(NULL, 0, 0)
    cdef void* numbers
    cdef Tensor x
    cdef Task task
    cdef int i
    task.call, task.count = (<Call*>call)[0], tf.NumInputs(context) - 1
    tf.GetInput(context, 0, &numbers, status())
    for i in range(tf.NumDims(numbers) - 2):
        task.numbers[i] = number_in(tf.Dim(numbers, i + 1))
    tf.DeleteTensor(numbers)
    if is_idle(&task):
        pass_through(context, 1)
        return
    task.pieces = <Piece*>allocate(task.count * sizeof(Piece))
    for i in range(task.count):
        take_piece(context, &task, i, &outputs)
    take_context()
    drain(task.call.what)  # only now, as earlier kernels may still use the outputs' memory
    for i in range(task.count):
        read_input(context, i + 1, &x)
        if task.pieces[i].size and task.pieces[i].data != x.data:
            on_gpu(driver.MemcpyDtoDAsync(task.pieces[i].data, x.data, task.pieces[i].size, queue.stream))
        append(&outputs, &x.handle, sizeof(void*))
    on_device(&task, queue.stream)
    queue.is_open = False
    append(&gpu_op.held, outputs.data, outputs.size)
    if task.call.action != START_PIECES:
        drain(task.call.what)
    leave_context()
    clear(&outputs)
    free(task.pieces)
    gave_up(context)


def register_gpu_op(path, bytes name, bytes device):
    """Register it with the `libtensorflow_framework` at `path`, for a type of device."""
    cdef void* op = tf.NewOpDefinitionBuilder(name)
    bind(open_library(path), "TF_ForwardInputOrAllocateOutput", &gpu_op.ForwardInputOrAllocateOutput)
    tf.OpDefinitionBuilderAddInput(op, "numbers: float")
    tf.OpDefinitionBuilderAddInput(op, "x: N * T")
    tf.OpDefinitionBuilderAddOutput(op, "y: N * T")
    for spec in (b"N: int >= 1", b"T: type", b"call: string"):
        tf.OpDefinitionBuilderAddAttr(op, spec)
    tf.OpDefinitionBuilderSetIsStateful(op, True)
    tf.OpDefinitionBuilderSetShapeInferenceFunction(op, unknown_shapes)
    tf.RegisterOpDefinition(op, status())
    if not tf.GetCode(status()):
        builder = tf.NewKernelBuilder(name, device, create_gpu_kernel, gpu_kernel, delete_kernel)
        tf.RegisterKernelBuilder(name, builder, status())
    if tf.GetCode(status()):
        raise OSError(tf.Message(status()).decode())
