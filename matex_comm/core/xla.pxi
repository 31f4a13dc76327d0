# The custom call through which an XLA program reaches our collectives. The structs are the leading
# fields of those in xla/ffi/api/c_api.h, which have not moved since its version 0.1.
#
# Operand 0 only orders the calls. Operand 1 is empty, and its inner lengths are the task's numbers.
# The further operands are its pieces, and each that is written shares its buffer with a result.

cdef struct Version:
    size_t struct_size
    void* extensions
    int major, minor

cdef struct Metadata:
    size_t struct_size
    Version version
    uint32_t traits

cdef struct Question:  # in a frame that only asks for the handler's metadata
    size_t struct_size
    int kind
    void* following
    Metadata* metadata

cdef struct XlaBuffer:
    size_t struct_size
    void* extensions
    int dtype
    char* data
    int64_t rank
    int64_t* dims

cdef struct XlaBuffers:
    size_t struct_size
    void* extensions
    int64_t size
    int* kinds
    XlaBuffer** items

cdef struct Text:
    const char* data
    size_t size

cdef struct Attributes:
    size_t struct_size
    void* extensions
    int64_t size
    int* kinds
    Text** names
    Text** values

cdef struct Frame:
    size_t struct_size
    Question* question
    void* api
    void* context
    int stage
    XlaBuffers operands, results
    Attributes attributes

cdef struct Registration:
    size_t struct_size
    void* extensions
    Text name, platform
    void* earlier_stages[3]
    void* (*execute)(Frame*) noexcept nogil
    void* rest[4]  # later stages, which releases add, and the traits: all zero

cdef struct StreamQuery:
    size_t struct_size
    void* extensions
    void* context
    void* stream

cdef struct Failure:
    size_t struct_size
    void* extensions
    const char* message
    int code

cdef struct Xla:
    size_t struct_size
    void* extensions
    Version version
    void* internals
    void* (*new_error)(Failure*) noexcept nogil
    void* unused[2]
    void* (*register_handler)(Registration*) noexcept nogil
    void* (*get_stream)(StreamQuery*) noexcept nogil

cdef Xla* xla


cdef void* handle(Frame* frame, bint is_on_device) noexcept nogil:
    """Returns NULL, or an error of XLA's."""
    cdef StreamQuery query = StreamQuery(sizeof(StreamQuery), NULL, frame.context, NULL)
    cdef Failure failure = Failure(sizeof(Failure), NULL, ABORT_MESSAGE, ABORTED)
    cdef XlaBuffer* operand
    cdef Task task
    cdef void* error
    cdef int i
    if frame.question != NULL and frame.question.kind == 1:
        frame.question.metadata.version, frame.question.metadata.traits = xla.version, 0
        return NULL
    memset(&task, 0, sizeof(Task))
    memcpy(&task.call, frame.attributes.values[0].data, min(frame.attributes.values[0].size, sizeof(Call) - 1))
    operand = frame.operands.items[1]
    for i in range(operand.rank - 2):
        task.numbers[i] = number_in(operand.dims[i + 1])
    if is_idle(&task):
        return NULL
    if is_on_device:
        error = xla.get_stream(&query)
        if error != NULL:
            return error
    task.count = frame.results.size - 1 + (task.call.action == MOVE_PIECE)
    task.pieces = <Piece*>allocate(task.count * sizeof(Piece))
    for i in range(task.count):
        operand = frame.operands.items[i + 2]
        task.pieces[i] = Piece(operand.data, operand.dims[0] * task.call.width)
        if task.pieces[i].size and is_written(&task, i) and operand.data != frame.results.items[i + 1].data:
            halt(MOVED, 0)
    if is_on_device:
        take_context()
        on_device(&task, query.stream)
        leave_context()
    else:
        on_host(&task)
    free(task.pieces)
    return xla.new_error(&failure) if aborts.is_known else NULL


cdef void* handle_on_host(Frame* frame) noexcept nogil:
    return handle(frame, False)


cdef void* handle_on_device(Frame* frame) noexcept nogil:
    return handle(frame, True)


def register_with_xla(path, bytes name, bytes platform):
    """Register the custom call for "Host" or "CUDA", with the XLA in the library at `path`."""
    global xla
    cdef void* library = open_library(path)
    cdef Xla* (*get_api)() noexcept nogil
    cdef Registration registration
    is_plain = dlsym(library, "XLA_FFI_GetApi") != NULL  # the CPU wheels export only the C++ name
    bind(library, "XLA_FFI_GetApi" if is_plain else "_ZN3xla3ffi12GetXlaFfiApiEv", &get_api)
    xla = get_api()
    if xla.version.struct_size != sizeof(Version) or xla.version.major != 0:
        raise OSError("its interface for custom calls is not one that we know")
    memset(&registration, 0, sizeof(Registration))
    registration.struct_size = sizeof(Registration)
    registration.name = Text(name, len(name))
    registration.platform = Text(platform, len(platform))
    registration.execute = handle_on_host if platform == b"Host" else handle_on_device
    if xla.register_handler(&registration) != NULL:
        raise OSError("it refused our custom call")
