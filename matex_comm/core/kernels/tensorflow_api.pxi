# The part of TensorFlow's C API that the kernels use, looked up at run time: no headers, and no
# rebuild for a new release. Every opaque type is a void pointer here.

ctypedef void (*Compute)(void*, void*) noexcept nogil
ctypedef void (*ShapeFunction)(void*, void*) noexcept nogil

cdef struct Tf:
    void* (*NewStatus)() noexcept nogil
    int (*GetCode)(void*) noexcept nogil
    const char* (*Message)(void*) noexcept nogil
    void (*SetStatus)(void*, int, const char*) noexcept nogil

    void* (*NewOpDefinitionBuilder)(const char*) noexcept nogil
    void (*OpDefinitionBuilderAddInput)(void*, const char*) noexcept nogil
    void (*OpDefinitionBuilderAddOutput)(void*, const char*) noexcept nogil
    void (*OpDefinitionBuilderAddAttr)(void*, const char*) noexcept nogil
    void (*OpDefinitionBuilderSetIsStateful)(void*, bint) noexcept nogil
    void (*OpDefinitionBuilderSetShapeInferenceFunction)(void*, ShapeFunction) noexcept nogil
    void (*RegisterOpDefinition)(void*, void*) noexcept nogil
    void* (*NewKernelBuilder)(
        const char*, const char*, void* (*)(void*) noexcept nogil, Compute,
        void (*)(void*) noexcept nogil,
    ) noexcept nogil
    void (*RegisterKernelBuilder)(const char*, void*, void*) noexcept nogil

    void* (*NewShapeHandle)() noexcept nogil
    void (*DeleteShapeHandle)(void*) noexcept nogil
    int64_t (*ShapeInferenceContextNumInputs)(void*) noexcept nogil
    void (*ShapeInferenceContextGetInput)(void*, int, void*, void*) noexcept nogil
    void (*ShapeInferenceContextSetOutput)(void*, int, void*, void*) noexcept nogil
    void (*ShapeInferenceContextSetUnknownShape)(void*, void*) noexcept nogil

    void (*OpKernelConstruction_GetAttrInt32)(void*, const char*, int32_t*, void*) noexcept nogil
    void (*OpKernelConstruction_GetAttrString)(void*, const char*, char*, size_t, void*) noexcept nogil
    void (*OpKernelConstruction_GetAttrSize)(void*, const char*, int32_t*, int32_t*, void*) noexcept nogil
    void (*OpKernelConstruction_GetAttrInt64List)(void*, const char*, int64_t*, int, void*) noexcept nogil
    void (*OpKernelContext_Failure)(void*, void*) noexcept nogil
    int (*NumInputs)(void*) noexcept nogil
    void (*GetInput)(void*, int, void**, void*) noexcept nogil
    void (*SetOutput)(void*, int, void*, void*) noexcept nogil
    void* (*AllocateOutput)(void*, int, int, const int64_t*, int, size_t, void*) noexcept nogil

    void* (*NewTensor)(
        int, const int64_t*, int, void*, size_t, void (*)(void*, size_t, void*) noexcept nogil, void*
    ) noexcept nogil
    void (*DeleteTensor)(void*) noexcept nogil
    int (*TensorType)(void*) noexcept nogil
    int (*NumDims)(void*) noexcept nogil
    int64_t (*Dim)(void*, int) noexcept nogil
    size_t (*DataTypeSize)(int) noexcept nogil
    void* (*TensorData)(void*) noexcept nogil

cdef extern from *:
    "static __thread void* thread_status;"
    void* thread_status

cdef enum:
    INVALID_ARGUMENT = 3
    ABORTED = 10
    TF_FLOAT = 1
    TF_INT32 = 3

cdef struct Tensor:
    void* handle
    char* data
    int dtype, rank
    int64_t[MAX_DIMS] dims

cdef Tf tf
cdef const char* ABORT_MESSAGE = "matex: another rank has failed in this step"
ABORTED_TEXT = ABORT_MESSAGE.decode()


