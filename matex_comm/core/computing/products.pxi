# A product of two tensors, as calls of BLAS on their own memory. Nothing is transposed.

cdef struct Blas:
    void (*sgemm)(int, int, int, int, int, int, float, char*, int, char*, int, float, char*, int) noexcept nogil
    void (*dgemm)(int, int, int, int, int, int, double, char*, int, char*, int, double, char*, int) noexcept nogil

cdef Blas blas

cdef enum:
    ROW_MAJOR = 101
    AS_IT_IS = 111
    TRANSPOSED = 112
    LARGEST_INT = 0x7FFFFFFF
    FEW_TERMS = 128
    RESULT_FLOATS = 1 << 17
    FEWEST_ROWS = 96

cdef struct Matrix:
    void* data
    int64_t row, column  # the steps. One is 1, unless the matrix has one row or one column.


def use_blas(path, str prefix):
    """The library's names have this before `cblas_`."""
    bind(open_library(path), prefix + "cblas_sgemm", &blas.sgemm)
    bind(open_library(path), prefix + "cblas_dgemm", &blas.dgemm)


cdef inline Matrix flipped(Matrix x) noexcept nogil:
    return Matrix(x.data, x.column, x.row)


cdef inline bint lies_by_rows(Matrix x, int64_t rows, int64_t columns) noexcept nogil:
    return (columns == 1 or x.column == 1) and (rows == 1 or x.row >= columns)


cdef inline int leading(Matrix x, int64_t rows, int64_t columns) noexcept nogil:
    if lies_by_rows(x, rows, columns):
        return x.row if rows > 1 else columns
    return x.column if columns > 1 else rows


cdef void multiply(Matrix y, Matrix a, Matrix b, int64_t m, int64_t n, int64_t k, bint adds, int width) noexcept nogil:
    """None of the lengths is 0. An element has `width` bytes."""
    if not lies_by_rows(y, m, n):
        y, a, b, m, n = flipped(y), flipped(b), flipped(a), n, m
    cdef int a_lies = AS_IT_IS if lies_by_rows(a, m, k) else TRANSPOSED, a_step = leading(a, m, k)
    cdef int b_lies = AS_IT_IS if lies_by_rows(b, k, n) else TRANSPOSED, b_step = leading(b, k, n)
    cdef int y_step = leading(y, m, n)
    cdef char* left = <char*>a.data
    cdef char* result = <char*>y.data
    # BLAS first zeroes all of a result. With few terms that counts, unless it stays in the cache.
    cdef int64_t rows = max(RESULT_FLOATS // n, <int64_t>FEWEST_ROWS) if k <= FEW_TERMS and not adds else m
    while m:
        rows = min(rows, m)
        if width == sizeof(float):
            blas.sgemm(ROW_MAJOR, a_lies, b_lies, rows, n, k, 1, left, a_step, <char*>b.data, b_step, adds, result, y_step)
        else:
            blas.dgemm(ROW_MAJOR, a_lies, b_lies, rows, n, k, 1, left, a_step, <char*>b.data, b_step, adds, result, y_step)
        m, left, result = m - rows, left + rows * a.row * width, result + rows * y.row * width


cdef struct Group:  # axes that lie together in each tensor that has them
    int64_t length
    int64_t[3] steps  # in both operands and the result; 0 in one that lacks it


cdef void multiply_all(Group* groups, int count, char* a, char* b, char* y, bint adds, int width) noexcept nogil:
    """The first three groups are the matrices' rows, columns and terms. The others are loops."""
    cdef Group* m = groups
    cdef Group* n = groups + 1
    cdef Group* k = groups + 2
    cdef Group* loop = groups + count - 1
    cdef int64_t i
    if count == 3:
        multiply(
            Matrix(y, m.steps[2], n.steps[2]), Matrix(a, m.steps[0], k.steps[0]),
            Matrix(b, k.steps[1], n.steps[1]), m.length, n.length, k.length, adds, width,
        )
    for i in range(loop.length if count > 3 else 0):
        multiply_all(
            groups, count - 1, a + i * loop.steps[0] * width, b + i * loop.steps[1] * width,
            y + i * loop.steps[2] * width, adds or (i and not loop.steps[2]), width,
        )


cdef void compute_product(void* context, Tensor* inputs) noexcept nogil:
    """Input 0 has the number of groups, and the ranks of both operands and of the result. Then it
    has, for each of their axes: its label, its group, and whether a length of 1 broadcasts."""
    cdef int64_t* head = <int64_t*>inputs.data
    cdef int64_t* axes = head + 4
    cdef int64_t[2 * MAX_DIMS] lengths
    cdef Group[3 + 2 * MAX_DIMS] groups
    cdef Tensor* x
    cdef Tensor y
    cdef int64_t label, length, step
    cdef int side, axis
    cdef Group* group
    if inputs[1].rank != head[1] or inputs[2].rank != head[2]:
        refuse_shapes(context, inputs + 1, inputs + 2)
        return
    for label in range(2 * MAX_DIMS):
        lengths[label] = -1
    for side in range(head[0]):
        groups[side].length = 1
        memset(groups[side].steps, 0, sizeof(groups[side].steps))
    for side in range(2):
        for axis in range(inputs[1 + side].rank):
            label, length, group = axes[0], inputs[1 + side].dims[axis], groups + axes[1]
            if lengths[label] < 0 or (axes[2] and lengths[label] == 1):
                lengths[label] = length
                group.length *= length
            elif lengths[label] != length and not (axes[2] and length == 1):
                refuse_shapes(context, inputs + 1, inputs + 2)
                return
            axes += 3
    y.dtype, y.rank = inputs[1].dtype, head[3]
    for axis in range(y.rank):
        y.dims[axis] = lengths[axes[3 * axis]]
    y.data, axes = new_output(context, 0, &y), head + 4
    for side in range(3):
        x, step = inputs + 1 + side if side < 2 else &y, 1
        for axis in reversed(range(x.rank)):
            group = groups + axes[3 * axis + 1]
            if x.dims[axis] > 1 and not group.steps[side]:
                group.steps[side] = step
            step *= x.dims[axis]
        axes += 3 * x.rank
        for axis in range(3):
            if max(groups[axis].length, groups[axis].steps[side]) > LARGEST_INT:
                refuse(context, "matex: a side of a matrix is too long for BLAS; set MATEX_KERNELS=stock")
                return
    if count_of(inputs + 1) and count_of(inputs + 2):
        multiply_all(groups, head[0], inputs[1].data, inputs[2].data, y.data, False, tf.DataTypeSize(y.dtype))
    else:
        memset(y.data, 0, bytes_from(&y, 0))


cdef void product_kernel(void* state, void* context) noexcept nogil:
    with_inputs(context, compute_product)