cdef int bind_tensorflow(path) except -1:
    cdef void* library = open_library(path)
    cdef int i
    names = """
        NewStatus GetCode Message SetStatus
        NewOpDefinitionBuilder OpDefinitionBuilderAddInput OpDefinitionBuilderAddOutput
        OpDefinitionBuilderAddAttr OpDefinitionBuilderSetIsStateful
        OpDefinitionBuilderSetShapeInferenceFunction RegisterOpDefinition NewKernelBuilder
        RegisterKernelBuilder
        NewShapeHandle DeleteShapeHandle ShapeInferenceContextNumInputs
        ShapeInferenceContextGetInput ShapeInferenceContextSetOutput
        ShapeInferenceContextSetUnknownShape
        OpKernelConstruction_GetAttrInt32 OpKernelConstruction_GetAttrString
        OpKernelConstruction_GetAttrSize OpKernelConstruction_GetAttrInt64List OpKernelContext_Failure
        NumInputs GetInput SetOutput AllocateOutput
        NewTensor DeleteTensor TensorType NumDims Dim DataTypeSize TensorData
    """.split()  # in the order of the struct's fields
    assert len(names) * sizeof(void*) == sizeof(Tf)
    for i in range(len(names)):
        bind(library, "TF_" + names[i], <void**>&tf + i)
    return 0


cdef inline void* status() noexcept nogil:
    global thread_status
    if thread_status == NULL:
        thread_status = tf.NewStatus()
    return thread_status


cdef bint refuse(void* context, const char* message) noexcept nogil:
    tf.SetStatus(status(), INVALID_ARGUMENT, message)
    tf.OpKernelContext_Failure(context, status())
    return False


cdef bint gave_up(void* context) noexcept nogil:
    """Fail the op, if a collective has been aborted."""
    if aborts.is_known:
        tf.SetStatus(status(), ABORTED, ABORT_MESSAGE)
        tf.OpKernelContext_Failure(context, status())
    return aborts.is_known


cdef bint read_input(void* context, int index, Tensor* tensor) noexcept nogil:
    """Fill in `tensor`, whose handle the caller deletes; or fail the op and return False."""
    cdef int i
    tf.GetInput(context, index, &tensor.handle, status())
    if tf.GetCode(status()):
        tf.OpKernelContext_Failure(context, status())
        return False
    tensor.dtype, tensor.rank = tf.TensorType(tensor.handle), tf.NumDims(tensor.handle)
    if tensor.rank > MAX_DIMS:
        tf.DeleteTensor(tensor.handle)
        return refuse(context, "matex: a tensor has more than 32 axes; reshape it")
    for i in range(tensor.rank):
        tensor.dims[i] = tf.Dim(tensor.handle, i)
    tensor.data = <char*>tf.TensorData(tensor.handle)
    return True


cdef void release_inputs(Tensor* tensors, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        tf.DeleteTensor(tensors[i].handle)
    free(tensors)


cdef Tensor* read_inputs(void* context, int first) noexcept nogil:
    """All from this one on, for the caller to release; or fail the op and return NULL."""
    cdef int i, count = tf.NumInputs(context) - first
    cdef Tensor* tensors = <Tensor*>scratch_memory(count * sizeof(Tensor))
    for i in range(count):
        if not read_input(context, first + i, tensors + i):
            release_inputs(tensors, i)
            return NULL
    return tensors


cdef void with_inputs(void* context, void (*compute)(void*, Tensor*) noexcept nogil) noexcept nogil:
    cdef Tensor* inputs = read_inputs(context, 0)
    if inputs != NULL:
        compute(context, inputs)
        release_inputs(inputs, tf.NumInputs(context))


cdef bint read_value(void* context, int index, void* value, int64_t size) noexcept nogil:
    cdef Tensor tensor
    cdef bint fits
    if not read_input(context, index, &tensor):
        return False
    fits = bytes_from(&tensor, 0) == size
    if fits:
        memcpy(value, tensor.data, size)
    tf.DeleteTensor(tensor.handle)
    return fits or refuse(context, "matex: an op's parameter has the wrong size")


cdef int64_t bytes_from(Tensor* tensor, int axis) noexcept nogil:
    """The bytes of the whole tensor (axis 0), or of one row (axis 1)."""
    cdef int64_t size = tf.DataTypeSize(tensor.dtype)
    cdef int i
    for i in range(axis, tensor.rank):
        size *= tensor.dims[i]
    return size


cdef void open_output(void* context, int index, Tensor* y) noexcept nogil:
    """Room for an output of this type and shape, whose handle the caller deletes. Without it this
    rank could not keep step, so a failure halts."""
    y.handle = tf.AllocateOutput(context, index, y.dtype, y.dims, y.rank, bytes_from(y, 0), status())
    if tf.GetCode(status()):
        halt(NO_MEMORY, bytes_from(y, 0))
    y.data = <char*>tf.TensorData(y.handle)


cdef char* new_output(void* context, int index, Tensor* like) noexcept nogil:
    cdef Tensor y = like[0]
    open_output(context, index, &y)
    tf.DeleteTensor(y.handle)  # the context keeps the memory
    return y.data
